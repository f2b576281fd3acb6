"""A run on a simulated clock, in which every task succeeds and takes exactly its duration."""

from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from dagdispatch.planning.progress import Progress
from dagdispatch.planning.workload import SECOND, Workload
from dagdispatch.readiness.admission import Admission, Grant
from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.lanes import Share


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
    share: Share[int] = Share(work.limits)
    if work.slots < inf:
        admission.queue(EXTERNAL).slots = inf
    started: list[int] = []
    starts, ends = [0.0] * len(ranks), [0.0] * len(ranks)
    running: list[tuple[float, int, Grant[int] | None]] = []
    cooling: list[tuple[float, str]] = []
    now = 0.0

    def start(task: int, grant: Grant[int] | None) -> None:
        started.append(task)
        starts[task] = now
        ends[task] = end = now + durations[task]
        if grant or end > now:
            heappush(running, (end, task, grant))
        else:
            progress.finish(task)

    while True:
        for task in progress.ready:
            if demand := demands[task]:
                admission.offer(share, demand, task, ranks[task], 0)
            else:
                start(task, None)
        progress.ready.clear()
        for grant in admission.admit():
            start(grant.items[0], grant)
            if grant.period:
                category = grant.lane.demand.category or ""
                heappush(cooling, (now + round(grant.period * SECOND), category))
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
