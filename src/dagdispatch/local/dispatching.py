"""One namespace's dispatcher, in a thread of the host."""

import threading
import time
from contextlib import suppress

from dagdispatch.dispatcher.service import Dispatcher
from dagdispatch.errors import ServerError, UnfitServerError
from dagdispatch.local.address import Address
from dagdispatch.local.home import Home
from dagdispatch.state.runs import Runs
from dagdispatch.state.webhooks import Deadlines, Outbox


class Dispatching:
    def __init__(self, home: Home, namespace: str) -> None:
        server = Address(home, namespace)
        self._home = home
        channel = server.channel()
        self._runs = Runs(server, channel)
        self._outbox = Outbox(server.keys, channel)
        self._deadlines = Deadlines(server.keys, channel)
        self._dispatcher = Dispatcher(server, private=True)
        self._thread = threading.Thread(target=self._serve, name=namespace, daemon=True)
        self._thread.start()

    def has_work(self) -> bool:
        try:
            return self._thread.is_alive() and bool(
                self._runs.active() or self._deadlines.passed(time.time()) or self._outbox
            )
        except ServerError:
            return True

    def stop(self) -> None:
        self._dispatcher.stop()
        self._thread.join(self._dispatcher.clocks.leader_lease)
        self._forget_old_pools()

    def _serve(self) -> None:
        dispatcher = self._dispatcher
        while not dispatcher.stopping.is_set():
            try:
                dispatcher.run()
            except UnfitServerError:
                raise
            except ServerError as error:
                dispatcher.trouble(error)

    def _forget_old_pools(self) -> None:
        """A pool touches its file until its run ends, so these runs have expired."""
        with suppress(OSError):
            for file in self._home.pools.iterdir():
                if file.stat().st_mtime < time.time() - self._dispatcher.retention - 3600:
                    file.unlink()
