"""One dispatcher's time as leader: take in the inbox, step the engine, commit, and again.

All that it holds in memory is rebuilt from Redis, so on any doubt it simply ends.
"""

import gc
import time
from collections.abc import Callable, Sequence
from random import Random
from typing import Final

from dagdispatch.clocks import Clocks, refine_offset
from dagdispatch.dispatcher import upkeep
from dagdispatch.dispatcher.endings import note_ending
from dagdispatch.dispatcher.inbox import Inbox
from dagdispatch.dispatcher.loading import LoadedRuns
from dagdispatch.dispatcher.memory import MemoryGuard
from dagdispatch.dispatcher.publishing import Digests, Totals
from dagdispatch.dispatcher.recovery import Recovery
from dagdispatch.engine.engine import Engine
from dagdispatch.state.channel import Call
from dagdispatch.state.commit import Commit
from dagdispatch.state.leadership import INBOX_BATCH, Entry, Handover, Leadership

SLICE: Final = 0.01
"""Seconds of long work between two commits."""
_SLEW: Final = 0.1


class Leader:
    """Call `decide` and `send` in turn."""

    def __init__(
        self,
        store: Leadership,
        handover: Handover,
        clocks: Clocks,
        *,
        retention: float,
        private: bool = False,
        saw_change: bool = False,
        duties: Sequence[Callable[[float], None]] = (),
        clock: Callable[[], float] = time.monotonic,
        random: Random | None = None,
    ) -> None:
        """`saw_change`: this process knew another server. Each upkeep calls the `duties`."""
        self._store = store
        self._clocks = clocks
        self._retention = retention
        self._duties = duties
        self._clock = clock
        self._began = clock()
        self._first_cursor = handover.cursor
        self._fleet = store.fleet()
        self._clock_offset = self._server_offset = self._fleet.now - clock()
        self.engine = engine = Engine(random or Random(), self._fleet.now, handover.fence)
        self._runs = LoadedRuns(engine, store, private=private)
        self._damaged_jobs = self._runs.rebuild(handover.active)
        self._memory = MemoryGuard(engine, store)
        self._hidden: set[str] = set()
        self._inbox = Inbox(engine, self._runs, handover.cursor)
        self._capacity = upkeep.Capacity()
        self._holds = upkeep.Holds()
        self._expiry = upkeep.Expiry(store, retention)
        self._leases = upkeep.Leases(clocks, self._fleet.now, clock())
        self._digests = Digests(engine, clock)
        self._totals = Totals()
        self._recovery: Recovery | None = None
        if handover.server_id != store.server_id:
            # A shared server that lists no job in flight may have forgotten some.
            doubted = saw_change or (handover.server_id is not None and not private)
            self._recovery = Recovery(
                engine, store, clocks, clock, doubted=doubted, private=private
            )
        self._next_upkeep = 0.0
        self._read_up_to = 0.0
        """Every message from before this time on our clock has been read."""
        self._entries: list[Entry] = []
        self._froze = self._order_moved = False
        self.unsent: list[Call] = []

    @property
    def recovered(self) -> bool:
        return self._recovery is None

    def decide(self, *, last: bool = False) -> None:
        """Take in what `send` has read, and prepare the next commit."""
        engine, commit, entries = self.engine, self._store.begin(), self._entries
        self._entries = []
        engine.set_time(self._clock() + self._clock_offset)
        if self._order_moved or self._clock() >= self._next_upkeep:
            self._give_turns()  # While all that has been decided is stored.
        if engine.has_work:
            engine.resolve(self._slice())  # First, while every accepted result is stored.
        if self._recovery:
            self._recovery.hear(entries)
        if self._inbox.deliver(entries, commit):
            self._next_upkeep = 0.0
        if engine.has_work:
            engine.work(self._slice())
            self._spare_the_collector()
        if self._inbox.deferred:
            self._inbox.redeliver(commit)
        if self._clock() >= self._next_upkeep or self._memory.is_due:
            self._upkeep(commit)
        if self._recovery and self._recovery.advance(self._fleet, self._read_up_to, commit):
            self._recovery = None
        if self._capacity.is_uneven:
            engine.set_slots(self._capacity.slots(engine.jobs()))

        engine.admitting = not (self._recovery or self._memory.full or self._damaged_jobs)
        changes = engine.step()
        self._order_moved = changes.order_moved
        commit.hidden = self._hidden
        if self._damaged_jobs:
            self._drop_damaged_jobs(commit)
        commit.add_changes(changes, self._runs.codecs, self._retention)
        self._memory.note(changes)
        self._digests.note(changes, commit, at_once=last)
        self._totals.note(changes)
        for run in changes.ended:
            info = self._runs.forget(run)
            if info.pool:
                commit.forget_queue(info.pool)
            note_ending(self._store, commit, info, changes)
        if last:
            self._totals.publish(commit, engine.queues(), engine.now)
        self.unsent = self._store.seal(commit, self._cursor, engine.fence)

    def send(self, *, wait: bool = True) -> None:
        """Commit, and read what is new. After a `ServerError`, call it again: that applies once."""
        asked = self._clock()
        try:
            patience = self._patience() if wait else 0
            self._entries = self._store.exchange(self.unsent, self._inbox.last_read, patience)
        except BaseException:
            self._leases.lost_contact(self._clock())
            raise
        if len(self._entries) < INBOX_BATCH:
            self._read_up_to = asked
        self._store.keep_pace(chain=self.engine.job_count == 1)

    @property
    def _cursor(self) -> bytes:
        """Where a new leader must begin. Messages after it may be applied a second time."""
        return self._first_cursor if self._recovery else self._inbox.cursor

    def _give_turns(self) -> None:
        if behind := self.engine.behind():
            for run, task in self._store.in_turn(behind, self._runs.infos):
                self.engine.give_turn(run, task)

    def _slice(self) -> Callable[[], bool]:
        until = self._clock() + SLICE
        return lambda: self._clock() > until

    def _spare_the_collector(self) -> None:
        """Freeze a large run's objects. A full garbage collection of them would take a second."""
        if self.engine.is_working_on_much:
            gc.freeze()
            self._froze = True
        elif self._froze and not self.engine.holds_a_large_run:
            gc.unfreeze()
            self._froze = False

    def _upkeep(self, commit: Commit) -> None:
        engine, store, asked = self.engine, self._store, self._clock()
        self._next_upkeep = asked + self._clocks.heartbeat / 2
        known, fleet = self._fleet, store.fleet()
        self._fleet = fleet
        self._follow_clock(fleet.now, asked)
        self._memory.check()
        upkeep.recall_failed(engine, store, fleet, commit)
        self._hidden = fleet.hidden_queues()
        engine.set_slots(self._capacity.update(fleet))
        engine.set_rooms(fleet.rooms())
        engine.set_ceilings(fleet.ceilings)
        if fleet.ceilings != known.ceilings:
            self._digests.publish_limits(commit)
        if not self._recovery:
            self._leases.check(fleet, engine.jobs, asked, commit)
            self._leases.check_ties(engine, fleet, asked, commit)
            upkeep.recall_stale(
                engine.unclaimed(self._clocks.heartbeat), engine.now, self._clocks, commit
            )
            upkeep.cancel_orphans(engine, self._runs.infos.values(), fleet, self._clocks)
            upkeep.refuse_unplaceable(engine, self._runs.infos.values(), fleet)
        self._holds.update(engine, self._runs.infos, fleet)
        self._expiry.attend(self._runs.infos, fleet.now, commit)
        for duty in self._duties:
            duty(fleet.now)
        self._totals.publish(commit, engine.queues(), engine.now)
        store.renew(commit)
        commit.trim(self._cursor, engine.now)

    def _drop_damaged_jobs(self, commit: Commit) -> None:
        """What they hold is not known, so nothing starts until they have surely stopped."""
        commit.stop_strays(self._damaged_jobs)
        if self._clock() > self._began + self._clocks.lease:
            for token in self._damaged_jobs:
                commit.drop_job(token, self._store.mutexes_of(token))
            self._damaged_jobs = ()

    def _follow_clock(self, told: float, asked: float) -> None:
        """If the server's clock steps back, the engine's runs a little slow until they agree."""
        self._server_offset = refine_offset(self._server_offset, told, asked, self._clock())
        slowed = self._clock_offset - _SLEW * self._clocks.heartbeat / 2
        self._clock_offset = max(self._server_offset, slowed)
        self._inbox.lead = self._clock_offset - self._server_offset

    def _patience(self) -> float:
        """How long to wait for the inbox."""
        if self.engine.has_work or self._inbox.deferred or self._order_moved:
            return 0
        if self._recovery and self._recovery.is_reconciling:
            return 0
        seconds = min(self._next_upkeep, self._digests.due) - self._clock()
        if (timer := self.engine.next_timer) is not None:
            seconds = min(seconds, timer - self.engine.now)
        return max(seconds, 0)
