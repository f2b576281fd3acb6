"""A client's connections to its server: one for each thread, and patient through outages."""

import os
import threading
import time
from collections.abc import Callable
from typing import Final, TypeVar

from dagdispatch.errors import ServerError, UnfitServerError
from dagdispatch.local.on_demand import LocalServer
from dagdispatch.store.channel import Channel
from dagdispatch.store.fleet import Fleet, read_fleet
from dagdispatch.store.runs import Runs, Summary
from dagdispatch.store.server import Server

T = TypeVar("T")

OUTAGE: Final = 60.0
"""How long something that is already waiting keeps trying to reach the server."""
_PAUSE: Final = 0.2


class Session:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.keys = server.keys
        self.local = server if isinstance(server, LocalServer) else None
        """The private server, if no URL named a shared one."""
        self._stores: dict[tuple[int, int], tuple[Channel, Runs]] = {}

    @property
    def channel(self) -> Channel:
        return self._own()[0]

    @property
    def runs(self) -> Runs:
        return self._own()[1]

    def fleet(self) -> Fleet:
        return read_fleet(self.channel, self.keys)

    def summon_dispatcher(self) -> None:
        """A local one is started on demand. A shared server's are its operator's to run."""
        if self.local:
            self.local.wake(dispatcher=True)

    def prepare_to_write(self) -> None:
        """Set up the local server if this is its first use, and refuse an unfit one."""
        if self.local and self.local.unused:
            self.local.wake(dispatcher=True)
        self.server.check(self.channel)

    def patiently(self, action: Callable[[], T], until: float | None = None) -> T:
        """Repeat `action` while the server is away, at most `until` this monotonic time."""
        give_up = None
        while True:
            try:
                return action()
            except UnfitServerError:
                raise
            except ServerError:
                give_up = give_up or min(time.monotonic() + OUTAGE, until or float("inf"))
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_PAUSE)

    def await_ending(self, run: str, seconds: float, until: float | None) -> Summary:
        """The run once it has ended or after `seconds`, read `patiently`."""
        return self.patiently(lambda: self.runs.await_ending(run, seconds), until)

    def close(self) -> None:
        while self._stores:
            self._stores.popitem()[1][0].close()

    def _own(self) -> tuple[Channel, Runs]:
        who = os.getpid(), threading.get_ident()
        if who not in self._stores:
            channel = self.local.channel() if self.local else self.server.client_channel()
            self._stores[who] = channel, Runs(self.server, channel)
        return self._stores[who]
