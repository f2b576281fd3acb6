"""One dispatcher's time as leader: read the inbox, step the engine, commit, and again.

All that it holds in memory is rebuilt from the store, so on any doubt it simply ends.
"""

from __future__ import annotations

import time
from random import Random
from typing import TYPE_CHECKING, Final

from dagdispatch.clocks import refine_offset
from dagdispatch.dispatcher import expiry, pools, tickets
from dagdispatch.dispatcher.capacity import Capacity
from dagdispatch.dispatcher.chores import Chores
from dagdispatch.dispatcher.digests import Digests
from dagdispatch.dispatcher.inbox import Inbox
from dagdispatch.dispatcher.leases import Leases
from dagdispatch.dispatcher.loading import Loader
from dagdispatch.dispatcher.questions import answer_questions
from dagdispatch.dispatcher.recovery import Recovery
from dagdispatch.dispatcher.schedules import Firing
from dagdispatch.dispatcher.timings import Timings
from dagdispatch.dispatcher.webhooks import Webhooks
from dagdispatch.errors import ServerError
from dagdispatch.readiness.engine import Engine
from dagdispatch.store.channel import Call, StaleError
from dagdispatch.store.commit import Commit
from dagdispatch.store.fleet import read_fleet
from dagdispatch.store.leadership import INBOX_BATCH, Handover, Letter
from dagdispatch.store.runs import Runs

if TYPE_CHECKING:
    from dagdispatch.dispatcher.service import Dispatcher

BRISK: Final = 0.0005
"""A round trip this short, with one job in flight, is taken as a sign of more such."""


class Term:
    def __init__(self, dispatcher: Dispatcher, handover: Handover, *, saw_change: bool) -> None:
        self.dispatcher = dispatcher
        self.clocks = dispatcher.clocks
        self.store = store = dispatcher.store
        self.runs = Runs(store.server, store.channel)
        self.fleet = read_fleet(store.channel, store.keys)
        self.engine = Engine(Random(), self.fleet.now, handover.fence)
        self.commit = Commit(store.keys)
        """The next commit. Duties add to it."""
        self.calls: list[Call] = []
        """Guarded scripts to send ahead of that commit."""
        self.chores = Chores(self.engine)
        self.loader = Loader(self)
        self.inbox = Inbox(self, handover.cursor)
        self.capacity = Capacity(self.engine)
        self.leases = Leases(self)
        self.digests = Digests(self)
        self.firing = Firing(self)
        self.webhooks = Webhooks(self)
        self.timings = Timings(self.engine)
        self._clock_offset = self.fleet.now - time.monotonic()
        self._next_upkeep = 0.0
        self.loader.rebuild(handover.active)
        self.recovery = Recovery(self, handover.server_id, saw_change=saw_change)

    def serve(self) -> None:
        letters: list[Letter] = []
        while not self.dispatcher.stopping.is_set():
            self._take_in(letters)
            self._decide()
            letters = self._exchange(self._patience())
            self._keep_pace()
        self.digests.publish(at_once=True)
        self.timings.publish(self.commit)
        self._exchange(0)

    def upkeep_now(self) -> None:
        self._next_upkeep = 0.0

    def _take_in(self, letters: list[Letter]) -> None:
        engine = self.engine
        engine.now = max(engine.now, time.monotonic() + self._clock_offset)
        if engine.asking:
            # First, while every result that the engine knows of is in the store.
            answer_questions(self)
        self.inbox.deliver(letters)
        if self.chores:
            self.chores.advance()
        if self.inbox.deferred:
            self.inbox.redeliver()
        if time.monotonic() >= self._next_upkeep:
            self._upkeep()
        if not self.recovery.finished:
            self.recovery.advance()
        self.capacity.adjust()

    def _decide(self) -> None:
        engine = self.engine
        decisions = engine.step()
        if decisions:
            self.commit.add_decisions(decisions, self.loader.contexts, self.dispatcher.retention)
            tickets.recall_unwanted(self, decisions)
        self.digests.note(decisions)
        self.timings.note(decisions)
        if engine.ended:
            ended, engine.ended = engine.ended, []
            for run in ended:
                pools.forget(self, run)
                self.webhooks.note_end(run, decisions)
                self.loader.unload(run)

    def _upkeep(self) -> None:
        self._next_upkeep = time.monotonic() + self.clocks.heartbeat / 2
        asked = time.monotonic()
        self.fleet = read_fleet(self.store.channel, self.store.keys)
        self._clock_offset = refine_offset(
            self._clock_offset, self.fleet.now, asked, time.monotonic()
        )
        if self.capacity.update(self.fleet):
            self.digests.publish_limits()
        if self.recovery.finished:
            self.leases.dismiss_silent_workers()
            self.leases.confirm_claims()
            tickets.recall_stale(self)
            pools.cancel_orphans(self)
        expiry.delete_due(self)
        self.firing.attend(self.fleet.now)
        self.webhooks.attend(self.fleet.now)
        self.timings.publish(self.commit)
        self.store.renew(self.commit)
        self.commit.trim(self.inbox.cursor, self.engine.now)

    def _patience(self) -> float:
        """How long to wait for the inbox."""
        engine = self.engine
        if engine.unfinished_business or engine.asking or self.chores or self.inbox.deferred:
            return 0
        seconds = min(self._next_upkeep, self.digests.due) - time.monotonic()
        if (timer := engine.next_timer) is not None:
            seconds = min(seconds, timer - engine.now)
        return seconds if seconds > 0 else 0

    def _keep_pace(self) -> None:
        """On a chain of tiny tasks, falling asleep and waking is a sixth of each hop, so do not."""
        channel = self.store.channel
        brisk = len(self.engine.jobs) == 1 and time.monotonic() - channel.last_call < BRISK
        channel.stay_awake = BRISK if brisk else 0

    def _exchange(self, wait: float) -> list[Letter]:
        """Commit, and read what is new. Through an outage, keep sending the same commit."""
        store, calls = self.store, self.calls
        if self.commit:
            calls.append(store.seal(self.commit, self.inbox.cursor, self.engine.fence))
            self.commit = Commit(store.keys)
        self.calls = []
        last_try = troubled = False
        while True:
            asked = time.monotonic()
            try:
                letters = store.exchange(calls, self.inbox.last_read, wait)
            except StaleError:
                raise
            except ServerError as error:
                if last_try:
                    raise
                self.dispatcher.trouble(error)
                self.leases.lost_contact()
                wait, troubled, last_try = 0, True, self.dispatcher.stopping.is_set()
            else:
                if len(letters) < INBOX_BATCH:
                    self.inbox.read_up_to = asked
                if troubled and not last_try:
                    self.dispatcher.say(f"Leading on {store.server}.")
                return letters
