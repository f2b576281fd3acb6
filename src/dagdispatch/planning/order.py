"""The order in which ready tasks are offered a slot."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final

from dagdispatch.graph.dag import Graph
from dagdispatch.graph.edges import Edges

UNMEASURED: Final[Mapping[str, float]] = MappingProxyType({})


def ranks(
    graph: Graph, slots: int | None = None, measured: Mapping[str, float] = UNMEASURED
) -> list[int]:
    """Each task's place in the priority order, aligned with `graph.edges.ids`."""
    edges, tasks, sorter = graph.edges, graph.tasks.values(), graph.settings.sorter
    seconds = [
        measured.get(task.id, 1.0) if task.estimate is None else task.estimate for task in tasks
    ]
    order = list(range(len(graph)))
    keys: list[Sequence[Any]] = [] if sorter == "file_order" else [edges.ids]
    if sorter == "shortest_first":
        keys.append(seconds)
    elif sorter not in ("file_order", "lexical"):
        keys.append([-path for path in _remaining(edges, seconds)])
        if sorter != "critical_path":
            keys.append([-task.weight for task in tasks])
    for key in keys:
        order.sort(key=key.__getitem__)
    return sorted(range(len(order)), key=order.__getitem__)


def _remaining(edges: Edges, seconds: Sequence[float]) -> list[float]:
    path = [0.0] * len(seconds)
    for task in reversed(edges.order):
        path[task] = length = path[task] + seconds[task]
        for other in edges.dependencies[task]:
            if path[other] < length:
                path[other] = length
    return path
