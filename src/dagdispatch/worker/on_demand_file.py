"""A file whose content is made only if a command opens it. It is a named pipe."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from dagdispatch.disk import remove_tree
from dagdispatch.worker.folders import make_private


class OnDemandFile:
    def __init__(self, path: str, content: Callable[[], bytes]) -> None:
        self._path = path
        self._content = content
        self._closing = False
        self._error: Exception | None = None
        make_private(os.path.dirname(path))
        remove_tree(path)
        os.mkfifo(path, 0o600)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Remove the pipe. If making the content failed, raise that: the command has read
        nothing."""
        self._closing = True
        while self._thread.is_alive():
            with suppress(OSError):
                os.close(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK))
            self._thread.join(0.002)
        remove_tree(self._path)
        if self._error:
            raise self._error

    def _serve(self) -> None:
        """Each reader gets a pipe of its own, and a thread that waits for the content."""
        feeders, made, lock = [], list[bytes](), threading.Lock()

        def feed(descriptor: int) -> None:
            with suppress(OSError), open(descriptor, "wb") as pipe:
                with lock:
                    try:
                        made[:] = made or [self._content()]
                    except Exception as error:
                        self._error = error
                pipe.writelines(made)

        with suppress(OSError):
            while True:
                descriptor = os.open(self._path, os.O_WRONLY)
                if self._closing:
                    os.close(descriptor)
                    break
                os.mkfifo(f"{self._path}.next", 0o600)
                os.rename(f"{self._path}.next", self._path)
                feeders.append(threading.Thread(target=feed, args=(descriptor,), daemon=True))
                feeders[-1].start()
        for feeder in feeders:
            feeder.join()
