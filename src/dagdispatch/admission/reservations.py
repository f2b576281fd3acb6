"""Keeps a task that needs several things, or much of one, from starving."""

from math import inf
from typing import Final, Generic

from dagdispatch.admission.limits import Limit
from dagdispatch.admission.ready_queues import ReadyQueue, T
from dagdispatch.model.demand import BUDGET, PARALLEL, REQUESTS

DIVISIBLE: Final = (BUDGET, REQUESTS)
"""Limits of which a stream of small tasks can keep a large one from having enough."""


def _shared_needs(ready: ReadyQueue[T]) -> list[tuple[Limit[T], int]]:
    return [need for need in ready.needs if need[0].size < inf and need[0].kind != PARALLEL]


class Reservations(Generic[T]):
    """No two reservations share a limit, so a reserver waits only for tasks in flight."""

    def __init__(self) -> None:
        self.ready_queues: dict[ReadyQueue[T], None] = {}
        self.round = 0
        """Counts calls of `admit`. Tasks that start together overtake a waiter only once."""

    def watch(self, ready: ReadyQueue[T], *, lacks_slot: bool = False) -> None:
        """Note a waiting ready queue, if a stream of more modest tasks could keep it waiting."""
        needs = _shared_needs(ready)
        if lacks_slot or len(needs) > 1 or (needs and needs[0][0].kind in DIVISIBLE):
            ready.at_risk = True
            for limit, _ in needs:
                limit.at_risk[ready] = None

    def overtook(self, winner: ReadyQueue[T], order: int, weight: float, limit: Limit[T]) -> None:
        """A task of `winner` took `limit` ahead of its first waiter at risk."""
        ready = next(iter(limit.at_risk))
        deserves = ready.order < order if ready.run is winner.run else ready.weight >= weight
        if not (deserves and self._can_be_served(ready)):
            limit.at_risk.move_to_end(ready)
        elif ready.overtaken_in != self.round:
            ready.overtaken_in = self.round
            ready.overtaken += 1
            needs = _shared_needs(ready)
            if ready.overtaken >= limit.patience and all(each.can_reserve() for each, _ in needs):
                self.ready_queues[ready] = None
                for needed, amount in needs:
                    needed.reserve(ready, amount)

    def review(self) -> None:
        """Hurry the reservers that can start, and cancel those that never could."""
        for ready in tuple(self.ready_queues):
            if not self._can_be_served(ready):
                self.forget(ready)
            elif ready.backlog.queue.has_room and ready.fits():
                ready.enter(ready.backlog.queue.urgent)

    def forget(self, ready: ReadyQueue[T], *, wake: bool = True) -> None:
        reserved = ready in self.ready_queues
        self.ready_queues.pop(ready, None)
        ready.at_risk, ready.overtaken = False, 0
        for limit, _ in ready.needs:
            limit.at_risk.pop(ready, None)
            if limit.reserver and limit.reserver[0] is ready:
                limit.unreserve()
        if reserved and wake:
            ready.activate()

    @staticmethod
    def _can_be_served(ready: ReadyQueue[T]) -> bool:
        return (
            not ready.run.paused
            and ready.backlog.queue.slots > 0
            and all(limit.could_serve(amount) for limit, amount in ready.needs)
        )
