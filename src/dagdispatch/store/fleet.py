"""Who is there: the leader, our workers and bare RQ workers, and what they hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dagdispatch.readiness.records import Ticket
from dagdispatch.store.channel import Channel, pairs
from dagdispatch.store.keys import Keys
from dagdispatch.store.stored import (
    LeaderInfo,
    LimitInForce,
    WorkerInfo,
    decode_leader,
    decode_limits,
    decode_ticket,
    decode_worker,
)


class Fleet(NamedTuple):
    now: float
    leader: LeaderInfo | None
    workers: dict[str, WorkerInfo]
    leases: dict[str, float]
    """When each of our workers' leases ends. A stock worker's job has one of its own."""
    ceilings: dict[tuple[str, str], float]
    """The operator's limits, by kind and name."""
    suspended: bool

    def slots(self) -> Counter[str]:
        """For each queue that a worker listens on, the slots that can take its jobs."""
        slots: Counter[str] = Counter()
        for worker in self.workers.values():
            for queue in worker.queues:
                slots[queue] += 0 if self.suspended else worker.slots
        return slots


class InFlight(NamedTuple):
    tickets: dict[str, Ticket]
    limits: list[LimitInForce]
    cooling: list[tuple[str, str, float]]
    """The token and category of each start that a rate counts, and until when."""

    def tasks_by_queue(self) -> Counter[str]:
        tasks: Counter[str] = Counter()
        for ticket in self.tickets.values():
            tasks[ticket.demand.queue] += len(ticket.tasks)
        return tasks


def amounts_held(tickets: Iterable[Ticket]) -> defaultdict[tuple[str, str], float]:
    """How much these jobs take of each limit, by kind and name."""
    held: defaultdict[tuple[str, str], float] = defaultdict(float)
    for ticket in tickets:
        for kind, name, amount in ticket.demand.amounts():
            held[kind, name] += amount
    return held


def read_fleet(channel: Channel, keys: Keys) -> Fleet:
    (seconds, microseconds), leader, described, leases, ceilings, suspended, listed = channel.call(
        ("TIME",),
        ("GET", keys.leader),
        ("HGETALL", keys.workers),
        ("ZRANGE", keys.leases, 0, -1, "WITHSCORES"),
        ("HGETALL", keys.ceilings),
        ("EXISTS", keys.rq_suspended),
        ("SMEMBERS", keys.rq_workers),
    )
    workers = {name.decode(): decode_worker(info) for name, info in pairs(described)}
    others = {key.decode().removeprefix(keys.rq_worker("")) for key in listed} - workers.keys()
    return Fleet(
        int(seconds) + int(microseconds) / 1e6,
        decode_leader(leader) if leader else None,
        workers | _stock_workers(channel, keys, sorted(others)),
        {name.decode(): float(ends) for name, ends in pairs(leases)},
        {_kind_and_name(name.decode()): float(limit) for name, limit in pairs(ceilings)},
        bool(suspended),
    )


def read_in_flight(channel: Channel, keys: Keys) -> InFlight:
    jobs, limits, cooling = channel.call(
        ("HVALS", keys.jobs),
        ("HGET", keys.meta, "limits"),
        ("ZRANGE", keys.cooling, 0, -1, "WITHSCORES"),
    )
    return InFlight(
        {ticket.token: ticket for ticket in map(decode_ticket, jobs)},
        decode_limits(limits or b"[]"),
        [(*_kind_and_name(member.decode()), float(until)) for member, until in pairs(cooling)],
    )


def set_ceiling(channel: Channel, keys: Keys, kind: str, name: str, limit: float | None) -> None:
    field = f"{kind}:{name}"
    change = (
        ("HDEL", keys.ceilings, field) if limit is None else ("HSET", keys.ceilings, field, limit)
    )
    channel.call(change, ("XADD", keys.inbox, "*", "m", '["fleet"]'))


def _kind_and_name(text: str) -> tuple[str, str]:
    kind, _, name = text.partition(":")
    return kind, name


def _stock_workers(channel: Channel, keys: Keys, names: list[str]) -> dict[str, WorkerInfo]:
    """RQ lists a killed worker for minutes. A live one listens for commands."""
    if not names:
        return {}
    fields = ("queues", "hostname", "pid", "birth")
    described = channel.call(*(("HMGET", keys.rq_worker(name), *fields) for name in names))
    listeners = channel.optional("PUBSUB", "NUMSUB", *map(keys.rq_channel, names))
    listening = listeners[1::2] if listeners else [1] * len(names)
    workers = {}
    for name, (listed, host, pid, birth), alive in zip(names, described, listening, strict=True):
        # Ours, of another namespace, have no `birth`.
        if alive and listed and birth:
            queues = [queue for q in listed.decode().split(",") if (queue := keys.queue_of(q))]
            if queues:
                workers[name] = WorkerInfo((host or b"").decode(), int(pid or 0), queues, 1, True)
    return workers
