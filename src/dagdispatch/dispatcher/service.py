"""The dispatcher process: it stands by, leads when it can, and outlasts the server's faults."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial
from math import inf
from typing import Final

from dagdispatch.clocks import Clocks, seconds_from_env
from dagdispatch.dispatcher.collecting import Collector
from dagdispatch.dispatcher.fetching import fetch
from dagdispatch.dispatcher.leader import Leader
from dagdispatch.dispatcher.schedules import Timekeeper
from dagdispatch.dispatcher.webhooks import Webhooks
from dagdispatch.errors import ServerError, UnfitServerError
from dagdispatch.phrases import some
from dagdispatch.state.channel import FullError, StaleError
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.migration import migrate
from dagdispatch.state.server import OutdatedError, Server
from dagdispatch.state.webhooks import Outbox
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.settings import read_address, record

log = logging.getLogger("dagdispatch.dispatcher")

RETENTION: Final = 7 * 86400
LONGEST_STEP: Final = 30.0
"""A leader whose step takes longer is taken to hang, and loses the lead."""


class Dispatcher:
    def __init__(
        self,
        server: Server,
        *,
        private: bool = False,
        storage: str | None = None,
        storage_limit: int | None = None,
    ) -> None:
        """A `private` one serves a single user, so it loads the plugin files that runs name."""
        self.server = server
        self.private = private
        self._storage = read_address(storage) if storage else None, storage_limit
        self.clocks = Clocks.from_env()
        self.retention = seconds_from_env("DAGDISPATCH_RETENTION", RETENTION, 0.1, 1e9)
        self.store = Leadership(server, self.clocks)
        self.store.reader.fetch = partial(fetch, server, self.clocks)
        self.stopping = threading.Event()
        self._leader: Leader | None = None
        """Set while it leads."""
        self._last_said = ""
        self._deciding_since = inf

    def run(self) -> None:
        """Serve until `stop`. A server that cannot be reached at the start is an error."""
        with suppress(OutdatedError):
            self.server.check(self.store.channel)
        self._record_storage()
        threading.Thread(target=self._prolong_lease, name="lease", daemon=True).start()
        known_server = self.store.channel.server_id
        while not self.stopping.is_set():
            try:
                self._lead_if_vacant(known_server)
            except UnfitServerError:
                self.store.resign()
                raise
            except StaleError as error:
                self.say(f"No longer leading: {error}.", logging.WARNING)
                self.stopping.wait(self.clocks.reconnect)
            except ServerError as error:
                self.trouble(error)
            except Exception:
                # After a freeze it may read what its successor wrote, and make no sense of it.
                if self.store.surely_leads():
                    log.exception("The dispatcher met a fault, and will rebuild its state.")
                else:
                    self.say("No longer leading.", logging.WARNING)
                self.stopping.wait(self.clocks.heartbeat)
            finally:
                if self._leader and self._leader.recovered:
                    known_server = self.store.server_id
                self._leader = None
        with suppress(ServerError):
            self.store.resign()
        self.say("Stopped.")
        self.store.channel.close()

    def stop(self) -> None:
        """Hand over the lead and return from `run`. Any thread or signal handler may call it."""
        self.stopping.set()
        self.store.interrupt()

    def alive(self) -> bool:
        """From any thread. Every turn of the loop tries the server, also through an outage."""
        return time.monotonic() - self.store.channel.last_call < 30 * max(self.clocks.heartbeat, 1)

    def say(self, text: str, level: int = logging.INFO) -> None:
        """Log a change of situation, once."""
        if text != self._last_said:
            self._last_said = text
            log.log(level, text)

    def trouble(self, error: ServerError) -> None:
        """Wait out a moment of an outage."""
        if not self.stopping.is_set():
            self.say(f"{error} Trying again.", logging.WARNING)
            if isinstance(error, FullError):
                self.store.free_memory()
            self.stopping.wait(self.clocks.reconnect)

    def _storage_is_recorded(self) -> bool:
        """A server that has started empty knows nothing of it."""
        account = Storage(self.server, self.store.channel).ledger.account()
        return bool(account.url or account.limit)

    def _record_storage(self) -> None:
        record(Storage(self.server, self.store.channel), *self._storage)

    def _lead_if_vacant(self, known_server: str) -> None:
        if holders := migrate(self.store.channel, self.store.keys):
            self.say(
                f"Waiting to migrate, until these of the earlier version stop: {some(holders)}."
            )
            self.stopping.wait(self.clocks.heartbeat / 2)
            return
        handover = self.store.try_to_lead()
        if handover is None:
            self.say(f"Standing by on {self.server}.")
            self.store.stand_by(self.clocks.heartbeat / 2)
            return
        self.server.check(self.store.channel)
        if known_server != self.store.server_id and not self._storage_is_recorded():
            self._record_storage()
        self.say(f"Leading on {self.server}.")
        server, store = self.server, self.store
        duties = [Webhooks(server, Outbox(store.keys, store.channel), private=self.private).attend]
        duties.append(Collector(server, store.server_id, self.clocks).attend)
        # A local run takes its submitter's environment, which a private dispatcher does not have.
        timekeeper = Timekeeper(store, 5 * self.clocks.heartbeat, fires=not self.private)
        duties.append(timekeeper.attend)
        leader = self._leader = Leader(
            store,
            handover,
            self.clocks,
            retention=self.retention,
            private=self.private,
            saw_change=known_server != store.server_id,
            duties=duties,
        )
        try:
            self._lead(leader)
        finally:
            timekeeper.dismiss()

    def _lead(self, leader: Leader) -> None:
        last = False
        while not last:
            last = self.stopping.is_set()
            self._deciding_since = time.monotonic()
            try:
                leader.decide(last=last)
            finally:
                self._deciding_since = inf
            self._send(leader, wait=not last)

    def _prolong_lease(self) -> None:
        """A step that outlasted the lease would do so for each new leader, for ever."""
        pause = self.clocks.heartbeat / 2
        while not self.stopping.wait(pause):
            if pause < time.monotonic() - self._deciding_since < LONGEST_STEP:
                self.store.prolong()

    def _send(self, leader: Leader, *, wait: bool) -> None:
        """Through an outage, keep sending the same commit."""
        last_try = troubled = False
        while True:
            try:
                leader.send(wait=wait and not troubled)
                break
            except ServerError as error:
                if last_try or isinstance(error, StaleError):
                    raise
                self.trouble(error)
                troubled, last_try = True, self.stopping.is_set()
        if troubled and not last_try:
            self.say(f"Leading on {self.server}.")
