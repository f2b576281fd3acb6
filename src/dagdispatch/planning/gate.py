"""Mutexes, caps and budgets for the library, which has a graph and states but no run."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from dagdispatch.errors import UsageError
from dagdispatch.graph.dag import Graph
from dagdispatch.graph.errors import UnknownTaskError, quoted
from dagdispatch.graph.task import Task
from dagdispatch.readiness.admission import Admission, Grant
from dagdispatch.readiness.demand import BUDGET, CAP, MUTEX, PARALLEL, Demand, Obstacle
from dagdispatch.readiness.lanes import Share
from dagdispatch.readiness.states import (
    IN_FLIGHT,
    TASK_STATES,
)

States = Mapping[str, str]
Amounts = Mapping[str, float] | None


class Gate:
    """Admission for one graph that has no workers and no clock, so no slots and no rates."""

    def __init__(self, graph: Graph, state: States, caps: Amounts, budgets: Amounts) -> None:
        self._admission: Admission[str] = Admission()
        self._share: Share[str] = Share(replace(graph.settings.limits, rates={}))
        self._admission.set_ceilings(
            {(CAP, name): size for name, size in (caps or {}).items()}
            | {(BUDGET, name): size for name, size in (budgets or {}).items()}
        )
        self._holders: dict[str, str] = {}
        check_states(graph, state)
        tasks = graph.tasks
        for id, now in state.items():
            if now in IN_FLIGHT:
                self._admission.hold(self._share, Demand.of(tasks[id]))
                self._holders.update(dict.fromkeys(tasks[id].mutex, id))

    def offer(self, task: Task, rank: int) -> None:
        self._admission.offer(self._share, Demand.of(task, "any"), task.id, rank, 0)

    def admit(self, limit: int | None) -> list[Grant[str]]:
        return list(islice(self._admission.admit(), None if limit is None else max(limit, 0)))

    def release(self, grant: Grant[str]) -> None:
        self._admission.release(grant)

    def lack(self, task: Task) -> str:
        """What keeps a ready task from starting, or nothing."""
        obstacles = self._admission.obstacles(self._share, Demand.of(task))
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
