"""What became of each tick of a schedule. It outlives the runs, and the schedule.

Facts are only ever added, to a sorted set by tick, so those who write them need not take turns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Final, NamedTuple

from msgspec import Struct, json

from dagdispatch.model.records import Header
from dagdispatch.model.states import FAILED, RUNNING, SUCCESS
from dagdispatch.state.channel import Call, Channel, pages
from dagdispatch.state.keys import Keys
from dagdispatch.state.stored import RunInfo

MISSED: Final = "missed"
"""Nothing was up to fire it."""


class Begun(Struct, array_like=True, tag="begun", frozen=True):
    tick: int
    take: int
    run: str
    text: str
    basis: str = ""
    """For a follower: a digest of the leaders' successes that this run follows."""


class Ended(Struct, array_like=True, tag="ended", frozen=True):
    tick: int
    take: int
    run: str
    state: str
    started: float
    ended: float
    late: bool
    backfill: bool
    passed: tuple[str, ...] = ()
    """If it did not succeed: the `inOrder` tasks that let the next tick's go all the same."""
    note: str | None = None
    """Why it could not be submitted, and so has no `run`."""


class LeftOut(Struct, array_like=True, tag="left", frozen=True):
    tick: int
    state: str
    """SKIPPED or MISSED."""
    note: str


Fact = Begun | Ended | LeftOut
_decode: Final = json.Decoder(Fact).decode


class TickRecord(NamedTuple):
    """One tick, by its latest run."""

    state: str
    run: str | None = None
    take: int = 0
    note: str | None = None
    ending: Ended | None = None
    basis: str = ""
    redone: int = 0
    """How often it was run again, by `retry` or with a new run."""


def ended_fact(info: RunInfo, header: Header, passed: Iterable[str] = ()) -> Ended:
    assert info.origin and header.ended is not None
    times = header.started, header.ended, info.is_late(header, 0), info.origin.backfill
    return Ended(info.origin.tick, info.origin.take, info.id, header.state, *times, (*passed,))


def basis_of(leaders: Sequence[TickRecord | None]) -> str | None:
    """What a follower's run of a tick would rest on. None unless all that it follows succeeded."""
    endings = [each.ending for each in leaders if each and each.ending and each.state == SUCCESS]
    if len(endings) < len(leaders):
        return None
    return sha256(json.encode(sorted((e.run, e.started) for e in endings))).hexdigest()[:12]


def noting(keys: Keys, schedule: str, facts: Sequence[Fact]) -> Iterator[Call]:
    for page in pages(facts):
        yield "ZADD", keys.ticks(schedule), *(w for f in page for w in (f.tick, json.encode(f)))


class TickLog:
    def __init__(self, keys: Keys, channel: Channel, schedule: str) -> None:
        self._key = keys.ticks(schedule)
        self._active = keys.active
        self._channel = channel

    def get(self, tick: int) -> TickRecord | None:
        return self.between(tick, tick).get(tick)

    def between(self, first: float, last: float) -> dict[int, TickRecord]:
        """The oldest first."""
        texts = self._channel.one("ZRANGEBYSCORE", self._key, first, last)
        while True:
            facts = defaultdict[int, list[Fact]](list)
            for fact in map(_decode, texts):
                facts[fact.tick].append(fact)
            runs = [*{f.run for e in facts.values() for f in e if not isinstance(f, LeftOut)}]
            active = self._active_among(runs)
            records = {tick: _record(each, active) for tick, each in facts.items()}
            if all(each.ending or each.state != FAILED for each in records.values()):
                return records
            # A run may have ended between the two reads.
            before, texts = texts, self._channel.one("ZRANGEBYSCORE", self._key, first, last)
            if before == texts:
                return records

    def earliest(self) -> int | None:
        first = self._channel.one("ZRANGE", self._key, 0, 0)
        return _decode(first[0]).tick if first else None

    def latest(self, most: int, since: float) -> dict[int, TickRecord]:
        """The last `most` ticks that it knows, from `since` on."""
        facts = 2 * most
        while True:
            edge = self._channel.one("ZREVRANGE", self._key, facts, facts)
            first = max(_decode(edge[0]).tick if edge else 0, since)
            found = self.between(first, float("inf"))
            if len(found) >= most or first == since:
                return dict([*found.items()][-most:])
            facts *= 2

    def runs_starting(self, prefix: str) -> dict[str, str]:
        """The latest run of each tick whose text begins so. `prefix` has no wildcard."""
        found = self._channel.search("ZSCAN", self._key, match=f'*"begun"*,"{prefix}*')
        facts = [_decode(text) for flat in found for text in flat[::2]]
        begun = [each for each in facts if type(each) is Begun and each.text.startswith(prefix)]
        return {each.text: each.run for each in sorted(begun, key=lambda f: (f.tick, f.take))}

    def _active_among(self, runs: list[str]) -> set[str]:
        asks = [("SMISMEMBER", self._active, *page) for page in pages(runs)]
        answers = (each for page in self._channel.call(*asks) for each in page) if asks else ()
        return {run for run, active in zip(runs, answers, strict=True) if active}


def _record(facts: list[Fact], active: set[str]) -> TickRecord:
    begun = [each for each in facts if isinstance(each, Begun)]
    endings = [each for each in facts if isinstance(each, Ended)]
    if not (begun or endings):
        left = next(each for each in reversed(facts) if isinstance(each, LeftOut))
        return TickRecord(left.state, note=left.note)
    take, run = max([(e.take, e.run) for e in begun] + [(e.take, e.run) for e in endings])
    basis = next((each.basis for each in begun if each.run == run), "")
    own = [each for each in endings if each.run == run]
    if run in active:
        return TickRecord(RUNNING, run, take, None, None, basis, len(endings))
    if not own:
        return TickRecord(FAILED, run, take, "how its run ended is not known", None, basis)
    last = max(own, key=lambda each: each.ended)
    return TickRecord(last.state, run or None, take, last.note, last, basis, len(endings) - 1)
