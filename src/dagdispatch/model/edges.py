"""A graph's shape with its tasks numbered, and the walks over it. Nothing here recurses."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from heapq import heapify, heappop, heappush
from typing import Protocol, TypeVar

from dagdispatch.model.errors import CycleError, UnknownDependencyError
from dagdispatch.model.task import Task

T = TypeVar("T")
Adjacency = Sequence[Sequence[int]]


def dependents_of(dependencies: Adjacency) -> list[Sequence[int]]:
    found: list[list[int]] = [[] for _ in dependencies]
    for task, needs in enumerate(dependencies):
        for other in needs:
            found[other].append(task)
    return list(found)


class Neighbours(Protocol[T]):
    """Each task's, by its number or by its id."""

    def __getitem__(self, task: T, /) -> Iterable[T]: ...


def reachable(neighbours: Neighbours[T], starts: Iterable[T]) -> set[T]:
    """`starts`, and every task that a path leads to from one of them."""
    seen = set(starts)
    stack = list(seen)
    while stack:
        for other in neighbours[stack.pop()]:
            if other not in seen:
                seen.add(other)
                stack.append(other)
    return seen


def cyclic_groups(dependencies: Adjacency, dependents: Adjacency) -> list[list[int]]:
    """The strongly connected components that hold a cycle, by Kosaraju's two passes."""
    grouped = bytearray(len(dependencies))
    groups = []
    for root in reversed(_finishing_order(dependencies)):
        if grouped[root]:
            continue
        grouped[root] = True
        group = [root]
        for task in group:
            for other in dependents[task]:
                if not grouped[other]:
                    grouped[other] = True
                    group.append(other)
        if len(group) > 1 or root in dependencies[root]:
            groups.append(group)
    return groups


def _finishing_order(neighbours: Adjacency) -> list[int]:
    seen = bytearray(len(neighbours))
    finished = []
    stack = list(range(len(neighbours)))
    while stack:
        task = stack.pop()
        if task < 0:
            finished.append(~task)
        elif not seen[task]:
            seen[task] = True
            stack.append(~task)
            stack.extend(neighbours[task])
    return finished


def shortest_cycle(dependencies: Adjacency, ids: Sequence[str], group: Sequence[int]) -> list[int]:
    """A shortest closed path from `group[0]` within its cyclic group. Ties go by id."""
    start, inside = group[0], set(group)
    came_from: dict[int, int] = {}
    queue = deque([start])
    while start not in came_from:
        task = queue.popleft()
        for other in sorted(dependencies[task], key=ids.__getitem__):
            if other in inside and other not in came_from:
                came_from[other] = task
                queue.append(other)
    path = [start, came_from[start]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]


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
        return dependents_of(self.dependencies)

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


def minus_remaining_path(edges: Edges, times: Sequence[float]) -> list[float]:
    paths, dependencies = [0.0] * len(times), edges.dependencies
    for task in reversed(edges.order):
        paths[task] = path = paths[task] - times[task]
        for other in dependencies[task]:
            if path < paths[other]:
                paths[other] = path
    return paths
