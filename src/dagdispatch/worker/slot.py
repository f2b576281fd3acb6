"""One slot, seen from the supervisor: claim a job, have it run, report, and again."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import TypeVar

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.readiness.states import STOPPED, Detail
from dagdispatch.store.link import Outputs, Taken, WorkerLink
from dagdispatch.store.messages import Assignment, Report
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.keeper import Keeper
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.process import SlotProcesses
from dagdispatch.worker.watch import Watch

T = TypeVar("T")


@dataclass
class Shared:
    """What a worker's slots have in common."""

    name: str
    link: WorkerLink
    clocks: Clocks
    keeper: Keeper
    deadlines: Deadlines
    secrets: Secrets
    processes_per_slot: int
    draining: threading.Event = field(default_factory=threading.Event)
    """Claim nothing more."""
    halting: threading.Event = field(default_factory=threading.Event)
    """Start nothing more, and do not wait for a server that is away."""

    def persist(self, call: Callable[..., T], *args: object) -> T | None:
        """Repeat a call until the server answers. The heartbeat tells of the outage."""
        while True:
            try:
                return call(*args)
            except ServerError:
                if self.halting.wait(self.clocks.reconnect):
                    return None


class Slot:
    def __init__(self, shared: Shared, index: int) -> None:
        self._shared = shared
        self._index = index
        self._link = shared.link.slot(index)
        self._courier = ThreadPoolExecutor(1, f"courier-{index}")
        self.processes = SlotProcesses(
            shared.keeper,
            index,
            shared.deadlines,
            shared.secrets,
            shared.clocks.stop_grace,
            shared.processes_per_slot,
        )
        self._watched: tuple[str, Watch] | None = None

    @property
    def token(self) -> str | None:
        return watched[0] if (watched := self._watched) else None

    def serve(self) -> None:
        """Run jobs until the worker drains."""
        shared = self._shared
        report: Report | None = None
        outputs: Outputs = ()
        while not shared.draining.is_set():
            try:
                claim = self._exchange(report, outputs)
            except ServerError:
                sleep(shared.clocks.reconnect)
            else:
                report, outputs = self._run(*claim) if claim else (None, ())
        if report:
            shared.persist(self._link.send, report, outputs)
        self.processes.retire_all()

    def serve_one(self, address: str) -> None:
        """Run the one job that a stock RQ worker has taken off its queue."""
        self._shared.draining.set()
        self._shared.deadlines.reset(self._index)
        if claim := self._shared.persist(self._link.claim, address):
            news = self._run(*claim)
            self.processes.retire_all()
            self._shared.persist(self._link.send, *news)

    def stop(self, token: str | None, ending: str, detail: Detail | None = None) -> None:
        """From any thread: stop the job with this token, if it still runs here."""
        if (watched := self._watched) and watched[0] == token:
            watched[1].stop(ending, detail)

    def kill(self) -> None:
        for process in [*self.processes.kept]:
            process.kill()

    def close(self) -> None:
        self._courier.shutdown()
        for process in self.processes.kept:
            process.close()

    def _exchange(self, report: Report | None, outputs: Outputs) -> Taken | None:
        if self._shared.deadlines.reset(self._index):
            return self._link.exchange(report, outputs)
        # The lease may have ended, so claim nothing until it is renewed.
        if report:
            self._link.send(report, outputs)
        sleep(self._shared.clocks.reconnect)
        return None

    def _run(self, job: Assignment, raw: bytes) -> tuple[Report, Outputs]:
        shared = self._shared
        clock_offset = shared.link.now() - monotonic()
        watch = Watch(self.processes, job, shared.name, clock_offset, self._post, shared.secrets)
        self._watched = job.token, watch
        if shared.halting.is_set():
            watch.stop(STOPPED)
        news = watch.run(raw)
        self._watched = None
        return news

    def _post(self, report: Report | None, outputs: Outputs) -> Future[None]:
        return self._courier.submit(self._link.send, report, outputs)
