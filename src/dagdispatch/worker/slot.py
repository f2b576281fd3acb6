"""One slot, seen from the supervisor: claim a job, follow it through a process, and report."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from math import inf
from time import monotonic, sleep
from typing import TypeVar

from msgspec.structs import replace

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.model.states import FAILED, STOPPED, Detail, Outcome
from dagdispatch.state.codec import encode
from dagdispatch.state.logs import Output
from dagdispatch.state.messages import Attempt, JobPayload, Report
from dagdispatch.state.reports import Outputs
from dagdispatch.state.worker_link import Taken, WorkerLink
from dagdispatch.worker import wire
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.endings import NOT_STARTED, one_line
from dagdispatch.worker.fork_server import ForkServer
from dagdispatch.worker.health import Health
from dagdispatch.worker.masking import Masker, Secrets
from dagdispatch.worker.processes import SlotProcess, SlotProcesses

HEAD = 64 * 1024
TAIL = 192 * 1024
PATIENCE = 0.05
"""How long a quick job may keep its finished and unstarted tasks to itself."""
OUTPUT_PERIOD = 0.5

Post = Callable[[Report | None, Outputs], Future[None]]
"""Sends in the background, so that a server that hangs delays neither a timeout nor a write."""
T = TypeVar("T")


class Capture:
    def __init__(self, secrets: Secrets) -> None:
        self._masker = Masker(secrets)
        self._head = b""
        self._tail = bytearray()
        self.total = 0

    def add(self, data: bytes, *, last: bool = False) -> None:
        data = self._masker.feed(data, last=last)
        room = HEAD - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL]
        self.total += len(data)

    def output(self) -> Output:
        return Output(self._head, bytes(self._tail), self.total)


class JobMonitor:
    """All output and errors pass through here on their way out, and are masked."""

    def __init__(
        self,
        processes: SlotProcesses,
        job: JobPayload,
        worker: str,
        clock_offset: float,
        post: Post,
        secrets: Secrets,
    ) -> None:
        self._processes = processes
        self._job = job
        self._worker = worker
        self._offset = clock_offset
        self._post = post
        self._secrets = secrets
        self._announce_at = monotonic() + PATIENCE
        self._outcomes: list[Outcome] = []
        self._outputs: list[tuple[str, int, Output]] = []
        self._attempt = job.attempts[0]
        self._capture: Capture | None = None
        self._unannounced = job.quick
        self._posted: Future[None] | None = None
        self._posted_total = 0
        self._process: SlotProcess | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def stop(self, ending: str, detail: Detail | None = None) -> None:
        """From any thread."""
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.stop(ending, detail)

    def run(self, raw: bytes) -> tuple[Report, Outputs]:
        """Offer the job, whose stored form is `raw`, until a process has run it. Report on it."""
        job, processes = self._job, self._processes
        if b"${{" in raw:
            for attempt in job.attempts:
                self._secrets.learn(attempt)
        attempts, passed_by = job.attempts, list[SlotProcess]()
        while True:
            process = processes.first(but=passed_by)
            done = len(self._outcomes)
            answer = self._offer(process, attempts, raw)
            processes.settle(process, answer)
            if answer not in (wire.READY, wire.PASSED, wire.STALE):
                break
            if len(self._outcomes) > done:
                passed_by.clear()
            if answer == wire.PASSED:
                passed_by.append(process)
            # Once the running task may have been announced, those behind it are no longer ours.
            done = len(self._outcomes)
            attempts = job.attempts[done : None if monotonic() < self._announce_at else done + 1]
            raw = encode(replace(job, attempts=attempts))
        if self._posted:
            wait([self._posted])
        self._end_output()
        return self._report(None), self._outputs

    def _offer(self, process: SlotProcess, attempts: list[Attempt], raw: bytes) -> bytes | None:
        """The process's last word on these attempts, or None if it ended without one."""
        with self._lock:
            if self._stopped:
                return wire.NOT_STARTED
            self._process = process
        started = monotonic()
        try:
            process.begin(raw, len(attempts), self._offset)
        except BrokenPipeError:  # It died while idle, which is not this job's fault.
            answer: bytes | None = wire.STALE if process.prepared else wire.NOT_STARTED
        else:
            finished = process.close_batch(self._announce_at - started) if len(attempts) > 1 else []
            for self._attempt, (outcome, output) in zip(attempts, finished, strict=False):
                if output or outcome.detail or self._capture:
                    self._accept(outcome, output)
                    self._end_output()
                else:
                    self._outcomes.append(outcome)
            if finished:
                started = self._outcomes[-1].ended - self._offset
            self._attempt = attempts[len(finished)]
            answer = self._conclude(process, self._follow(process, started), started)
        with self._lock:
            self._process = None
        return answer

    def _follow(self, process: SlotProcess, started: float) -> bytes | None:
        timeout = self._attempt.timeout
        stop_at = started + timeout if timeout and process.prepared else inf
        post_at = self._announce_at if self._unannounced else inf
        if self._capture:
            post_at = min(post_at, started + OUTPUT_PERIOD)
        answer = None
        while True:
            output, heard = process.listen(min(stop_at, post_at) - monotonic())
            answer = answer if heard is None else heard
            if output:
                self._keep(output)
                post_at = min(post_at, monotonic() + OUTPUT_PERIOD)
            if process.gone or (answer is not None and not process.stop_reason):
                return answer
            now = monotonic()
            if timeout and now >= stop_at:
                stop_at = started + timeout + self._processes.seconds_excused()
                if now >= stop_at:
                    process.stop(FAILED, Detail(error=f"timed out after {timeout:g}s"))
                    stop_at = inf
                stop_at = max(stop_at, now + PATIENCE)
            if now >= post_at:
                post_at = inf if self._post_news() else now + OUTPUT_PERIOD

    def _conclude(self, process: SlotProcess, answer: bytes | None, started: float) -> bytes | None:
        stop_reason = process.stop_reason
        if answer in wire.NOT_RUN:
            return answer
        for outcome, output in wire.decode_records(answer) if answer else ():
            # A task that returns because it was told to stop has not done its work.
            if not stop_reason or outcome.ended <= stop_reason.at + self._offset:
                self._accept(outcome, output)
                return answer
            self._keep(output)
        if stop_reason:
            times = started + self._offset, monotonic() + self._offset
            self._accept(
                Outcome(self._attempt.task, stop_reason.ending, *times, stop_reason.detail), b""
            )
        return answer

    def _accept(self, outcome: Outcome, output: bytes) -> None:
        if output:
            self._keep(output)
        if (detail := outcome.detail) and (detail.error or detail.note):
            error, note = (
                text and one_line(self._secrets.mask(text)) for text in (detail.error, detail.note)
            )
            outcome = outcome._replace(detail=detail._replace(error=error, note=note))
        self._outcomes.append(outcome)

    def _post_news(self) -> bool:
        """Post what the server lacks. Tell whether it is known to lack nothing."""
        total = self._capture.total if self._capture else 0
        if self._posted and not self._posted.done():
            return False
        if self._posted and not self._posted.exception():
            self._unannounced, self._outputs = False, []
            if total == self._posted_total:
                return True
        report = self._report(self._attempt.task) if self._unannounced else None
        outputs, attempt = self._outputs[:], self._attempt
        if self._capture:
            outputs.append((attempt.task, attempt.number, self._capture.output()))
        self._posted, self._posted_total = self._post(report, outputs), total
        return False

    def _keep(self, output: bytes) -> None:
        self._capture = self._capture or Capture(self._secrets)
        self._capture.add(output)

    def _end_output(self) -> None:
        if capture := self._capture:
            capture.add(b"", last=True)
            self._outputs.append((self._attempt.task, self._attempt.number, capture.output()))
            self._capture = None

    def _report(self, running: str | None) -> Report:
        return Report(self._job.run, self._job.token, self._worker, self._outcomes[:], running)


@dataclass
class SlotContext:
    """What a worker's slots have in common."""

    name: str
    link: WorkerLink
    clocks: Clocks
    fork_server: ForkServer
    deadlines: Deadlines
    secrets: Secrets
    processes_per_slot: int
    health: Health
    draining: threading.Event = field(default_factory=threading.Event)
    """Claim nothing more."""
    halting: threading.Event = field(default_factory=threading.Event)
    """Start nothing more, and do not wait for a server that is away."""

    def persist(self, call: Callable[..., T], *args: object) -> T | None:
        """Repeat a call until the server answers. The heartbeat tells of the outage."""
        while True:
            try:
                return call(*args)
            except ServerError:
                if self.halting.wait(self.clocks.reconnect):
                    return None


class Slot:
    def __init__(self, shared: SlotContext, index: int) -> None:
        self._context = shared
        self._index = index
        self._link = shared.link.slot(index)
        self._sender = ThreadPoolExecutor(1, f"sender-{index}")
        self.processes = SlotProcesses(
            shared.fork_server,
            index,
            shared.deadlines,
            shared.secrets,
            shared.clocks.stop_grace,
            shared.processes_per_slot,
        )
        self._monitored: tuple[str, JobMonitor] | None = None

    @property
    def token(self) -> str | None:
        return monitored[0] if (monitored := self._monitored) else None

    def serve(self) -> None:
        """Run jobs until the worker drains."""
        shared = self._context
        report: Report | None = None
        outputs: Outputs = ()
        while not shared.draining.is_set():
            try:
                claim = self._exchange(report, outputs)
            except ServerError:
                sleep(shared.clocks.reconnect)
            else:
                report, outputs = self._run(*claim) if claim else (None, ())
        if report:
            shared.persist(self._link.send, report, outputs)
        self.processes.retire_all()

    def serve_one(self, address: str) -> None:
        """Run the one job that a stock RQ worker has taken off its queue."""
        self._context.draining.set()
        self._context.deadlines.reset(self._index)
        if claim := self._context.persist(self._link.claim, address):
            news = self._run(*claim)
            self.processes.retire_all()
            self._context.persist(self._link.send, *news)

    def stop(self, token: str | None, ending: str, detail: Detail | None = None) -> None:
        """From any thread: stop the job with this token, if it still runs here."""
        if (monitored := self._monitored) and monitored[0] == token:
            monitored[1].stop(ending, detail)

    def kill(self) -> None:
        for process in [*self.processes.kept]:
            process.kill()

    def close(self) -> None:
        self._sender.shutdown()
        for process in self.processes.kept:
            process.close()

    def _exchange(self, report: Report | None, outputs: Outputs) -> Taken | None:
        health = self._context.health
        if not health.trouble and self._context.deadlines.reset(self._index):
            return self._link.exchange(report, outputs)
        # Claim nothing until the trouble has passed and the lease is surely alive.
        if report:
            self._link.send(report, outputs)
        sleep(self._context.clocks.reconnect)
        if health.trouble:
            health.check(thorough=False)
        return None

    def _run(self, job: JobPayload, raw: bytes) -> tuple[Report, Outputs]:
        shared = self._context
        clock_offset = shared.link.now() - monotonic()
        watch = JobMonitor(
            self.processes, job, shared.name, clock_offset, self._post, shared.secrets
        )
        self._monitored = job.token, watch
        if shared.halting.is_set() or shared.health.trouble:
            watch.stop(STOPPED)
        report, outputs = watch.run(raw)
        self._monitored = None
        ending = report.outcomes[-1].ending if report.outcomes else None
        if ending == NOT_STARTED:
            last = report.outcomes.pop()
            if shared.health.check(thorough=True):  # Otherwise it goes back, at no cost to it.
                report.outcomes.append(last._replace(ending=FAILED))
        elif ending == FAILED:
            shared.health.glance()
        return report, outputs

    def _post(self, report: Report | None, outputs: Outputs) -> Future[None]:
        return self._sender.submit(self._link.send, report, outputs)
