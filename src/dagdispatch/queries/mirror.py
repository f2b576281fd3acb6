"""A run's tasks in memory: read once, then kept current from the run's events."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from math import inf
from typing import Final

from dagdispatch.model.records import Record, member_ids
from dagdispatch.queries.report import TimeReport, read_pauses, summarize
from dagdispatch.queries.shape import Shape
from dagdispatch.state.runs import Runs
from dagdispatch.state.snapshot import RunSnapshot
from dagdispatch.state.stored import stream_position

MOST_RUNS: Final = 16
MOST_TASKS: Final = 300_000
"""In all the mirrors together. The one in use stays, whatever its size."""
URGENCY: Final = (
    *("failed", "running", "queued", "blocked"),
    *("pending", "cancelled", "success", "skipped"),
)
"""Task states, by how much an operator wants to see them."""
_RANK: Final = {state: at for at, state in enumerate(URGENCY)}


class Mirror(RunSnapshot):
    """Its `records` has one for each row, in the file's order."""

    def __init__(self, runs: Runs, run: str) -> None:
        self._cursor = runs.last_event(run)
        super().__init__(runs, run)
        self.rows = dict(sorted(self.rows.items(), key=lambda item: item[1].position))
        self.read_records()
        self.records = {task: self.record(task) for task in self.rows}
        self._pauses: list[tuple[float, float]] | None = None

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.rows)

    def by_urgency(self, tasks: Iterable[str]) -> list[str]:
        return sorted(tasks, key=lambda task: _RANK[self.record(task).state])

    def report(self, runs: Runs, now: float) -> TimeReport:
        summary = runs.summary(self.run)
        if self._pauses is None:
            self._pauses = list(read_pauses(runs, self.run, inf))
        return summarize(summary, self, summary.header.ended or now, self._pauses)

    def catch_up(self, runs: Runs) -> bool:
        """False if the run must be read again.

        Events do not tell of the members that a retry drops, and old events are trimmed.
        """
        self._update(runs, self._changed(runs))
        counts = runs.summary(self.run).counts.states
        if runs.last_event(self.run) != self._cursor:
            return True
        return Counter([record.state for record in self.records.values()]) == Counter(counts)

    def _changed(self, runs: Runs) -> list[str]:
        last, changed = runs.last_event(self.run), dict[str | None, None]()
        while stream_position(self._cursor) < stream_position(last):
            events, self._cursor = runs.events(self.run, self._cursor)
            if not events:
                break
            changed |= dict.fromkeys(event.task for event in events)
        if None in changed:
            self._pauses = None
        return [task for task in changed if task is not None]

    def _update(self, runs: Runs, tasks: list[str]) -> None:
        records = dict(zip(tasks, runs.reader.records(self.run, tasks), strict=True))
        if new := [task for task in _with_members(records) if task not in self.rows]:
            rows = runs.rows(self.run, new)
            self.rows |= rows
            self.records |= dict.fromkeys(rows, Record())
            for derived in ("shape", "groups"):
                vars(self).pop(derived, None)
        self.records.update(item for item in records.items() if item[0] in self.rows)


def _with_members(records: Mapping[str, Record]) -> Iterator[str]:
    for task, record in records.items():
        yield task
        yield from member_ids(task, record.notes.members)


class Mirrors:
    """The runs that were looked at last. One page is drawn from them at a time."""

    def __init__(self) -> None:
        self._kept: dict[str, Mirror] = {}
        self._lock = threading.Lock()

    @contextmanager
    def current(self, runs: Runs, run: str) -> Iterator[Mirror]:
        with self._lock:
            kept = self._kept
            # It is out while it catches up, so one that an outage cut short is never used.
            mirror = kept.pop(run, None)
            if mirror is None or not mirror.catch_up(runs):
                mirror = Mirror(runs, run)
            while kept and (
                len(kept) >= MOST_RUNS
                or sum(len(each.rows) for each in (mirror, *kept.values())) > MOST_TASKS
            ):
                del kept[next(iter(kept))]
            kept[run] = mirror
            yield mirror
