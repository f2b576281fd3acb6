"""A worker's side of Redis: its lease, and its slots' claims and reports."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

from dagdispatch.clocks import Clocks, refine_offset
from dagdispatch.errors import ServerError
from dagdispatch.model.offers import own_queue
from dagdispatch.state.channel import Call, FullError, script
from dagdispatch.state.codec import decode_task, encode
from dagdispatch.state.keys import Keys
from dagdispatch.state.logs import RUN_BYTES
from dagdispatch.state.messages import JobPayload, Report, decode_payload
from dagdispatch.state.recent_jobs import HeldJob, RecentJobs
from dagdispatch.state.reports import Outputs, report_call
from dagdispatch.state.rq import JOB_PREFIX, ShutdownListener
from dagdispatch.state.server import Server
from dagdispatch.state.stored import WorkerInfo

IDLE_SECONDS: Final = 20
"""How long an idle slot blocks before it shows that its connection still works."""

Taken = tuple[JobPayload, bytes]


class Pulse(NamedTuple):
    stop: frozenset[str]
    """Tokens of jobs that were cancelled, or are no longer this worker's."""
    shutdown: bool


def dismiss_call(
    keys: Keys, worker: str, queues: Sequence[str], epoch: str = "", lease: float = 0
) -> Call:
    ours = [keys.meta, keys.inbox, keys.held(worker), keys.leases, keys.workers, keys.nudge(worker)]
    stand_in = keys.rq.stand_in(worker)
    theirs = [keys.rq.worker(worker), keys.rq.workers, keys.rq.jobs + stand_in]
    ours += keys.wake(own_queue(worker)), keys.lost
    theirs += [key for queue in queues for key in keys.rq.listings(queue)]
    return script("dismiss", ours + theirs, worker, epoch, lease, stand_in)


class WorkerLink:
    def __init__(
        self, server: Server, name: str, queues: Sequence[str], clocks: Clocks, stock: bool = False
    ) -> None:
        self.server = server
        self.name = name
        self.queues = list(queues)
        self.clocks = clocks
        self.clock_offset = 0.0
        self.interrupted = threading.Event()
        self.recent_jobs = RecentJobs(server, name, clocks)
        self.done = 0
        self.server_id = ""
        """The server that the lease is renewed on. A claim from any other is void."""
        self.no_storage: str | None = None
        """Why the worker cannot reach storage."""
        self.shared_folder: str | None = None
        self.offer: dict[str, float | list[str]] = {}
        self.talkative: set[str] = set()
        """Runs that have nearly as much output in Redis as they may."""
        self._busy: dict[int, str] = {}
        self._stock = stock
        # A short timeout, so that an outage is seen to end in time for the cutoff.
        self._timeout = max(0.6 * clocks.heartbeat, 0.5)
        self._channel = server.channel(self._timeout)
        self._waiting = server.channel(self._timeout)
        self._slots: dict[int, SlotLink] = {}
        self._shutdown = ShutdownListener(
            partial(server.connection, self._timeout), server.keys.rq.commands(name)
        )
        self._cut_off = False

    def slot(self, number: int) -> "SlotLink":
        if number not in self._slots:
            self._slots[number] = SlotLink(self, number)
        return self._slots[number]

    def now(self) -> float:
        return time.time() + self.clock_offset

    def heartbeat(self, slots: int, trouble: str | None = None) -> Pulse:
        try:
            pulse = self._beat(slots, trouble)
        except ServerError:
            self._cut_off = True
            self._shutdown.close()
            raise
        if self._cut_off:
            # The slots' connections may lead nowhere, and would be slow to show it.
            self._cut_off = False
            for slot in tuple(self._slots.values()):
                slot.channel.abort()
        return pulse

    def wait(self, seconds: float) -> None:
        try:
            nudge = ("BLPOP", self.server.keys.nudge(self.name), round(max(seconds, 0.01), 3))
            self._waiting.call(nudge, blocks=seconds)
        except ServerError:
            self.interrupted.wait(min(seconds, self.clocks.reconnect))

    def interrupt(self) -> None:
        self.interrupted.set()
        self._waiting.abort()
        for slot in tuple(self._slots.values()):
            if slot.blocked:
                slot.channel.abort()

    def leave(self) -> None:
        try:
            self.recent_jobs.await_declaration(self.clocks.lease)
            self._channel.call(dismiss_call(self.server.keys, self.name, self.queues))
        finally:
            self._shutdown.close()
            for channel in (
                self._channel,
                self._waiting,
                *(s.channel for s in self._slots.values()),
            ):
                channel.close()

    def _beat(self, slots: int, trouble: str | None) -> Pulse:
        keys, channel = self.server.keys, self._channel
        server_id = self.server_id = channel.server_id
        held, lease = self._held(), self.clocks.lease
        queues, slots = ([], 0) if self._stock else (self.queues, slots)
        facts = trouble, self.no_storage, self.shared_folder, self.offer
        info = WorkerInfo(socket.gethostname(), os.getpid(), queues, slots, False, lease, *facts)
        own = [keys.meta, keys.inbox, keys.held(self.name), keys.leases, keys.workers]
        served = [*queues, own_queue(self.name)]
        lists = [key for queue in served for key in (keys.claimable(queue), keys.wake(queue))]
        claims = [word for at, job in held.items() for word in (at, job.turn, job.payload.token)]
        renew = script(
            "heartbeat",
            [*own, keys.jobs, keys.stops, *lists],
            *(self.name, encode(info), lease, server_id, *claims),
        )
        asked = time.time()
        now, accepted, *stop = channel.call(renew)[0]
        self.clock_offset = refine_offset(self.clock_offset, float(now), asked, time.time())
        if not accepted:
            self.recent_jobs.declare(server_id, self._held, self._timeout / 2)
        self.recent_jobs.forget_old()
        if not self._stock:
            self._show_to_rq(info, held, float(now))
        return Pulse(
            frozenset(token.decode() for token in stop), not self._stock and self._shutdown.heard()
        )

    def _show_to_rq(self, info: WorkerInfo, held: dict[int, HeldJob], now: float) -> None:
        rq, busy = (
            self.server.keys.rq,
            {at: self._queue_of(job.payload) for at, job in held.items()},
        )
        calls = rq.describe_worker(self.name, info, bool(busy), self.done, now, info.lease)
        calls += rq.describe_slots(self.name, busy, self._busy, now + info.lease)
        # This is only for `rq info`. A full server refuses it, and the lease still holds.
        with suppress(FullError):
            self._channel.call(*calls)
            self._busy = busy

    def _queue_of(self, job: JobPayload) -> str:
        return self.queues[0] if len(self.queues) == 1 else decode_task(job.attempts[0].row).queue

    def _held(self) -> dict[int, HeldJob]:
        return {slot.number: job for slot in tuple(self._slots.values()) if (job := slot.held)}


class SlotLink:
    """One slot's connection.

    Each claim has a turn number, so a call that arrives late over an old connection is void.
    """

    def __init__(self, link: WorkerLink, number: int) -> None:
        self.number = number
        self.channel = link.server.channel()
        self.held: HeldJob | None = None
        self.blocked = False
        self._last: HeldJob | None = None
        """The previous job, whose report may have to be sent again."""
        self._link = link
        self._turn = 0
        self._keys = keys = link.server.keys
        self._own = [keys.meta, keys.inbox, keys.held(link.name)]
        self._own_queue = own_queue(link.name)
        self._block: Call = (
            "BLPOP",
            *map(keys.wake, (self._own_queue, *link.queues)),
            IDLE_SECONDS,
        )
        self._claim_keys = self._keys_to_claim_from(link.queues)

    def exchange(self, report: Report | None, outputs: Outputs = ()) -> Taken | None:
        """End the last job, wait for the next and claim it, all in one round trip."""
        link = self._link
        server_id = self.channel.server_id
        self.blocked = True
        try:
            if not link.interrupted.is_set():
                log_bytes, _, claim = self.channel.call(
                    self._report_call(report, outputs, server_id),
                    self._block,
                    self._claim_call(self._claim_keys, server_id),
                    blocks=IDLE_SECONDS,
                )
                if report and log_bytes and log_bytes > RUN_BYTES // 2:
                    link.talkative.add(report.run)
                return self._note(claim, server_id)
        except ServerError:
            if not link.interrupted.is_set():
                raise
        finally:
            self.blocked = False
        self.channel.call(self._report_call(report, outputs, self.channel.server_id))
        return None

    def send(self, report: Report | None, outputs: Outputs = ()) -> None:
        final = report is not None and report.running is None
        self.channel.call(self._report_call(report, outputs, self.channel.server_id, final=final))

    def claim(self, address: str) -> Taken | None:
        """Claim the job that a bare worker popped, waiting while the dispatcher recovers."""
        token = address.partition(":")[2]
        if queue := self.channel.one("HGET", self._keys.rq.job(token), "queue"):
            server_id = self.channel.server_id
            claim = self.channel.call(
                self._report_call(None, (), server_id),
                self._claim_call(self._keys_to_claim_from([queue.decode()]), server_id, token),
            )[1]
            if claim == 0:
                raise ServerError("The dispatcher has not yet accepted this server.")
            return self._note(claim, server_id)
        return None

    def _note(self, claim: bytes | int | None, server_id: str) -> Taken | None:
        if not isinstance(claim, bytes):
            if claim == 0:
                self._link.interrupted.wait(self._link.clocks.reconnect)
            return None
        payload = decode_payload(claim)
        self.held = HeldJob(self._turn, payload, self._link.now(), [], {}, [])
        # In this order, either the heartbeat declares the job to a new server or it never starts.
        if server_id != self._link.server_id:
            self.held = None
            self.channel.close()
            raise ServerError("Another server has taken the place of the one that gave the job.")
        return payload, claim

    def _report_call(
        self, report: Report | None, outputs: Outputs, server_id: str, *, final: bool = True
    ) -> Call:
        link, held = self._link, self.held
        if held and report and not (held.reports and held.reports[-1] is report):
            held.reports.append(report)
            link.done += len(report.outcomes) if final else 0  # The last report repeats them all.
        if held and outputs:
            held.outputs.update({(task, attempt): each for task, attempt, each in outputs})
        if report and (pinning := held or self._last) and pinning.pins:
            report = pinning.vouched(report, self.channel)
        if final:
            self._turn += 1
            if held:
                link.recent_jobs.add(held)
                self.held, self._last = None, held
        turn = self._turn if final else ""
        job, message = report or (held.payload if held else None), encode(report) if report else ""
        return report_call(
            self._keys, link.name, (self.number, turn, server_id), job, message, outputs
        )

    def _claim_call(self, keys: list[str], server_id: str, token: str = "") -> Call:
        who = self._link.name, self.number, self._turn, server_id
        no_storage = int(bool(self._link.no_storage))
        return script("claim", keys, *who, self._keys.rq.jobs, JOB_PREFIX, token, no_storage)

    def _keys_to_claim_from(self, queues: Sequence[str]) -> list[str]:
        keys = self._keys
        lists = [key for q in queues for key in keys.lists(q)]
        return [*self._own, keys.rq.suspended, keys.jobs, keys.claimable(self._own_queue), *lists]
