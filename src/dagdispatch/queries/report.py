"""Where a run's time went: the path that bounded it, its slowest tasks, and its use of slots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from heapq import nlargest
from typing import Final

from dagdispatch.collector import collector_paused
from dagdispatch.model.offers import MEMORY
from dagdispatch.model.records import Record
from dagdispatch.model.states import CANCELLED, FINISHED, PAUSED, RUNNING, SUCCESS
from dagdispatch.session import Session
from dagdispatch.state.runs import Runs, Summary
from dagdispatch.state.snapshot import RunSnapshot

SLOWEST: Final = 10
_TRIFLE: Final = 32 << 20
WORKER: Final = "worker"
RETRY: Final = "retry"
DELAY: Final = "delay"
POLL: Final = "poll"
CLAIM: Final = "claim"
DISPATCH: Final = "dispatch"


@dataclass(frozen=True, slots=True)
class Step:
    """One task on the path. Its seconds add up to `ended - ready`."""

    task: str
    state: str
    ready: float
    ended: float
    seconds: dict[str, float]
    """`running`, and each thing that it waited for: `mutex`, `cap`, `budget`, `rate`,
    `maxParallel`, `requests`, `worker`, `retry`, `claim` (an external task), `delay`, `poll`,
    `order`, `paused` or `dispatch`."""


@dataclass(frozen=True)
class Timing:
    task: str
    state: str
    seconds: float
    """In all its attempts."""
    attempts: int


@dataclass(frozen=True)
class SlotUse:
    busy_seconds: float
    mean: float
    peak: int
    by_worker: dict[str, float]
    """Busy seconds, of each task's last attempt."""


@dataclass(frozen=True)
class MemoryUse:
    task: str
    requested: int
    peak: int


@dataclass(frozen=True)
class TimeReport:
    run: str
    state: str
    seconds: float
    """From submit to the end, or to now."""
    split: dict[str, float]
    """The seconds of the path, summed by kind, the largest first. They add up to `seconds`."""
    path: list[Step]
    slowest: list[Timing]
    slots: SlotUse
    misjudged: list[MemoryUse]
    """Tasks that used much more memory than they requested, and then those that used much less."""


@collector_paused()
def make_report(session: Session, run: str) -> TimeReport:
    summary = session.runs.summary(run)
    snapshot = RunSnapshot(session.runs, run)
    snapshot.read_records()
    end = summary.header.ended or session.channel.now()
    return summarize(summary, snapshot, end, list(read_pauses(session.runs, run, end)))


def summarize(
    summary: Summary, snapshot: RunSnapshot, end: float, pauses: list[tuple[float, float]]
) -> TimeReport:
    start = summary.info.created
    path = _Walk(snapshot, summary, end, pauses).path()
    split: defaultdict[str, float] = defaultdict(float)
    for step in path:
        for kind, seconds in step.seconds.items():
            split[kind] += seconds
    split[DISPATCH] += end - (path[-1].ended if path else start)
    ran = {task: record for task, record in snapshot.records.items() if record.started}
    executed = (task for task, record in ran.items() if record.notes.how != "cached")
    slowest = nlargest(SLOWEST, executed, key=lambda task: _running(ran[task], end))
    on_workers = [record for task, record in ran.items() if not _external(snapshot, task)]
    return TimeReport(
        summary.info.id,
        summary.header.state,
        end - start,
        {kind: split[kind] for kind in sorted(split, key=lambda k: -split[k]) if split[kind] > 0},
        path,
        [Timing(t, ran[t].state, _running(ran[t], end), ran[t].attempts) for t in slowest],
        _slot_use(on_workers, start, end),
        _misjudged(snapshot, ran),
    )


def _misjudged(snapshot: RunSnapshot, ran: Mapping[str, Record]) -> list[MemoryUse]:
    measured = ((id, each.notes.usage) for id, each in ran.items() if each.notes.usage)
    uses = [
        MemoryUse(id, requested, usage[0])
        for id, usage in measured
        if id in snapshot.rows and (requested := snapshot.rows[id].task.requests.get(MEMORY))
    ]
    over = [use for use in uses if use.peak > 1.25 * use.requested + _TRIFLE]
    under = [u for u in uses if 2 * u.peak + _TRIFLE < u.requested and ran[u.task].state == SUCCESS]
    return [
        use
        for some in (over, under)
        for use in nlargest(SLOWEST, some, key=lambda use: abs(use.peak - use.requested))
    ]


def _external(snapshot: RunSnapshot, task: str) -> bool:
    return task in snapshot.rows and bool(snapshot.rows[task].task.external)


def _running(record: Record, now: float) -> float:
    last = (record.ended or now) - record.started if record.started else 0.0
    return last + record.notes.ran_before


def read_pauses(runs: Runs, run: str, end: float) -> Iterator[tuple[float, float]]:
    since = None
    events, cursor = runs.events(run, b"0-0")
    while events and events[0].time <= end:
        for event in events:
            if event.task is None:
                if since:
                    yield since, event.time
                since = event.time if event.state == PAUSED else None
        events, cursor = runs.events(run, cursor)
    if since:
        yield since, end


def _slot_use(records: list[Record], start: float, end: float) -> SlotUse:
    by_worker: defaultdict[str, float] = defaultdict(float)
    for record in records:
        by_worker[record.worker or ""] += (record.ended or end) - (record.started or end)
    starts = sorted(record.started or end for record in records)
    ends = sorted(record.ended or end for record in records)
    peak = ended = 0
    for begun, moment in enumerate(starts, 1):
        while ended < begun - 1 and ends[ended] <= moment:
            ended += 1
        peak = max(peak, begun - ended)
    busy = sum(_running(record, end) for record in records)
    return SlotUse(busy, busy / (end - start) if end > start else 0.0, peak, dict(by_worker))


class _Walk:
    """Back from the task that ended last, each time to the task whose end let it go ahead."""

    def __init__(
        self, snapshot: RunSnapshot, summary: Summary, end: float, pauses: list[tuple[float, float]]
    ) -> None:
        self._snapshot = snapshot
        self._start = summary.info.created
        self._retried = summary.header.started
        self._over = summary.header.ended is not None
        self._end = end
        self._pauses = pauses

    def path(self) -> list[Step]:
        tasks: dict[str, None] = {}
        task = self._last_task()
        while task is not None and task not in tasks:
            tasks[task] = None
            task = self._before(task)
        steps, ready = [], self._start
        for task in reversed(tasks):
            steps.append(self._step(task, ready))
            ready = steps[-1].ended
        return steps

    def _last_task(self) -> str | None:
        snapshot = self._snapshot
        if not self._over:
            unfinished = (t for t in snapshot.rows if snapshot.record(t).state not in FINISHED)
            going = [t for t in unfinished if not snapshot.expanded(t) and snapshot.is_released(t)]
            if going:
                return min(going, key=lambda task: snapshot.record(task).started or self._end)
        # What a stop cancelled before it began held nothing up.
        return self._latest(
            task
            for task, record in snapshot.records.items()
            if task in snapshot.rows and (record.state != CANCELLED or record.started)
        )

    def _latest(self, tasks: Iterable[str]) -> str | None:
        record = self._snapshot.record
        last = max(tasks, key=lambda task: record(task).ended or 0.0, default=None)
        return last if last is not None and (record(last).ended or 0.0) >= self._start else None

    def _before(self, task: str) -> str | None:
        snapshot = self._snapshot
        if snapshot.expanded(task) and (member := self._latest(snapshot.groups.get(task, ()))):
            return member
        return self._latest(filter(None, [snapshot.released_by(task)]))

    def _step(self, task: str, ready: float) -> Step:
        record = self._snapshot.record(task)
        notes = record.notes
        ended = max(ready, min(record.ended or self._end, self._end))
        external = _external(self._snapshot, task)
        lacked = notes.lacked or (CLAIM if external else WORKER)
        stages: list[tuple[str, float]] = [(RETRY, self._retried)] if ended > self._retried else []
        row = self._snapshot.rows.get(task)
        if row and row.task.delay and notes.ready_at:
            stages.append((DELAY, notes.ready_at + row.task.delay))
        if first := notes.first_started:
            # Earlier attempts are known only by their sum, so they count as one.
            stages += [(lacked, first), (RUNNING, first + notes.ran_before)]
            lacked = POLL if row and row.task.poll else RETRY
        elif record.ended and not (record.queued or external):
            lacked = DISPATCH
        stages += [(lacked, record.queued or ended), (WORKER, record.started or ended)]
        seconds: defaultdict[str, float] = defaultdict(float)
        at = ready
        for kind, until in (*stages, (RUNNING, ended)):
            until = max(at, min(until, ended))
            paused = 0.0 if kind == RUNNING else self._paused(at, until)
            seconds[PAUSED] += paused
            seconds[kind] += until - at - paused
            at = until
        return Step(task, record.state, ready, ended, {k: s for k, s in seconds.items() if s > 0})

    def _paused(self, since: float, until: float) -> float:
        return sum(max(0.0, min(until, end) - max(since, start)) for start, end in self._pauses)
