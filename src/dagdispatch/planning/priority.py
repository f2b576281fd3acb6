"""The order in which ready tasks get a slot, and the search for a better one."""

from collections.abc import Mapping, Sequence
from math import exp
from random import Random
from typing import Any, Final

from dagdispatch.errors import UsageError
from dagdispatch.model import plugins
from dagdispatch.model.edges import minus_remaining_path
from dagdispatch.model.graph import Graph, Limits
from dagdispatch.model.rules import RULES
from dagdispatch.planning.simulation import (
    SECOND,
    UNMEASURED,
    Simulated,
    Workload,
    durations,
    lower_bound,
    simulate,
)

MOST_STEPS: Final = 120_000
"""The bound on effort, in simulated tasks. A count, so that every machine finds the same order."""
STEP_COST: Final = 8e-6 * SECOND
"""Roughly what simulating one task takes."""
_STAKE: Final = 0.05
"""The search may take this share of the time that a better order could save at most."""
_CLOSE_ENOUGH: Final = 1.002
_TEMPERATURE: Final = 0.01
_MOST_SIMULATED: Final = MOST_STEPS // 5
"""Beyond this many tasks the bounded effort would not cover one round of improvement."""
_SHORTEST_WORTHWHILE: Final = 500 * STEP_COST / SECOND
"""A mean duration, in seconds, below which simulating a task costs too much of its own time."""
_KNOWN_FOR_AN_ETA: Final = 0.9


def ranks_of(order: Sequence[int]) -> list[int]:
    ranks = [0] * len(order)
    for rank, task in enumerate(order):
        ranks[task] = rank
    return ranks


def improve(work: Workload, seeds: Sequence[list[int]], classes: Sequence[float]) -> list[int]:
    """Ranks that finish no later than any of `seeds`; the first seed if nothing beats it.

    A task of a lower class always ranks before one of a higher class.
    """
    tried = [(simulate(work, ranks), ranks) for ranks in seeds]
    current, best = min(tried, key=lambda pair: pair[0].makespan)
    if current.progress.unfinished:
        return seeds[0]
    shortest, size, backward = current.makespan, len(best), work.reversed()
    bound = lower_bound(work, simulate(work.unlimited(), best))
    mean, random = sum(work.durations) / size, Random(0).random
    spent, noise = (len(seeds) + 1) * size, 0.0
    while shortest > bound * _CLOSE_ENOUGH:
        spent += 2 * size
        if spent > min(MOST_STEPS, _STAKE * (shortest - bound) / STEP_COST):
            break
        ends = [end + noise * random() for end in current.ends]
        mirrored = simulate(backward, ranks_of(_latest_first(ends)))
        order = _latest_first(mirrored.ends)
        order.sort(key=classes.__getitem__)
        ranks = ranks_of(order)
        candidate = simulate(work, ranks)
        if candidate.makespan < shortest:
            shortest, best = candidate.makespan, ranks
        if candidate.makespan >= current.makespan or noise:
            noise = mean * 2 ** (1 + int(3 * random()))
        if random() < _chance_to_follow(current, candidate):
            current = candidate
    return best


def _latest_first(ends: Sequence[float]) -> list[int]:
    return sorted(range(len(ends)), key=ends.__getitem__, reverse=True)


def _chance_to_follow(current: Simulated, candidate: Simulated) -> float:
    increase = max(0.0, candidate.makespan / current.makespan - 1)
    return exp(-increase / _TEMPERATURE)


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
    schedule = simulate(Workload.of(graph, slots, measured), ranks)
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
