"""A worker's fork server, slots and heartbeat. Our own worker and a bare RQ worker share it."""

import logging
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic, sleep

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.machine import usable_cpus
from dagdispatch.model.states import STOPPED, Detail
from dagdispatch.phrases import duration
from dagdispatch.state.inputs import Reader
from dagdispatch.state.server import Server
from dagdispatch.state.worker_link import WorkerLink
from dagdispatch.worker import runner
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.depot import Depot
from dagdispatch.worker.endings import WorkerError
from dagdispatch.worker.folders import RunFolders
from dagdispatch.worker.fork_server import ForkServer
from dagdispatch.worker.health import Health
from dagdispatch.worker.holdings import Holdings
from dagdispatch.worker.job import Setup
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.processes import processes_per_slot
from dagdispatch.worker.relay import Relay
from dagdispatch.worker.slot import Slot, SlotContext

log = logging.getLogger("dagdispatch.worker")

Callback = Callable[[], object]


class Supervisor:
    """Its methods run in the thread that calls `run`. Other threads send it `callbacks`."""

    def __init__(
        self,
        server: Server,
        link: WorkerLink,
        name: str,
        size: int,
        clocks: Clocks,
        shared_dir: str | os.PathLike[str] | None,
        imports: Sequence[str] = (),
        import_path: Sequence[str] = (),
        device_locks: Path | None = None,
    ) -> None:
        self.callbacks: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        """Safe to fill from a signal handler."""
        kept = processes_per_slot(size)
        self._folders = RunFolders(shared_dir, str(server))
        link.shared_folder = self._folders.identity() if shared_dir and server.shared else None
        self.closed = threading.Event()
        try:
            scratch = tempfile.mkdtemp(prefix="dagdispatch-slots-")
        except OSError as error:
            raise WorkerError(f"cannot make a temporary folder: {error}") from None
        path, self.health = [*import_path, os.getcwd()], Health(scratch, self._folders)
        self._relay, variables = Relay(), dict(os.environ)
        relay = self._relay.descriptor
        setup = Setup(
            server, clocks, self._folders, scratch, variables, path, imports, relay, server.shared
        )
        self.depot = Depot(link, clocks, variables)
        deadlines = Deadlines(size)

        fork_server = ForkServer(
            partial(runner.start, setup, deadlines), deadlines, clocks, scratch
        )
        secrets = Secrets(setup.variables, server.passwords)
        self._context = SlotContext(
            name,
            link,
            clocks,
            fork_server,
            deadlines,
            secrets,
            kept,
            self.health,
            self.depot,
            setup,
            Holdings(link.offer, device_locks),
        )
        self._warm = bool(imports)
        self._size = size
        self._slots: list[Slot] = []
        self._serving = 0
        self._beating = threading.Lock()
        """Keeps a heartbeat from bringing the lease back after the worker has left."""

    def run(
        self,
        serve: Callable[[Slot], None],
        ready: Callback = lambda: None,
        drained: Callback = lambda: None,
        waits: Callable[[], bool] = lambda: False,
    ) -> None:
        """Give each slot a thread that runs `serve`, and return when all are through.

        A server that is away at the start is waited for as long as `waits` says so.
        """
        try:
            self._slots += (Slot(self._context, index) for index in range(self._size))
            self.start(self._relay.serve, self.depot, self._slots.__getitem__)
            if self._warm:
                with ThreadPoolExecutor(usable_cpus()) as threads:
                    [*threads.map(lambda slot: slot.processes.warm_up(), self._slots)]
            self._join(waits)
            self.start(self._keep_beating)
            self.start(self._watch_fork_server)
            self._serving = self._size
            for slot in self._slots:
                self.start(serve, slot, then=self._count_out)
            ready()
            while self._serving:
                self.callbacks.get()()
            drained()
        finally:
            self._close()

    def start(self, work: Callable[..., None], *args: object, then: Callback | None = None) -> None:
        """Run `work` in a thread. If it raises, so does `run`."""

        def main() -> None:
            try:
                work(*args)
            except BaseException as error:
                self.callbacks.put(_raiser(error))
            if then:
                self.callbacks.put(then)

        threading.Thread(target=main, name=work.__name__, daemon=True).start()

    def watch_storage(self) -> None:
        """Start checking storage. Wait briefly for the first check, which should precede any
        claim."""
        checked = threading.Event()
        self.start(self.depot.keep_checking, checked, self.closed)
        checked.wait(2 * self._context.clocks.heartbeat)

    def drain(self) -> None:
        if not self._context.draining.is_set():
            self._context.draining.set()
            log.info("draining: running tasks finish, and no more start")
            self.start(self._context.persist, self._context.link.interrupt)

    def halt(self, ending: str = STOPPED, detail: Detail | None = None) -> None:
        self.drain()
        self._context.halting.set()
        for slot in self._slots:
            slot.stop(slot.token, ending, detail)

    def drain_when_idle(self, seconds: float) -> None:
        while True:
            busy = any(slot.token for slot in self._slots)
            left = seconds if busy else self._context.last_job + seconds - monotonic()
            if left <= 0:
                log.info("nothing to do for %s", duration(seconds))
                self.callbacks.put(self.drain)
            if left <= 0 or self.closed.wait(left):
                return

    def sweep(self) -> None:
        """From any thread: remove the folders of runs that are gone."""
        server = self._context.link.server
        with suppress(ServerError, OSError), closing(server.channel()) as channel:
            self._folders.sweep(Reader(server, channel).was_deleted)

    def _count_out(self) -> None:
        self._serving -= 1

    def _join(self, waits: Callable[[], bool]) -> None:
        for tries in count():
            try:
                self._beat()
                return
            except ServerError as error:
                if not waits():
                    raise
                if not tries:
                    log.warning("%s (trying again until it answers)", error)
                sleep(self._context.clocks.reconnect)

    def _beat(self) -> None:
        shared = self._context
        with self._beating:
            if self.closed.is_set():
                return
            sent = monotonic()
            trouble = self.health.trouble
            slots = 0 if trouble or shared.draining.is_set() else self._size
            pulse = shared.link.heartbeat(slots, trouble)
        shared.memory_kills.look()
        tokens = [slot.token for slot in self._slots]
        revoked = {index for index, token in enumerate(tokens) if token in pulse.stop}
        shared.deadlines.renew(sent + shared.clocks.cutoff, revoked)
        for index in revoked:
            self._slots[index].stop(tokens[index], STOPPED)
        if pulse.shutdown:
            self.callbacks.put(self.drain)

    def _keep_beating(self) -> None:
        shared, away = self._context, False
        while not self.closed.is_set():
            try:
                if not away:
                    shared.link.wait(shared.clocks.heartbeat)
                self._beat()
            except ServerError as error:
                if not away and not self.closed.is_set():
                    log.warning("%s (trying again until it answers)", error)
                away = True
                sleep(shared.clocks.reconnect)
            else:
                if away:
                    log.info("the server answers again")
                away = False

    def _watch_fork_server(self) -> None:
        self._context.fork_server.wait()
        raise WorkerError("the worker's fork server died, so the worker has killed its tasks")

    def _close(self) -> None:
        shared = self._context
        self.closed.set()
        shared.draining.set()
        shared.halting.set()
        if not shared.fork_server.close():
            for slot in self._slots:
                slot.kill()
        self._relay.close()
        self.depot.close()
        if not self._serving:
            os.close(shared.deadlines.descriptor)
            for slot in self._slots:
                slot.close()
        # Only now is nothing running, so what this worker still holds may go to others.
        with self._beating:
            shared.persist(shared.link.leave)


def _raiser(error: BaseException) -> Callback:
    def callback() -> None:
        raise error

    return callback
