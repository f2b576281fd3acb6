"""Where lanes wait for a resource, and which of them tries next."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING, Generic

from dagdispatch.readiness.demand import BUDGET
from dagdispatch.readiness.lanes import Lane, LaneHeap, Queue, Share, T, first

if TYPE_CHECKING:
    from dagdispatch.readiness.resource import Resource


class Waiters(Generic[T]):
    """One run's lanes in a line, in a heap for each amount that they wait for."""

    __slots__ = ("_heads", "_heaps", "amounts")

    def __init__(self) -> None:
        self.amounts: list[int] = []
        """Ascending."""
        self._heaps: list[LaneHeap[T]] = []
        self._heads: list[int] = []
        """No lane in the heap has a lower order."""

    def add(self, lane: Lane[T], amount: int) -> None:
        at, order = bisect_left(self.amounts, amount), lane.items[0][0]
        if at == len(self.amounts) or self.amounts[at] != amount:
            self.amounts.insert(at, amount)
            self._heaps.insert(at, [])
            self._heads.insert(at, order)
        elif order < self._heads[at]:
            self._heads[at] = order
        lane.enter(self._heaps[at])

    def best(self, free: float) -> tuple[Lane[T], int] | None:
        """The first lane in order that needs at most `free`, and what it needs."""
        heads = self._heads
        while fitting := bisect_right(self.amounts, free):
            at = 0 if fitting == 1 else heads.index(min(heads[:fitting]))
            lane = first(self._heaps[at])
            if lane is None:
                del self.amounts[at], self._heaps[at], heads[at]
            elif fitting == 1 or lane.order == heads[at]:
                return lane, self.amounts[at]
            else:
                heads[at] = lane.order
        return None

    def __iter__(self) -> Iterator[Lane[T]]:
        """The first lane for each amount."""
        return filter(None, map(first, self._heaps))


class Line(Generic[T]):
    """The lanes of one queue that wait for one resource.

    Only one is woken at a time. It carries the baton, and hands it on once it has started or
    been parked elsewhere, so a release costs the same however many wait.
    """

    __slots__ = ("_amount", "_least", "_top_weight", "queue", "resource", "runs", "woken")

    def __init__(self, resource: Resource[T], queue: Queue[T]) -> None:
        self.resource = resource
        self.queue = queue
        self.runs: OrderedDict[Share[T], Waiters[T]] = OrderedDict()
        self.woken: Lane[T] | None = None
        self._amount = 0
        """What the woken lane needs."""
        self._least = inf
        """No waiter needs less."""
        self._top_weight = -inf
        """No waiter weighs more."""

    def join(self, lane: Lane[T], amount: int) -> None:
        """Add a waiter, or place one again that has a new first task."""
        self._recall()
        self._add(lane, amount)
        self.wake()

    def wake(self) -> None:
        """Let the next waiter that what is free could serve try."""
        if self.woken:
            if self.resource.kind != BUDGET:
                return
            self._recall()  # A better waiter that needs more may fit now.
        free = self.resource.free
        if free < self._least:
            return
        if found := self._next(free):
            lane, self._amount = found
            self.woken, lane.baton = lane, self
            if len(self.runs) > 1:
                lane.enter(self.queue.urgent)
            else:
                lane.activate()
        elif not self.runs:
            del self.resource.lines[self.queue]

    def _recall(self) -> None:
        if woken := self.woken:
            self.woken = woken.baton = None
            if woken.stamp:
                self._add(woken, self._amount)

    def _add(self, lane: Lane[T], amount: int) -> None:
        if lane.share not in self.runs:
            self.runs[lane.share] = Waiters()
        self.runs[lane.share].add(lane, amount)
        lane.line = self
        if amount < self._least:
            self._least = amount
        if lane.items[0][1] > self._top_weight:
            self._top_weight = lane.items[0][1]

    def _next(self, free: float) -> tuple[Lane[T], int] | None:
        """The heaviest waiter that fits; among runs of equal weight, the one whose turn it is."""
        best, weight, gone = None, -inf, []
        for share, waiters in self.runs.items():
            found = waiters.best(free)
            if not waiters.amounts:
                gone.append(share)
            elif found and found[0].weight > weight:
                best, weight = found, found[0].weight
                if weight >= self._top_weight:
                    break
        for share in gone:
            del self.runs[share]
        if best is None:
            self._least = min((waiters.amounts[0] for waiters in self.runs.values()), default=0)
        if self.resource.kind != BUDGET:
            self._top_weight = weight
        return best
