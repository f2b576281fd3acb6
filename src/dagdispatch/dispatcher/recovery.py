"""Finds out what is in flight after the server restarted, or a replica took its place.

It may have forgotten jobs that still run. So nothing is opened or claimed until the workers have
declared what they hold and what they lately reported, for at most one lease.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from math import inf
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.dispatcher.replay import Replay, Turns
from dagdispatch.engine.engine import Engine
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.state.commit import Commit
from dagdispatch.state.fleet import Fleet
from dagdispatch.state.leadership import Entry, Leadership
from dagdispatch.state.messages import Declared, DeclaredJob, Report

log = logging.getLogger("dagdispatch.dispatcher")

TICK_SECONDS: Final = 10.0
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
        self._tick_due_at = -inf
        self._declared: dict[str, DeclaredJob] = {}
        self._reports: defaultdict[str, list[Report]] = defaultdict(list)
        self._heard: set[str] = set()
        """The workers whose declarations are complete."""
        self._work: Turns | None = None
        self.is_reconciling = False
        self._strays: set[str] = set()
        """Jobs that hold a limit, could not be adopted, and must stop."""

    def hear(self, entries: Iterable[Entry]) -> None:
        for _, message in entries:
            if isinstance(message, Declared) and message.server_id == self._store.server_id:
                self._declared |= {each.job.token: each for each in message.jobs}
                if not message.more:
                    self._heard.add(message.worker)
            elif isinstance(message, Report):
                self._reports[message.token].append(message)
                if message.running is None:
                    self._strays.discard(message.token)

    def advance(self, fleet: Fleet, read_up_to: float, commit: Commit) -> bool:
        """True once it is over. Time counts up to `read_up_to`: this process may have slept."""
        engine = self._engine
        if self._work is None:
            waited = read_up_to - self._began
            if any(map(engine.is_busy, engine.runs())) or not self._all_heard(fleet, waited):
                return False
            if self._awaits_a_tick(fleet, waited):
                return False
            self._close_undeclared(commit)
            self._work, self.is_reconciling = (
                Replay(engine, self._store, self._reports).run([*self._declared.values()]),
                True,
            )
        if self.is_reconciling:
            for ended in islice(self._work, 1):
                if ended:
                    commit.amend_header(*ended)
                return False
            self._strays = {token for token in self._declared if self._is_a_stray(token)}
            if self._had_work:
                log.info(
                    "The server is new: %d workers have declared their jobs.", len(self._heard)
                )
            self._began, self.is_reconciling = self._clock(), False
            commit.stop_strays([*self._strays])
        if self._strays and read_up_to - self._began <= self._clocks.lease:
            return False
        # Accept the server last, so that a leader that takes over sooner recovers again.
        guarded = [token for token, each in self._declared.items() if each.guarded]
        commit.accept_server(self._store.server_id, [t for t in guarded if not engine.run_of(t)])
        return True

    def _is_a_stray(self, token: str) -> bool:
        declared = self._declared[token]
        goes_on = all(report.running for report in (*declared.reports, *self._reports[token]))
        return declared.guarded and goes_on and not self._engine.run_of(token)

    def _awaits_a_tick(self, fleet: Fleet, waited: float) -> bool:
        """A schedule submits a forgotten run again under the same id, and its work is then kept."""
        runs = set(self._engine.runs())
        lost = any(
            each.job.fence > self._stored_fence and each.job.run not in runs
            for each in self._declared.values()
        )
        if not lost or self._private or waited > self._clocks.lease + TICK_SECONDS:
            return False
        # Its submit may not have been read yet.
        now = self._clock()
        self._tick_due_at = now if self._store.a_tick_is_due(fleet.now) else self._tick_due_at
        return self._began + waited <= self._tick_due_at + self._clocks.reconnect

    def _all_heard(self, fleet: Fleet, waited: float) -> bool:
        if waited > self._clocks.lease:
            return True
        if not self._had_work:
            return all(w in self._heard or ends <= fleet.now for w, ends in fleet.leases.items())
        return (
            waited > STRANGER_BEATS * self._clocks.heartbeat
            and fleet.leases.keys() <= self._heard
            and not self._may_hide_a_holder()
        )

    def _may_hide_a_holder(self) -> bool:
        """Whether a limit may be held by a worker that is both forgotten and cut off.

        Nothing can be heard from such a worker, but after a lease it has killed those tasks.
        """
        if not (self._behind or self._private):
            declared = {token: each.job.fence for token, each in self._declared.items()}
            unclaimed = (
                job for job, worker, guarded in self._engine.jobs() if guarded and not worker
            )
            self._behind = (
                any(fence > self._stored_fence for fence in declared.values())
                or any(job.token not in declared for job in unclaimed)
                or self._store.is_behind()
            )
        return self._behind

    def _close_undeclared(self, commit: Commit) -> None:
        for job, holder, _ in self._engine.jobs():
            if job.demand.queue != EXTERNAL:
                commit.withdraw(job, "quiet")
                if job.token not in self._declared:
                    self._engine.returned(job.token, lost=holder not in (None, *self._heard))
