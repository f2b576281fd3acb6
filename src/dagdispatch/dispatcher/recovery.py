"""Finds out what is in flight after the server restarted, or a replica took its place.

It may have forgotten jobs that still run. So nothing is opened or claimed until the workers have
declared what they hold and what they lately reported, for at most one lease.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.engine.engine import Engine
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.state.commit import Commit
from dagdispatch.state.fleet import Fleet
from dagdispatch.state.leadership import Entry, Leadership
from dagdispatch.state.messages import Declared, DeclaredJob, Report

log = logging.getLogger("dagdispatch.dispatcher")

STRANGER_BEATS: Final = 2.5
"""Time for workers that the server has forgotten altogether to make themselves known."""


class Recovery:
    def __init__(
        self,
        engine: Engine,
        store: Leadership,
        clocks: Clocks,
        clock: Callable[[], float],
        *,
        doubted: bool,
        private: bool,
    ) -> None:
        """`doubted`: there may have been jobs, even if the server lists none."""
        self._engine = engine
        self._store = store
        self._clocks = clocks
        self._clock = clock
        self._private = private
        engine.admitting = False
        self._began = clock()
        self._had_work = doubted or bool(engine.job_count)
        self._stored_fence = engine.fence
        self._behind = False
        self._declared: dict[str, list[DeclaredJob]] = {}
        self._reports: defaultdict[str, list[Report]] = defaultdict(list)
        self._strays: set[str] | None = None
        """After reconciling: jobs that hold a limit, could not be adopted, and must stop."""

    def hear(self, entries: Iterable[Entry]) -> None:
        for _, message in entries:
            if isinstance(message, Declared) and message.server_id == self._store.server_id:
                self._declared.setdefault(message.worker, []).extend(message.jobs)
            elif isinstance(message, Report):
                self._reports[message.token].append(message)
                if self._strays and message.running is None:
                    self._strays.discard(message.token)

    def advance(self, fleet: Fleet, read_up_to: float, commit: Commit) -> bool:
        """True once it is over. Time counts up to `read_up_to`: this process may have slept."""
        engine = self._engine
        if self._strays is None:
            if any(map(engine.is_busy, engine.runs())):
                return False
            if not self._all_heard(fleet, read_up_to - self._began):
                return False
            self._strays = self._reconcile(commit)
            self._began = self._clock()
            commit.stop_strays([*self._strays])
        if self._strays and read_up_to - self._began <= self._clocks.lease:
            return False
        # Accept the server last, so that a leader that takes over sooner recovers again.
        declared = [job.token for jobs in self._declared.values() for job in jobs if job.guarded]
        commit.accept_server(self._store.server_id, [t for t in declared if not engine.run_of(t)])
        engine.admitting = True
        return True

    def _all_heard(self, fleet: Fleet, waited: float) -> bool:
        if waited > self._clocks.lease:
            return True
        if not self._had_work:
            return all(w in self._declared or ends <= fleet.now for w, ends in fleet.leases.items())
        return (
            waited > STRANGER_BEATS * self._clocks.heartbeat
            and fleet.leases.keys() <= self._declared.keys()
            and not self._may_hide_a_holder()
        )

    def _may_hide_a_holder(self) -> bool:
        """Whether a limit may be held by a worker that is both forgotten and cut off.

        Nothing can be heard from such a worker, but after a lease it has killed those tasks.
        """
        if not (self._behind or self._private):
            declared = {job.token: job.fence for jobs in self._declared.values() for job in jobs}
            unclaimed = (
                job for job, worker, guarded in self._engine.jobs() if guarded and not worker
            )
            self._behind = (
                any(fence > self._stored_fence for fence in declared.values())
                or any(job.token not in declared for job in unclaimed)
                or self._store.is_behind()
            )
        return self._behind

    def _reconcile(self, commit: Commit) -> set[str]:
        """Make the engine's jobs those that the workers have declared. Give the strays."""
        engine = self._engine
        held = {job.token: (job, worker) for worker, jobs in self._declared.items() for job in jobs}
        for job, holder, _ in engine.jobs():
            if job.demand.queue != EXTERNAL:
                commit.withdraw(job, "quiet")
                if job.token not in held:
                    engine.returned(job.token, lost=holder not in (None, *self._declared))
        strays, touched = set(), dict[str, None]()
        for declared, worker in sorted(held.values(), key=lambda pair: pair[0].fence):
            token, reports = declared.token, declared.reports + self._reports[declared.token]
            if engine.run_of(token):
                engine.claimed(token, worker, engine.now, for_sure=True)
            # An older job was not forgotten: it was closed, or turned down the last time.
            elif declared.fence > self._stored_fence and engine.adopt(
                declared.run, token, declared.fence, worker, _begun(declared, reports)
            ):
                touched[declared.run] = None
            elif declared.guarded and all(report.running for report in reports):
                strays.add(token)
            for report in reports:
                engine.report(token, worker, report.outcomes, report.running)
        for run in touched:
            engine.survey(run)
        if self._had_work:
            log.info("The server is new: %d workers have declared their jobs.", len(self._declared))
        return strays


def _begun(declared: DeclaredJob, reports: list[Report]) -> dict[str, int]:
    """The attempts of a job, without those that its worker handed back."""
    if not reports:
        return declared.attempts
    begun = {outcome.task for report in reports for outcome in report.outcomes}
    begun.update(report.running for report in reports if report.running)
    return {task: attempt for task, attempt in declared.attempts.items() if task in begun}
