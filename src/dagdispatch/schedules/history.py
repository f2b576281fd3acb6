"""How a graph's tasks, and a schedule's ticks, have fared over time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import ceil
from statistics import median
from typing import Final

from dagdispatch.errors import NotFoundError, UsageError
from dagdispatch.model.states import FAILED, QUEUED, SUCCESS
from dagdispatch.phrases import quoted
from dagdispatch.queries.times import When, moment
from dagdispatch.schedules.late_ticks import late_ticks, why_no_run
from dagdispatch.schedules.ticks import Ticks, ticks_of
from dagdispatch.session import Session
from dagdispatch.state import past
from dagdispatch.state.schedules import Schedules
from dagdispatch.state.ticks import TickRecord

MISSING: Final = "missing"
LISTED_TICKS: Final = 2500
_EXPLAINED: Final = 60
_RECENT: Final = 5
_FEWEST: Final = 3
_SLOWER: Final = 1.5
_NOISE: Final = 0.2
"""A task counts as slower only if it takes at least so many seconds more."""


@dataclass(frozen=True)
class TaskHistory:
    """The instances of a matrix, and the items of a `forEach`, count as one task."""

    task: str
    runs: int
    """How many runs executed it."""
    failures: int
    retries: int
    """Runs in which it was tried again by itself. What people redo is not counted."""
    failure_rate: float
    retry_rate: float
    median: float | None
    p95: float | None
    slowed: float | None
    """How many times as long its last few successes took as those before, if much longer."""


@dataclass(frozen=True)
class Cell:
    state: str
    seconds: float | None
    retried: bool


@dataclass(frozen=True)
class PastRun:
    run: str
    label: str
    tick: str | None
    state: str
    created: float
    ended: float
    seconds: float
    late: bool
    redone: bool
    kept: bool
    """The run itself still exists."""
    tasks: dict[str, Cell]


@dataclass(frozen=True)
class TickView:
    tick: str
    state: str
    """The state of its latest run, or else queued, skipped, missed or missing."""
    run: str | None = None
    note: str | None = None
    late: bool = False
    redone: int = 0
    seconds: float | None = None


@dataclass(frozen=True)
class History:
    name: str
    tasks: list[TaskHistory]
    runs: list[PastRun]
    """The latest that have ended, the newest first."""
    ticks: list[TickView]
    """The newest first."""
    counted: int
    """How many runs the figures in `tasks` come from."""
    redone: int
    """How many of those were retried, or replace an earlier run of their tick."""
    complete: bool
    """False if older runs in that time may have been forgotten."""
    more_ticks: bool
    """There may be older ticks in that time than those listed."""


def history(
    session: Session, name: str, *, since: When | None = None, runs: int = 30, ticks: int = 60
) -> History:
    """The history of a graph or a schedule. `since` lists every tick from then on, up to a
    limit."""
    unknown = NotFoundError(f"No schedule, and no run that has ended, is called {quoted(name)}.")
    if runs < 0 or ticks < 1:
        raise UsageError("history lists no fewer than 0 runs, and 1 tick.")
    if session.is_unused():
        raise unknown
    channel, keys = session.channel, session.keys
    store, now = Schedules(keys, channel), channel.now()
    entry = store.get(name)
    calendar = ticks_of(store, entry.schedule) if entry else None
    first = 0 if since is None else moment(since, now, calendar.zone if calendar else None)
    stored = past.read_past(channel, keys, name)
    most = min(ticks, LISTED_TICKS) if since is None else LISTED_TICKS
    records = store.log(name).latest(most, first)
    if not (entry or stored or records):
        raise unknown
    listed, owed = {*records}, entry.schedule.owed if entry else set()
    if entry and calendar:
        listed.update(sorted(tick for tick in owed if tick >= first)[:most])
        begin = max(first, min([*listed, entry.schedule.added or now])) if since is None else first
        begin = max(begin, min(records)) if len(records) == most else begin
        listed.update(calendar.last(most, begin, now))
    newest = sorted(listed, reverse=True)
    views = dict(zip(newest, tick_views(newest, records, owed, calendar), strict=True))
    if entry and newest:
        late = [t for t in late_ticks(store, entry.schedule, newest[-1] - 1, now) if t in views]
        for number, tick in enumerate(reversed(late)):
            note = why_no_run(store, entry.schedule, tick) if number < _EXPLAINED else None
            views[tick] = replace(views[tick], late=True, note=note)
    endings = [each for each in stored if each.ended >= first]
    latest = {each.run: each for each in reversed(endings)}
    shown = sorted(latest.values(), key=lambda each: -each.created)[:runs]
    kept = session.runs.created([each.run for each in shown])
    return History(
        name=name,
        tasks=_by_task(endings),
        runs=[_past_run(each, each.run in kept) for each in shown],
        ticks=[*views.values()],
        counted=len(latest),
        redone=sum(each.redone for each in latest.values()),
        complete=len(endings) < past.KEPT_RUNS,
        more_ticks=len(listed) >= most,
    )


def tick_views(
    ticks: Iterable[int], records: Mapping[int, TickRecord], owed: set[int], calendar: Ticks | None
) -> list[TickView]:
    views = []
    for tick in ticks:
        text = calendar.text(tick) if calendar else datetime.fromtimestamp(tick, UTC).isoformat()
        if tick in owed or tick not in records:
            views.append(TickView(text, QUEUED if tick in owed else MISSING))
            continue
        state, run, _, note, ending, _, redone = records[tick]
        seconds = ending.ended - ending.started if ending and run else None
        views.append(
            TickView(text, state, run, note, bool(ending and ending.late), redone, seconds)
        )
    return views


def _past_run(run: past.PastRun, kept: bool) -> PastRun:
    cells = {task: Cell(each.state, each.seconds, each.retried) for task, each in run.tasks.items()}
    times = run.created, run.ended, run.ended - run.started
    return PastRun(
        run.run, run.label, run.tick, run.state, *times, run.late, run.redone, kept, cells
    )


def _by_task(endings: list[past.PastRun]) -> list[TaskHistory]:
    """Each task's figures, in the order of the latest run that succeeded."""
    executed = defaultdict[str, list[past.PastTask]](list)
    for run in endings:
        for task, each in run.tasks.items():
            executed[task] += [each] if each.ran else []
    model = next((each.tasks for each in endings if each.state == SUCCESS), {})
    names = [*dict.fromkeys([*(endings[0].tasks if endings else ()), *executed])]
    order = {task: at for at, task in enumerate(model)}
    chosen = sorted(names[: 2 * past.KEPT_TASKS], key=lambda task: order.get(task, len(order)))
    return [_task(task, executed[task]) for task in chosen]


def _task(task: str, executed: list[past.PastTask]) -> TaskHistory:
    runs, retries = len(executed), sum(each.retried for each in executed)
    failures = sum(each.state == FAILED for each in executed)
    times = [e.seconds for e in executed if e.state == SUCCESS and e.seconds is not None]
    usual = median(times) if times else None
    p95 = sorted(times)[ceil(0.95 * len(times)) - 1] if times else None
    rates = failures / (runs or 1), retries / (runs or 1)
    return TaskHistory(task, runs, failures, retries, *rates, usual, p95, _slowed(times))


def _slowed(times: list[float]) -> float | None:
    """`times` has the latest first."""
    recent = min(_RECENT, len(times) // 2)
    if recent < _FEWEST:
        return None
    now, before = median(times[:recent]), max(median(times[recent:]), 0.001)
    return round(now / before, 1) if now >= max(_SLOWER * before, before + _NOISE) else None
