"""A run of the real engine on a made-up clock. Each task succeeds in its estimated time."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from heapq import heappop, heappush
from math import inf
from random import Random
from typing import Any

from dagdispatch.engine.changes import NewJob, RunChanges
from dagdispatch.engine.engine import Engine
from dagdispatch.errors import UsageError
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.expansion import Child
from dagdispatch.model.graph import Graph, Rate
from dagdispatch.model.offers import Offer, Room
from dagdispatch.model.plugins import BUILT_IN_SORTERS
from dagdispatch.model.records import Counts, Header, Record, Row, RunSpec
from dagdispatch.model.states import FAILED, SUCCESS, Detail, Outcome
from dagdispatch.model.task import keys_with
from dagdispatch.phrases import quoted
from dagdispatch.planning.progress import no_result
from dagdispatch.planning.simulation import (
    POOL,
    SECOND,
    Workload,
    duration_of,
    only_walks,
    simulate,
)

LARGE = 20_000
_RUN = "plan"
_FOR_THE_ENGINE = keys_with(affects="flow") - {"id", "depends_on", "queue"}


class Rehearsal:
    """One such run. It is also the engine's `Source` for it. Times are in microseconds."""

    def __init__(
        self, graph: Graph, ranks: Sequence[int], slots: int | None, offer: Offer | None = None
    ) -> None:
        """With no `offer`, requests count for nothing."""
        self._graph = graph
        self._offer = offer
        self.child = cache(self._child)
        self._walks = only_walks(graph)
        tasks = enumerate(graph.tasks.values())
        self.rows = {task.id: Row(task, at, ranks[at]) for at, task in tasks}
        """Every task of the run, each group before its members."""
        self.records: dict[str, Record] = {}
        self.started: list[str] = []
        """The tasks that needed a worker or a claim, in the order of starting."""
        self.ready_first: list[str] = []
        self.ended_first: set[str] = set()
        """Those that were ready, and those that had ended, before any time had passed."""
        self.stuck: list[str] = []
        """Those that were ready and could never start."""
        if len(graph) < LARGE or offer or not self._simulate(ranks, slots):
            self._run(slots or inf)

    def row_pages(self) -> Iterable[Iterable[Row]]:
        return [self.rows.values()]

    def record_pages(self) -> Iterable[Mapping[str, Record]]:
        return ()

    def decode(self, row: Row) -> Row:
        if row.task.delay:
            row = row._replace(task=row.task.with_keys(delay=round(row.task.delay * SECOND)))
        if self._walks and not row.task.has_action:
            row = row._replace(task=row.task.with_keys(run="true"))
        if row.task.ready_timeout:
            row = row._replace(task=row.task.with_keys(ready_timeout=None))
        return row

    def encode(self, row: Row) -> Row:
        if row.task.delay:
            return row._replace(task=row.task.with_keys(delay=row.task.delay / SECOND))
        return row

    def size(self, row: Row) -> int:
        return 0

    def _child(self, key: str) -> Child:
        child = Child.of(self._graph.settings.children[key])
        rows = [*map(self.decode, child.rows())]
        return child._replace(rows=lambda: rows)

    def result(self, task: str) -> Generator[None, None, Any]:
        yield no_result(task)

    def attempt(self, new: NewJob) -> Detail | None:
        """What a job's one task has to say of its success."""
        return None

    def note(self, changes: RunChanges) -> None:
        """Called with the changes of each step."""

    def _simulate(self, ranks: Sequence[int], slots: int | None) -> bool:
        """Use the quick simulation if only admission decides anything. Tell whether that was
        done."""
        graph, ids = self._graph, self._graph.edges.ids
        if graph.settings.sorter not in (None, *BUILT_IN_SORTERS) or not all(
            _FOR_THE_ENGINE.isdisjoint(task.__dict__) and (self._walks or task.call or task.run)
            for task in graph.tasks.values()
        ):
            return False
        work = Workload.of(graph, slots, {})
        started, starts, ends, _, progress = simulate(work, ranks)
        if not progress.unfinished:
            self.started = [ids[at] for at in started]
            record = cache(partial(Record, SUCCESS, 1, None))
            self.records = dict(zip(ids, map(record, starts, ends), strict=True))
            self.ready_first = [id for id, task in graph.tasks.items() if not task.depends_on]
        return not progress.unfinished

    def _run(self, slots: float) -> None:
        settings = self._graph.settings
        engine = Engine(Random(0), batches=False, places=bool(self._offer))
        engine.set_rooms({POOL: Room([POOL], slots, self._offer or {})})
        rates = {name: Rate(n, round(s * SECOND)) for name, (n, s) in settings.limits.rates.items()}
        limits = replace(settings.limits, rates=rates)
        spec = RunSpec(_RUN, limits, pool=POOL, sorter=settings.sorter, params=settings.params)
        engine.set_slots({POOL: slots, EXTERNAL: inf})
        engine.load(spec, Header(), Counts({}), self)
        running: list[tuple[float, int, str, Outcome]] = []
        if self._decide(engine, running):
            self.ready_first = engine.ready(_RUN)
        self.ended_first = {id for id, record in self.records.items() if record.ended is not None}
        while running or engine.next_timer is not None:
            timer = engine.next_timer
            engine.set_time(min(running[0][0] if running else inf, inf if timer is None else timer))
            while running and running[0][0] == engine.now:
                _, _, token, outcome = heappop(running)
                engine.report(token, "", [outcome])
            if not self._decide(engine, running):
                break
        self.stuck = engine.ready(_RUN) if engine.runs() else []
        for id, record in self.records.items():
            if record.state == FAILED and not (record.notes.cause or self._is_tolerated(id)):
                raise ExpansionError(f"Task {quoted(id)} would fail: {record.notes.error}.")

    def _is_tolerated(self, id: str) -> bool:
        task, _, _, group, _ = self.rows[id]
        return task.allow_failure or (group is not None and self._is_tolerated(group))

    def _decide(self, engine: Engine, running: list[tuple[float, int, str, Outcome]]) -> bool:
        """Start all that can start now. False once the run has ended."""
        now, rows, started = engine.now, self.rows, self.started
        while True:
            if engine.has_work:
                engine.resolve(bool)
                engine.work(bool)
            changes = engine.step()
            if own := changes.runs.get(_RUN):
                rows.update(own.rows)
                self.records.update(own.records)
                if own.header and own.header.reason:
                    raise UsageError(f"The run would fail: {own.header.reason}")
                self.note(own)
            for new in changes.opened:
                job, id = new.job, new.job.tasks[0]
                started.append(id)
                if job.period:
                    engine.claimed(job.token, "", now)
                end = now + duration_of(rows[id].task)
                outcome = Outcome(id, SUCCESS, now, end, self.attempt(new))
                heappush(running, (end, rows[id].position, job.token, outcome))
            if changes.ended or not engine.has_work:
                return not changes.ended
