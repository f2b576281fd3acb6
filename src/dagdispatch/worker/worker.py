"""`dagdispatch worker`: a supervisor that serves queues until it is told to drain."""

import importlib
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from dagdispatch.clocks import Clocks
from dagdispatch.disk import write_all
from dagdispatch.errors import UsageError
from dagdispatch.machine import offer_with, usable_cpus
from dagdispatch.model.offers import size_of, told
from dagdispatch.state.server import OutdatedError, Server
from dagdispatch.state.worker_link import WorkerLink
from dagdispatch.worker.endings import WorkerError
from dagdispatch.worker.folders import SWEEP_PAUSE
from dagdispatch.worker.imports import prefer_own_modules
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.slot import Slot
from dagdispatch.worker.supervisor import Callback, Supervisor, log


def _try_imports(modules: Sequence[str]) -> None:
    """Refuse modules that cannot be imported, and take over the variables that they set.

    They are imported in a child. Threads that they started here would be missing in the slots.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            sys.path.insert(0, os.getcwd())
            prefer_own_modules([os.getcwd()])
            problem, lasting = None, False
            try:
                for name in modules:
                    importlib.import_module(name)
            except BaseException as error:
                problem = f"cannot import {name!r}: {type(error).__name__}: {error}"
                lasting = isinstance(error, ImportError | SyntaxError)
            write_all(writer, json.dumps([problem, lasting, dict(os.environ)]).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as lines:
        crashed = '["an --import crashed Python", false, {}]'
        problem, lasting, variables = json.loads(lines.readline() or crashed)
    os.waitpid(child, 0)
    if problem:
        # A database that is not up yet, say, is no wrong setting, and a restart may mend it.
        raise (UsageError if lasting else WorkerError)(Secrets(os.environ, []).mask(problem))
    os.environ.update(variables)


class Worker:
    def __init__(
        self,
        server: Server,
        slots: int | None = None,
        queues: Sequence[str] = ("default",),
        imports: Sequence[str] = (),
        shared_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        import_path: Sequence[str] = (),
        *,
        offer: Mapping[str, object] | None = None,
        idle_exit: float | None = None,
        device_locks: Path | None = None,
    ) -> None:
        self._offer = offer_with(offer or {})
        self._idle_exit = idle_exit
        self._device_locks = device_locks
        self.slots = usable_cpus() if slots is None else slots
        self.queues = list(dict.fromkeys(queues))
        # A lease goes by name, so a worker that restarts must not take its forerunner's.
        self.name = f"{name or f'{socket.gethostname()}-{os.getpid()}'}-{secrets.token_hex(3)}"
        if self.slots < 1:
            raise UsageError(f"a worker needs at least one slot, not {self.slots}")
        if not self.queues or any(not queue or "," in queue for queue in self.queues):
            raise UsageError("a queue needs a name without commas; repeat -q for several queues")
        self._server = server
        self._imports = imports
        self._import_path = import_path
        self._shared_dir = shared_dir
        self._supervisor: Supervisor | None = None
        self._drain_asked = False
        self._signalled = False

    def run(self, started: Callback = lambda: None, drained: Callback = lambda: None) -> None:
        """Serve until drained. Call it in the main thread, before any other thread starts.

        `started` is called once threads may start, and `drained` once the slots have finished.
        """
        clocks = Clocks.from_env()
        self._await_migration(clocks)
        if self._imports:
            _try_imports(self._imports)
        link = WorkerLink(self._server, self.name, self.queues, clocks)
        link.offer = self._offer
        supervisor = self._supervisor = Supervisor(
            self._server,
            link,
            self.name,
            self.slots,
            clocks,
            self._shared_dir,
            self._imports,
            self._import_path,
            self._device_locks,
        )
        previous = {
            number: signal.signal(
                number, lambda *_: supervisor.callbacks.put(lambda: self._obey(supervisor))
            )
            for number in (signal.SIGTERM, signal.SIGINT)
        }
        try:
            if self._server.shared:
                supervisor.watch_storage()
            supervisor.run(Slot.serve, lambda: self._ready(supervisor, started), drained)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        log.info("worker %s has stopped", self.name)

    def drain(self) -> None:
        """From any thread: let running tasks finish, then have `run` return."""
        self._drain_asked = True
        if supervisor := self._supervisor:
            supervisor.callbacks.put(supervisor.drain)

    def alive(self) -> bool:
        """From any thread: whether the main loop still runs callbacks."""
        answered = threading.Event()
        if supervisor := self._supervisor:
            supervisor.callbacks.put(answered.set)
        return answered.wait(5)

    def _await_migration(self, clocks: Clocks) -> None:
        for tries in count():
            try:
                self._server.check()
                return
            except OutdatedError as error:
                if not tries:
                    log.warning("%s Waiting for that.", error)
                time.sleep(clocks.reconnect)

    def _ready(self, supervisor: Supervisor, started: Callback) -> None:
        started()
        queues = ", ".join(self.queues)
        log.info("worker %s: %d slots for %s on %s", self.name, self.slots, queues, self._server)
        supervisor.start(self._keep_sweeping, supervisor)
        log.info("it offers %s", told((name, size_of(each)) for name, each in self._offer.items()))
        if self._idle_exit:
            supervisor.start(supervisor.drain_when_idle, self._idle_exit)
        if self._drain_asked:
            supervisor.drain()

    def _obey(self, supervisor: Supervisor) -> None:
        if self._signalled:
            log.info("stopping the running tasks and handing them back")
            supervisor.halt()
        else:
            self._signalled = True
            supervisor.drain()
            log.info("a second signal stops the running tasks")

    def _keep_sweeping(self, supervisor: Supervisor) -> None:
        while not supervisor.closed.is_set():
            supervisor.sweep()
            supervisor.closed.wait(SWEEP_PAUSE)
