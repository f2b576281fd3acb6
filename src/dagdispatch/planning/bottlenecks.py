"""What decides a schedule's finish time, and what lifting each limit would save."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from dagdispatch.planning.simulation import Simulated, simulate
from dagdispatch.planning.workload import SECOND, Workload

CRITICAL_PATH: Final = "critical_path"
_MOST_TRIED: Final = 8
_MOST_STEPS: Final = 200_000


class Bottleneck(NamedTuple):
    kind: str
    """`critical_path`, `slots`, `mutex`, `cap`, `budget`, `rate` or `maxParallel`."""
    name: str
    needs_seconds: float
    """The least time that it allows, by itself."""
    saves_seconds: float
    """How much sooner the run would end without it. Nothing for the critical path."""


def bottlenecks(
    work: Workload, ranks: Sequence[int], actual: Simulated, unlimited: Simulated
) -> list[Bottleneck]:
    """The one that binds most comes first. Only the most loaded limits are tried."""
    if actual.makespan <= unlimited.makespan:
        return [Bottleneck(CRITICAL_PATH, "", unlimited.makespan / SECOND, 0.0)]
    loads = work.loads(unlimited.started)
    tries = max(2, min(_MOST_TRIED, _MOST_STEPS // len(ranks)))
    found = []
    for limit in sorted(loads, key=lambda limit: (-loads[limit], limit))[:tries]:
        saving = max(0.0, actual.makespan - simulate(work.without(*limit), ranks).makespan)
        found.append(Bottleneck(*limit, loads[limit] / SECOND, saving / SECOND))
    found.sort(key=lambda bottleneck: -bottleneck.saves_seconds)
    return [found[0], *(other for other in found[1:] if other.saves_seconds)]


def critical_path(work: Workload, unlimited: Simulated, ids: Sequence[str]) -> list[int]:
    """The chain of tasks that ends last when nothing but dependencies holds any back."""
    ran, shape, ends = set(unlimited.started), work.shape, unlimited.ends
    path: list[int] = []
    choices = [task for task in ran if ends[task] == unlimited.makespan]
    choices = [task for task in choices if not shape.dependents[task]] or choices
    while choices:
        task = min(choices, key=ids.__getitem__)
        path.append(task)
        ran.remove(task)
        start = unlimited.starts[task]
        choices = [at for at in shape.dependencies[task] if at in ran and ends[at] == start]
        if not choices and start:
            # It waited for more than its dependencies: it runs last, or follows a skipped task.
            choices = [at for at in ran if ends[at] == start and unlimited.starts[at] < start]
    return path[::-1]
