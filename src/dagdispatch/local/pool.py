"""The process that runs one local run's tasks, until that run ends."""

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Final

from msgspec import json

from dagdispatch.disk import try_lock
from dagdispatch.errors import DagDispatchError, NotFoundError, ServerError, UnfitServerError
from dagdispatch.local.address import Address
from dagdispatch.local.home import Home
from dagdispatch.local.launching import JOINED, OWNED, RETIRED, Orders, pool_queue
from dagdispatch.local.on_demand import LocalServer
from dagdispatch.state.messages import Command
from dagdispatch.state.runs import Runs
from dagdispatch.worker.worker import Worker

_POLL: Final = 0.5


class Pool:
    def __init__(self, home: Home, lock: int, submitter: socket.socket, orders: Orders) -> None:
        self._lock = lock
        self._submitter = submitter
        self._run = orders.run
        self._server = LocalServer(home, orders.namespace)
        self._runs = Runs(self._server, self._server.channel())
        self._told = threading.Event()
        self._abandoned = threading.Event()
        self._worker = Worker(
            Address(home, orders.namespace),
            orders.place.slots,
            [pool_queue(orders.run)],
            shared_dir=home.runs,
            name="local",
            import_path=[folder] if (folder := orders.place.script_folder) else [],
            offer=orders.place.offer,
            device_locks=home.private,
        )

    def run(self) -> None:
        self._server.wake(dispatcher=True)
        self._worker.run(self._joined, lambda: self._say(RETIRED))

    def _say(self, words: bytes) -> None:
        with suppress(OSError):
            self._submitter.sendall(words)

    def _joined(self) -> None:
        self._say(JOINED)
        for duty in (self._listen, self._watch):
            threading.Thread(target=duty, daemon=True).start()

    def _listen(self) -> None:
        last = b""
        with suppress(OSError):
            while word := self._submitter.recv(1):
                last = word
                self._told.set()
        if last == OWNED:
            self._abandoned.set()
        self._told.set()

    def _watch(self) -> None:
        """Its calls also keep the host up, and bring another if it dies."""
        cancel = Command.new(self._run, "cancel")
        while os.fstat(self._lock).st_nlink:
            try:
                os.utime(self._lock)
                if self._abandoned.is_set():
                    self._runs.send(cancel)
                if not self._told.wait(_POLL):
                    self._server.keep_up(_POLL)
                elif self._has_ended(_POLL) and self._step_down():
                    self._worker.drain()
                    return
            except ServerError as error:
                print(error, file=sys.stderr)
                if isinstance(error, UnfitServerError):
                    break
                time.sleep(_POLL)
        # There is no server to report to. The fork server kills the tasks.
        os._exit(1)

    def _has_ended(self, patience: float) -> bool:
        try:
            return self._runs.await_ending(self._run, patience).header.ended is not None
        except NotFoundError:
            return True

    def _step_down(self) -> bool:
        """Give up the run's lock. False if the run was reopened meanwhile, so this pool stays.

        It unlocks and then looks at the run. Whoever reopens a run does the two in the other order.
        """
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        return self._has_ended(0) or not try_lock(self._lock)


def main(home: Home, channel: int) -> None:
    submitter = socket.socket(fileno=channel)
    if not (locks := socket.recv_fds(submitter, 1, 1)[1]):
        return
    for descriptor in (lock := locks[0], channel):
        os.set_inheritable(descriptor, False)
    with submitter.makefile("rb", buffering=0) as lines:
        orders = json.decode(lines.readline(), type=Orders)
    sys.path[:] = dict.fromkeys([*orders.import_path, *sys.path])
    del sys.argv[1:]
    if os.environ.get("DAGDISPATCH_HOME"):  # A task's own commands start in another directory.
        os.environ["DAGDISPATCH_HOME"] = str(home.root)
    try:
        os.chdir(orders.place.directory)
        os.environ["PWD"] = orders.place.directory
        Pool(home, lock, submitter, orders).run()
    except (DagDispatchError, OSError) as error:
        print(error, file=sys.stderr)
        with suppress(OSError):
            submitter.sendall(f"{error}\n".encode(errors="replace"))
