"""The local server as a client sees it: there whenever it is asked, and gone while it is not."""

import os
import shutil
import socket
import time
from contextlib import suppress
from typing import Any, Final

from dagdispatch.clocks import Clocks
from dagdispatch.errors import NotFoundError, ServerError, UnfitServerError
from dagdispatch.local.address import Address
from dagdispatch.local.home import Home
from dagdispatch.local.host import READY
from dagdispatch.local.program import find_program, server_program
from dagdispatch.local.spawning import start_host
from dagdispatch.phrases import some
from dagdispatch.state.channel import Call, Channel
from dagdispatch.state.keys import OUTDATED
from dagdispatch.state.migration import migrate
from dagdispatch.state.server import TIMEOUT

_RENEWAL: Final = 0.5
_PATIENCE: Final = 120.0
"""Long enough for a server to load much data."""
_MOST_STARTS: Final = 3


class LocalServer(Address):
    def __init__(self, home: Home, namespace: str) -> None:
        super().__init__(home, namespace)
        self._promised_until = 0.0

    @property
    def unused(self) -> bool:
        """Nothing was ever stored here."""
        return not self.home.data.exists()

    def channel(self, timeout: float = TIMEOUT) -> Channel:
        return _WakingChannel(self, timeout)

    def client_channel(self) -> Channel:
        return self.channel()

    def check_format(self, stored: bytes | None, channel: Channel) -> None:
        super().check_format(stored, channel)
        if stored in OUTDATED:
            migrate(channel, self.keys)

    def _outdated(self, channel: Channel) -> None:
        """Wait for as long as the lease of a process that was killed may last."""
        clocks = Clocks.from_env()
        give_up = time.monotonic() + clocks.lease + clocks.heartbeat
        while holders := migrate(channel, self.keys):
            if time.monotonic() > give_up:
                raise UnfitServerError(
                    f"An earlier version still uses {self.home}: {some(holders)}. Wait for its "
                    "runs to end, or cancel them."
                )
            time.sleep(clocks.reconnect)

    def keep_up(self, seconds: float) -> None:
        """See that the server is up now, and for `seconds` more."""
        if time.monotonic() + seconds > self._promised_until:
            self.wake(seconds)

    def wake(self, seconds: float = 0, *, dispatcher: bool = False) -> None:
        """Start the host if there is none. Only a need for a `dispatcher` installs anything."""
        asked, seconds = time.monotonic(), seconds + _RENEWAL
        request = f"{seconds} {self.namespace if dispatcher else ''}".encode()
        if not dispatcher and self.unused and not find_program():
            raise NotFoundError(f"There is no run yet on {self}.")
        self.home.prepare()
        starts = 0
        while not (answer := self._ask(request)):
            if starts == _MOST_STARTS or time.monotonic() > asked + _PATIENCE:
                full = shutil.disk_usage(self.home.root).free < 1 << 16
                hint = "Its disk is full" if full else f"See {self.home.log}"
                raise UnfitServerError(f"Cannot start {self.home}. {hint}.")
            if start_host(self.home, self._program()):
                starts += 1
            else:
                time.sleep(0.005)
        if answer != READY:
            raise UnfitServerError(answer.decode(errors="replace"))
        self._promised_until = asked + seconds

    def _ask(self, request: bytes) -> bytes:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as host:
            host.settimeout(_PATIENCE)
            host.connect(self.home.host_socket)
            host.sendall(request)
            return host.recv(16384)
        return b""

    def _program(self) -> str:
        """The one that wrote the data, while it exists: an older one may not read it."""
        if self.home.writer.exists():
            return os.readlink(self.home.writer)
        return server_program()


class _WakingChannel(Channel):
    def __init__(self, server: LocalServer, timeout: float) -> None:
        super().__init__(lambda: server.connection(timeout), server.label, timeout)
        self._server = server

    def call(self, *calls: Call, blocks: float = 0) -> list[Any]:
        self._server.keep_up(blocks)
        try:
            return super().call(*calls, blocks=blocks)
        except ServerError:
            # The connection may be to a server that has since left. Every call is safe to repeat.
            self._server.wake(blocks)
            return super().call(*calls, blocks=blocks)
