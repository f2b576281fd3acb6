"""What a run of a graph will do, worked out without running it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

from dagdispatch.collector import collector_paused
from dagdispatch.graph.dag import Graph
from dagdispatch.planning.bottlenecks import Bottleneck, bottlenecks, critical_path
from dagdispatch.planning.improvement import ranks_of
from dagdispatch.planning.order import plain_ranks, ranks, resorted
from dagdispatch.planning.progress import Progress, Shape, condition_of
from dagdispatch.planning.ready import eligibility
from dagdispatch.planning.simulation import Simulated, lower_bound, simulate
from dagdispatch.planning.unfolding import Unfolded, unfold
from dagdispatch.planning.workload import SECOND, Workload
from dagdispatch.readiness.demand import RATE
from dagdispatch.readiness.rules import RUN
from dagdispatch.readiness.states import FINISHED, PENDING, SKIPPED


class Span(NamedTuple):
    task: str
    start: float
    end: float


@dataclass(frozen=True)
class Plan:
    """`order`, `waves`, `levels` and `mutexes` are of the whole graph; the rest, of what is left.

    Apart from `graph`, each field is a field of `plan --json`, which docs/planning.md describes.
    """

    graph: Graph
    total: int
    order: list[str]
    waves: list[list[str]]
    max_parallelism: int
    levels: list[list[str]]
    critical_path: list[str]
    critical_path_seconds: float
    ready: list[str]
    waiting: dict[str, list[str]]
    mutexes: dict[str, list[str]]
    workers: int | None
    makespan_seconds: float
    lower_bound_seconds: float
    bottlenecks: list[Bottleneck]
    timeline: list[Span]
    completed: list[str]
    skipped: list[str]
    conditional: list[str]
    filtered: list[str]
    cacheable: list[str]
    external: list[str]
    groups: list[str]
    open_ended: list[str]
    deadlock: dict[str, str]

    def as_json(self) -> dict[str, Any]:
        rates = self.graph.settings.limits.rates
        return {key: value for key, value in vars(self).items() if key != "graph"} | {
            "total_is_final": not self.open_ended,
            "rates": {name: rate._asdict() for name, rate in rates.items()},
            "bottlenecks": [bottleneck._asdict() for bottleneck in self.bottlenecks],
            "timeline": [span._asdict() for span in self.timeline],
        }


@collector_paused()
def make_plan(graph: Graph, workers: int | None = None) -> Plan:
    """Plan a checked graph for `workers` slots, or for as many as it can use."""
    unfolded = unfold(graph)
    flat, groups = unfolded.graph, unfolded.groups
    tasks, ids = flat.tasks, flat.edges.ids
    work = Workload.of(flat, workers, {})
    if groups:
        pairs = zip(ids, work.demands, strict=True)
        work = work._replace(demands=[None if id in groups else need for id, need in pairs])
    order = _ranks(graph, unfolded, work, workers)
    actual, unlimited = simulate(work, order), simulate(work.unlimited(), order)
    waves, start = _waves(work, order, ids), Progress(work.shape)
    ready, passes = sorted(ids[at] for at in start.ready), eligibility(flat, None)
    filtered = {id for id in ready if not passes(tasks[id])}
    stuck = _deadlock(flat, work, actual)
    return Plan(
        graph=flat,
        total=len(flat),
        order=flat.topo_sort(),
        waves=waves,
        max_parallelism=max(map(len, waves), default=0),
        levels=_waves(work.unconstrained(), order, ids) if work.contended else waves,
        critical_path=[ids[at] for at in critical_path(work, unlimited, ids) if work.demands[at]],
        critical_path_seconds=unlimited.makespan / SECOND,
        ready=[id for id in ready if id not in filtered],
        waiting={
            id: _unmet(flat, start, at) for at, id in enumerate(ids) if start.states[at] == PENDING
        },
        mutexes=_lock_plan(flat, actual),
        workers=workers,
        makespan_seconds=actual.makespan / SECOND,
        lower_bound_seconds=lower_bound(work, unlimited) / SECOND,
        bottlenecks=[] if stuck else bottlenecks(work, order, actual, unlimited),
        timeline=[
            Span(ids[at], actual.starts[at] / SECOND, actual.ends[at] / SECOND)
            for at in actual.started
            if work.demands[at]
        ],
        completed=[id for id, task in tasks.items() if task.completed],
        skipped=[id for at, id in enumerate(ids) if actual.progress.states[at] == SKIPPED],
        conditional=[id for id, t in tasks.items() if t.when and condition_of(t, flat) is None],
        filtered=sorted(filtered),
        cacheable=[id for id, task in tasks.items() if task.cache is not None],
        external=[id for id, task in tasks.items() if task.external],
        groups=sorted(groups),
        open_ended=unfolded.open_ended,
        deadlock=stuck,
    )


def _ranks(graph: Graph, unfolded: Unfolded, work: Workload, workers: int | None) -> list[int]:
    """The ranks that a run would be submitted with. A group's members take its place."""
    top = ranks(graph, workers)
    if unfolded.groups:
        inner, origins = plain_ranks(unfolded.graph, None, work.durations), unfolded.origins
        top = ranks_of(sorted(range(len(inner)), key=lambda at: (top[origins[at]], inner[at])))
    return resorted(unfolded.graph, top, graph.settings.sorter)


def _waves(work: Workload, order: Sequence[int], ids: Sequence[str]) -> list[list[str]]:
    """What starts together if every task runs, each takes one step, and slots are no limit."""
    steps = work._replace(
        shape=Shape(work.shape.dependencies, work.shape.dependents, work.shape.finals),
        durations=[1.0 if demand else 0.0 for demand in work.demands],
        limits=replace(work.limits, rates={}),
        slots=inf,
    )
    schedule = simulate(steps, order)
    waves: list[list[str]] = [[] for _ in range(int(schedule.makespan))]
    for at in schedule.started:
        if work.demands[at]:
            waves[int(schedule.starts[at])].append(ids[at])
    return [sorted(wave) for wave in waves]


def _lock_plan(graph: Graph, schedule: Simulated) -> dict[str, list[str]]:
    """The holders of each mutex in turn, after those that will not run."""
    turns = {at: turn for turn, at in enumerate(schedule.started)}
    holding = [(turns.get(at, -1), t.id) for at, t in enumerate(graph.tasks.values()) if t.mutex]
    holders: dict[str, list[str]] = {}
    for _, id in sorted(holding):
        for name in graph[id].mutex:
            holders.setdefault(name, []).append(id)
    return dict(sorted(holders.items()))


def _unmet(graph: Graph, progress: Progress, task: int) -> list[str]:
    ids, needs = graph.edges.ids, graph.edges.dependencies[task]
    return sorted([ids[at] for at in needs if progress.states[at] not in FINISHED])


def _deadlock(graph: Graph, work: Workload, schedule: Simulated) -> dict[str, str]:
    """What each task that can never start needs, the root causes first."""
    progress, ids = schedule.progress, graph.edges.ids
    if not progress.unfinished:
        return {}
    needs = {
        ids[at]: ", ".join(
            f"{amount:g} of {kind} {name}, which has {work.size(kind, name):g}"
            for kind, name, amount in demand.amounts()
            if kind != RATE and amount > work.size(kind, name)
        )
        for at, demand in enumerate(work.demands)
        if demand and progress.states[at] == RUN
    }
    for at, id in enumerate(ids):
        if progress.states[at] == PENDING:
            unmet = _unmet(graph, progress, at) or ["the other tasks"]
            needs[id] = ", ".join(f"{other} (cannot start)" for other in unmet)
    return needs
