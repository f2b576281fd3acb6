"""A mutex, cap, budget or rate: how much is taken, and who waits for it."""

from __future__ import annotations

from collections import Counter, OrderedDict
from itertools import count
from math import inf
from typing import Final, Generic

from dagdispatch.graph.settings import Limits, Rate
from dagdispatch.readiness.demand import BUDGET, CAP, RATE, Obstacle
from dagdispatch.readiness.lanes import Lane, LaneHeap, Queue, Share, T, first

UNIT: Final = 1_000_000
"""Amounts are counted in millionths, so that taking and giving back never drifts."""

_arrivals = count()


def declared_limit(limits: Limits, kind: str, name: str) -> Rate | None:
    """What a run says about a resource. Anything but a rate has a period of one."""
    if kind == RATE:
        rate = limits.rates.get(name)
        return rate and Rate(rate.starts * UNIT, rate.seconds)
    amount = (limits.caps if kind == CAP else limits.budgets if kind == BUDGET else {}).get(name)
    return None if amount is None else Rate(round(amount * UNIT), 1)


class Line(Generic[T]):
    """The lanes of one queue that wait for one amount of a resource.

    Only one is woken at a time. It carries the baton, and hands it on once it has started or
    been parked elsewhere, so a release costs the same however many wait.
    """

    __slots__ = ("amount", "queue", "resource", "runs", "top_weight", "woken")

    def __init__(self, resource: Resource[T], queue: Queue[T], amount: int) -> None:
        self.resource = resource
        self.queue = queue
        self.amount = amount
        self.runs: OrderedDict[Share[T], LaneHeap[T]] = OrderedDict()
        self.top_weight = -inf
        """No waiter weighs more."""
        self.woken: Lane[T] | None = None

    def wake(self) -> None:
        lane = self._next()
        if lane is None:
            del self.resource.lines[self.queue, self.amount]
            return
        self.woken, lane.baton = lane, self
        if len(self.runs) > 1:
            lane.enter(self.queue.urgent)
        else:
            lane.activate()

    def _next(self) -> Lane[T] | None:
        """The heaviest waiter; among runs of equal weight, the one whose turn it is."""
        best = None
        gone = []
        for share, heap in self.runs.items():
            lane = first(heap)
            if lane is None:
                gone.append(share)
            elif best is None or lane.weight > best.weight:
                best = lane
                if lane.weight >= self.top_weight:
                    break
        for share in gone:
            del self.runs[share]
        self.top_weight = best.weight if best else -inf
        return best


class Resource(Generic[T]):
    __slots__ = (
        "ceiling", "declared", "greedy", "kind", "lanes", "limit", "lines", "name", "period",
        "reserver", "turns", "used",
    )  # fmt: skip

    def __init__(self, kind: str, name: str, ceiling: float) -> None:
        self.kind = kind
        self.name = name
        self.ceiling = ceiling
        """The limit that holds whatever runs say: a mutex's one, or the operator's."""
        self.limit = ceiling
        self.period = 0.0
        self.used = 0
        self.lanes = 0
        self.declared: Counter[Rate] = Counter()
        self.lines: dict[tuple[Queue[T], int], Line[T]] = {}
        self.turns: dict[Share[T], int] = {}
        """When each waiting run arrived, or came back after its turn."""
        self.greedy: OrderedDict[Lane[T], None] = OrderedDict()
        self.reserver: tuple[Lane[T], int] | None = None

    def declare(self, limit: Rate, change: int) -> None:
        """Count a run's limit in, while it has such tasks ready or in flight, or out."""
        self.declared[limit] += change
        if not self.declared[limit]:
            del self.declared[limit]
        self.update_limit()

    def update_limit(self) -> None:
        before, self.limit = self.limit, self.ceiling
        if self.declared:
            starts, self.period = min(self.declared, key=lambda rate: rate.starts / rate.seconds)
            self.limit = min(self.ceiling, starts)
        if self.limit > before:
            self.wake()

    def fits(self, lane: Lane[T] | None, amount: int) -> bool:
        if self.reserver and self.reserver[0] is not lane:
            amount += self.reserver[1]
        return self.used + amount <= self.limit

    def obstacle(self, amount: int) -> Obstacle:
        reserved = self.used + amount <= self.limit
        return Obstacle(self.kind, self.name, self.used / UNIT, self.limit / UNIT, reserved)

    def park(self, lane: Lane[T], amount: int) -> None:
        queue = lane.backlog.queue
        line = self.lines.get((queue, amount))
        if line is None:
            line = self.lines[queue, amount] = Line(self, queue, amount)
        lane.enter(line.runs.setdefault(lane.share, []))
        lane.lacked = self.kind
        line.top_weight = max(line.top_weight, lane.weight)
        self.turns.setdefault(lane.share, next(_arrivals))

    def wake(self) -> None:
        """Let the next waiter of each line try, if what is free could serve it."""
        for line in tuple(self.lines.values()):
            if line.woken is None and self.fits(None, line.amount):
                line.wake()

    def served(self, share: Share[T]) -> None:
        """Send a run that has had its turn to the back."""
        self.turns.pop(share, None)
        for line in self.lines.values():
            if share in line.runs:
                line.runs.move_to_end(share)

    def senior(self, lane: Lane[T]) -> Lane[T] | None:
        """A woken waiter of another run that should have this resource before `lane`."""
        best = lane
        for line in self.lines.values():
            rival = line.woken
            if (
                rival
                and rival.share is not lane.share
                and line.queue.used < line.queue.slots
                and self._seniority(rival) < self._seniority(best)
            ):
                best = rival
        return None if best is lane else best

    def _seniority(self, lane: Lane[T]) -> tuple[float, float]:
        return -lane.weight, self.turns.get(lane.share, inf)
