"""Following one job in a slot's process: its batch, its timeout, its output and its end."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from math import inf
from time import monotonic

from dagdispatch.readiness.states import FAILED, Detail, Outcome
from dagdispatch.store.link import Outputs
from dagdispatch.store.messages import Assignment, Report
from dagdispatch.worker.capture import Capture
from dagdispatch.worker.process import SlotProcess
from dagdispatch.worker.wire import StepRecord

PATIENCE = 0.05
"""How long a quick job may keep its finished and unstarted tasks to itself."""
OUTPUT_PERIOD = 0.5

Post = Callable[[Report | None, Outputs], Future[None]]
"""Sends in the background, so that a server that hangs delays neither a timeout nor a write."""


class Watch:
    def __init__(
        self, process: SlotProcess, job: Assignment, worker: str, clock_offset: float, post: Post
    ) -> None:
        self._process = process
        self._job = job
        self._worker = worker
        self._offset = clock_offset
        self._post = post
        self._began = monotonic()
        finished = process.close_batch(PATIENCE) if len(job.steps) > 1 else []
        self._outcomes = [outcome for outcome, _ in finished]
        self._outputs = [
            (step.task, step.attempt, Capture(output).output())
            for step, (_, output) in zip(job.steps, finished, strict=False)
            if output
        ]
        self._step = job.steps[len(finished)]
        self._started = self._outcomes[-1].ended - clock_offset if finished else self._began
        self._capture: Capture | None = None
        self._unannounced = job.quick
        self._posted: Future[None] | None = None
        self._posted_total = 0

    def finish(self) -> tuple[Report, Outputs]:
        """Wait for the job's last step, and give the final report."""
        last = self._follow()
        verdict = self._process.verdict
        for outcome, output in last or ():
            self._keep(output)
            # A task that returns because it was told to stop has not done its work.
            if not verdict or outcome.ended <= verdict.at + self._offset:
                self._outcomes.append(outcome)
                verdict = None
        if verdict and last != []:
            started, ended = self._started + self._offset, monotonic() + self._offset
            ending, detail, _ = verdict
            self._outcomes.append(Outcome(self._step.task, ending, started, ended, detail))
        if self._posted:
            wait([self._posted])
        return self._report(None), self._all_outputs()

    def _follow(self) -> list[StepRecord] | None:
        process, timeout = self._process, self._step.timeout
        stop_at = self._started + timeout if timeout else inf
        post_at = self._began + PATIENCE if self._unannounced else inf
        last = None
        while True:
            output, heard = process.listen(min(stop_at, post_at) - monotonic())
            last = last if heard is None else heard
            if output:
                self._keep(output)
                post_at = min(post_at, monotonic() + OUTPUT_PERIOD)
            if process.gone or (last is not None and not process.verdict):
                return last
            now = monotonic()
            if now >= stop_at:
                process.stop(FAILED, Detail(error=f"timed out after {timeout:g}s"))
                stop_at = inf
            if now >= post_at:
                post_at = inf if self._post_news() else now + OUTPUT_PERIOD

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
        self._posted, self._posted_total = self._post(report, self._all_outputs()), total
        return False

    def _keep(self, output: bytes) -> None:
        if output:
            self._capture = self._capture or Capture()
            self._capture.add(output)

    def _report(self, running: str | None) -> Report:
        return Report(self._job.run, self._job.token, self._worker, self._outcomes[:], running)

    def _all_outputs(self) -> Outputs:
        if not self._capture:
            return self._outputs
        return [*self._outputs, (self._step.task, self._step.attempt, self._capture.output())]
