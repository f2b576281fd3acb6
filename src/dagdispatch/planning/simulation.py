"""A quick simulation of a graph with no expansions, for trying orders and lifting limits.

Every task succeeds and takes exactly its duration. A property test holds it to the engine.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from math import inf
from types import MappingProxyType
from typing import Final, NamedTuple, Self

from dagdispatch.admission.admission import Admission, Allocation
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.model.demand import BUDGET, CAP, EXTERNAL, MUTEX, PARALLEL, RATE, Demand
from dagdispatch.model.graph import Graph, Limits, with_childrens_tasks
from dagdispatch.model.offers import Offer, size_of
from dagdispatch.model.task import Task, keys_with
from dagdispatch.planning.progress import Progress, Shape

SECOND: Final = 1e6
"""Time is counted in whole microseconds, so that equal sums compare equal."""
SLOTS: Final = "slots"
UNMEASURED: Final[Mapping[str, float]] = MappingProxyType({})

OFFERED: Final = "offered "
POOL: Final = "default"
_SCHEDULING: Final = keys_with(scheduling=True)


def duration_of(task: Task, measured: float | None = None) -> float:
    """Its estimate, or else its measured time, or else one second."""
    seconds = measured if task.estimate is None else task.estimate
    return 0.0 if task.completed else SECOND if seconds is None else (seconds * SECOND + 0.5) // 1


def durations(graph: Graph, measured: Mapping[str, float] = UNMEASURED) -> list[float]:
    return [*map(duration_of, graph.tasks.values(), map(measured.get, graph.tasks))]


def only_walks(graph: Graph) -> bool:
    """No task is for a worker. Each is then planned as if `--exec` gave it an action."""
    return not any(task.run or task.call for task in with_childrens_tasks(graph))


def with_offer(limits: Limits, offer: Offer, tasks: Iterable[Task]) -> Limits:
    """`limits`, with a budget for each resource of the one worker that has this offer."""
    names = {name for task in tasks for name in task.requests}
    budgets = {OFFERED + name: size_of(offer.get(name, 0)) for name in ("", *names)}
    return replace(limits, budgets={**limits.budgets, **budgets})


def demands_of(tasks: Iterable[Task], limits: Limits) -> list[Demand | None]:
    """What each task needs when one pool serves every queue. See `with_offer`."""
    plain = Demand(POOL)

    def demand(task: Task) -> Demand:
        counted = task.category in limits.caps or task.category in limits.rates
        if task.requests and OFFERED in limits.budgets:
            own = Demand.of(task, POOL)
            asked = tuple((OFFERED + name, amount) for name, amount in own.requests)
            return own._replace(resources=own.resources + asked, requests=())
        if counted or task.mutex or task.resources or task.external:
            return Demand.of(task, POOL)
        return plain

    return [plain if _SCHEDULING.isdisjoint(task.__dict__) else demand(task) for task in tasks]


class Workload(NamedTuple):
    shape: Shape
    durations: Sequence[float]
    demands: Sequence[Demand | None]
    """None for a task that needs nothing, not even a slot."""
    limits: Limits
    slots: float = inf

    @classmethod
    def of(cls, graph: Graph, slots: int | None, measured: Mapping[str, float]) -> Self:
        tasks, limits = graph.tasks.values(), graph.settings.limits
        work = cls(Shape.of(graph), durations(graph, measured), demands_of(tasks, limits), limits)
        work = work._replace(slots=slots or inf)
        return work if only_walks(graph) else work.only([task.has_action for task in tasks])

    def only(self, acts: Sequence[bool]) -> Self:
        """The same, but the tasks that do not act take nothing and no time."""
        if all(acts):
            return self
        times = [time * does for time, does in zip(self.durations, acts, strict=True)]
        needs = [need if does else None for need, does in zip(self.demands, acts, strict=True)]
        return self._replace(durations=times, demands=needs)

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
        plain = Demand(POOL)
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


class Simulated(NamedTuple):
    started: list[int]
    """The tasks that ran, in the order of starting."""
    starts: list[float]
    ends: list[float]
    """Both are 0 for a task that did not run."""
    makespan: float
    progress: Progress


def simulate(work: Workload, ranks: Sequence[int]) -> Simulated:
    """Dispatch as the live engine does. If tasks are left that cannot start, stop there."""
    durations, demands, progress = work.durations, work.demands, Progress(work.shape)
    admission: Admission[int] = Admission(work.slots)
    queues: RunQueues[int] = RunQueues(work.limits)
    if work.slots < inf:
        admission.queue(EXTERNAL).slots = inf
    started: list[int] = []
    starts, ends = [0.0] * len(ranks), [0.0] * len(ranks)
    running: list[tuple[float, int, Allocation[int] | None]] = []
    cooling: list[tuple[float, str]] = []
    now = 0.0

    def start(task: int, allocation: Allocation[int] | None) -> None:
        started.append(task)
        starts[task] = now
        ends[task] = end = now + durations[task]
        if allocation or end > now:
            heappush(running, (end, task, allocation))
        else:
            progress.finish(task)

    while True:
        for task in progress.ready:
            if demand := demands[task]:
                admission.add(queues, demand, task, ranks[task], 0)
            else:
                start(task, None)
        progress.ready.clear()
        for allocation in admission.admit():
            start(allocation.items[0], allocation)
            if allocation.period:
                category = allocation.demand.category or ""
                heappush(cooling, (now + round(allocation.period * SECOND), category))
        if not (running or cooling):
            return Simulated(started, starts, ends, max(ends, default=0.0), progress)
        now = running[0][0] if running else inf
        if cooling:
            now = min(now, cooling[0][0])
            while cooling and cooling[0][0] == now:
                admission.cool(heappop(cooling)[1])
        while running and running[0][0] == now:
            _, task, held = heappop(running)
            if held:
                admission.release(held)
            progress.finish(task)


def lower_bound(work: Workload, unlimited: Simulated) -> float:
    """No order beats this. `unlimited` is the schedule of `work.unlimited()`."""
    return max([unlimited.makespan, *work.loads(unlimited.started).values()])
