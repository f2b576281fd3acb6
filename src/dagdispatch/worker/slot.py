"""One slot, seen from the supervisor: claim a job, have it run, and report."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep
from typing import TypeVar

from dagdispatch.clocks import Clocks
from dagdispatch.errors import DagDispatchError, ServerError
from dagdispatch.model.states import FAILED, STOPPED, Detail
from dagdispatch.state.messages import JobPayload, Report, decode_context
from dagdispatch.state.reports import Outputs
from dagdispatch.state.worker_link import Taken, WorkerLink
from dagdispatch.storage.writer import Pins
from dagdispatch.worker.authors import Listing
from dagdispatch.worker.capture import Capture
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.depot import BRIEF_BEATS, Depot
from dagdispatch.worker.endings import HANDED_BACK, NOT_STARTED
from dagdispatch.worker.files import SlotFiles
from dagdispatch.worker.fork_server import ForkServer
from dagdispatch.worker.health import Health
from dagdispatch.worker.holdings import Holdings
from dagdispatch.worker.job import Setup
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.monitor import JobMonitor
from dagdispatch.worker.processes import SlotProcesses
from dagdispatch.worker.usage import MemoryKills

T = TypeVar("T")


@dataclass
class SlotContext:
    """What a worker's slots have in common."""

    name: str
    link: WorkerLink
    clocks: Clocks
    fork_server: ForkServer
    deadlines: Deadlines
    secrets: Secrets
    processes_per_slot: int
    health: Health
    depot: Depot
    setup: Setup
    holdings: Holdings
    memory_kills: MemoryKills = field(default_factory=MemoryKills)
    last_job: float = field(default_factory=monotonic)
    """When a job last ended."""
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
    def __init__(self, shared: SlotContext, index: int) -> None:
        self._context = shared
        self._index = index
        self._link = shared.link.slot(index)
        self._sender = ThreadPoolExecutor(1, f"sender-{index}")
        self.processes = SlotProcesses(
            shared.fork_server,
            index,
            shared.deadlines,
            shared.secrets,
            shared.clocks.stop_grace,
            shared.processes_per_slot,
        )
        self._files = SlotFiles(shared.depot, shared.setup, index, self.note_pins)
        self._log_channel = shared.link.server.client_channel()
        self._monitored: tuple[str, JobMonitor] | None = None

    @property
    def token(self) -> str | None:
        return monitored[0] if (monitored := self._monitored) else None

    def serve(self) -> None:
        """Run jobs until the worker drains."""
        shared = self._context
        report: Report | None = None
        outputs: Outputs = ()
        while not shared.draining.is_set():
            try:
                claim = self._exchange(report, outputs)
            except ServerError:
                sleep(shared.clocks.reconnect)
            else:
                report, outputs = self._run(*claim) if claim else (None, ())
                if not claim:
                    self._files.tidy()
        if report:
            shared.persist(self._link.send, report, outputs)
        self.processes.retire_all()

    def serve_one(self, address: str) -> None:
        """Run the one job that a bare RQ worker has taken off its queue."""
        self._context.draining.set()
        self._context.deadlines.reset(self._index)
        if claim := self._context.persist(self._link.claim, address):
            news = self._run(*claim)
            self.processes.retire_all()
            self._context.persist(self._link.send, *news)

    def stop(self, token: str | None, ending: str, detail: Detail | None = None) -> None:
        """From any thread: stop the job with this token, if it still runs here."""
        if (monitored := self._monitored) and monitored[0] == token:
            monitored[1].stop(ending, detail)

    def kill(self) -> None:
        for process in [*self.processes.kept]:
            process.kill()

    def close(self) -> None:
        self._sender.shutdown()
        self._files.discard()
        self._files.updates.close()
        self._files.channel.close()
        self._log_channel.close()
        for process in self.processes.kept:
            process.close()

    def note_pins(self, pins: Pins) -> None:
        if held := self._link.held:
            held.pins.append(pins.confirm)

    def watch_descriptor(self) -> int:
        workspace = self._files.workspace
        return workspace.watch.descriptor if workspace and workspace.watch.works else -1

    def post(self, report: Report | None, outputs: Callable[[], Outputs]) -> Future[None]:
        return self._sender.submit(lambda: self._link.send(report, outputs()))

    def capture(self, run: str) -> Capture:
        shared = self._context
        return Capture(shared.secrets, shared.setup.scratch, brief=run in shared.link.talkative)

    def store(self, run: str, capture: Capture, *, last: bool) -> None:
        """A log that cannot be stored is cut, and fails no task."""
        shared = self._context
        give_up = monotonic() + BRIEF_BEATS * shared.clocks.heartbeat * (not shared.link.no_storage)
        while capture.has_unstored:
            try:
                storage = shared.depot.storage(self._log_channel)
                pins = capture.store(storage, storage.server.keys.run(run).meta)
            except ServerError as error:
                if last and monotonic() >= give_up:
                    capture.cut(error)
                elif last:
                    sleep(shared.clocks.reconnect)
            else:
                if pins and (held := self._link.held):
                    held.pins.append(pins.renew)
            if not last:
                return

    def _exchange(self, report: Report | None, outputs: Outputs) -> Taken | None:
        health = self._context.health
        if not health.trouble and self._context.deadlines.reset(self._index):
            return self._link.exchange(report, outputs)
        # Claim nothing until the trouble has passed and the lease is surely alive.
        if report:
            self._link.send(report, outputs)
        sleep(self._context.clocks.reconnect)
        if health.trouble:
            health.check(thorough=False)
        return None

    def _list_run_folder(self, job: JobPayload) -> Listing | None:
        """A resumed run's is copied first, or its files would seem to be this job's."""
        folders = self._context.setup.folders
        if b'"resumes"' in bytes(job.context):
            context = decode_context(job.context)
            if context.resumes and not context.shipment.snapshot:
                with suppress(OSError, DagDispatchError):  # A task that needs it tries again.
                    records = partial(self._files.reader.records, job.run)
                    folders.make(job.run, context.resumes, records)
        return folders.listing(job.run)

    def _run(self, job: JobPayload, raw: bytes) -> tuple[Report, Outputs]:
        shared = self._context
        clock_offset = shared.link.now() - monotonic()
        watch = JobMonitor(
            self.processes,
            job,
            shared.name,
            clock_offset,
            self,
            shared.secrets,
            shared.clocks.stop_grace,
        )
        self._monitored = job.token, watch
        if shared.halting.is_set() or shared.health.trouble:
            watch.stop(STOPPED)
        files = self._files.for_job(job, raw, watch)
        before = self._list_run_folder(job)
        if job.devices is None:
            report, outputs = watch.run(raw, files)
        else:
            report, outputs = watch.run_placed(raw, files, shared.holdings)
        shared.setup.folders.note(job.run, before, report.outcomes)
        shared.last_job, self._monitored = monotonic(), None
        ending = report.outcomes[-1].ending if report.outcomes else None
        if ending == HANDED_BACK:
            report.outcomes.pop()
        elif ending == NOT_STARTED:
            last = report.outcomes.pop()
            if shared.health.check(thorough=True):  # Otherwise it goes back, at no cost to it.
                report.outcomes.append(last._replace(ending=FAILED))
        elif ending == FAILED:
            shared.health.glance()
            report.outcomes[-1] = shared.memory_kills.explain(report.outcomes[-1], clock_offset)
        return report, outputs
