"""The order in which ready tasks are offered a slot."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from dagdispatch.errors import UsageError
from dagdispatch.graph.dag import Graph
from dagdispatch.graph.edges import Edges
from dagdispatch.graph.settings import Limits
from dagdispatch.planning.improvement import MOST_STEPS, STEP_COST, improve, ranks_of
from dagdispatch.planning.simulation import simulate
from dagdispatch.planning.workload import SECOND, UNMEASURED, Workload, durations
from dagdispatch.readiness import plugins
from dagdispatch.readiness.rules import RULES

_MOST_SIMULATED: Final = MOST_STEPS // 5
"""Beyond this many tasks the bounded effort would not cover one round of improvement."""
_SHORTEST_WORTHWHILE: Final = 500 * STEP_COST / SECOND
"""A mean duration, in seconds, below which simulating a task costs too much of its own time."""
_KNOWN_FOR_AN_ETA: Final = 0.9


def ranks(
    graph: Graph, slots: int | None = None, measured: Mapping[str, float] = UNMEASURED
) -> list[int]:
    """Each task's place in the priority order, aligned with `graph.edges.ids`.

    `measured` gives seconds for tasks with no estimate. A registered sorter is left to the caller.
    """
    sorter, times = graph.settings.sorter, durations(graph, measured)
    plain = plain_ranks(graph, sorter, times)
    if sorter not in (None, "priority_weight") or not _worth_improving(graph, slots, measured):
        return plain
    by_file = plain_ranks(graph, sorter, times, ties_by_id=False)
    seeds = [plain] if by_file == plain else [plain, by_file]
    classes = [-task.weight for task in graph.tasks.values()]
    return improve(Workload.of(graph, slots, measured), seeds, classes)


def plain_ranks(
    graph: Graph, sorter: str | None, times: Sequence[float], *, ties_by_id: bool = True
) -> list[int]:
    """The ranks that a built-in sorter gives without any simulation."""
    keys: list[Sequence[Any]] = [graph.edges.ids] if ties_by_id and sorter != "file_order" else []
    if sorter == "shortest_first":
        keys.append(times)
    elif sorter not in ("file_order", "lexical"):
        keys.append(minus_remaining_path(graph.edges, times))
        if sorter != "critical_path" and any(task.weight for task in graph.tasks.values()):
            keys.append([-task.weight for task in graph.tasks.values()])
    order = list(range(len(graph)))
    for key in keys:
        order.sort(key=key.__getitem__)
    return ranks_of(order)


def resorted(graph: Graph, ranks: list[int], sorter: str | plugins.Sorter | None) -> list[int]:
    """`ranks` sorted stably by the key of a registered sorter or a function, if it is either."""
    if sorter is None or sorter in plugins.BUILT_IN_SORTERS:
        return ranks
    key, tasks = plugins.sorters[sorter] if isinstance(sorter, str) else sorter, graph.tasks
    listed = list(tasks.values())
    try:
        return ranks_of(sorted(ranks_of(ranks), key=lambda task: key(listed[task])))
    except Exception as error:
        raise UsageError(f"The sorter raised {error!r}.") from error


def expected_seconds(
    graph: Graph,
    ranks: Sequence[int],
    slots: int | None = None,
    measured: Mapping[str, float] = UNMEASURED,
) -> float | None:
    """How long a run should take, or None without a basis or where finding out costs too much."""
    if not _worth_simulating(graph, measured):
        return None
    acting = [task for task in graph.tasks.values() if task.has_action and not task.completed]
    known = sum(task.estimate is not None or task.id in measured for task in acting)
    if not known or known < _KNOWN_FOR_AN_ETA * len(acting):
        return None
    work = Workload.of(graph, slots, measured)
    times = [
        time * task.has_action
        for time, task in zip(work.durations, graph.tasks.values(), strict=True)
    ]
    schedule = simulate(work._replace(durations=times), ranks)
    return None if schedule.progress.unfinished else schedule.makespan / SECOND


def _worth_simulating(graph: Graph, measured: Mapping[str, float]) -> bool:
    if len(graph) > _MOST_SIMULATED:
        return False
    tasks = graph.tasks.values()
    known = sum([task.estimate or 0 for task in tasks]) + sum(measured.values())
    return known > _SHORTEST_WORTHWHILE * len(graph) and all(t.trigger in RULES for t in tasks)


def _worth_improving(graph: Graph, slots: int | None, measured: Mapping[str, float]) -> bool:
    return _worth_simulating(graph, measured) and bool(
        (slots and slots < len(graph))
        or graph.settings.limits != Limits()
        or any(task.mutex for task in graph.tasks.values())
    )


def minus_remaining_path(edges: Edges, times: Sequence[float]) -> list[float]:
    paths, dependencies = [0.0] * len(times), edges.dependencies
    for task in reversed(edges.order):
        paths[task] = path = paths[task] - times[task]
        for other in dependencies[task]:
            if path < paths[other]:
                paths[other] = path
    return paths
