"""A graph reduced to what decides its timing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from types import MappingProxyType
from typing import Final, NamedTuple, Self

from dagdispatch.graph.dag import Graph
from dagdispatch.graph.settings import Limits
from dagdispatch.graph.task import Task
from dagdispatch.planning.progress import Shape
from dagdispatch.readiness.demand import BUDGET, CAP, EXTERNAL, MUTEX, PARALLEL, RATE, Demand

SECOND: Final = 1e6
"""Time is counted in whole microseconds, so that equal sums compare equal."""
SLOTS: Final = "slots"
UNMEASURED: Final[Mapping[str, float]] = MappingProxyType({})

_POOL: Final = "default"
_DEMANDING: Final = frozenset({"external", "mutex", "category", "resources"})


def durations(graph: Graph, measured: Mapping[str, float] = UNMEASURED) -> list[float]:
    """Each task's estimate, or else its measured time, or else one second."""
    known = measured.get
    return [
        0.0
        if task.completed
        else SECOND
        if (seconds := known(task.id) if task.estimate is None else task.estimate) is None
        else (seconds * SECOND + 0.5) // 1
        for task in graph.tasks.values()
    ]


def demands_of(graph: Graph) -> list[Demand | None]:
    """What each task needs when one pool serves every queue."""
    limits, plain = graph.settings.limits, Demand(_POOL)

    def demand(task: Task) -> Demand:
        counted = task.category in limits.caps or task.category in limits.rates
        if counted or task.mutex or task.resources or task.external:
            return Demand.of(task, _POOL)
        return plain

    return [
        plain if _DEMANDING.isdisjoint(task.__dict__) else demand(task)
        for task in graph.tasks.values()
    ]


class Workload(NamedTuple):
    shape: Shape
    durations: Sequence[float]
    demands: Sequence[Demand | None]
    """None for a task that needs nothing, not even a slot."""
    limits: Limits
    slots: float = inf

    @classmethod
    def of(cls, graph: Graph, slots: int | None, measured: Mapping[str, float]) -> Self:
        shape, limits = Shape.of(graph), graph.settings.limits
        return cls(shape, durations(graph, measured), demands_of(graph), limits, slots or inf)

    def reversed(self) -> Self:
        """The same work with every edge turned round."""
        return self._replace(shape=Shape(self.shape.dependents, self.shape.dependencies))

    def unlimited(self) -> Self:
        return self._replace(demands=[None] * len(self.demands))

    @property
    def contended(self) -> bool:
        """Whether a mutex or a limit, apart from the slots, could make a task wait."""
        return self.limits != Limits() or any(need and need.mutexes for need in self.demands)

    def unconstrained(self) -> Self:
        """The same work with no mutex and no limit but the slots."""
        plain = Demand(_POOL)
        return self._replace(demands=[need and plain for need in self.demands], limits=Limits())

    def without(self, kind: str, name: str) -> Self:
        """The same work with one limit lifted."""
        if kind == SLOTS:
            return self._replace(slots=inf)
        if kind == MUTEX:
            freed = {
                demand: demand._replace(mutexes=tuple(m for m in demand.mutexes if m != name))
                for demand in set(self.demands)
                if demand
            }
            return self._replace(demands=[demand and freed[demand] for demand in self.demands])
        caps, budgets = dict(self.limits.caps), dict(self.limits.budgets)
        rates, most = dict(self.limits.rates), self.limits.max_parallel
        if kind == PARALLEL:
            most = None
        else:
            del (caps if kind == CAP else budgets if kind == BUDGET else rates)[name]
        return self._replace(limits=Limits(caps, budgets, rates, most))

    def loads(self, tasks: Sequence[int]) -> dict[tuple[str, str], float]:
        """For each limit, by kind and name, the least time in which it lets `tasks` through."""
        times: dict[Demand, list[float]] = {}
        for task in tasks:
            if demand := self.demands[task]:
                times.setdefault(demand, []).append(self.durations[task])
        totals: dict[tuple[str, str], float] = {}
        starts: Counter[str] = Counter()
        for demand, spans in times.items():
            uses = [(PARALLEL, "", 1.0), *demand.amounts()]
            for kind, name, amount in uses + [(SLOTS, "", 1)] * (demand.queue != EXTERNAL):
                if kind == RATE:
                    starts[name] += len(spans)
                elif 0 < (size := self.size(kind, name)) < inf:
                    totals[kind, name] = totals.get((kind, name), 0) + sum(spans) * amount / size
        for name, rate in self.limits.rates.items():
            if starts[name]:
                totals[RATE, name] = (starts[name] - 1) // rate.starts * rate.seconds * SECOND
        return totals

    def size(self, kind: str, name: str) -> float:
        """How much of anything but a rate may be in use."""
        if kind in (CAP, BUDGET):
            return (self.limits.caps if kind == CAP else self.limits.budgets).get(name, inf)
        if kind == PARALLEL:
            return self.limits.max_parallel or inf
        return self.slots if kind == SLOTS else 1
