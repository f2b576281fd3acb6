"""Who is there: the leader, our workers and bare RQ workers, and what they hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from msgspec import DecodeError, json

from dagdispatch.model.offers import Room
from dagdispatch.model.records import Job, LimitInForce
from dagdispatch.state.channel import Channel, pairs
from dagdispatch.state.keys import Keys
from dagdispatch.state.stored import (
    LeaderInfo,
    WorkerInfo,
    decode_job,
    decode_leader,
    decode_limits,
    decode_worker,
)

UNFIT_SECONDS: Final = 60
"""After so long, a bare worker that could not run a job gets another chance."""
LOST_SECONDS: Final = 3600
"""For so long a lost worker stays listed."""
_decode_lost: Final = json.Decoder(tuple[str, WorkerInfo]).decode


class Fleet(NamedTuple):
    now: float
    leader: LeaderInfo | None
    workers: dict[str, WorkerInfo]
    leases: dict[str, float]
    """When each of our workers' leases ends. A bare worker's job has one of its own."""
    ceilings: dict[tuple[str, str], float]
    """The operator's limits, by kind and name."""
    suspended: bool
    ties: dict[str, float] = {}  # noqa: RUF012
    """For each run that ends with its submitter, when that was last heard of."""
    lapsed: Mapping[str, WorkerInfo] = {}
    """The workers that `living` has left out."""

    def living(self) -> "Fleet":
        """Without the workers whose leases have run out, though no leader has dismissed them."""
        lapsed = {n: w for n, w in self.workers.items() if self.leases.get(n, self.now) < self.now}
        workers = {name: each for name, each in self.workers.items() if name not in lapsed}
        return self._replace(workers=workers, lapsed=lapsed)

    def slots(self) -> Counter[str]:
        """For each queue that a worker listens on, the slots that can take its jobs."""
        slots: Counter[str] = Counter()
        for worker in self.workers.values():
            for queue in worker.queues:
                slots[queue] += 0 if self.suspended else worker.slots
        return slots

    def rooms(self) -> dict[str, Room]:
        """What each of our own workers with a live lease has for placed jobs."""
        return {
            name: Room(
                each.queues, 0 if self.suspended else each.slots, each.offer, not each.no_storage
            )
            for name, each in self.workers.items()
            if each.queues and self.leases.get(name, 0) > self.now
        }

    def hidden_queues(self) -> set[str]:
        """The queues that have bare workers, none of which can run our jobs."""
        bare = [worker for worker in self.workers.values() if worker.stock]
        served = {queue for worker in bare if worker.slots for queue in worker.queues}
        return {queue for worker in bare for queue in worker.queues} - served

    def queues_without_storage(self) -> dict[str, str]:
        """The queues whose workers all fail to reach storage, each with a sentence on one."""
        seeing = {q for each in self.workers.values() if not each.no_storage for q in each.queues}
        return {
            queue: f"The worker {name} takes no jobs of shipped runs. {each.no_storage}"
            for name, each in sorted(self.workers.items())
            for queue in each.queues
            if queue not in seeing
        }

    def troubles(self, queue: str | None = None) -> list[str]:
        """A sentence on each worker, of this queue or of any, that cannot run jobs."""
        return [
            f"The {'rq worker' if each.stock else 'worker'} {name} on {each.host} cannot run jobs: "
            f"{each.trouble}"
            for name, each in sorted(self.workers.items())
            if each.trouble and each.queues and (queue is None or queue in each.queues)
        ]


class InFlight(NamedTuple):
    jobs: dict[str, Job]
    limits: list[LimitInForce]
    cooling: list[tuple[str, str, float]]
    """The token and category of each start that a rate counts, and until when."""
    damaged: Sequence[str] = ()
    """The tokens of jobs that cannot be read."""

    def holding(self, kind: str, name: str) -> list[Job]:
        jobs = self.jobs.values()
        return [job for job in jobs if any(n[:2] == (kind, name) for n in job.demand.amounts())]

    def tasks_by_queue(self) -> Counter[str]:
        tasks: Counter[str] = Counter()
        for job in self.jobs.values():
            tasks[job.demand.queue] += len(job.tasks)
        return tasks


def amounts_held(jobs: Iterable[Job]) -> defaultdict[tuple[str, str], float]:
    """How much these jobs take of each limit, by kind and name."""
    held: defaultdict[tuple[str, str], float] = defaultdict(float)
    for job in jobs:
        for kind, name, amount in job.demand.amounts():
            held[kind, name] += amount
    return held


def read_fleet(channel: Channel, keys: Keys) -> Fleet:
    (seconds, micros), leader, described, leases, ceilings, suspended, listed, ties = channel.call(
        ("TIME",),
        ("GET", keys.leader),
        ("HGETALL", keys.workers),
        ("ZRANGE", keys.leases, 0, -1, "WITHSCORES"),
        ("HGETALL", keys.ceilings),
        ("EXISTS", keys.rq.suspended),
        ("SMEMBERS", keys.rq.workers),
        ("ZRANGE", keys.ties, 0, -1, "WITHSCORES"),
    )
    workers = {name.decode(): decode_worker(info) for name, info in pairs(described)}
    others = {key.decode().removeprefix(keys.rq.worker("")) for key in listed} - workers.keys()
    now = int(seconds) + int(micros) / 1e6
    return Fleet(
        now,
        decode_leader(leader) if leader else None,
        workers | _with_troubles(channel, keys, keys.rq.bare_workers(channel, sorted(others)), now),
        {name.decode(): float(ends) for name, ends in pairs(leases)},
        {_kind_and_name(name.decode()): float(limit) for name, limit in pairs(ceilings)},
        bool(suspended),
        {run.decode(): float(heard) for run, heard in pairs(ties)},
    )


def read_lost(channel: Channel, keys: Keys, fleet: Fleet) -> dict[str, tuple[WorkerInfo, float]]:
    """The workers that were lately lost and have not come back, with the ends of their leases."""
    dismissed = channel.one(
        "ZRANGEBYSCORE", keys.lost, fleet.now - LOST_SECONDS, "+inf", "WITHSCORES"
    )
    found = [(*_decode_lost(text), float(ends)) for text, ends in pairs(dismissed)]
    found += [(name, each, fleet.leases[name]) for name, each in fleet.lapsed.items()]
    return {name: (w, ends) for name, w, ends in found if w.queues and name not in fleet.workers}


def _with_troubles(
    channel: Channel, keys: Keys, bare: dict[str, WorkerInfo], now: float
) -> dict[str, WorkerInfo]:
    notes = channel.one("MGET", *map(keys.unfit, bare)) if bare else ()
    for worker, note in zip(bare.values(), notes, strict=True):
        noticed, pid, cause = json.decode(note) if note else (0, None, None)
        if pid == worker.pid:
            worker.trouble, worker.slots = cause, int(now > noticed + UNFIT_SECONDS)
    return bare


def read_in_flight(channel: Channel, keys: Keys) -> InFlight:
    jobs, limits, cooling = channel.call(
        ("HGETALL", keys.jobs),
        ("HGET", keys.meta, "limits"),
        ("ZRANGE", keys.cooling, 0, -1, "WITHSCORES"),
    )
    readable, damaged = {}, []
    for token, text in pairs(jobs):
        try:
            readable[token.decode()] = decode_job(text)
        except DecodeError:
            damaged.append(token.decode())
    return InFlight(
        readable,
        decode_limits(limits or b"[]"),
        [(*_kind_and_name(member.decode()), float(until)) for member, until in pairs(cooling)],
        damaged,
    )


class MemoryUse(NamedTuple):
    """The bytes that count toward the server's limit, and that limit, or 0 if it has none."""

    used: int
    most: int

    @property
    def full(self) -> bool:
        return 0 < self.most <= self.used


def read_memory(channel: Channel) -> MemoryUse:
    info = channel.info("memory")
    used = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
    return MemoryUse(used, int(info.get("maxmemory", 0)))


def set_ceiling(channel: Channel, keys: Keys, kind: str, name: str, limit: float | None) -> None:
    field = f"{kind}:{name}"
    change = (
        ("HDEL", keys.ceilings, field) if limit is None else ("HSET", keys.ceilings, field, limit)
    )
    channel.call(change, ("XADD", keys.inbox, "*", "m", '["fleet"]'))


def _kind_and_name(text: str) -> tuple[str, str]:
    kind, _, name = text.partition(":")
    return kind, name
