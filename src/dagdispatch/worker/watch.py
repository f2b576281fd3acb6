"""Following one job through a slot's processes: its batch, its timeout, its output and its end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from math import inf
from time import monotonic

from msgspec.structs import replace

from dagdispatch.readiness.states import FAILED, Detail, Outcome
from dagdispatch.store.link import Outputs
from dagdispatch.store.logs import Output
from dagdispatch.store.messages import Assignment, Report, Step, encode
from dagdispatch.worker import wire
from dagdispatch.worker.capture import Capture
from dagdispatch.worker.endings import one_line
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.process import SlotProcess, SlotProcesses

PATIENCE = 0.05
"""How long a quick job may keep its finished and unstarted tasks to itself."""
OUTPUT_PERIOD = 0.5

Post = Callable[[Report | None, Outputs], Future[None]]
"""Sends in the background, so that a server that hangs delays neither a timeout nor a write."""


class Watch:
    """All output and errors pass through here on their way out, and are masked."""

    def __init__(
        self,
        processes: SlotProcesses,
        job: Assignment,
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
        self._step = job.steps[0]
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
            for step in job.steps:
                self._secrets.learn(step)
        steps, passed_by = job.steps, list[SlotProcess]()
        while True:
            process = processes.first(but=passed_by)
            done = len(self._outcomes)
            answer = self._offer(process, steps, raw)
            processes.settle(process, answer)
            if answer not in (wire.READY, wire.PASSED, wire.STALE):
                break
            if len(self._outcomes) > done:
                passed_by.clear()
            if answer == wire.PASSED:
                passed_by.append(process)
            # Once the running task may have been announced, those behind it are no longer ours.
            done = len(self._outcomes)
            steps = job.steps[done : None if monotonic() < self._announce_at else done + 1]
            raw = encode(replace(job, steps=steps))
        if self._posted:
            wait([self._posted])
        self._end_output()
        return self._report(None), self._outputs

    def _offer(self, process: SlotProcess, steps: list[Step], raw: bytes) -> bytes | None:
        """The process's last word on these steps, or None if it ended without one."""
        with self._lock:
            if self._stopped:
                return wire.NOT_STARTED
            self._process = process
        started = monotonic()
        try:
            process.begin(raw, len(steps), self._offset)
        except BrokenPipeError:  # It died while idle, which is not this job's fault.
            answer: bytes | None = wire.STALE if process.prepared else wire.NOT_STARTED
        else:
            finished = process.close_batch(self._announce_at - started) if len(steps) > 1 else []
            for self._step, (outcome, output) in zip(steps, finished, strict=False):
                if output or outcome.detail or self._capture:
                    self._accept(outcome, output)
                    self._end_output()
                else:
                    self._outcomes.append(outcome)
            if finished:
                started = self._outcomes[-1].ended - self._offset
            self._step = steps[len(finished)]
            answer = self._conclude(process, self._follow(process, started), started)
        with self._lock:
            self._process = None
        return answer

    def _follow(self, process: SlotProcess, started: float) -> bytes | None:
        timeout = self._step.timeout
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
            if process.gone or (answer is not None and not process.verdict):
                return answer
            now = monotonic()
            if now >= stop_at:
                process.stop(FAILED, Detail(error=f"timed out after {timeout:g}s"))
                stop_at = inf
            if now >= post_at:
                post_at = inf if self._post_news() else now + OUTPUT_PERIOD

    def _conclude(self, process: SlotProcess, answer: bytes | None, started: float) -> bytes | None:
        verdict = process.verdict
        if answer in wire.NOT_RUN:
            return answer
        for outcome, output in wire.decode_records(answer) if answer else ():
            # A task that returns because it was told to stop has not done its work.
            if not verdict or outcome.ended <= verdict.at + self._offset:
                self._accept(outcome, output)
                return answer
            self._keep(output)
        if verdict:
            times = started + self._offset, monotonic() + self._offset
            self._accept(Outcome(self._step.task, verdict.ending, *times, verdict.detail), b"")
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
        report = self._report(self._step.task) if self._unannounced else None
        outputs, step = self._outputs[:], self._step
        if self._capture:
            outputs.append((step.task, step.attempt, self._capture.output()))
        self._posted, self._posted_total = self._post(report, outputs), total
        return False

    def _keep(self, output: bytes) -> None:
        self._capture = self._capture or Capture(self._secrets)
        self._capture.add(output)

    def _end_output(self) -> None:
        if capture := self._capture:
            capture.add(b"", last=True)
            self._outputs.append((self._step.task, self._step.attempt, capture.output()))
            self._capture = None

    def _report(self, running: str | None) -> Report:
        return Report(self._job.run, self._job.token, self._worker, self._outcomes[:], running)
