"""`dagdispatch worker`: a crew that serves queues until it is told to drain."""

import importlib
import os
import resource
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence

from dagdispatch.clocks import Clocks
from dagdispatch.errors import UsageError
from dagdispatch.store.link import WorkerLink
from dagdispatch.store.server import Server
from dagdispatch.worker.calls import module_digest
from dagdispatch.worker.crew import Crew, log
from dagdispatch.worker.folders import SWEEP_PAUSE
from dagdispatch.worker.slot import Slot

_FILES_PER_SLOT = 12
_SPARE_FILES = 128


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _allow_files(slots: int) -> None:
    needed = _FILES_PER_SLOT * slots + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise UsageError(
                f"{slots} slots need {needed} open files, and the limit is {hard}:"
                " raise `ulimit -n`, or lower -j"
            ) from None


def _import(modules: Sequence[str]) -> None:
    sys.path.insert(0, os.getcwd())
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise UsageError(f"cannot import {name!r}: {type(error).__name__}: {error}") from error
        module_digest(name)


class Worker:
    def __init__(
        self,
        server: Server,
        slots: int | None = None,
        queues: Sequence[str] = ("default",),
        imports: Sequence[str] = (),
        shared_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
    ) -> None:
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
        self._shared_dir = shared_dir
        self._crew: Crew | None = None
        self._drain_asked = False
        self._signalled = False

    def run(self, started: Callable[[], None] = lambda: None) -> None:
        """Serve until drained. Call it in the main thread, before any other thread starts.

        `started` is called once threads may start.
        """
        clocks = Clocks.from_env()
        _allow_files(self.slots)
        self._server.check()
        _import(self._imports)
        link = WorkerLink(self._server, self.name, self.queues, clocks)
        crew = self._crew = Crew(
            self._server, link, self.name, self.slots, clocks, self._shared_dir
        )
        previous = {
            number: signal.signal(number, lambda *_: crew.errands.put(lambda: self._obey(crew)))
            for number in (signal.SIGTERM, signal.SIGINT)
        }
        try:
            crew.run(Slot.serve, ready=lambda: self._ready(crew, started))
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        log.info("worker %s has stopped", self.name)

    def drain(self) -> None:
        """From any thread: let running tasks finish, then have `run` return."""
        self._drain_asked = True
        if crew := self._crew:
            crew.errands.put(crew.drain)

    def alive(self) -> bool:
        """From any thread: whether the main loop still runs errands."""
        answered = threading.Event()
        if crew := self._crew:
            crew.errands.put(answered.set)
        return answered.wait(5)

    def _ready(self, crew: Crew, started: Callable[[], None]) -> None:
        started()
        queues = ", ".join(self.queues)
        log.info("worker %s: %d slots for %s on %s", self.name, self.slots, queues, self._server)
        crew.start(self._keep_sweeping, crew)
        if self._drain_asked:
            crew.drain()

    def _obey(self, crew: Crew) -> None:
        if self._signalled:
            log.info("stopping the running tasks and handing them back")
            crew.halt()
        else:
            self._signalled = True
            crew.drain()
            log.info("a second signal stops the running tasks")

    def _keep_sweeping(self, crew: Crew) -> None:
        while not crew.closed.is_set():
            crew.sweep()
            crew.closed.wait(SWEEP_PAUSE)
