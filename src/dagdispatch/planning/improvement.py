"""Looks for a better priority order by iterated forward-backward simulation.

A round dispatches the reversed graph with the latest finisher first, then the real graph with the
latest finisher of that schedule first. Noise between rounds gets it out of local minima.
"""

from collections.abc import Sequence
from math import exp
from random import Random
from typing import Final

from dagdispatch.planning.simulation import Simulated, lower_bound, simulate
from dagdispatch.planning.workload import SECOND, Workload

MOST_STEPS: Final = 120_000
"""The bound on effort, in simulated tasks. A count, so that every machine finds the same order."""
STEP_COST: Final = 8e-6 * SECOND
"""Roughly what simulating one task takes."""
_STAKE: Final = 0.05
"""The part of the largest possible saving that the search may spend."""
_CLOSE_ENOUGH: Final = 1.002
_TEMPERATURE: Final = 0.01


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
