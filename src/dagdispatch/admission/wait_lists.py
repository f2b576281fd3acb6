"""Where ready queues wait for a limit, and which of them tries next."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING, Generic

from dagdispatch.admission.ready_queues import Queue, ReadyHeap, ReadyQueue, RunQueues, T, first
from dagdispatch.model.demand import BUDGET

if TYPE_CHECKING:
    from dagdispatch.admission.limits import Limit


class Waiters(Generic[T]):
    """One run's ready queues in a wait list, in a heap for each amount that they wait for."""

    __slots__ = ("_heads", "_heaps", "amounts")

    def __init__(self) -> None:
        self.amounts: list[int] = []
        """Ascending."""
        self._heaps: list[ReadyHeap[T]] = []
        self._heads: list[int] = []
        """No ready queue in the heap has a lower order."""

    def add(self, ready: ReadyQueue[T], amount: int) -> None:
        at, order = bisect_left(self.amounts, amount), ready.items[0][0]
        if at == len(self.amounts) or self.amounts[at] != amount:
            self.amounts.insert(at, amount)
            self._heaps.insert(at, [])
            self._heads.insert(at, order)
        elif order < self._heads[at]:
            self._heads[at] = order
        ready.enter(self._heaps[at])

    def best(self, free: float) -> tuple[ReadyQueue[T], int] | None:
        """The first ready queue in order that needs at most `free`, and what it needs."""
        heads = self._heads
        while fitting := bisect_right(self.amounts, free):
            at = 0 if fitting == 1 else heads.index(min(heads[:fitting]))
            ready = first(self._heaps[at])
            if ready is None:
                del self.amounts[at], self._heaps[at], heads[at]
            elif fitting == 1 or ready.order == heads[at]:
                return ready, self.amounts[at]
            else:
                heads[at] = ready.order
        return None

    def __iter__(self) -> Iterator[ReadyQueue[T]]:
        """The first ready queue for each amount."""
        return filter(None, map(first, self._heaps))


class WaitList(Generic[T]):
    """The ready queues of one queue that wait for one limit.

    Only one is woken at a time. Once it has started or been parked elsewhere, it wakes the next,
    so a release costs the same however many wait.
    """

    __slots__ = ("_amount", "_least", "_top_weight", "limit", "queue", "runs", "woken")

    def __init__(self, limit: Limit[T], queue: Queue[T]) -> None:
        self.limit = limit
        self.queue = queue
        self.runs: OrderedDict[RunQueues[T], Waiters[T]] = OrderedDict()
        self.woken: ReadyQueue[T] | None = None
        self._amount = 0
        """What the woken ready queue needs."""
        self._least = inf
        """No waiter needs less."""
        self._top_weight = -inf
        """No waiter weighs more."""

    def join(self, ready: ReadyQueue[T], amount: int) -> None:
        """Add a waiter, or place one again that has a new first task."""
        self._recall()
        self._add(ready, amount)
        self.wake()

    def wake(self) -> None:
        """Let the next waiter that what is free could serve try."""
        if self.woken:
            if self.limit.kind != BUDGET:
                return
            self._recall()  # A better waiter that needs more may fit now.
        free = self.limit.free
        if free < self._least:
            return
        if found := self._next(free):
            ready, self._amount = found
            self.woken, ready.woken_by = ready, self
            if len(self.runs) > 1:
                ready.enter(self.queue.urgent)
            else:
                ready.activate()
        elif not self.runs:
            del self.limit.wait_lists[self.queue]

    def _recall(self) -> None:
        if woken := self.woken:
            self.woken = woken.woken_by = None
            if woken.version:
                self._add(woken, self._amount)

    def _add(self, ready: ReadyQueue[T], amount: int) -> None:
        if ready.run not in self.runs:
            self.runs[ready.run] = Waiters()
        self.runs[ready.run].add(ready, amount)
        ready.wait_list = self
        if amount < self._least:
            self._least = amount
        if ready.items[0][1] > self._top_weight:
            self._top_weight = ready.items[0][1]

    def _next(self, free: float) -> tuple[ReadyQueue[T], int] | None:
        """The heaviest waiter that fits; among runs of equal weight, the one whose turn it is."""
        best, weight, gone = None, -inf, []
        for run, waiters in self.runs.items():
            found = waiters.best(free)
            if not waiters.amounts:
                gone.append(run)
            elif found and found[0].weight > weight:
                best, weight = found, found[0].weight
                if weight >= self._top_weight:
                    break
        for run in gone:
            del self.runs[run]
        if best is None:
            self._least = min((waiters.amounts[0] for waiters in self.runs.values()), default=0)
        if self.limit.kind != BUDGET:
            self._top_weight = weight
        return best
