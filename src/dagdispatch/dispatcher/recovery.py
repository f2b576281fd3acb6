"""Takes stock after the server restarted, or a replica took its place.

It may have forgotten grants whose holders still run. So nothing is granted or claimed until the
workers have declared what they hold and what they lately reported, for at most one lease.
"""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Final

from dagdispatch.readiness.adoption import adopt
from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.run import Run
from dagdispatch.store.messages import Declared, Holding, Report

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

log = logging.getLogger("dagdispatch.dispatcher")

STRANGER_BEATS: Final = 2.5
"""Time for workers that the server has forgotten altogether to make themselves known."""


class Recovery:
    def __init__(self, term: Term, accepted: str | None, *, saw_change: bool) -> None:
        self._term = term
        self.finished = accepted == term.store.server_id
        term.engine.admitting = self.finished
        self._began = time.monotonic()
        self._had_work = saw_change or bool(term.engine.jobs)
        self._declared: dict[str, list[Holding]] = {}
        self._reports: defaultdict[str, list[Report]] = defaultdict(list)
        self._strays: set[str] | None = None
        """Once stock is taken: jobs that hold a limit, could not be adopted, and must stop."""

    def hear(self, declared: Declared) -> None:
        if not self.finished and declared.server_id == self._term.store.server_id:
            self._declared.setdefault(declared.worker, []).extend(declared.jobs)

    def overhear(self, report: Report) -> None:
        self._reports[report.token].append(report)
        if self._strays and report.running is None:
            self._strays.discard(report.token)

    def advance(self) -> None:
        term = self._term
        if self._strays is None:
            if not self._all_heard() or any(run.busy for run in term.engine.runs.values()):
                return
            self._strays = self._take_stock()
            self._began = time.monotonic()
            term.commit.accept_server(term.store.server_id)
        if not self._strays or time.monotonic() - self._began > term.clocks.lease:
            self.finished = term.engine.admitting = True
            self._declared.clear()
            self._reports.clear()

    def _all_heard(self) -> bool:
        fleet, clocks = self._term.fleet, self._term.clocks
        waited = time.monotonic() - self._began
        if self._had_work and waited < STRANGER_BEATS * clocks.heartbeat:
            return False
        return waited > clocks.lease or all(
            worker in self._declared or not (self._had_work or ends > fleet.now)
            for worker, ends in fleet.leases.items()
        )

    def _take_stock(self) -> set[str]:
        term, engine = self._term, self._term.engine
        held = {job.token: (job, worker) for worker, jobs in self._declared.items() for job in jobs}
        for token, job in tuple(engine.jobs.items()):
            if job.ticket.demand.queue != EXTERNAL:
                term.calls.append(term.store.withdraw(job.ticket, "quiet"))
                if token not in held:
                    engine.returned(token, lost=job.worker not in (None, *self._declared))
        strays, touched = set(), dict[Run, None]()
        for holding, worker in sorted(held.values(), key=lambda pair: pair[0].fence):
            reports = holding.reports + self._reports[holding.token]
            over = any(report.running is None for report in reports)
            run = engine.runs.get(holding.run)
            if holding.token in engine.jobs:
                engine.claimed(holding.token, worker, engine.now)
            elif run and adopt(run, holding.token, holding.fence, worker, _begun(holding, reports)):
                touched[run] = None
            elif holding.guarded and not over:
                strays.add(holding.token)
            for report in reports:
                engine.report(report.token, worker, report.outcomes, report.running)
        for run in touched:
            if run.id in engine.runs:
                term.chores.start(run, run.survey())
        if self._had_work:
            log.info("The server is new: %d workers have declared their jobs.", len(self._declared))
        return strays


def _begun(holding: Holding, reports: list[Report]) -> dict[str, int]:
    """The attempts of a job, without those that its worker handed back."""
    if not reports:
        return holding.attempts
    begun = {outcome.task for report in reports for outcome in report.outcomes}
    begun.update(report.running for report in reports if report.running)
    return {task: attempt for task, attempt in holding.attempts.items() if task in begun}
