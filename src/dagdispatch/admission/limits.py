"""A mutex, cap, budget or rate: how much is taken, and who waits for it."""

from __future__ import annotations

from collections import OrderedDict
from itertools import count
from math import inf
from typing import Final, Generic

from dagdispatch.admission.ready_queues import Queue, ReadyQueue, RunQueues, T
from dagdispatch.admission.wait_lists import WaitList
from dagdispatch.model.demand import BUDGET, CAP, MUTEX, RATE, Obstacle
from dagdispatch.model.graph import Limits, Rate

UNIT: Final = 1_000_000
"""Amounts are counted in millionths, so that taking and giving back never drifts."""

_MOST_BOUNCES: Final = 3
_arrivals = count()


def declared_size(limits: Limits, kind: str, name: str) -> Rate | None:
    """What a run says about a limit. Anything but a rate has a period of one."""
    if kind == RATE:
        rate = limits.rates.get(name)
        return rate and Rate(rate.starts * UNIT, rate.seconds)
    amount = (limits.caps if kind == CAP else limits.budgets if kind == BUDGET else {}).get(name)
    return None if amount is None else Rate(round(amount * UNIT), 1)


class Limit(Generic[T]):
    __slots__ = (
        "at_risk",
        "ceiling",
        "declared",
        "kind",
        "name",
        "pairs",
        "period",
        "ready_queues",
        "reserver",
        "size",
        "turns",
        "used",
        "wait_lists",
    )  # fmt: skip

    def __init__(self, kind: str, name: str, ceiling: float) -> None:
        self.kind = kind
        self.name = name
        self.ceiling = ceiling
        """The limit that holds whatever runs say: a mutex's one, or the operator's."""
        self.size = ceiling
        self.period = 0.0
        self.used = 0
        self.ready_queues = 0
        self.declared: dict[Rate, int] = {}
        self.wait_lists: dict[Queue[T], WaitList[T]] = {}
        self.turns: dict[RunQueues[T], int] = {}
        """When each waiting run arrived, or came back after its turn."""
        self.at_risk: OrderedDict[ReadyQueue[T], None] = OrderedDict()
        self.pairs: dict[Limit[T], Pair[T]] = {}
        """By the other mutex."""
        self.reserver: tuple[ReadyQueue[T], int] | None = None

    def declare(self, size: Rate, change: int) -> None:
        """Count a run's limit in, while it has such tasks ready or in flight, or out."""
        ready_queues = self.declared[size] = self.declared.get(size, 0) + change
        if not ready_queues:
            del self.declared[size]
        if ready_queues in (0, change):
            self.update_size()

    def update_size(self) -> None:
        before, self.size = self.size, self.ceiling
        if self.declared:
            starts, self.period = min(self.declared, key=lambda rate: rate.starts / rate.seconds)
            self.size = min(self.ceiling, starts)
        if self.size > before:
            self.wake()

    @property
    def free(self) -> float:
        """What is neither taken nor reserved."""
        return self.size - self.used - (self.reserver[1] if self.reserver else 0)

    def fits(self, ready: ReadyQueue[T], amount: int) -> bool:
        if self.reserver and self.reserver[0] is not ready:
            amount += self.reserver[1]
        return self.used + amount <= self.size

    @property
    def patience(self) -> int:
        """In how many rounds a waiter lets less deserving tasks go first before it reserves."""
        return 3

    def could_serve(self, amount: int) -> bool:
        return amount <= self.size

    def can_reserve(self) -> bool:
        return not self.reserver

    def reserve(self, ready: ReadyQueue[T], amount: int) -> None:
        self.reserver = ready, amount

    def unreserve(self) -> None:
        self.reserver = None
        self.wake()

    def obstacle(self, amount: int) -> Obstacle:
        reserved = self.used + amount <= self.size
        return Obstacle(self.kind, self.name, self.used / UNIT, self.size / UNIT, reserved)

    def park(self, ready: ReadyQueue[T], amount: int) -> None:
        queue = ready.backlog.queue
        if queue not in self.wait_lists:
            self.wait_lists[queue] = WaitList(self, queue)
        self.wait_lists[queue].join(ready, amount)
        ready.lacked = self.kind
        if ready.run not in self.turns:
            self.turns[ready.run] = next(_arrivals)

    def wake(self) -> None:
        for wait_list in tuple(self.wait_lists.values()):
            wait_list.wake()
        for pair in tuple(self.pairs.values()) if self.pairs else ():
            pair.wake()

    def served(self, run: RunQueues[T]) -> None:
        """Send a run that has had its turn to the back."""
        self.turns.pop(run, None)
        for wait_list in self.wait_lists.values():
            if run in wait_list.runs:
                if any(wait_list.runs[run]) or (wait_list.woken and wait_list.woken.run is run):
                    wait_list.runs.move_to_end(run)
                    self.turns[run] = next(_arrivals)
                else:
                    del wait_list.runs[run]

    def forget(self, run: RunQueues[T]) -> None:
        """Drop what is left of a run that has withdrawn all its tasks."""
        self.turns.pop(run, None)
        for pair in tuple(self.pairs.values()):
            pair.forget(run)
        for key, wait_list in tuple(self.wait_lists.items()):
            wait_list.runs.pop(run, None)
            if not (wait_list.runs or wait_list.woken):
                del self.wait_lists[key]

    def rivals(self, ready: ReadyQueue[T]) -> list[ReadyQueue[T]]:
        """The woken waiters that should have this limit before `ready`, the best first."""
        found = []
        for wait_list in self.wait_lists.values():
            rival = wait_list.woken
            if rival and rival is not ready and self._is_before(rival, ready):
                found.append(rival)
        return sorted(found, key=self._precedence) if len(found) > 1 else found

    def _is_before(self, rival: ReadyQueue[T], ready: ReadyQueue[T]) -> bool:
        if rival.run is ready.run:
            return rival.order < ready.order
        return self._precedence(rival)[:2] < self._precedence(ready)[:2]

    def _precedence(self, ready: ReadyQueue[T]) -> tuple[float, float, int]:
        return -ready.weight, self.turns.get(ready.run, inf), ready.order


class Pair(Limit[T]):
    """Two mutexes that are seldom free at once. Tasks that need both wait here, since each
    release would otherwise move them all from the list of one to that of the other."""

    __slots__ = ("mutexes",)

    def __init__(self, one: Limit[T], other: Limit[T]) -> None:
        super().__init__(MUTEX, "", UNIT)
        self.mutexes = one, other
        one.pairs[other] = other.pairs[one] = self

    @property
    def free(self) -> float:
        return min(self.mutexes[0].free, self.mutexes[1].free)

    def wake(self) -> None:
        super().wake()
        self._drop_if_empty()

    def forget(self, run: RunQueues[T]) -> None:
        super().forget(run)
        self._drop_if_empty()

    def _drop_if_empty(self) -> None:
        if not self.wait_lists:
            one, other = self.mutexes
            del one.pairs[other], other.pairs[one]


def where_to_wait(ready: ReadyQueue[T], lacked: Limit[T]) -> Limit[T]:
    """The limit that it lacks, or a pair if it keeps being woken by one mutex to lack another."""
    if not (ready.woken_by and lacked.kind == MUTEX == (last := ready.woken_by.limit).kind):
        return lacked
    if isinstance(last, Pair):
        return last if lacked in last.mutexes else lacked
    ready.bounces += 1
    if last is lacked or ready.bounces < _MOST_BOUNCES:
        return lacked
    return lacked.pairs.get(last) or Pair(lacked, last)
