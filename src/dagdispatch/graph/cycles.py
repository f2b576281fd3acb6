"""Walks over numbered tasks: what is reachable, and what is cyclic. Nothing here recurses."""

from collections import deque
from collections.abc import Iterable, Sequence

Adjacency = Sequence[Sequence[int]]


def reachable(neighbours: Adjacency, starts: Iterable[int]) -> set[int]:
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
