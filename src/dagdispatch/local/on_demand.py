"""The local server as a client sees it: there whenever it is asked, and gone while it is not."""

import os
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from dagdispatch.clocks import Clocks
from dagdispatch.disk import try_lock
from dagdispatch.errors import NotFoundError, ServerError, UnfitServerError
from dagdispatch.local.address import Address
from dagdispatch.local.home import Home, spawn
from dagdispatch.local.host import READY
from dagdispatch.local.program import find_program, server_program
from dagdispatch.phrases import some
from dagdispatch.state.channel import Call, Channel
from dagdispatch.state.keys import OUTDATED
from dagdispatch.state.migration import migrate
from dagdispatch.state.server import TIMEOUT

_RENEWAL: Final = 0.5
_PATIENCE: Final = 120.0
"""Long enough for a server to load much data."""
_MOST_STARTS: Final = 3
_HOST_VARIABLES: Final = (
    *("HOME", "PATH", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "PYTHONUTF8", "SSL_CERT_DIR", "SSL_CERT_FILE"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("DAGDISPATCH_HEARTBEAT", "DAGDISPATCH_RETENTION"),
)
"""The host serves every submitter, so it gets no more from the first than it needs to run."""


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
            if self._start_host():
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

    def _start_host(self) -> bool:
        """False if another holds the lock. The socket is made here, so users can queue at once."""
        home = self.home
        Clocks.from_env()  # A bad setting is the user's to hear of, not the log's.
        program = self._program()
        with home.lock.open("w") as lock, socket.socket(socket.AF_UNIX) as listener:
            if not try_lock(lock.fileno()):
                return False
            try:
                home.program.unlink(missing_ok=True)
                home.program.symlink_to(program)
                Path(home.host_socket).unlink(missing_ok=True)
                listener.bind(home.host_socket)
                listener.listen(socket.SOMAXCONN)
                env = {name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ}
                spawn("host", home, [lock.fileno(), listener.fileno()], env)
            except OSError as error:
                raise UnfitServerError(f"Cannot start {home}: {error}.") from error
        return True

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
