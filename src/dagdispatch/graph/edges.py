"""A graph's shape with its tasks numbered, for the algorithms that walk it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from heapq import heapify, heappop, heappush

from dagdispatch.graph.cycles import cyclic_groups, reachable, shortest_cycle
from dagdispatch.graph.errors import CycleError, UnknownDependencyError
from dagdispatch.graph.task import Task


class Edges:
    """Task number `n` is `ids[n]`. Everything here is shared, so nobody changes it."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.ids = list(tasks)
        self.index = dict(zip(self.ids, range(len(tasks)), strict=True))
        number = self.index.__getitem__
        try:
            self.dependencies: list[Sequence[int]] = [
                tuple(map(number, task.depends_on)) if task.depends_on else ()
                for task in tasks.values()
            ]
        except KeyError:
            pairs = ((id, other) for id, task in tasks.items() for other in task.depends_on)
            raise UnknownDependencyError(*next(p for p in pairs if p[1] not in tasks)) from None

    @cached_property
    def dependents(self) -> list[Sequence[int]]:
        found: list[list[int]] = [[] for _ in self.ids]
        for task, dependencies in enumerate(self.dependencies):
            for other in dependencies:
                found[other].append(task)
        return list(found)

    @cached_property
    def order(self) -> list[int]:
        """Some order in which each task follows its dependencies."""
        if len(self._unblocked) < len(self.ids):
            raise self._cycle_error()
        return self._unblocked

    def lexical_order(self) -> list[str]:
        """The order that always takes the smallest ready id."""
        ids, index, dependents = self.ids, self.index, self.dependents
        unmet = list(map(len, self.dependencies))
        ready = [ids[task] for task in self.order if not unmet[task]]
        heapify(ready)
        order = []
        while ready:
            order.append(heappop(ready))
            for other in dependents[index[order[-1]]]:
                unmet[other] -= 1
                if not unmet[other]:
                    heappush(ready, ids[other])
        return order

    @property
    def has_cycle(self) -> bool:
        return len(self._unblocked) < len(self.ids)

    def cycles(self) -> list[list[str]]:
        groups = cyclic_groups(self.dependencies, self.dependents) if self.has_cycle else []
        return sorted(sorted(self.ids[task] for task in group) for group in groups)

    def witness(self, group: Sequence[str]) -> list[str]:
        """One closed path through the first task of a cyclic group."""
        numbers = [self.index[id] for id in group]
        return [self.ids[task] for task in shortest_cycle(self.dependencies, self.ids, numbers)]

    def blocked_by(self, group: Sequence[str]) -> list[str]:
        """`group` and everything that depends on it, sorted."""
        blocked = reachable(self.dependents, (self.index[id] for id in group))
        return sorted(self.ids[task] for task in blocked)

    @cached_property
    def _unblocked(self) -> list[int]:
        """The tasks that no cycle holds up, each after its dependencies."""
        dependents = self.dependents
        unmet = list(map(len, self.dependencies))
        order = [task for task, count in enumerate(unmet) if not count]
        for task in order:
            for other in dependents[task]:
                unmet[other] -= 1
                if not unmet[other]:
                    order.append(other)
        return order

    def _cycle_error(self) -> CycleError:
        cycles = self.cycles()
        blocked = self.blocked_by([id for group in cycles for id in group])
        return CycleError(self.witness(cycles[0]), blocked, cycles)
