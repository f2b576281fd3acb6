"""The dispatcher's side of the store: taking the lead, committing, and reading the inbox."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Final, Literal, NamedTuple

from msgspec import DecodeError

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.readiness.records import Ticket
from dagdispatch.store.channel import Call, StaleError, script
from dagdispatch.store.commit import Commit
from dagdispatch.store.keys import JOB_PREFIX
from dagdispatch.store.link import dismiss_call
from dagdispatch.store.messages import FleetChanged, Message, decode_message, encode
from dagdispatch.store.server import Server
from dagdispatch.store.stored import LeaderInfo
from dagdispatch.store.submit import delete_call

log = logging.getLogger("dagdispatch.dispatcher")

INBOX_BATCH: Final = 64


class Letter(NamedTuple):
    id: bytes
    message: Message

    @property
    def time(self) -> float:
        return int(self.id.partition(b"-")[0]) / 1000


def _open(id: bytes, text: bytes) -> Letter:
    try:
        return Letter(id, decode_message(text))
    except (DecodeError, UnicodeDecodeError) as error:
        # Or else every leader would stop at it, for ever.
        log.error("Skipping the message %s, which cannot be read: %s.", id.decode(), error)
        return Letter(id, FleetChanged())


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
        """Whether the server was a replica, or lacks a grant that some dispatcher saw stored."""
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

    def seal(self, commit: Commit, cursor: bytes, fence: int) -> Call:
        """Number a commit. The call may be sent any number of times, and applies once."""
        self._sequence += 1
        self._sealed_fence = fence
        head = self._epoch, self._sequence, cursor, fence
        return (
            *script("commit", [self.keys.meta], *head),
            *commit.guards,
            *commit.writes,
        )

    def exchange(self, calls: Sequence[Call], after: bytes, wait: float) -> list[Letter]:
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

    def withdraw(self, ticket: Ticket, how: Literal["any", "stray", "quiet"] = "any") -> Call:
        keys, queue, token = self.keys, ticket.demand.queue, ticket.token
        lists = keys.offers(queue), keys.rq_queue(queue), keys.wake(queue)
        involved = [keys.meta, keys.inbox, keys.rq_job(token), *lists]
        return script("withdraw", involved, self._epoch, token, JOB_PREFIX + token, how)

    def confirm(self, worker: str, tokens: Sequence[str]) -> Call:
        keys = self.keys
        return script("confirm", [keys.meta, keys.inbox, keys.held(worker)], self._epoch, *tokens)

    def dismiss(self, worker: str, queues: Sequence[str]) -> Call:
        return dismiss_call(self.keys, worker, queues, self._epoch)

    def expiries(self, now: float) -> Iterator[tuple[str, Call]]:
        """Runs whose time is up, each with the call that deletes it."""
        keys = self.keys
        for run in self.channel.one("ZRANGEBYSCORE", keys.expiry, "-inf", now, "LIMIT", 0, 500):
            yield run.decode(), delete_call(keys, run.decode(), "due")

    def free_memory(self) -> None:
        """Let a full server drop what is due, though it takes no commit."""
        with suppress(ServerError):
            self.channel.call(*(call for _, call in self.expiries(self.channel.now())))
