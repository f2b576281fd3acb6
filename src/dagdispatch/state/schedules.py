"""Schedules, and the checked graph that each keeps."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf
from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct, json

from dagdispatch.model.graph import Graph
from dagdispatch.state.channel import PAGE, Call, Channel, script
from dagdispatch.state.codec import decode_graph, encode, encode_settings
from dagdispatch.state.commit import flat
from dagdispatch.state.endings import ring
from dagdispatch.state.keys import Keys
from dagdispatch.state.messages import Shipment
from dagdispatch.state.past import KEPT_SECONDS
from dagdispatch.state.stored import Hook
from dagdispatch.state.submit import UPLOAD_SECONDS
from dagdispatch.state.ticks import TickLog

Overlap = Literal["skip", "allow", "queue"]
CatchUp = Literal["latest", "all"]
Redo = Literal["failed", "all"]

LIVE: Final = ""
BEHIND: Final = "behind"
"""Lanes, in which runs take their turns. Each backfill is one more, under its id."""
MOST_TICKS: Final = 10_000
"""In a queue, or in a backfill."""
KEPT_FACTS: Final = 5 * MOST_TICKS
_SPARED_SECONDS: Final = 86400


class Tick(Struct, frozen=True):
    """What became of one tick."""

    time: float
    run: str | None = None
    note: str | None = None
    """Why it has no run."""
    text: str = ""


class Start(Struct, frozen=True):
    """A tick that is to have a run, which may not exist yet."""

    tick: int
    take: int = 1
    lane: str = LIVE
    basis: str = ""

    @property
    def is_live_and_first(self) -> bool:
        """Its deadline then counts from the tick."""
        return self.lane == LIVE and self.take == 1


class Going(Struct, frozen=True, array_like=True):
    tick: int
    run: str
    lane: str


class StoredBackfill(Struct, frozen=True):
    id: str
    first: int
    last: int
    total: int
    max_runs: int
    redo: Redo | None
    todo: tuple[tuple[int, int], ...]
    """Each tick that it has yet to start, with the take that its run would be."""


class Era(Struct, frozen=True, array_like=True):
    """A stretch of time in which a schedule had other times than it has now."""

    cron: str
    timezone: str
    first: float
    last: float


class Schedule(Struct, frozen=True):
    name: str
    cron: str
    """Empty for a follower."""
    timezone: str
    overlap: Overlap
    params: dict[str, Any]
    path: str | None
    """The file that the graph was read from, once."""
    tasks: int
    graph: str
    """The id of the stored graph."""
    next: float
    firing: Start | float | None = None
    """The tick whose run is being submitted. Read it as `starting`: format 1 has only a time."""
    last: Tick | None = None
    last_run: str | None = None
    shipment: Shipment = Shipment()
    project: str = ""
    graph_name: str = ""
    hooks: tuple[Hook, ...] = ()
    ordered: bool = False
    """Its graph has an `inOrder` task."""
    after: tuple[str, ...] = ()
    catch_up: CatchUp = "latest"
    added: float = 0.0
    paused: bool = False
    queue: tuple[int, ...] = ()
    """Ticks that wait for their turn, the oldest first."""
    behind: tuple[int, ...] = ()
    """A follower's ticks that wait for their turn after a leader's backfill."""
    backfills: tuple[StoredBackfill, ...] = ()
    going: tuple[Going, ...] = ()
    """Its runs that may not have ended."""
    last_success: float | None = None
    left_out: int = 0
    """How many ticks got no run, apart from those of a pause."""
    steered: int = 0
    """How often it was paused, resumed, triggered or backfilled, or a backfill was cancelled."""
    former: tuple[Era, ...] = ()
    last_backfilled: float = 0.0
    """When a past tick last got a run."""
    deadline: float | None = None
    watched: tuple[float, float] = (0.0, 0.0)
    """A span of time. The webhooks have been told of each tick in it that was late with no run."""

    @property
    def version(self) -> str:
        return f"{self.graph}-{self.steered}"

    @property
    def starting(self) -> Start | None:
        firing = self.firing
        return Start(round(firing)) if isinstance(firing, float | int) else firing

    @property
    def owed(self) -> set[int]:
        """The ticks that will get a run, and have yet to."""
        waiting = (tick for each in self.backfills for tick, _ in each.todo)
        starting = [self.starting.tick] if self.starting else []
        return {*self.queue, *self.behind, *waiting, *starting}


class TickEnding(NamedTuple):
    """Word that a schedule's run has ended."""

    schedule: str
    tick: int
    stored: bytes


class StoredSchedule(NamedTuple):
    """A schedule with its stored form, which a change must quote."""

    schedule: Schedule
    text: bytes


class Schedules:
    def __init__(self, keys: Keys, channel: Channel) -> None:
        self._keys = keys
        self._channel = channel

    def all(self) -> list[Schedule]:
        texts = {text for flat in self._channel.scan(self._keys.schedules) for text in flat[1::2]}
        return sorted((_entry(text).schedule for text in texts), key=lambda each: each.name)

    def get(self, name: str) -> StoredSchedule | None:
        text = self._channel.one("HGET", self._keys.schedules, name)
        return _entry(text) if text else None

    def log(self, name: str) -> TickLog:
        return TickLog(self._keys, self._channel, name)

    def remembers_from(self, name: str) -> int | None:
        """Earlier ticks may have had runs that are forgotten. None if nothing is."""
        edge = self._channel.one(
            "ZREVRANGE", self._keys.ticks(name), KEPT_FACTS - 1, KEPT_FACTS - 1, "WITHSCORES"
        )
        return round(float(edge[1])) + 1 if edge else None

    def next_due(self) -> float:
        """When there is next something to do."""
        first, endings = self._channel.call(
            ("ZRANGE", self._keys.schedules_due, 0, 0, "WITHSCORES"),
            ("EXISTS", self._keys.tick_endings),
        )
        return 0 if endings else float(first[1]) if first else inf

    def due(self, now: float) -> list[Schedule]:
        names = self._channel.one("ZRANGEBYSCORE", self._keys.schedules_due, "-inf", now)
        return [_entry(t).schedule for t in self._channel.fields(self._keys.schedules, names) if t]

    def endings(self) -> list[TickEnding]:
        found = self._channel.one("ZRANGE", self._keys.tick_endings, 0, -1)
        decoded = zip(map(json.decode, found), found, strict=True)
        return [TickEnding(name, tick, text) for (name, tick, _), text in decoded]

    def forget(self, ending: TickEnding) -> None:
        self._channel.one("ZREM", self._keys.tick_endings, ending.stored)

    def last_ring(self) -> bytes:
        return self._channel.last_id(self._keys.bell)

    def await_ring(self, after: bytes, seconds: float) -> None:
        """Until a schedule's run ends or a schedule is changed."""
        if seconds > 0:
            self._channel.entries(self._keys.bell, after, seconds)

    def swap(
        self, old: StoredSchedule | None, new: Schedule, calls: Iterable[Call] = ()
    ) -> StoredSchedule | None:
        """Store `new` and make the calls, unless the schedule has changed since `old` was read.

        It is then due until someone has seen to it, and lets it `rest`.
        """
        entry, log = StoredSchedule(new, encode(new)), self._keys.ticks(new.name)
        # A backfill's ticks are the oldest. It needs them, as do its watchers and followers.
        spared = new.backfills or new.behind or time.time() < new.last_backfilled + _SPARED_SECONDS
        trim = "ZREMRANGEBYRANK", log, 0, -1 - KEPT_FACTS * (2 if spared else 1)
        more = [*calls, trim, ("PERSIST", log), ring(self._keys)]
        return entry if self._change(new.name, old, entry, 0, more) else None

    def rest(self, entry: StoredSchedule, alarm: float) -> bool:
        """Make a schedule not due until its next tick or `alarm`. False if it has changed
        meanwhile."""
        schedule = entry.schedule
        until = min(schedule.next if schedule.cron else inf, alarm)
        return self._change(schedule.name, entry, entry, until)

    def remove(self, old: StoredSchedule) -> bool:
        name = old.schedule.name
        return self._change(name, old, None, 0, [("EXPIRE", self._keys.ticks(name), KEPT_SECONDS)])

    def upload(self, id: str, graph: Graph) -> None:
        """Store a graph, a page at a time. It lapses unless a schedule soon takes it."""
        key = self._keys.scheduled_graph(id)
        for number, page in enumerate(_pages(graph)):
            self._channel.call(("HSET", key, number, page), ("EXPIRE", key, UPLOAD_SECONDS))

    def graph(self, schedule: Schedule) -> Graph | None:
        """None if it is gone, as it is once the schedule has been replaced or removed."""
        key, parts = self._keys.scheduled_graph(schedule.graph), []
        for number in range(1 + len(range(0, schedule.tasks, PAGE))):
            if not (text := self._channel.one("HGET", key, number)):
                return None
            parts.append(text)
        return decode_graph(parts[0], parts[1:])

    def _change(
        self,
        name: str,
        old: StoredSchedule | None,
        new: StoredSchedule | None,
        due: float,
        calls: Iterable[Call] = (),
    ) -> bool:
        keys = self._keys
        graphs = [keys.scheduled_graph(each.schedule.graph if each else "") for each in (new, old)]
        texts = [each.text if each else b"" for each in (old, new)]
        involved = [keys.schedules, keys.schedules_due, *graphs]
        return bool(
            self._channel.one(*script("schedule", involved, name, *texts, due, *flat(calls)))
        )


def _entry(text: bytes) -> StoredSchedule:
    return StoredSchedule(json.decode(text, type=Schedule), text)


def _pages(graph: Graph) -> Iterator[bytes]:
    yield encode_settings(graph.settings)
    tasks = map(vars, graph.tasks.values())
    while page := list(islice(tasks, PAGE)):
        yield encode(page)
