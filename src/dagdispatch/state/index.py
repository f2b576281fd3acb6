"""Finds runs by name, parameter and outcome, the newest first, at a cost that fits the answer.

It is one sorted set of `TERM:PLACE`. A place is a run's time and id, so places sort as runs do. A
term may list runs that no longer fit it, so a caller checks what it gets.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, Final

from dagdispatch.model.labels import param_text
from dagdispatch.model.records import Header
from dagdispatch.model.states import LATE, RUN_ENDED
from dagdispatch.state.channel import PAGE, Call, Channel
from dagdispatch.state.keys import Keys
from dagdispatch.state.stored import RunInfo

_DIGITS: Final = 16


def place_of(created: float, run: str = "") -> str:
    return f"{min(max(round(created * 1e6), 0), 10**_DIGITS - 1):0{_DIGITS}d}{run}"


def run_at(place: str) -> str:
    return place[_DIGITS:]


def terms_for(names: Iterable[str], params: Mapping[str, Any]) -> list[str]:
    texts = [*names, *(f"\0{name}={param_text(value)}" for name, value in params.items())]
    return [sha256(text.encode(errors="replace")).hexdigest()[:8] for text in texts]


def index_fields(info: RunInfo) -> dict[str, str]:
    """For the run's meta, from which the scripts list it and take it off again."""
    terms = " ".join(terms_for(sorted(info.names), info.params))
    return {"place": place_of(info.created, info.id), "terms": terms}


def ending_calls(keys: Keys, info: RunInfo, header: Header) -> Iterator[Call]:
    place = place_of(info.created, info.id)
    if header.started != info.created:
        yield "ZREM", keys.index, *(f"{state}:{place}" for state in sorted(RUN_ENDED))
    yield "ZADD", keys.index, 0, f"{header.state}:{place}"
    if info.is_late(header, 0):
        yield "ZADD", keys.index, 0, f"{LATE}:{place}"


def places(
    channel: Channel, keys: Keys, terms: Sequence[str], low: str, high: str
) -> Iterator[str]:
    """Those from `low` to just below `high` that have all the terms, the highest first."""
    if not terms:
        yield from _every_place(channel, keys, low, high)
        return
    counts = channel.call(
        *(("ZLEXCOUNT", keys.index, f"[{t}:{low}", f"({t}:{high}") for t in terms)
    )
    rarest, *others = (term for _, term in sorted(zip(counts, terms, strict=True)))
    while True:
        bounds = f"({rarest}:{high}", f"[{rarest}:{low}"
        found = channel.one("ZREVRANGEBYLEX", keys.index, *bounds, "LIMIT", 0, PAGE)
        if not found:
            return
        page = [member.decode().partition(":")[2] for member in found]
        high = page[-1]
        for term in others:
            if page:
                listed = channel.one("ZMSCORE", keys.index, *(f"{term}:{each}" for each in page))
                page = [each for each, score in zip(page, listed, strict=True) if score is not None]
        yield from page


def _every_place(channel: Channel, keys: Keys, low: str, high: str) -> Iterator[str]:
    size = 100
    while True:
        bounds = (int(high[:_DIGITS]) + 1) / 1e6, (int(low[:_DIGITS]) - 1) / 1e6
        flat = channel.one("ZREVRANGEBYSCORE", keys.runs, *bounds, "WITHSCORES", "LIMIT", 0, size)
        found = map(place_of, map(float, flat[1::2]), map(bytes.decode, flat[::2]))
        page = sorted((each for each in found if low <= each < high), reverse=True)
        yield from page
        if len(flat) < 2 * size:
            return
        high, size = (page[-1], PAGE) if page else (high, 2 * size)
