"""What to start next, as pure functions of a graph and the states of its tasks."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice

from dagdispatch.admission.admission import Admission, Allocation
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.errors import UsageError
from dagdispatch.model import plugins
from dagdispatch.model.demand import BUDGET, CAP, MUTEX, PARALLEL, Demand, Obstacle
from dagdispatch.model.errors import UnknownTaskError
from dagdispatch.model.graph import Graph
from dagdispatch.model.rules import RUN
from dagdispatch.model.states import (
    BLOCKED,
    FAILED,
    FINISHED,
    IN_FLIGHT,
    PENDING,
    SKIPPED,
    SUCCESS,
    TASK_STATES,
)
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted
from dagdispatch.planning.priority import plain_ranks, resorted
from dagdispatch.planning.progress import Progress, Shape
from dagdispatch.planning.simulation import durations

States = Mapping[str, str]
Amounts = Mapping[str, float] | None
SorterChoice = str | plugins.Sorter | None
FilterChoice = str | plugins.Filter | Iterable[str | plugins.Filter] | None


class Gate:
    """Admission for one graph that has no workers and no clock, so no slots and no rates."""

    def __init__(self, graph: Graph, state: States, caps: Amounts, budgets: Amounts) -> None:
        self._admission: Admission[str] = Admission()
        self._queues: RunQueues[str] = RunQueues(replace(graph.settings.limits, rates={}))
        self._admission.set_ceilings(
            {(CAP, name): size for name, size in (caps or {}).items()}
            | {(BUDGET, name): size for name, size in (budgets or {}).items()}
        )
        self._holders: dict[str, str] = {}
        check_states(graph, state)
        tasks = graph.tasks
        for id, now in state.items():
            if now in IN_FLIGHT:
                self._admission.hold(self._queues, Demand.of(tasks[id]))
                self._holders.update(dict.fromkeys(tasks[id].mutex, id))

    def add(self, task: Task, rank: int) -> None:
        self._admission.add(self._queues, Demand.of(task, "any"), task.id, rank, 0)

    def admit(self, limit: int | None) -> list[Allocation[str]]:
        return list(islice(self._admission.admit(), None if limit is None else max(limit, 0)))

    def release(self, allocation: Allocation[str]) -> None:
        self._admission.release(allocation)

    def lack(self, task: Task) -> str:
        """What keeps a ready task from starting, or nothing."""
        obstacles = self._admission.obstacles(self._queues, Demand.of(task))
        return "; ".join(map(self._describe, obstacles))

    def _describe(self, obstacle: Obstacle) -> str:
        kind, name, used, limit, _ = obstacle
        if kind == MUTEX:
            return f"Mutex locked: {name} (held by {self._holders[name]})"
        subject = kind if kind == PARALLEL else f"{kind} {name}"
        return f"No room in {subject} ({used:g} of {limit:g} in use)"


def check_states(graph: Graph, state: States) -> None:
    if not isinstance(state, Mapping):
        raise UsageError('The state maps each id to its state, as in {"a": "success"}.')
    tasks = graph.tasks
    for id, now in state.items():
        if id not in tasks:
            raise UnknownTaskError(id, "The state names it.")
        if now not in TASK_STATES:
            raise UsageError(
                f"task {quoted(id)} has the state {quoted(now)}; "
                f"use one of {', '.join(TASK_STATES)}"
            )


def get_ready(
    graph: Graph,
    state: States | None = None,
    limit: int | None = None,
    *,
    caps: Amounts = None,
    budgets: Amounts = None,
    sorter: SorterChoice = None,
    filters: FilterChoice = None,
    goal: str | Iterable[str] | None = None,
) -> list[str]:
    """At most `limit` tasks that can all start now, the best first.

    `state` gives the state of each task that is not pending. Mutexes, caps and budgets hold against
    the tasks in flight and within the answer; of the graph's limit and yours the smaller applies.
    `sorter` and `filters`, by name or as functions, replace the graph's. With a `goal`, only work
    toward it is returned.
    """
    gate = Gate(graph, state or {}, caps, budgets)
    wanted = graph if goal is None else graph.subgraph_for(goal)
    ready = progress_of(wanted, state or {}).ready
    order, passes = library_ranks(wanted, sorter), eligibility(graph, filters)
    tasks = list(wanted.tasks.values())
    for at in ready:
        if passes(tasks[at]):
            gate.add(tasks[at], order[at])
    return [allocation.items[0] for allocation in gate.admit(limit)]


def what_blocks(
    graph: Graph, state: States | None, goal: str, *, caps: Amounts = None, budgets: Amounts = None
) -> dict[str, str]:
    """Each task that stands in the way of `goal`, sorted by id, with the reason.

    Empty if the goal can start, is in flight or has succeeded. It names the goal itself only if no
    other task is to blame: it failed, say, or a cap is full.
    """
    gate = Gate(graph, state or {}, caps, budgets)
    wanted = graph.subgraph_for(goal)
    progress, ids = progress_of(wanted, state or {}), wanted.edges.ids
    goals = {wanted.edges.index[id] for id in graph.settings.matrices.get(goal, (goal,))}
    found, seen, reasons = list(goals), set(goals), {}
    for at in found:
        causes, now = _causes(progress, at), progress.states[at]
        found += [other for other in causes if other not in seen]
        seen.update(causes)
        if now == RUN:
            now = gate.lack(graph[ids[at]]) or "ready"
        elif now == PENDING:
            now = f"Waiting for: {', '.join(sorted(ids[c] for c in causes))} (not completed)"
        if at not in goals or not (causes or now in (SUCCESS, "ready", *IN_FLIGHT)):
            reasons[ids[at]] = now
    return dict(sorted(reasons.items()))


def _causes(progress: Progress, task: int) -> list[int]:
    """The tasks that `task` waits for, or that ruled it out."""
    shape, states = progress.shape, progress.states
    needs = shape.dependencies[task]
    if states[task] == PENDING:
        if task in shape.finals:
            needs = [*needs, *(at for at in range(len(states)) if at not in shape.finals)]
        return [at for at in dict.fromkeys(needs) if states[at] not in FINISHED]
    if states[task] not in (SKIPPED, BLOCKED):
        return []
    harmless = (SUCCESS,) if states[task] == SKIPPED else (SUCCESS, SKIPPED)
    return [
        at
        for at in needs
        if states[at] in FINISHED
        and states[at] not in harmless
        and not (states[at] == FAILED and at in shape.tolerated)
    ]


def progress_of(graph: Graph, state: States) -> Progress:
    index = graph.edges.index
    known = {index[id]: now for id, now in state.items() if now != PENDING and id in index}
    return Progress(Shape.of(graph), known)


def library_ranks(graph: Graph, sorter: SorterChoice) -> list[int]:
    sorter = sorter or graph.settings.sorter
    built_in = sorter if isinstance(sorter, str) else None
    try:
        plain = plain_ranks(graph, built_in, durations(graph))
    except TypeError:
        raise UsageError(
            "A task's weight is not a number, or its estimate is not a duration such as 90 or 10m."
        ) from None
    return resorted(graph, plain, sorter)


def eligibility(graph: Graph, filters: FilterChoice) -> plugins.Filter:
    """One filter that stands for all of them."""
    if filters is None:
        filters = graph.settings.filters
    chosen = [filters] if isinstance(filters, str) or callable(filters) else filters
    tests = [plugins.filters[test] if isinstance(test, str) else test for test in chosen]
    return lambda task: all(test(task) for test in tests)
