"""The store as of one moment, read without ever holding the server for long.

The big parts are scanned first. One short script then fixes the moment, and the events between
the two bring the scanned tasks up to it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.header import Header
from dagdispatch.readiness.records import Counts, Record, Ticket
from dagdispatch.store import stored
from dagdispatch.store.channel import PAGE, Call, Channel, pages, pairs, script
from dagdispatch.store.fleet import Fleet, read_fleet, read_in_flight
from dagdispatch.store.keys import JOB_PREFIX, Keys
from dagdispatch.store.picture import Picture
from dagdispatch.store.runs import Runs
from dagdispatch.store.server import Server
from dagdispatch.store.stored import LimitInForce, RunInfo

_RUNS_AT_ONCE: Final = 500


class RunAt(NamedTuple):
    info: RunInfo
    header: Header
    counts: Counts
    size: int
    """How many tasks are stored."""
    listed_active: bool
    tickets: list[Ticket]
    picture: Picture
    moved: set[str]
    """Tasks that moved during the scan. Only their states are known."""


class FleetAt(NamedTuple):
    fleet: Fleet
    settled: bool
    """A dispatcher leads, and is not taking stock of a new server."""
    active: set[str]
    tickets: dict[str, Ticket]
    locks: dict[str, str]
    limits: list[LimitInForce]
    cooling: list[str]
    """The category of each start that a rate still counts."""
    cursor: bytes


class Camera:
    def __init__(self, server: Server, channel: Channel) -> None:
        self._keys: Keys = server.keys
        self._channel = channel
        self.runs = Runs(server, channel)

    def fleet(self) -> FleetAt:
        keys, channel = self._keys, self._channel
        fleet, cooling = read_fleet(channel, keys), read_in_flight(channel, keys).cooling
        (server, limits, cursor), active, jobs, locks = self._at_once(
            ("HMGET", keys.meta, "server", "limits", "cursor"),
            ("SMEMBERS", keys.active),
            ("HVALS", keys.jobs),
            ("HGETALL", keys.locks),
        )
        return FleetAt(
            fleet,
            fleet.leader is not None and server == channel.server_id.encode(),
            {run.decode() for run in active},
            {ticket.token: ticket for ticket in map(stored.decode_ticket, jobs)},
            {mutex.decode(): token.decode() for mutex, token in pairs(locks)},
            stored.decode_limits(limits or b"[]"),
            [category for _, category, until in cooling if until > fleet.now],
            cursor or b"0-0",
        )

    def runs_at(self, runs: Sequence[str]) -> list[RunAt]:
        """Those of `runs` that exist."""
        return [run for page in pages(runs, _RUNS_AT_ONCE) for run in self._runs_at(page)]

    def abandoned(self, at: FleetAt) -> list[Ticket]:
        """Tickets with no job to claim, no worker that holds them, and no word on its way.

        A job goes from its queue to a worker to the inbox, so looking in that order misses none.
        """
        keys, channel = self._keys, self._channel
        tokens = [token for token, each in at.tickets.items() if each.demand.queue != EXTERNAL]
        left = set(tokens) - self._claimable(tokens)
        if left:
            workers = channel.one("ZRANGE", keys.leases, 0, -1)
            for held in channel.call(*(("HVALS", keys.held(name.decode())) for name in workers)):
                left -= {value.decode().partition(":")[2] for value in held}
        cursor = at.cursor
        while left and (
            letters := channel.one("XRANGE", keys.inbox, b"(" + cursor, "+", "COUNT", PAGE)
        ):
            text = b"".join(fields[1] for _, fields in letters)
            left = {token for token in left if token.encode() not in text}
            if len(letters) < PAGE:
                break
            cursor = letters[-1][0]
        return [at.tickets[token] for token in self._ticketed(sorted(left))]

    def unticketed(self, at: FleetAt) -> list[str]:
        """The tokens of jobs that a worker could claim though no ticket stands for them."""
        queues = {*at.fleet.slots(), *(ticket.demand.queue for ticket in at.tickets.values())}
        lists = self._channel.call(*(("LRANGE", self._keys.offers(q), 0, -1) for q in queues))
        offered = [job.decode().removeprefix(JOB_PREFIX) for jobs in lists for job in jobs]
        return sorted(self._claimable(sorted(set(offered) - set(self._ticketed(offered)))))

    def _ticketed(self, tokens: Sequence[str]) -> list[str]:
        found = self._channel.fields(self._keys.jobs, tokens)
        return [token for token, ticket in zip(tokens, found, strict=True) if ticket]

    def _claimable(self, tokens: Sequence[str]) -> set[str]:
        found = self._channel.call(
            *(("HEXISTS", self._keys.rq_job(token), "assignment") for token in tokens)
        )
        return {token for token, there in zip(tokens, found, strict=True) if there}

    def _at_once(self, *calls: Call) -> list[Any]:
        words = (word for call in calls for word in (len(call), *call))
        return list(self._channel.one(*script("read", [self._keys.meta], *words)))

    def _runs_at(self, runs: Sequence[str]) -> Iterable[RunAt]:
        pictures = [Picture(self.runs, run) for run in runs]
        began = {}
        for picture in pictures:
            began[picture.run] = self.runs.last_event(picture.run)
            picture.read_records()
        jobs, *answers = self._at_once(
            ("HVALS", self._keys.jobs), *(call for run in runs for call in self._about(run))
        )
        tickets: dict[str, list[Ticket]] = {}
        for ticket in map(stored.decode_ticket, jobs):
            tickets.setdefault(ticket.run, []).append(ticket)
        for picture, answer in zip(pictures, pages(answers, 4), strict=True):
            (info, header, counts), size, active, last = answer
            if info:
                yield RunAt(
                    stored.decode_info(info),
                    stored.decode_header(header),
                    stored.decode_counts(counts),
                    size,
                    bool(active),
                    tickets.get(picture.run, []),
                    picture,
                    self._catch_up(picture, began[picture.run], last[0][0]) if last else set(),
                )

    def _about(self, run: str) -> list[Call]:
        keys = self._keys.run(run)
        return [
            ("HMGET", keys.meta, "info", "header", "counts"),
            ("HLEN", keys.rows),
            ("SISMEMBER", self._keys.active, run),
            ("XREVRANGE", keys.events, "+", "-", "COUNT", 1),
        ]

    def _catch_up(self, picture: Picture, cursor: bytes, last: bytes) -> set[str]:
        key, moved = self._keys.run(picture.run).events, set()
        while cursor != last and (
            entries := self._channel.one("XRANGE", key, b"(" + cursor, last, "COUNT", 20)
        ):
            for _, fields in entries:
                for event in stored.decode_events(fields[1]):
                    if event.task is not None:
                        picture.records[event.task] = Record(event.state, event.attempt)
                        moved.add(event.task)
            cursor = entries[-1][0]
        return moved
