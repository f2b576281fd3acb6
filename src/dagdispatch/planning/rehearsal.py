"""A run of the real engine on a made-up clock. Each task succeeds in its estimated time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from math import inf
from random import Random

from dagdispatch.engine.engine import Engine
from dagdispatch.errors import UsageError
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.graph import Graph, Rate
from dagdispatch.model.records import Counts, Header, Record, Row, RunSpec
from dagdispatch.model.states import FAILED, SUCCESS, Outcome
from dagdispatch.phrases import quoted
from dagdispatch.planning.progress import no_result
from dagdispatch.planning.simulation import POOL, SECOND, duration_of, only_walks

_RUN = "plan"


class Rehearsal:
    """It is also the run's `Source`. Times are in microseconds."""

    def __init__(self, graph: Graph, ranks: Sequence[int], slots: int | None) -> None:
        self._graph = graph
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
        self._run(slots or inf)

    def row_pages(self) -> Iterable[Iterable[Row]]:
        return [self.rows.values()]

    def record_pages(self) -> Iterable[Mapping[str, Record]]:
        return ()

    def decode(self, row: Row) -> Row:
        if self._walks and not row.task.external:
            row = row._replace(task=row.task.with_keys(run="true"))
        if row.task.ready_timeout:
            row = row._replace(task=row.task.with_keys(ready_timeout=None))
        return row

    def encode(self, row: Row) -> Row:
        return row

    def children(self) -> Mapping[str, Graph]:
        return self._graph.settings.children

    result = staticmethod(no_result)

    def _run(self, slots: float) -> None:
        settings, engine = self._graph.settings, Engine(Random(0), batches=False)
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
            if record.state == FAILED and not record.notes.cause:
                raise ExpansionError(f"Task {quoted(id)} would fail: {record.notes.error}.")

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
            for job, _, _, _ in changes.opened:
                id = job.tasks[0]
                started.append(id)
                if job.period:
                    engine.claimed(job.token, "", now)
                end = now + duration_of(rows[id].task)
                heappush(
                    running, (end, rows[id].position, job.token, Outcome(id, SUCCESS, now, end))
                )
            if changes.ended or not engine.has_work:
                return not changes.ended
