"""The one process for each home that runs the server and its dispatchers, while they are needed.

A user connects and sends one line: for how many seconds it needs the server, and the namespace
that needs a dispatcher, if any. The answer is `READY`, or what is wrong. It imports little, so
that the server is up before a dispatcher's modules have loaded.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from dagdispatch.collector import importing
from dagdispatch.errors import DagDispatchError
from dagdispatch.local.home import Home
from dagdispatch.local.server_process import ServerProcess

if TYPE_CHECKING:
    from dagdispatch.local.dispatching import Dispatching

READY: Final = b"ready"
LINGER: Final = 2.0
"""How long it stays after the last need."""
_TICK: Final = 0.2
_LARGEST_LOG: Final = 1 << 20


class Host:
    def __init__(self, home: Home, lock: int, listener: socket.socket) -> None:
        self._home = home
        self._lock = lock
        self._listener = listener
        self._server: ServerProcess | None = None
        self._dispatchers: dict[str, Dispatching] = {}
        self._needed_until = time.monotonic()

    def run(self) -> None:
        self._listener.settimeout(_TICK)
        try:
            self._serve()
        except DagDispatchError as error:
            print(error, file=sys.stderr)
            self._refuse(error)
        finally:
            # From here on, a user waits for the lock and then starts another host.
            self._listener.close()
            for dispatching in self._dispatchers.values():
                dispatching.stop()
            if self._server:
                self._server.stop()

    def _serve(self) -> None:
        self._keep_server()
        for marker in self._home.busy.iterdir():
            self._dispatch(marker.name)
        while os.path.exists(self._home.host_socket):
            self._keep_server()
            if not self._welcome() and self._is_idle():
                for namespace in self._dispatchers:
                    (self._home.busy / namespace).unlink(missing_ok=True)
                return

    def _keep_server(self) -> None:
        if self._server and not self._server.alive:
            self._server.stop()
            self._server = None
        if not self._server:
            self._server = ServerProcess(self._home, self._lock)
            self._need(0)

    def _welcome(self) -> bool:
        """Answer one user. False if none came."""
        try:
            user, _ = self._listener.accept()
        except TimeoutError:
            return False
        with user, suppress(OSError, ValueError):
            user.settimeout(1)
            seconds, _, namespace = user.recv(256).decode().partition(" ")
            self._need(float(seconds))
            if namespace:
                (self._home.busy / namespace).touch()
            with suppress(OSError):
                user.sendall(READY)
                user.close()
            if namespace:
                self._dispatch(namespace)
        return True

    def _refuse(self, error: DagDispatchError) -> None:
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as user:
                    user.settimeout(1)
                    user.recv(256)
                    user.sendall(str(error).encode(errors="replace"))

    def _dispatch(self, namespace: str) -> None:
        if namespace not in self._dispatchers:
            with importing():
                from dagdispatch.local.dispatching import Dispatching

            self._dispatchers[namespace] = Dispatching(self._home, namespace)

    def _need(self, seconds: float) -> None:
        self._needed_until = max(self._needed_until, time.monotonic() + seconds)

    def _is_idle(self) -> bool:
        if any(dispatching.has_work() for dispatching in self._dispatchers.values()):
            self._need(0)
        return time.monotonic() > self._needed_until + LINGER


def main(home: Home, lock: int, listener: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for descriptor in (lock, listener):
        os.set_inheritable(descriptor, False)
    if home.log.stat().st_size > _LARGEST_LOG:
        os.truncate(home.log, 0)
    Host(home, lock, socket.socket(fileno=listener)).run()
