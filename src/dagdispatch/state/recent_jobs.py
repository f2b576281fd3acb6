"""The jobs that a worker lately ran, which it declares to a server that may have forgotten them."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from time import monotonic
from typing import Final, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.model.records import ForgottenJob
from dagdispatch.model.results import PACKED
from dagdispatch.model.states import LOST, Outcome
from dagdispatch.state.channel import PAGE_BYTES, Channel
from dagdispatch.state.codec import decode_task, encode
from dagdispatch.state.logs import Output
from dagdispatch.state.messages import Declared, DeclaredJob, JobPayload, Report
from dagdispatch.state.reports import report_call
from dagdispatch.state.server import Server

REMEMBERED_JOBS: Final = 1000
REMEMBERED_BEATS: Final = 60
REMEMBERED_OUTPUT: Final = 64 << 20


class HeldJob(NamedTuple):
    turn: int
    payload: JobPayload
    started: float
    reports: list[Report]
    outputs: dict[tuple[str, int], Output]
    pins: list[Callable[[Channel], bool]]
    """Each pins some of its blobs on that channel's server, and tells whether all are there."""

    def vouched(self, report: Report, channel: Channel) -> Report:
        """A new server may have forgotten blobs. An attempt whose blobs are gone counts as lost."""
        if all([confirm(channel) for confirm in self.pins]):  # noqa: C419
            return report
        outcomes = [
            each._replace(ending=LOST, detail=None) if _may_name_blobs(each) else each
            for each in report.outcomes
        ]
        return replace(report, outcomes=outcomes)

    def declared_by(self, worker: str, channel: Channel) -> DeclaredJob:
        own = self.payload
        attempts = {each.task: (each.number, each.basis) for each in own.attempts}
        once = decode_task(own.attempts[0].row).on_lost == "fail"
        times = own.issued, max(self.started, own.issued)
        job = ForgottenJob(own.token, own.run, own.fence, worker, *times, attempts, once, own.rate)
        job = job._replace(views=own.views, devices=own.devices)
        return DeclaredJob(job, own.guarded, [self.vouched(r, channel) for r in self.reports[:]])


def _may_name_blobs(outcome: Outcome) -> bool:
    detail = outcome.detail
    return bool(detail and (detail.changes or (detail.result or "").startswith(PACKED)))


HeldNow = Callable[[], Mapping[int, HeldJob]]


class RecentJobs:
    def __init__(self, server: Server, worker: str, clocks: Clocks) -> None:
        self._server = server
        self._worker = worker
        self._memory = REMEMBERED_BEATS * clocks.heartbeat
        self._jobs: deque[tuple[float, HeldJob]] = deque(maxlen=REMEMBERED_JOBS)
        self._last_doubted = 0.0
        self._declared_to: str | None = None
        self._declaring: threading.Thread | None = None

    def add(self, job: HeldJob) -> None:
        self._jobs.append((monotonic(), job))

    def forget_old(self) -> None:
        """Jobs age from the end of a recovery, since what that stored may be forgotten too."""
        jobs, size = self._jobs, 0
        while jobs and max(jobs[0][0], self._last_doubted) < monotonic() - self._memory:
            jobs.popleft()
        for _, job in reversed(tuple(jobs)):
            if job.outputs:
                size += sum(len(each.head) + len(each.tail) for each in [*job.outputs.values()])
                if size > REMEMBERED_OUTPUT:
                    job.outputs.clear()

    def declare(self, server_id: str, held_now: HeldNow, patience: float) -> None:
        """Once for each server. It may be large, so a thread does it, and no heartbeat waits."""
        self._last_doubted = monotonic()
        if self._declared_to != server_id and not (self._declaring and self._declaring.is_alive()):
            self._declaring = threading.Thread(
                target=self._declare, args=(server_id, held_now), daemon=True
            )
            self._declaring.start()
            self._declaring.join(patience)

    def await_declaration(self, seconds: float) -> None:
        if self._declaring:
            self._declaring.join(seconds)

    def _declare(self, server_id: str, held_now: HeldNow) -> None:
        with suppress(ServerError), closing(self._server.channel()) as channel:
            if channel.server_id == server_id:
                held = [*held_now().values()]  # First, since a job that ends moves to the history.
                self._send(channel, [*held, *self._in_doubt(channel)])
                self._declared_to = server_id

    def _in_doubt(self, channel: Channel) -> list[HeldJob]:
        """Those of which the server has not stored the end."""
        keys, jobs = self._server.keys, [job for _, job in tuple(self._jobs)]
        fence, listed = channel.call(
            ("HGET", keys.meta, "fence"),
            ("HMGET", keys.jobs, *(job.payload.token for job in jobs), ""),
        )
        return [
            job
            for job, in_flight in zip(jobs, listed, strict=False)
            if in_flight or job.payload.fence > int(fence or 0)
        ]

    def _send(self, channel: Channel, jobs: list[HeldJob]) -> None:
        keys, worker, turn = self._server.keys, self._worker, (0, "", channel.server_id)

        def send(page: list[Raw], *, more: bool) -> None:
            message = encode((Declared.__struct_config__.tag, worker, turn[2], page, more))
            channel.call(report_call(keys, worker, turn, None, message))

        page, size = list[Raw](), 0
        for job in jobs:
            if job.reports and job.reports[-1].running is None:
                outputs = [(*key, output) for key, output in [*job.outputs.items()]]
                if outputs:
                    channel.call(report_call(keys, worker, turn, job.payload, "", outputs))
            page.append(Raw(encode(job.declared_by(worker, channel))))
            size += len(page[-1])
            if size > PAGE_BYTES // 4:
                send(page, more=True)
                page, size = [], 0
        send(page, more=False)
