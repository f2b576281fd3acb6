"""What a worker's slots share for their dealings with storage, and how they wait for it."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Final

from dagdispatch.caching.digests import Digests
from dagdispatch.caching.shortcuts import Shortcuts
from dagdispatch.clocks import Clocks
from dagdispatch.disk import machine_folder, machine_path, remove_tree, try_lock
from dagdispatch.errors import (
    DagDispatchError,
    ServerError,
    StorageAwayError,
    StorageError,
)
from dagdispatch.state.channel import Channel, FullError
from dagdispatch.state.worker_link import WorkerLink
from dagdispatch.storage.blobs import Patience, Storage, trouble_with
from dagdispatch.storage.copies import Copies
from dagdispatch.storage.views import Memory
from dagdispatch.worker.paths import path_for_mounts
from dagdispatch.worker.requirements import Environments

log = logging.getLogger("dagdispatch.worker")

BRIEF_BEATS: Final = 3
LONG_BEATS: Final = 600
_CHECK_BEATS: Final = 15


class OutOfReachError(DagDispatchError):
    """This worker does not see storage. Another may."""


class Depot:
    def __init__(self, link: WorkerLink, clocks: Clocks, variables: Mapping[str, str]) -> None:
        self.link = link
        self.server = link.server
        self.clocks = clocks
        self.memory = Memory()
        self.digests, self.shortcuts = Digests(), Shortcuts()
        self._home = machine_path()
        self.environments = Environments(self._home / "environments", variables)
        self._copies = Copies(self._home / "blobs")
        self._own = self._home / f"slots-{secrets.token_hex(4)}"
        self._own_lock: int | None = None
        self._making = threading.Lock()

    def storage(self, channel: Channel, patience: Patience | None = None) -> Storage:
        try:
            machine_folder()
        except OSError:
            return Storage(self.server, channel, patience)
        return Storage(self.server, channel, patience, self._copies)

    def folder(self) -> str:
        """Make the folder that holds this worker's slots' folders, and remove killed workers'."""
        with self._making:
            machine_folder()
            if self._own_lock is None or not self._own.is_dir():
                for other in self._home.glob("slots-*"):
                    _remove_if_abandoned(other)
                self._own.mkdir(exist_ok=True)
                self._own_lock = os.open(self._own, os.O_RDONLY)
                try_lock(self._own_lock)
        return str(self._own)

    @cached_property
    def mount_path(self) -> str | None:
        return path_for_mounts(self.folder())

    def check(self) -> str | None:
        """Why the worker cannot reach storage, or None. Until it can, it claims no shipped job."""
        with suppress(ServerError), closing(self.server.channel()) as channel:
            trouble = trouble_with(Storage(self.server, channel))
            if trouble and not self.link.no_storage:
                log.error("taking no jobs of shipped runs: %s", trouble)
            elif self.link.no_storage and not trouble:
                log.info("storage can be reached again")
            self.link.no_storage = trouble
        return self.link.no_storage

    def keep_checking(self, checked: threading.Event, closed: threading.Event) -> None:
        beats = 0
        while True:
            if self.link.no_storage or not beats % _CHECK_BEATS:
                self.check()
                checked.set()
            if closed.wait(self.clocks.heartbeat):
                return
            beats += 1

    def close(self) -> None:
        if self._own_lock is not None:
            with suppress(OSError):
                remove_tree(str(self._own))
            os.close(self._own_lock)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            # One that was just made may not be locked yet.
            if (folder.stat().st_mtime < time.time() - 5) and try_lock(descriptor):
                remove_tree(str(folder))
        finally:
            os.close(descriptor)


class WorkersPatience(Patience):
    """How a worker's transfers wait: for Redis without end, and for storage `beats` heartbeats."""

    def __init__(
        self,
        depot: Depot,
        meanwhile: Callable[[], None],
        say: Callable[[str], None] = lambda _: None,
        *,
        hands_back: bool = False,
        beats: float = LONG_BEATS,
    ) -> None:
        """With `hands_back`, it soon gives up if the worker does not see storage at all."""
        self._depot = depot
        self._meanwhile = meanwhile
        self._say = say
        self._hands_back = hands_back
        self._beats = beats
        self._since = 0.0

    def meanwhile(self) -> None:
        self._meanwhile()

    def after(self, error: ServerError) -> None:
        clocks, now = self._depot.clocks, time.monotonic()
        if isinstance(error, StorageAwayError | FullError):
            if not self._since:
                self._since = now
                self._say(f"waiting for storage. {error}")
            beats = (now - self._since) / clocks.heartbeat
            if self._hands_back and beats > BRIEF_BEATS and (trouble := self._depot.check()):
                raise OutOfReachError(trouble)
            if beats >= self._beats:
                raise StorageError(str(error))
        time.sleep(clocks.reconnect)
        self._meanwhile()
