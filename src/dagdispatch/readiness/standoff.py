"""Keeps runs that set different sizes for one budget from waiting on each other for ever."""

from collections.abc import Iterable

from dagdispatch.readiness.demand import BUDGET
from dagdispatch.readiness.lanes import Lane, T
from dagdispatch.readiness.resource import Resource


def kept_out(budgets: Iterable[Resource[T]], only: str | None) -> Lane[T] | None:
    """A task that another run's smaller budget keeps out, though nothing uses that budget.

    Ask when nothing else can start, so that the run with the smaller budget cannot use it either.
    The task then runs alone, on its own run's terms.
    """
    for budget in budgets:
        if budget.used or not budget.declared:
            continue
        for line in budget.lines.values():
            if line.queue.has_room and only in (None, line.queue.name):
                for share, waiters in line.runs.items():
                    if not share.paused and (lane := next(filter(_fits_alone, waiters), None)):
                        return lane
    return None


def _fits_alone(lane: Lane[T]) -> bool:
    own = {resource: limit.starts for resource, limit in lane.declares}
    return all(
        resource.fits(lane, amount)
        or (
            resource.kind == BUDGET
            and not (resource.used or resource.reserver)
            and amount <= min(resource.ceiling, own.get(resource, amount))
        )
        for resource, amount in lane.needs
    )
