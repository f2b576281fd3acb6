"""A run's tasks in memory: read once, then kept current from the run's events."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from math import inf
from typing import Final

from dagdispatch.collector import collector_paused
from dagdispatch.model.records import Event, Record, member_ids
from dagdispatch.model.rules import stays_on_retry
from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED, FINISHED, IN_FLIGHT
from dagdispatch.queries.report import TimeReport, read_pauses, summarize
from dagdispatch.queries.shape import Shape
from dagdispatch.queries.tasks import root_failures
from dagdispatch.queries.views import TaskView
from dagdispatch.state.runs import Runs, Summary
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
_UNDONE: Final = frozenset({FAILED, BLOCKED, CANCELLED})


class Mirror(RunSnapshot):
    """One run's tasks. Its `records` has one for each row, in the file's order."""

    def __init__(self, runs: Runs, run: str) -> None:
        self._cursor = runs.last_event(run)
        self._life = _life(runs.summary(run))
        super().__init__(runs, run)
        self.rows = dict(sorted(self.rows.items(), key=lambda item: item[1].position))
        self.read_records()
        self.records = {task: self.record(task) for task in self.rows}
        self._pauses: list[tuple[float, float]] | None = None
        self._endings: dict[tuple[str | None, int], Event] | None = None

    def view(self, task: str) -> TaskView:
        """Without its result or causes."""
        return TaskView(self.rows[task].task, self.records[task])

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.rows)

    @cached_property
    def causes(self) -> dict[str, tuple[str, ...]]:
        """The root failures behind each task that has any."""
        return root_failures({task: self.view(task) for task in self._undone()})

    @cached_property
    def blocked_by(self) -> dict[str, list[str]]:
        """By root failure. A task is under each of its causes."""
        blocked = defaultdict(list)
        for task, record in self.records.items():
            for cause in self.causes.get(task, ()) if record.state == BLOCKED else ():
                blocked[cause].append(task)
        return dict(blocked)

    @cached_property
    def has_undone(self) -> bool:
        """Whether `retry` would find a task to run again."""
        return not all(
            stays_on_retry(
                self.records[id].state, self.rows[id].task.allow_failure, self._owners(id)
            )
            for id in self._undone()
        )

    def _undone(self) -> Iterator[str]:
        return (task for task, each in self.records.items() if each.state in _UNDONE)

    def _owners(self, task: str) -> Iterator[tuple[str, str | None, bool]]:
        row = self.rows[task]
        while row.group is not None:
            record, row = self.records[row.group], self.rows[row.group]
            yield record.state, record.notes.how, row.task.allow_failure

    def ending(self, task: str, attempt: int) -> Event | None:
        """How an earlier attempt ended, unless that event has been trimmed."""
        if self._endings is None:
            endings, cursor = dict[tuple[str | None, int], Event](), b"0-0"
            while stream_position(cursor) < stream_position(self._cursor):
                events, cursor = self._runs.events(self.run, cursor)
                if not events:
                    break
                _note_endings(endings, events)
            self._endings = endings
        return self._endings.get((task, attempt))

    def by_urgency(self, tasks: Iterable[str]) -> list[str]:
        return sorted(tasks, key=lambda task: _RANK[self.record(task).state])

    def report(self, runs: Runs, now: float) -> TimeReport:
        summary = runs.summary(self.run)
        if self._pauses is None:
            self._pauses = list(read_pauses(runs, self.run, inf))
        return summarize(summary, self, summary.header.ended or now, self._pauses)

    def catch_up(self, runs: Runs) -> bool:
        """False if the run must be read again.

        Events do not tell of the members that a retry drops or replaces, and old ones are trimmed.
        """
        if _life(runs.summary(self.run)) != self._life:
            return False
        self._runs = runs  # Each thread has its own.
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
            if self._endings is not None:
                _note_endings(self._endings, events)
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
        if any(
            {each.state, self.record(task).state} & _UNDONE or each.notes.how == "marked"
            for task, each in records.items()
        ):
            for derived in ("causes", "blocked_by", "has_undone"):
                vars(self).pop(derived, None)
        self.records.update(item for item in records.items() if item[0] in self.rows)


def _life(summary: Summary) -> tuple[float, int, bool]:
    """What tells that a mirror is out of date: a reset, or another run under the same id."""
    return summary.info.created, summary.header.resets, summary.header.reset is None


def _note_endings(endings: dict[tuple[str | None, int], Event], events: Iterable[Event]) -> None:
    for event in events:
        if event.state in FINISHED or (event.text and event.state not in IN_FLIGHT):
            endings.setdefault((event.task, event.attempt), event)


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
        with self._lock, collector_paused():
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
