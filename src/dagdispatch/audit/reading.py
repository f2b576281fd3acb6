"""The stored state as of one moment, read without ever holding the server for long.

The big parts are scanned first. One short script then fixes the moment, and the events between
the two bring the scanned tasks up to it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.records import Counts, Header, Job, LimitInForce, Record
from dagdispatch.state import stored
from dagdispatch.state.channel import PAGE, Call, Channel, pages, pairs, script
from dagdispatch.state.commit import flat
from dagdispatch.state.fleet import Fleet, read_fleet, read_in_flight, read_memory
from dagdispatch.state.keys import Keys
from dagdispatch.state.rq import JOB_PREFIX, PAYLOAD
from dagdispatch.state.runs import Runs
from dagdispatch.state.server import Server
from dagdispatch.state.snapshot import RunSnapshot
from dagdispatch.state.stored import RunInfo

_RUNS_AT_ONCE: Final = 500


class RunReading(NamedTuple):
    info: RunInfo
    header: Header
    counts: Counts
    size: int
    """How many tasks are stored."""
    listed_active: bool
    jobs: list[Job]
    snapshot: RunSnapshot
    moved: set[str]
    """Tasks that moved during the scan. Only their states are known."""


class FleetReading(NamedTuple):
    fleet: Fleet
    settled: bool
    """A dispatcher leads, and is not recovering after a change of server."""
    active: set[str]
    jobs: dict[str, Job]
    locks: dict[str, str]
    limits: list[LimitInForce]
    cooling: list[str]
    """The category of each start that a rate still counts."""
    cursor: bytes


class AuditReader:
    def __init__(self, server: Server, channel: Channel) -> None:
        self._keys: Keys = server.keys
        self._channel = channel
        self.runs = Runs(server, channel)

    def fleet(self) -> FleetReading:
        keys, channel = self._keys, self._channel
        fleet, cooling = read_fleet(channel, keys), read_in_flight(channel, keys).cooling
        (server, limits, cursor), active, jobs, locks = self._at_once(
            ("HMGET", keys.meta, "server", "limits", "cursor"),
            ("SMEMBERS", keys.active),
            ("HVALS", keys.jobs),
            ("HGETALL", keys.locks),
        )
        return FleetReading(
            fleet,
            fleet.leader is not None and server == channel.server_id.encode(),
            {run.decode() for run in active},
            {job.token: job for job in map(stored.decode_job, jobs)},
            {mutex.decode(): token.decode() for mutex, token in pairs(locks)},
            stored.decode_limits(limits or b"[]"),
            [category for _, category, until in cooling if until > fleet.now],
            cursor or b"0-0",
        )

    def server_is_full(self) -> bool:
        return read_memory(self._channel).full

    def runs_at(self, runs: Sequence[str]) -> list[RunReading]:
        """Those of `runs` that exist."""
        return [run for page in pages(runs, _RUNS_AT_ONCE) for run in self._runs_at(page)]

    def abandoned(self, at: FleetReading) -> list[Job]:
        """Jobs that no worker can claim, that none holds, and of which no report is on its way.

        A job goes from its queue to a worker to the inbox, so looking in that order misses none.
        """
        keys, channel = self._keys, self._channel
        tokens = [token for token, each in at.jobs.items() if each.demand.queue != EXTERNAL]
        left = set(tokens) - self._claimable(tokens)
        if left:
            workers = channel.one("ZRANGE", keys.leases, 0, -1)
            for held in channel.call(*(("HVALS", keys.held(name.decode())) for name in workers)):
                left -= {value.decode().partition(":")[2] for value in held}
        cursor = at.cursor
        while left and (
            entries := channel.one("XRANGE", keys.inbox, b"(" + cursor, "+", "COUNT", PAGE)
        ):
            text = b"".join(fields[1] for _, fields in entries)
            left = {token for token in left if token.encode() not in text}
            if len(entries) < PAGE:
                break
            cursor = entries[-1][0]
        return [at.jobs[token] for token in self._listed(sorted(left))]

    def unlisted(self, at: FleetReading) -> list[str]:
        """The tokens of RQ jobs that a worker could claim, though they are not in flight."""
        queues = {*at.fleet.slots(), *(job.queue for job in at.jobs.values())}
        lists = self._channel.call(*(("LRANGE", self._keys.claimable(q), 0, -1) for q in queues))
        queued = [job.decode().removeprefix(JOB_PREFIX) for jobs in lists for job in jobs]
        return sorted(self._claimable(sorted(set(queued) - set(self._listed(queued)))))

    def _listed(self, tokens: Sequence[str]) -> list[str]:
        found = self._channel.fields(self._keys.jobs, tokens)
        return [token for token, job in zip(tokens, found, strict=True) if job]

    def _claimable(self, tokens: Sequence[str]) -> set[str]:
        found = self._channel.call(
            *(("HEXISTS", self._keys.rq.job(token), PAYLOAD) for token in tokens)
        )
        return {token for token, there in zip(tokens, found, strict=True) if there}

    def _at_once(self, *calls: Call) -> list[Any]:
        return list(self._channel.one(*script("read", [self._keys.meta], *flat(calls))))

    def _runs_at(self, runs: Sequence[str]) -> Iterable[RunReading]:
        snapshots = [RunSnapshot(self.runs, run) for run in runs]
        began = {}
        for snapshot in snapshots:
            began[snapshot.run] = self.runs.last_event(snapshot.run)
            snapshot.read_records()
        in_flight, *answers = self._at_once(
            ("HVALS", self._keys.jobs), *(call for run in runs for call in self._about(run))
        )
        jobs: dict[str, list[Job]] = {}
        for job in map(stored.decode_job, in_flight):
            jobs.setdefault(job.run, []).append(job)
        for snapshot, answer in zip(snapshots, pages(answers, 4), strict=True):
            (info, header, counts), size, active, last = answer
            if info:
                yield RunReading(
                    stored.decode_info(info),
                    stored.decode_header(header),
                    stored.decode_counts(counts),
                    size,
                    bool(active),
                    jobs.get(snapshot.run, []),
                    snapshot,
                    self._catch_up(snapshot, began[snapshot.run], last[0][0]) if last else set(),
                )

    def _about(self, run: str) -> list[Call]:
        keys = self._keys.run(run)
        return [
            ("HMGET", keys.meta, "info", "header", "counts"),
            ("HLEN", keys.rows),
            ("SISMEMBER", self._keys.active, run),
            ("XREVRANGE", keys.events, "+", "-", "COUNT", 1),
        ]

    def _catch_up(self, snapshot: RunSnapshot, cursor: bytes, last: bytes) -> set[str]:
        key, moved = self._keys.run(snapshot.run).events, set()
        while cursor != last and (
            entries := self._channel.one("XRANGE", key, b"(" + cursor, last, "COUNT", 20)
        ):
            for _, fields in entries:
                for event in stored.decode_events(fields[1]):
                    if event.task is not None:
                        snapshot.records[event.task] = Record(event.state, event.attempt)
                        moved.add(event.task)
            cursor = entries[-1][0]
        return moved
