"""The leader's deleting of unused blobs. A thread does it, so the leader's loop never waits."""

import logging
import threading
import time
from contextlib import closing
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.errors import DagDispatchError, StorageAwayError, StorageError
from dagdispatch.state.recent_jobs import REMEMBERED_BEATS
from dagdispatch.state.server import Server
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.collection import (
    ORPHAN_SECONDS,
    delete_unused,
    find_orphans,
    release_lapsed,
    trim_cache,
)

log = logging.getLogger("dagdispatch.dispatcher")

_TRIM_SECONDS: Final = 600


class Collector:
    """It waits after the server has changed, while workers pin again what that has forgotten."""

    def __init__(self, server: Server, server_id: str, clocks: Clocks) -> None:
        self._server = server
        self._server_id = server_id
        self._clocks = clocks
        self._next = 0.0
        self._cursor = 0
        self._thread: threading.Thread | None = None
        self._last_said = ""

    def attend(self, now: float) -> None:
        if time.monotonic() >= self._next and not (self._thread and self._thread.is_alive()):
            self._next = time.monotonic() + 2 * self._clocks.heartbeat
            self._thread = threading.Thread(target=self._collect, name="collect", daemon=True)
            self._thread.start()

    def _is_paused(self, storage: Storage) -> bool:
        """The local server starts anew all the time, and its workers do not outlive a power cut."""
        pause = REMEMBERED_BEATS * self._clocks.heartbeat
        return self._server.shared and storage.ledger.seconds_since_change() < pause

    def _collect(self) -> None:
        try:
            with closing(self._server.channel()) as channel:
                storage = Storage(self._server, channel)
                if channel.server_id == self._server_id and not self._is_paused(storage):
                    self._cursor = release_lapsed(storage, self._cursor)
                    delete_unused(storage, self._clocks.lease * self._server.shared)
                    if storage.ledger.is_due("trimmed", _TRIM_SECONDS):
                        trim_cache(storage)
                    if storage.ledger.is_due("swept", ORPHAN_SECONDS):
                        find_orphans(storage)
        except DagDispatchError as error:
            if isinstance(error, StorageAwayError | StorageError) and str(error) != self._last_said:
                self._last_said = str(error)
                log.warning("Unused blobs cannot be deleted. %s", error)
