"""The totals that the dispatcher keeps for metrics, and the queues that it has lately seen."""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from dagdispatch.state.channel import Channel, pairs
from dagdispatch.state.commit import Commit
from dagdispatch.state.keys import Keys

BUCKETS: Final = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400, float("inf"))
"""The histograms' upper bounds, in seconds."""
QUEUES_KEPT: Final = 200
QUEUE_MEMORY: Final = 30 * 86400


class Totals(NamedTuple):
    sums: dict[str, float]
    """`wait:BOUND` and `run:BOUND` (cumulative), `wait:sum`, `run:sum` and `ended:STATE`."""
    lost_workers: int
    queues: list[str]


def add_totals(commit: Commit, amounts: Mapping[str, float]) -> None:
    for field, amount in amounts.items():
        commit.write("HINCRBYFLOAT", commit.keys.totals, field, f"{amount:.6f}")


def remember_queues(commit: Commit, queues: Iterable[str], now: float) -> None:
    key = commit.keys.known_queues
    for queue in queues:
        commit.write("ZADD", key, now, queue)
    commit.write("ZREMRANGEBYSCORE", key, "-inf", now - QUEUE_MEMORY)
    commit.write("ZREMRANGEBYRANK", key, 0, -QUEUES_KEPT - 1)


def read_totals(channel: Channel, keys: Keys) -> Totals:
    sums, lost, queues = channel.call(
        ("HGETALL", keys.totals),
        ("HGET", keys.meta, "lost_workers"),
        ("ZRANGE", keys.known_queues, 0, -1),
    )
    return Totals(
        {field.decode(): float(amount) for field, amount in pairs(sums)},
        int(lost or 0),
        [queue.decode() for queue in queues],
    )
