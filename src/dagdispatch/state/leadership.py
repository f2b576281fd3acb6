"""The dispatcher's side of Redis: taking the lead, committing, and reading the inbox."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, Final, NamedTuple

from msgspec import DecodeError

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.model.records import Record
from dagdispatch.state.channel import Call, StaleError, pairs, script
from dagdispatch.state.codec import DamageError, encode
from dagdispatch.state.commit import Commit
from dagdispatch.state.fleet import (
    Fleet,
    InFlight,
    MemoryUse,
    read_fleet,
    read_in_flight,
    read_memory,
)
from dagdispatch.state.messages import FleetChanged, Message, decode_message
from dagdispatch.state.order import Order, first_in_line
from dagdispatch.state.rq import RQFailure
from dagdispatch.state.runs import Runs, RunSource, Summary
from dagdispatch.state.schedules import Schedules
from dagdispatch.state.server import Server
from dagdispatch.state.stored import LeaderInfo, RunInfo
from dagdispatch.state.submit import delete_call
from dagdispatch.state.ticks import TickLog

log = logging.getLogger("dagdispatch.dispatcher")

INBOX_BATCH: Final = 64
_BRISK: Final = 0.0005
"""After a round trip this short, with one job in flight, the next reply is polled for."""


class Entry(NamedTuple):
    id: bytes
    message: Message

    @property
    def time(self) -> float:
        return int(self.id.partition(b"-")[0]) / 1000


def _open(id: bytes, text: bytes) -> Entry:
    try:
        return Entry(id, decode_message(text))
    except (DecodeError, UnicodeDecodeError) as error:
        # Or else every leader would stop at it, for ever.
        log.error("Skipping the message %s, which cannot be read: %s.", id.decode(), error)
        return Entry(id, FleetChanged())


class Handover(NamedTuple):
    """Where the last leader left off."""

    cursor: bytes
    fence: int
    server_id: str | None
    """The server that it had accepted."""
    active: list[str]


class Leadership:
    def __init__(self, server: Server, clocks: Clocks) -> None:
        self.server = server
        self.keys = server.keys
        self.channel = server.channel(max(2 * clocks.heartbeat, 2))
        self._runs = Runs(server, self.channel)
        self.reader = self._runs.reader
        self.server_id = ""
        self._name = encode(LeaderInfo(socket.gethostname(), os.getpid(), secrets.token_hex(4)))
        self._lease_ms = round(clocks.leader_lease * 1000)
        self._epoch = ""
        self._sequence = 0
        self._stored_fence = self._sealed_fence = 0
        self._blocked = False

    def try_to_lead(self) -> Handover | None:
        keys = self.keys
        self.server_id = self.channel.server_id
        bid = self._name, secrets.token_hex(4), self._lease_ms, self._stored_fence, self.server_id
        epoch, (cursor, fence, server_id), active = self.channel.call(
            script("lead", [keys.meta, keys.leader], *bid),
            ("HMGET", keys.meta, "cursor", "fence", "server"),
            ("SMEMBERS", keys.active),
        )
        self._stored_fence = self._sealed_fence = int(fence or 0)
        if epoch is None:
            return None
        self._epoch, self._sequence = epoch.decode(), 0
        runs = sorted(run.decode() for run in active)
        return Handover(cursor or b"0-0", int(fence or 0), server_id and server_id.decode(), runs)

    def surely_leads(self) -> bool:
        with suppress(ServerError):
            return bool(self.channel.one("HGET", self.keys.meta, "epoch") == self._epoch.encode())
        return False

    def is_behind(self) -> bool:
        """Whether the server was a replica, or lacks a job that some dispatcher saw stored."""
        promoted = self.channel.info("replication").get("second_repl_offset", "-1") != "-1"
        forgetful = self.channel.one("HGET", self.keys.meta, "forgetful")
        return promoted or forgetful == self.server_id.encode()

    def stand_by(self, seconds: float) -> None:
        self._block(seconds, ("BLPOP", self.keys.vacancy, seconds))

    def interrupt(self) -> None:
        """From anywhere: cut short a wait for the inbox or for the lead."""
        if self._blocked:
            self.channel.abort()

    def _block(self, seconds: float, *calls: Call) -> list[Any]:
        self._blocked = seconds > 0
        try:
            return self.channel.call(*calls, blocks=seconds)
        finally:
            self._blocked = False

    def resign(self) -> None:
        keys = self.keys
        self.channel.call(script("resign", [keys.meta, keys.leader, keys.vacancy], self._epoch))

    def renew(self, commit: Commit) -> None:
        commit.write("SET", self.keys.leader, self._name, "PX", self._lease_ms)

    def prolong(self) -> None:
        """From any thread: keep the lease from ending while one step takes long."""
        with suppress(ServerError), closing(self.server.channel()) as channel:
            channel.one("PEXPIRE", self.keys.leader, self._lease_ms)

    def fleet(self) -> Fleet:
        return read_fleet(self.channel, self.keys)

    def in_flight(self) -> InFlight:
        return read_in_flight(self.channel, self.keys)

    def memory(self) -> MemoryUse:
        return read_memory(self.channel)

    def size_of(self, run: str) -> int:
        """About how many bytes it takes. 0 if the server does not say."""
        usage = partial(self.channel.optional, "MEMORY", "USAGE")
        return sum(usage(key, "SAMPLES", 100) or 0 for key in self.keys.run(run).all())

    def mutexes_of(self, token: str) -> list[str]:
        locks = pairs(self.channel.one("HGETALL", self.keys.locks))
        return [mutex.decode() for mutex, holder in locks if holder == token.encode()]

    def rq_failures(self, queue: str, now: float) -> list[RQFailure]:
        return self.keys.rq.failures(self.channel, queue, now)

    def a_tick_is_due(self, now: float) -> bool:
        return Schedules(self.keys, self.channel).next_due() <= now

    def in_turn(
        self, behind: Mapping[str, Sequence[str]], infos: Mapping[str, RunInfo]
    ) -> Iterator[tuple[str, str]]:
        """Those `inOrder` tasks, given by run, whose turn has come."""
        order = Order(self.keys, self.channel, self._runs)
        for run, tasks in first_in_line(behind, infos):
            with suppress(DamageError, DecodeError):  # They wait, and other runs go on.
                held = order.holdups(infos[run], tasks)
                yield from ((run, task) for task in tasks if task not in held)

    def why_superseded(self, info: RunInfo) -> str | None:
        """Why a run may not be reopened: its tick has a later run, and only that one counts."""
        origin = info.origin
        latest = origin and TickLog(self.keys, self.channel, origin.schedule).get(origin.tick)
        if not (origin and latest and latest.take > origin.take):
            return None
        later = f"run {latest.run}" if latest.run else "one that could not be submitted"
        return (
            f"Run {info.id} no longer stands for {info.label}: {later} has replaced it. "
            "Use that, or `backfill --redo`."
        )

    def stand_in(self, run: str) -> Summary:
        return self._runs.stand_in(run)

    def summaries(self, runs: Sequence[str]) -> list[Summary]:
        return self._runs.summaries(runs)

    def records(self, run: str, tasks: Sequence[str]) -> list[Record]:
        return self.reader.records(run, tasks)

    def source(self, run: str) -> RunSource:
        return RunSource(self._runs, run)

    def expired(self, now: float) -> list[str]:
        """Runs whose time is up."""
        runs = self.channel.one("ZRANGEBYSCORE", self.keys.expiry, "-inf", now, "LIMIT", 0, 500)
        return [run.decode() for run in runs]

    def retention(self) -> float | None:
        """The retention by which finished runs' times of expiry were set."""
        stored = self.channel.one("HGET", self.keys.meta, "retention")
        return float(stored) if stored else None

    def endings(self) -> Iterator[list[tuple[str, float]]]:
        """Pages of the runs that have ended, and when."""
        for flat in self.channel.search("ZSCAN", self.keys.expiry):
            found = self.summaries([run.decode() for run in flat[::2]])
            if page := [(each.info.id, each.header.ended) for each in found if each.header.ended]:
                yield page

    def begin(self) -> Commit:
        return Commit(self.keys, self._epoch)

    def seal(self, commit: Commit, cursor: bytes, fence: int) -> list[Call]:
        """Number a commit. The calls may be sent any number of times, and apply once."""
        if not commit.writes:
            return commit.scripts
        self._sequence += 1
        self._sealed_fence = fence
        head = script("commit", [self.keys.meta], self._epoch, self._sequence, cursor, fence)
        return [*commit.scripts, (*head, *commit.guards, *commit.writes)]

    def keep_pace(self, *, chain: bool) -> None:
        """Spin for replies on a `chain` of tiny tasks, where sleeping would add a sixth to each."""
        brisk = chain and time.monotonic() - self.channel.last_call < _BRISK
        self.channel.stay_awake = _BRISK if brisk else 0

    def exchange(self, calls: Sequence[Call], after: bytes, wait: float) -> list[Entry]:
        """Send `calls`, then read the inbox, waiting up to `wait` seconds for a message."""
        if self.channel.server_id != self.server_id:
            raise StaleError("the server has restarted, or another has taken its place")
        block = ("BLOCK", max(1, round(wait * 1000))) if wait > 0 else ()
        read: Call = ("XREAD", "COUNT", INBOX_BATCH, *block, "STREAMS", self.keys.inbox, after)
        streams = self._block(wait, *calls, read)[-1]
        self._stored_fence = self._sealed_fence
        if not streams:
            return []
        return [_open(id, fields[1]) for id, fields in streams[0][1]]

    def free_memory(self) -> None:
        """Let a full server drop what is due, though it takes no commit."""
        with suppress(ServerError):
            due = self.expired(self.channel.now())
            self.channel.call(*(delete_call(self.keys, run, "due") for run in due))
