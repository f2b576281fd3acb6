"""Following one job through a slot's processes, and gathering what is to be reported."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from itertools import count
from math import inf
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from dagdispatch.errors import DagDispatchError, StorageError
from dagdispatch.model.offers import MEMORY
from dagdispatch.model.states import FAILED, SUCCESS, Detail, Outcome
from dagdispatch.state.codec import decode_task, encode
from dagdispatch.state.logs import Output
from dagdispatch.state.messages import Attempt, JobPayload, Report
from dagdispatch.state.reports import Outputs
from dagdispatch.worker import wire
from dagdispatch.worker.capture import Capture
from dagdispatch.worker.depot import OutOfReachError
from dagdispatch.worker.endings import NOT_STARTED, NotStartedError, one_line, remark
from dagdispatch.worker.files import JobFiles
from dagdispatch.worker.holdings import Holdings
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.processes import SlotProcess, SlotProcesses, StopReason
from dagdispatch.worker.reuse import Reuse

_FIRST_SAMPLE = 0.2
_QUIET_WAITS = 100
PATIENCE = 0.05
"""How long a quick job may keep its finished and unstarted tasks to itself, unless it
is expected to take longer."""
OUTPUT_PERIOD = 0.5


class Outlet(Protocol):
    """Where a job's news and output go."""

    def post(self, report: Report | None, outputs: Callable[[], Outputs]) -> Future[None]:
        """Sends in the background, so that a server that hangs delays no timeout and no write."""

    def capture(self, run: str) -> Capture: ...
    def store(self, run: str, capture: Capture, *, last: bool) -> None:
        """Give storage what it lacks of an output, as far as that can be done."""


class _StopError(Exception):
    """The job was told to stop while the slot was busy with its files."""


class JobMonitor:
    """All output and errors pass through here on their way out, and are masked."""

    def __init__(
        self,
        processes: SlotProcesses,
        job: JobPayload,
        worker: str,
        clock_offset: float,
        outlet: Outlet,
        secrets: Secrets,
        grace: float = 0.0,
    ) -> None:
        """An attempt that is stopped gets `grace` seconds for its files to be stored."""
        self._grace = grace
        self._processes = processes
        self._job = job
        self._worker = worker
        self._offset = clock_offset
        self._outlet = outlet
        self._secrets = secrets
        self._announce_at = monotonic() + max(PATIENCE, 2 * job.seconds)
        self._outcomes: list[Outcome] = []
        self._outputs: list[tuple[str, int, Output]] = []
        self._attempt = job.attempts[0]
        self._capture: Capture | None = None
        self._unannounced = job.quick
        self._posted: Future[None] | None = None
        self._posted_total = 0
        self._process: SlotProcess | None = None
        self._stopped: StopReason | None = None
        self._has_run = False
        self._samples_memory = False
        self._peak = 0
        self._reads: wire.Reads | None = None
        self._post_at = self._announce_at
        self._lock = threading.Lock()

    def stop(self, ending: str, detail: Detail | None = None) -> None:
        """Stop the job, with this as the running attempt's ending. Any thread may call it."""
        with self._lock:
            self._stopped = self._stopped or StopReason(ending, detail, monotonic())
            if self._process:
                self._process.stop(ending, detail)

    def run_placed(
        self, raw: bytes, files: JobFiles | None, holdings: Holdings
    ) -> tuple[Report, Outputs]:
        """Like `run`, for a job with `requests`. It first waits until those are free here."""
        requests, waits = decode_task(self._attempt.row).requests, count()

        def waiting() -> None:
            if next(waits) == _QUIET_WAITS:
                self.say("waiting for another attempt on this machine to give up what it requests")
            self.meanwhile()

        self._samples_memory = MEMORY in requests
        with suppress(_StopError), holdings.held(requests, self._job.devices or {}, waiting):
            return self.run(raw, files)
        self._end_output()
        return self._report(None), self._outputs

    def run(self, raw: bytes, files: JobFiles | None = None) -> tuple[Report, Outputs]:
        """Have the job run, whose stored form is `raw`, and report on it."""
        job = self._job
        if b"${{" in raw:
            for attempt in job.attempts:
                self._secrets.learn(attempt)
        if files:
            reuse = Reuse(files, job) if job.upstream else None
            while self._run_with(files, reuse) and monotonic() < self._announce_at:
                self._end_output()
        else:
            self._run_in_turn(len(job.attempts), self._encoded, raw)
        self._end_output()
        return self._report(None), self._outputs

    def meanwhile(self) -> None:
        """Call often during long work for an attempt. It posts news, and raises if told to stop."""
        now = monotonic()
        if self._stopped and now >= self._stopped.at + self._grace * self._has_run:
            raise _StopError
        if now >= self._post_at:
            self._post_at = now + OUTPUT_PERIOD
            if self._unannounced or self._capture:
                self._post_news()

    def say(self, text: str) -> None:
        self._keep(remark(text))

    def _encoded(self, attempts: list[Attempt]) -> bytes:
        return encode(replace(self._job, attempts=attempts))

    def _run_with(self, files: JobFiles, reuse: Reuse | None) -> bool:
        """Run the next attempts that see the same files. Tell whether more can follow."""
        outcomes, attempts = self._outcomes, self._job.attempts
        done, began, last = len(outcomes), monotonic() + self._offset, None
        self._attempt, self._has_run, self._reads = attempts[done], False, None
        try:
            if reuse and not self._take_hits(reuse):
                return False
            done = len(outcomes)
            if reuse:
                reuse.begin(attempts[done])
            end = done + files.begin(attempts[done:])
            self._run_in_turn(end, files.payload)
            if len(outcomes) == done:
                return False
            last, self._has_run = outcomes.pop(), True
            self._attempt = attempts[len(outcomes)]
            last = files.end(last)
            if reuse:
                with suppress(_StopError):
                    last = self._masked(reuse.end(last, self._reads, self._end_output()))
            outcomes.append(last)
            wrote = last.detail and last.detail.changes
            return last.ending == SUCCESS and not wrote and len(outcomes) == end < len(attempts)
        except _StopError:
            assert self._stopped
            ending, detail = self._stopped[:2] if last else (None, None)
        except OutOfReachError:
            ending, detail = None, None
        except NotStartedError as error:
            ending, detail = NOT_STARTED, Detail(error=str(error))
        except DagDispatchError as error:
            unkept = "its files could not be stored. " * bool(
                last and isinstance(error, StorageError)
            )
            ending, detail = FAILED, Detail(error=f"{unkept}{error}")
            if last and last.ending != SUCCESS:  # How it failed matters more.
                self.say(f"{unkept}{error}")
                ending, detail = last.ending, last.detail
        except Exception as error:  # A job that ended its worker would go on to end all others.
            self.say(traceback.format_exc())
            ending, detail = FAILED, Detail(error=f"its worker met a fault of its own: {error!r}")
        finally:
            files.rest()
        if ending:
            times = (last.started, last.ended) if last else (began, monotonic() + self._offset)
            self._accept(Outcome(attempts[len(outcomes)].task, ending, *times, detail), b"")
        return False

    def _take_hits(self, reuse: Reuse) -> bool:
        """Take the leading cache hits. Tell whether an attempt is left, and there is time to run
        it."""
        outcomes, attempts, began = self._outcomes, self._job.attempts, monotonic()
        with closing(reuse.hits(attempts[len(outcomes) :])) as hits:
            for detail, log in hits:
                attempt, now = self._attempt, monotonic()
                times = began + self._offset, now + self._offset
                self._end_output()
                outcomes.append(Outcome(attempt.task, SUCCESS, *times, detail))
                if log:
                    self._outputs.append((attempt.task, attempt.number, log))
                if len(outcomes) == len(attempts) or now >= self._announce_at:
                    return False
                self._attempt, began = attempts[len(outcomes)], now
        return True

    def _run_in_turn(
        self, end: int, payload: Callable[[list[Attempt]], bytes], raw: bytes | None = None
    ) -> None:
        """Try one process after another until one has run the attempts up to `end`.

        `raw` is the whole job, already encoded, which saves a call of `payload`.
        """
        processes, passed_by = self._processes, list[SlotProcess]()
        while True:
            process, done = processes.first(but=passed_by), len(self._outcomes)
            # Once the running task may have been announced, the dispatcher takes the others back.
            early = raw or monotonic() < self._announce_at
            attempts = self._job.attempts[done : end if early else done + 1]
            encoded, raw = raw or payload(attempts), None
            if len(attempts) > 1 and self._posted:
                encoded = payload(attempts := attempts[:1])
            answer = self._send(process, attempts, encoded)
            processes.settle(process, answer)
            if answer not in (wire.READY, wire.PASSED, wire.STALE):
                return
            if len(self._outcomes) > done:
                passed_by.clear()
            if answer == wire.PASSED:
                passed_by.append(process)

    def _send(self, process: SlotProcess, attempts: list[Attempt], raw: bytes) -> bytes | None:
        """Give a process these attempts. Return its last answer, or None if it ended without
        one."""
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
            for self._attempt, (outcome, output, _) in zip(attempts, finished, strict=False):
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
        answer, sample_at = None, started + _FIRST_SAMPLE if self._samples_memory else inf
        while True:
            output, heard = process.listen(min(stop_at, post_at, sample_at) - monotonic())
            answer = answer if heard is None else heard
            if output:
                self._keep(output)
                post_at = min(post_at, monotonic() + OUTPUT_PERIOD)
            if process.gone or (answer is not None and not process.stop_reason):
                return answer
            now = monotonic()
            if now >= sample_at:  # The kernel keeps the peak of each process, but not of their sum.
                self._peak = max(self._peak, process.memory())
                sample_at = now + max(
                    _FIRST_SAMPLE, min(now - started, 1), 50 * (monotonic() - now)
                )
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
        for outcome, output, self._reads in wire.decode_records(answer) if answer else ():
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
        if (detail := outcome.detail) and self._peak:
            peak, seconds = detail.usage or (0, None)
            outcome = outcome._replace(
                detail=detail._replace(usage=(max(peak, self._peak), seconds))
            )
        self._outcomes.append(self._masked(outcome))

    def _masked(self, outcome: Outcome) -> Outcome:
        if (detail := outcome.detail) and (detail.error or detail.note):
            error, note = (
                text and one_line(self._secrets.mask(text)) for text in (detail.error, detail.note)
            )
            outcome = outcome._replace(detail=detail._replace(error=error, note=note))
        return outcome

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
        outputs, attempt, capture = self._outputs[:], self._attempt, self._capture
        snapshot = capture and capture.snapshot()

        def with_current() -> Outputs:
            if not (capture and snapshot):
                return outputs
            self._outlet.store(self._job.run, capture, last=False)
            return [*outputs, (attempt.task, attempt.number, snapshot())]

        self._posted, self._posted_total = self._outlet.post(report, with_current), total
        return False

    def _keep(self, output: bytes) -> None:
        self._capture = self._capture or self._outlet.capture(self._job.run)
        self._capture.add(output)

    def _end_output(self) -> Output | None:
        if self._posted:
            wait([self._posted])
        if capture := self._capture:
            capture.add(b"", last=True)
            snapshot = capture.snapshot()
            self._outlet.store(self._job.run, capture, last=True)
            self._outputs.append((self._attempt.task, self._attempt.number, snapshot()))
            self._capture = None
            return self._outputs[-1][2]
        return None

    def _report(self, running: str | None) -> Report:
        return Report(self._job.run, self._job.token, self._worker, self._outcomes[:], running)
