"""Keeps a task that needs several things, or much of one, from starving."""

from math import inf
from typing import Final, Generic

from dagdispatch.readiness.demand import BUDGET, PARALLEL
from dagdispatch.readiness.lanes import Lane, T
from dagdispatch.readiness.resource import Resource

PATIENCE: Final = 3
"""In how many rounds a waiter lets less deserving tasks go first before it reserves."""


def _shared_needs(lane: Lane[T]) -> list[tuple[Resource[T], int]]:
    return [need for need in lane.needs if need[0].limit < inf and need[0].kind != PARALLEL]


class Reservations(Generic[T]):
    """No two reservations share a resource, so a reserver waits only for tasks in flight."""

    def __init__(self) -> None:
        self.lanes: dict[Lane[T], None] = {}
        self.round = 0
        """Counts calls of `admit`. Tasks that start together overtake a waiter only once."""

    def watch(self, lane: Lane[T], *, lacks_slot: bool = False) -> None:
        """Note a waiting lane, if a stream of more modest tasks could keep it waiting."""
        needs = _shared_needs(lane)
        if lacks_slot or len(needs) > 1 or (needs and needs[0][0].kind == BUDGET):
            lane.greedy = True
            for resource, _ in needs:
                resource.greedy[lane] = None

    def overtook(self, winner: Lane[T], order: int, weight: float, resource: Resource[T]) -> None:
        """A task of `winner` took `resource` ahead of its first greedy waiter."""
        lane = next(iter(resource.greedy))
        deserves = lane.order < order if lane.share is winner.share else lane.weight >= weight
        if not (deserves and self._can_be_served(lane)):
            resource.greedy.move_to_end(lane)
        elif lane.overtaken_in != self.round:
            lane.overtaken_in = self.round
            lane.overtaken += 1
            needs = _shared_needs(lane)
            if lane.overtaken >= PATIENCE and not any(needed.reserver for needed, _ in needs):
                self.lanes[lane] = None
                for needed, amount in needs:
                    needed.reserver = lane, amount

    def review(self) -> None:
        """Hurry the reservers that can start, and cancel those that never could."""
        for lane in tuple(self.lanes):
            if not self._can_be_served(lane):
                self.forget(lane)
            elif lane.backlog.queue.has_room and lane.fits():
                lane.enter(lane.backlog.queue.urgent)

    def forget(self, lane: Lane[T], *, wake: bool = True) -> None:
        reserved = lane in self.lanes
        self.lanes.pop(lane, None)
        lane.greedy, lane.overtaken = False, 0
        for resource, _ in lane.needs:
            resource.greedy.pop(lane, None)
            if resource.reserver and resource.reserver[0] is lane:
                resource.reserver = None
                resource.wake()
        if reserved and wake:
            lane.activate()

    @staticmethod
    def _can_be_served(lane: Lane[T]) -> bool:
        return (
            not lane.share.paused
            and lane.backlog.queue.slots > 0
            and all(amount <= resource.limit for resource, amount in lane.needs)
        )
