"""Small summaries of a graph's last runs, which outlive them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Final

from msgspec import Struct, json

from dagdispatch.model.labels import family
from dagdispatch.model.records import Header, Record
from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED, SKIPPED, SUCCESS
from dagdispatch.state.channel import Call, Channel
from dagdispatch.state.codec import encode
from dagdispatch.state.keys import Keys
from dagdispatch.state.stored import RunInfo

KEPT_RUNS: Final = 500
KEPT_TASKS: Final = 100
KEPT_SECONDS: Final = 400 * 86400
"""From the last of them."""
_WORST_FIRST: Final = (FAILED, CANCELLED, BLOCKED, SUCCESS, SKIPPED)


class PastTask(Struct, array_like=True, gc=False):
    """One task, or all the instances of one."""

    state: str
    seconds: float | None
    """Of the longest attempt that ended one of them."""
    retried: bool
    """It was tried again without anyone asking."""
    ran: bool
    """It was executed since the run was last begun."""


class PastRun(Struct, array_like=True, gc=False):
    """One ending. A run that is retried has another."""

    run: str
    label: str
    tick: str | None
    state: str
    created: float
    started: float
    ended: float
    late: bool
    redone: bool
    tasks: dict[str, PastTask]


_decode: Final = json.Decoder(PastRun).decode


def past_calls(
    keys: Keys, info: RunInfo, header: Header, records: Mapping[str, Record]
) -> Iterator[Call]:
    """`records` are those of some of the tasks of a run that has ended."""
    families, origin, ended = defaultdict[str, list[Record]](list), info.origin, header.ended or 0
    for task, record in records.items():
        families[family(task)].append(record)
    since = header.started if header.started > info.created else 0
    tasks = {n: _task(each, since) for n, each in islice(families.items(), KEPT_TASKS)}
    redone = bool(since) or bool(origin and origin.take > 1)
    what = info.id, info.label, origin.text if origin else None, header.state
    times = info.created, header.started, ended, info.is_late(header, 0)
    text = encode(PastRun(*what, *times, redone, tasks))
    for key in map(keys.past, sorted(info.names)):
        yield "ZADD", key, ended, text
        yield "ZREMRANGEBYRANK", key, 0, -KEPT_RUNS - 1
        yield "EXPIRE", key, KEPT_SECONDS


def read_past(channel: Channel, keys: Keys, name: str) -> list[PastRun]:
    """The latest first."""
    return [*map(_decode, channel.one("ZREVRANGE", keys.past(name), 0, -1))]


def _task(records: list[Record], since: float) -> PastTask:
    longest, retried, ran = None, False, False
    for state, _, queued, started, ended, _, notes in records:
        if started and ended and not notes.how and state in (SUCCESS, FAILED):
            longest = max(longest or 0.0, round(ended - started, 3))
            retried = retried or notes.failures + notes.losses > (state == FAILED)
            ran = ran or (queued or started) >= since
        elif state == FAILED and not (notes.cause or notes.how):
            ran = ran or (ended or 0) >= since
    states = {record.state for record in records}
    worst = next((state for state in _WORST_FIRST if state in states), CANCELLED)
    return PastTask(worst, longest, retried, ran)
