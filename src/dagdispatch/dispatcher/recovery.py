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
        # A shared server's word that nothing was in flight is just what may be out of date.
        doubted = accepted is not None and not term.dispatcher.private
        self._had_work = saw_change or doubted or bool(term.engine.jobs)
        self._stored_fence = term.engine.fence
        self._behind = False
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
            if any(run.busy for run in term.engine.runs.values()) or not self._all_heard():
                return
            self._strays = self._take_stock()
            self._began = time.monotonic()
            term.commit.stop_strays([*self._strays])
        if not self._strays or self._waited > term.clocks.lease:
            # Only now, so that a leader that takes over before this takes stock again.
            declared = {
                job.token for jobs in self._declared.values() for job in jobs if job.guarded
            }
            term.commit.accept_server(term.store.server_id, [*(declared - term.engine.jobs.keys())])
            self.finished = term.engine.admitting = True
            self._declared.clear()
            self._reports.clear()

    @property
    def _waited(self) -> float:
        """Time counts only once its messages have been read: this process may have been frozen."""
        return max(self._term.inbox.read_up_to - self._began, 0)

    def _all_heard(self) -> bool:
        fleet, clocks, waited = self._term.fleet, self._term.clocks, self._waited
        if waited > clocks.lease:
            return True
        if not self._had_work:
            return all(w in self._declared or ends <= fleet.now for w, ends in fleet.leases.items())
        return (
            waited > STRANGER_BEATS * clocks.heartbeat
            and fleet.leases.keys() <= self._declared.keys()
            and not self._may_hide_a_holder()
        )

    def _may_hide_a_holder(self) -> bool:
        """Whether a limit may be held by a worker that is both forgotten and cut off.

        Nothing can be heard from such a worker, but after a lease it has killed those tasks.
        """
        term = self._term
        if self._behind or term.dispatcher.private:
            return self._behind
        declared = {job.token: job.fence for jobs in self._declared.values() for job in jobs}
        self._behind = (
            any(fence > self._stored_fence for fence in declared.values())
            or any(
                job.grant.guarded and not job.worker and token not in declared
                for token, job in term.engine.jobs.items()
            )
            or term.store.is_behind()
        )
        return self._behind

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
                engine.jobs[holding.token].worker = worker  # A quick job's claim does not say so.
            elif (
                run
                # An older job was not forgotten: it was closed, or turned down the last time.
                and holding.fence > self._stored_fence
                and adopt(run, holding.token, holding.fence, worker, _begun(holding, reports))
            ):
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
