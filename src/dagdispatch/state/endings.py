"""All that is written along with a run's end, so that both are stored or neither is."""

from collections.abc import Iterator, Mapping, Sequence

from dagdispatch.model.records import Header, Record
from dagdispatch.model.states import SUCCESS
from dagdispatch.state import index
from dagdispatch.state.channel import Call
from dagdispatch.state.codec import encode
from dagdispatch.state.keys import Keys
from dagdispatch.state.past import past_calls
from dagdispatch.state.stored import RunInfo
from dagdispatch.state.ticks import ended_fact, noting


def remembering(
    keys: Keys,
    info: RunInfo,
    header: Header,
    records: Mapping[str, Record],
    passed: Sequence[str] = (),
) -> Iterator[Call]:
    """The calls that add an ended run to what `runs` and `history` read."""
    yield from index.ending_calls(keys, info, header)
    yield from past_calls(keys, info, header, records)
    if origin := info.origin:
        fact = ended_fact(info, header, () if header.state == SUCCESS else passed)
        yield from noting(keys, origin.schedule, [fact])


def announcing(keys: Keys, info: RunInfo, now: float) -> Iterator[Call]:
    """The calls that tell whoever fires the schedules that a tick's run has ended."""
    if origin := info.origin:
        yield "ZADD", keys.tick_endings, now, encode((origin.schedule, origin.tick, now))
        yield ring(keys)


def ring(keys: Keys) -> Call:
    """Wake those who fire schedules."""
    return "XADD", keys.bell, "MAXLEN", 1, "*", "", ""
