"""Takes the engine through the jobs that workers have declared, as they once happened."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf

from dagdispatch.clocks import SKEW
from dagdispatch.engine.engine import Engine
from dagdispatch.model.records import ForgottenJob, Header
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.messages import DeclaredJob, Report

Turns = Iterator[tuple[str, Header] | None]
"""Each yield asks for a commit, perhaps with a new header for a run that has ended."""


class Replay:
    """Jobs begin in the order of their fences. A report is applied only when a later job needs it,
    or at the end: applied too soon, it could change that job's inputs, or stop its run."""

    def __init__(
        self, engine: Engine, store: Leadership, heard: Mapping[str, Sequence[Report]]
    ) -> None:
        """`heard` has the reports that come through the inbox, by token."""
        self._engine = engine
        self._store = store
        self._heard = heard
        self._stored_fence = engine.fence
        self._reports: list[tuple[float, int, Report]] = []
        self._order = count()

    def run(self, declared_jobs: Iterable[DeclaredJob]) -> Turns:
        engine, touched = self._engine, dict[str, None]()
        for declared in sorted(declared_jobs, key=lambda each: each.job.fence):
            job = declared.job
            yield from self._settle(job.run)
            if engine.run_of(job.token):
                engine.claimed(job.token, job.worker, job.started, for_sure=True)
            # An older job was not forgotten: it was closed, or turned down the last time.
            elif job.fence > self._stored_fence:
                touched[job.run] = None
                yield from self._adopt(declared)
            for report in self._reports_of(declared):
                ended = report.outcomes[-1].ended if report.outcomes else job.started
                heappush(self._reports, (ended, next(self._order), report))
        while (yield from self._apply_next(inf)):
            pass
        for run in touched:
            yield from self._settle(run)
            engine.survey(run)

    def _reports_of(self, declared: DeclaredJob) -> list[Report]:
        """More may be heard at each yield."""
        return [*declared.reports, *self._heard.get(declared.job.token, ())]

    def _adopt(self, declared: DeclaredJob) -> Turns:
        engine, job = self._engine, declared.job
        while not engine.adopt(begun := _begun(job, self._reports_of(declared))):
            if not (yield from self._apply_next(job.issued + SKEW)):
                if job.once:
                    yield from self._forbid(begun)
                break
            yield from self._settle(job.run)
        engine.count_start(job)

    def _forbid(self, job: ForgottenJob) -> Turns:
        begun = {task: number for task, (number, _) in job.attempts.items()}
        yield None  # If its run has just ended, that is stored now.
        yield from self._settle(job.run)
        if self._engine.header(job.run):
            self._engine.forbid(job.run, begun)
        else:
            for ended in self._store.summaries([job.run]):
                yield job.run, ended.header._replace(forgotten=ended.header.forgotten | begun)

    def _apply_next(self, until: float) -> Generator[None, None, bool]:
        """False if no report is left that is so old."""
        if not self._reports or self._reports[0][0] > until:
            return False
        report = heappop(self._reports)[2]
        yield from self._settle(report.run)
        self._engine.report(report.token, report.worker, report.outcomes, report.running)
        return True

    def _settle(self, run: str) -> Iterator[None]:
        """A `when` or a fan-out is decided only from results that have been committed."""
        while not self._engine.is_settled(run):
            yield


def _begun(job: ForgottenJob, reports: list[Report]) -> ForgottenJob:
    """The job without the attempts that its worker handed back."""
    if not reports:
        return job
    begun = {outcome.task for report in reports for outcome in report.outcomes}
    begun.update(report.running for report in reports if report.running)
    return job._replace(attempts={t: each for t, each in job.attempts.items() if t in begun})
