"""What a run of a graph will do, worked out without running it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Final, NamedTuple

from dagdispatch.collector import collector_paused
from dagdispatch.model.demand import RATE
from dagdispatch.model.edges import dependents_of
from dagdispatch.model.expansion import joined, when_is_per_item
from dagdispatch.model.graph import Graph
from dagdispatch.model.offers import Offer, shown
from dagdispatch.model.records import Record, Row
from dagdispatch.model.rules import RULES, Tally, decide
from dagdispatch.model.states import SKIPPED, SUCCESS
from dagdispatch.model.task import Task
from dagdispatch.planning.priority import ranks, ranks_of, resorted
from dagdispatch.planning.progress import Shape, condition_of
from dagdispatch.planning.ready import eligibility
from dagdispatch.planning.rehearsal import Rehearsal
from dagdispatch.planning.simulation import (
    OFFERED,
    SECOND,
    Simulated,
    Workload,
    demands_of,
    duration_of,
    lower_bound,
    simulate,
    with_offer,
)

CRITICAL_PATH: Final = "critical_path"
_UNUSUAL: Final = frozenset({"finally_", "trigger", "completed", "delay"})
_MOST_TRIED: Final = 8
_MOST_STEPS: Final = 200_000


class Bottleneck(NamedTuple):
    kind: str
    """`critical_path`, `slots`, `mutex`, `cap`, `budget`, `rate` or `maxParallel`."""
    name: str
    needs_seconds: float
    """The shortest that the run could be, if this were its only limit."""
    saves_seconds: float
    """How much sooner the run would end without it. Nothing for the critical path."""


def bottlenecks(
    work: Workload, ranks: Sequence[int], makespan: float, unlimited: Simulated
) -> list[Bottleneck]:
    """The one that binds most comes first. Only the most loaded limits are tried."""
    if makespan <= unlimited.makespan:
        return [Bottleneck(CRITICAL_PATH, "", unlimited.makespan / SECOND, 0.0)]
    loads = work.loads(unlimited.started)
    tries = max(2, min(_MOST_TRIED, _MOST_STEPS // len(ranks)))
    found = []
    for limit in sorted(loads, key=lambda limit: (-loads[limit], limit))[:tries]:
        lifted = work.without(*limit)
        free = lifted.slots == inf and not lifted.contended
        saving = max(0.0, makespan - (unlimited if free else simulate(lifted, ranks)).makespan)
        found.append(Bottleneck(*limit, loads[limit] / SECOND, saving / SECOND))
    found.sort(key=lambda bottleneck: -bottleneck.saves_seconds)
    return [found[0], *(other for other in found[1:] if other.saves_seconds)]


def critical_path(work: Workload, unlimited: Simulated, ids: Sequence[str]) -> list[str]:
    """The chain of tasks that ends last when nothing but dependencies holds any back."""
    shape, ends, path = work.shape, unlimited.ends, list[str]()
    choices = [at for at in unlimited.started if ends[at] == unlimited.makespan]
    choices = [at for at in choices if not shape.dependents[at]] or choices
    while choices:
        at = min(choices, key=lambda at: ids[at] if work.demands[at] else "\U0010ffff")
        path += ids[at : at + 1] if work.demands[at] else ()
        choices = [each for each in shape.dependencies[at] if ends[each] == unlimited.starts[at]]
    return path[::-1]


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
    requesting: list[str]
    offer: Offer | None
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
def make_plan(graph: Graph, workers: int | None = None, offer: Offer | None = None) -> Plan:
    """Plan a checked graph for `workers` slots, or as many as it can use, that share an `offer`."""
    top = ranks(graph, workers)
    run = Rehearsal(graph, top, workers, offer)
    rows, records, ids = run.rows, run.records, [*run.rows]
    groups = {id for id, record in records.items() if record.notes.members is not None}
    flat, order = _flattened(graph, rows, groups, top)
    tasks, ran = flat.tasks, set(run.started)

    # What follows asks what else could have been, of the quick simulation.
    steps, shape, delays = _shapes(run, flat)
    added = len(shape.dependencies) - len(ids)
    order += range(len(ids), len(ids) + added)
    own = [row.task for row in rows.values()]
    limits = with_offer(graph.settings.limits, offer, own) if offer else graph.settings.limits
    demands = demands_of(own, limits) + [None] * added
    whole = Workload(shape, [*map(duration_of, own), *[0] * added], demands, limits, workers or inf)
    work = whole.only([id in ran for id in ids] + [False] * added)
    if delays:
        work = work._replace(durations=[delays.get(at, d) for at, d in enumerate(work.durations)])
    whole = whole._replace(shape=steps).only([id not in groups for id in ids] + [False] * added)
    unlimited, waves = simulate(work.unlimited(), order), _waves(whole, order, ids)

    spans = [(id, records[id].started or 0, records[id].ended or 0) for id in run.started]
    makespan, passes = max((end for _, _, end in spans), default=0), eligibility(flat, None)
    filtered = {id for id in run.ready_first if not passes(rows[id].task)}
    # Milestones that the run passes at once have yet to be passed.
    early = (id for id in run.ended_first - groups if records[id].state == SUCCESS)
    milestones = {id for id in early if not rows[id].task.completed}
    ended = run.ended_first - milestones
    ready = {
        id for id in (*milestones, *run.ready_first) if milestones.isdisjoint(tasks[id].depends_on)
    }
    return Plan(
        graph=flat,
        total=len(flat),
        order=flat.topo_sort(),
        waves=waves,
        max_parallelism=max(map(len, waves), default=0),
        levels=_waves(whole.unconstrained(), order, ids) if whole.contended else waves,
        critical_path=critical_path(work, unlimited, ids),
        critical_path_seconds=unlimited.makespan / SECOND,
        ready=sorted(ready - filtered),
        waiting={
            id: sorted([need for need in task.depends_on if need not in ended])
            for id, task in tasks.items()
            if id not in ready and id not in ended
        },
        mutexes=_lock_plan([task for task in own if task.id not in groups], run.started),
        workers=workers,
        makespan_seconds=makespan / SECOND,
        lower_bound_seconds=lower_bound(work, unlimited) / SECOND,
        bottlenecks=[] if run.stuck else bottlenecks(work, order, makespan, unlimited),
        timeline=[Span(id, start / SECOND, end / SECOND) for id, start, end in spans],
        completed=[task.id for task in own if task.completed],
        skipped=[id for id in ids if id in records and records[id].state == SKIPPED],
        conditional=[task.id for task in own if _is_conditional(task, graph)],
        filtered=sorted(filtered),
        cacheable=[task.id for task in own if task.cache is not None and task.id not in groups],
        external=[task.id for task in own if task.external and task.id not in groups],
        requesting=[task.id for task in own if task.requests and task.id not in groups],
        offer=offer,
        groups=sorted(groups),
        open_ended=[task.id for task in own if task.expands and _is_open(records.get(task.id))],
        deadlock=_deadlock(flat, work, run),
    )


def _is_conditional(task: Task, graph: Graph) -> bool:
    return bool(task.when) and not when_is_per_item(task) and condition_of(task, graph) is None


def _is_open(record: Record | None) -> bool:
    return bool(
        record and record.state == SUCCESS and record.notes.members is None and not record.notes.how
    )


def _flattened(
    graph: Graph, rows: Mapping[str, Row], groups: set[str], top: list[int]
) -> tuple[Graph, list[int]]:
    """The run's tasks as one graph, in which a group follows its members, and their ranks."""
    if groups:
        needs, keys = joined(rows), dict[str, tuple[float, ...]]()
        ordinary: defaultdict[str | None, list[str]] = defaultdict(list)
        for id, row in rows.items():
            ordinary[row.group] += [id] * (not row.task.finally_)
        for id, row in rows.items():
            if row.task.finally_ and row.group:
                needs[id] = [*dict.fromkeys([*row.needs, *ordinary[row.group]])] or needs[id]
            rank = row.rank if row.group is None else keys[row.group][0]
            keys[id] = rank, -row.task.weight, -row.path_ms
        graph = Graph.of(
            (row.task.with_keys(depends_on=needs[id]) for id, row in rows.items()), graph.settings
        )
        top = ranks_of(sorted(range(len(rows)), key=[*keys.values()].__getitem__))
    return graph, resorted(graph, top[:], graph.settings.sorter)


def _shapes(run: Rehearsal, flat: Graph) -> tuple[Shape, Shape, dict[int, float]]:
    """What each task waits for, twice: all that it could wait for, and what it did in this run.

    After the tasks come extra steps: a group starts, its `finally` tasks may, a rule holds. They
    take no time, apart from those for a `delay`, whose lengths are the third value.
    """
    rows, records, index = run.rows, run.records, flat.edges.index
    skipped = {id for id, record in records.items() if record.state == SKIPPED}
    plain = _UNUSUAL.isdisjoint
    if not skipped and all(row.group is None and plain(row.task.__dict__) for row in rows.values()):
        shape = Shape(flat.edges.dependencies, flat.edges.dependents)
        return shape, shape, {}
    members: defaultdict[str | None, list[str]] = defaultdict(list)
    for id, row in rows.items():
        members[row.group].append(id)
    every: list[list[int]] = [[] for _ in rows]
    enough: dict[int, list[int]] = {}
    delays: dict[int, float] = {}
    start_of: dict[str | None, list[int]] = {None: []}
    last_stage: dict[str | None, int] = {}
    for id, row in rows.items():
        at, needs = index[id], row.needs
        if id in members:
            every[at], at = [index[member] for member in members[id]], len(every)
            start_of[id] = [at]
            every.append([])
        every[at] = [index[need] for need in needs] or start_of[row.group][:]
        if row.task.completed:
            enough[at] = start_of[row.group]
            continue
        early = len(needs) > 1 and _starts_at_one_success(row.task.trigger)
        if early and (first := [index[need] for need in needs if need not in skipped]):
            enough[len(every)] = first
            every.append(every[at])
            every[at] = [len(every) - 1]
        if row.task.finally_:
            if row.group not in last_stage:
                last_stage[row.group] = len(every)
                every.append([index[t] for t in members[row.group] if not rows[t].task.finally_])
            every[at].append(last_stage[row.group])
        if row.task.delay and id not in skipped:
            delays[len(every)] = round(row.task.delay * SECOND)
            every.append(every[at])
            every[at] = [len(every) - 1]
    actual = [enough.get(at, needs) for at, needs in enumerate(every)]
    triggers = dict.fromkeys(enough, "one_success")
    as_it_went = Shape(actual, dependents_of(actual), triggers=triggers)
    return Shape(every, dependents_of(every)), as_it_went, delays


def _starts_at_one_success(trigger: str) -> bool:
    return trigger in RULES and decide(trigger, RULES[trigger], Tally(success=1), 1) is not None


def _waves(work: Workload, order: Sequence[int], ids: Sequence[str]) -> list[list[str]]:
    """What starts together if every task runs, each takes one step, and slots are no limit."""
    steps = work._replace(
        durations=[1.0 if demand else 0.0 for demand in work.demands],
        limits=replace(work.limits, rates={}),
        slots=inf,
    )
    schedule = simulate(steps if steps.contended else steps.unlimited(), order)
    waves: list[list[str]] = [[] for _ in range(int(schedule.makespan))]
    for at in schedule.started:
        if work.demands[at]:
            waves[int(schedule.starts[at])].append(ids[at])
    return [sorted(wave) for wave in waves]


def _lock_plan(tasks: Iterable[Task], started: Sequence[str]) -> dict[str, list[str]]:
    """The holders of each mutex in turn, after those that will not run."""
    holders: defaultdict[str, list[str]] = defaultdict(list)
    for task in tasks:
        for name in task.mutex:
            holders[name].append(task.id)
    turns = {id: turn for turn, id in enumerate(started)} if holders else {}
    return {n: sorted(holders[n], key=lambda id: (turns.get(id, -1), id)) for n in sorted(holders)}


def _beyond(kind: str, name: str, amount: float, size: float) -> str:
    if (resource := name.removeprefix(OFFERED)) != name:
        return f"{shown(resource, amount)} of {resource}, and the offer is {shown(resource, size)}"
    return f"{amount:g} of {kind} {name}, which has {size:g}"


def _deadlock(flat: Graph, work: Workload, run: Rehearsal) -> dict[str, str]:
    """What each task that can never start needs, the root causes first."""
    if not run.stuck:
        return {}
    needs = {
        id: ", ".join(
            _beyond(kind, name, amount, work.size(kind, name))
            for demand in filter(None, demands_of([flat[id]], work.limits))
            for kind, name, amount in demand.amounts()
            if kind != RATE and amount > work.size(kind, name)
        )
        for id in run.stuck
    }
    left = {id for id in flat if id not in run.records or run.records[id].ended is None}
    for id in [id for id in flat if id in left and id not in needs]:
        unmet = sorted(left.intersection(flat[id].depends_on)) or ["the other tasks"]
        needs[id] = ", ".join(f"{other} (cannot start)" for other in unmet)
    return needs
