"""Schedules, and the checked graph that each keeps."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

from msgspec import Struct, json

from dagdispatch.model.graph import Graph
from dagdispatch.state.channel import PAGE, Channel, script
from dagdispatch.state.codec import decode_graph, encode, encode_settings
from dagdispatch.state.keys import Keys
from dagdispatch.state.messages import Shipment
from dagdispatch.state.submit import UPLOAD_SECONDS

Overlap = Literal["skip", "allow"]


class Tick(Struct, frozen=True):
    """What became of one tick."""

    time: float
    run: str | None = None
    note: str | None = None
    """Why it has no run."""


class Schedule(Struct, frozen=True):
    name: str
    cron: str
    timezone: str
    overlap: Overlap
    params: dict[str, Any]
    path: str | None
    """The file that the graph was read from, once."""
    tasks: int
    graph: str
    """The id of the stored graph."""
    next: float
    firing: float | None = None
    """A tick that is to have a run, which may not exist yet."""
    last: Tick | None = None
    last_run: str | None = None
    shipment: Shipment = Shipment()
    project: str = ""

    @property
    def due(self) -> float:
        """The tick to deal with next."""
        return self.firing or self.next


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

    def any_due(self, now: float) -> bool:
        return bool(self._channel.one("ZCOUNT", self._keys.schedules_due, "-inf", now))

    def due(self, now: float) -> list[StoredSchedule]:
        names = self._channel.one("ZRANGEBYSCORE", self._keys.schedules_due, "-inf", now)
        found = (_entry(text) for text in self._channel.fields(self._keys.schedules, names) if text)
        # Another caller may have fired one between the two reads.
        return [each for each in found if each.schedule.due <= now]

    def swap(self, old: StoredSchedule | None, new: Schedule) -> StoredSchedule | None:
        """Store `new`, unless the schedule has changed since `old` was read."""
        entry = StoredSchedule(new, encode(new))
        return entry if self._change(new.name, old, entry) else None

    def remove(self, old: StoredSchedule) -> bool:
        return self._change(old.schedule.name, old, None)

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

    def _change(self, name: str, old: StoredSchedule | None, new: StoredSchedule | None) -> bool:
        keys = self._keys
        graphs = [keys.scheduled_graph(each.schedule.graph if each else "") for each in (new, old)]
        texts = [each.text if each else b"" for each in (old, new)]
        due = new.schedule.due if new else 0
        involved = [keys.schedules, keys.schedules_due, *graphs]
        return bool(self._channel.one(*script("schedule", involved, name, *texts, due)))


def _entry(text: bytes) -> StoredSchedule:
    return StoredSchedule(json.decode(text, type=Schedule), text)


def _pages(graph: Graph) -> Iterator[bytes]:
    yield encode_settings(graph.settings)
    tasks = map(vars, graph.tasks.values())
    while page := list(islice(tasks, PAGE)):
        yield encode(page)
