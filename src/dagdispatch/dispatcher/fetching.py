"""Reading a large result for the engine. A thread does it, so the leader's loop never waits."""

import threading
import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError, StorageError
from dagdispatch.state.server import Server
from dagdispatch.storage.blobs import Patience, Storage

_FETCH_BEATS: Final = 60


class _Bounded(Patience):
    def __init__(self, clocks: Clocks) -> None:
        self._pause = clocks.reconnect
        self._give_up = time.monotonic() + _FETCH_BEATS * clocks.heartbeat

    def after(self, error: ServerError) -> None:
        if time.monotonic() > self._give_up:
            raise StorageError(f"a result that it reads could not be fetched. {error}")
        time.sleep(self._pause)


def fetch(server: Server, clocks: Clocks, handle: str) -> Generator[None, None, bytes]:
    """A large result that a `forEach`, `when` or `params` reads. It yields until that has come."""
    fetched = Future[bytes]()

    def read() -> None:
        try:
            with closing(server.channel()) as channel:
                fetched.set_result(Storage(server, channel, _Bounded(clocks)).read(handle))
        except Exception as error:
            fetched.set_exception(error)

    threading.Thread(target=read, name="fetch", daemon=True).start()
    while not wait([fetched], timeout=0.001).done:
        yield
    return fetched.result()
