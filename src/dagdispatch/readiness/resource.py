"""A mutex, cap, budget or rate: how much is taken, and who waits for it."""

from __future__ import annotations

from collections import OrderedDict
from itertools import count
from math import inf
from typing import Final, Generic

from dagdispatch.graph.settings import Limits, Rate
from dagdispatch.readiness.demand import BUDGET, CAP, RATE, Obstacle
from dagdispatch.readiness.lanes import Lane, Queue, Share, T
from dagdispatch.readiness.line import Line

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
        self.declared: dict[Rate, int] = {}
        self.lines: dict[Queue[T], Line[T]] = {}
        self.turns: dict[Share[T], int] = {}
        """When each waiting run arrived, or came back after its turn."""
        self.greedy: OrderedDict[Lane[T], None] = OrderedDict()
        self.reserver: tuple[Lane[T], int] | None = None

    def declare(self, limit: Rate, change: int) -> None:
        """Count a run's limit in, while it has such tasks ready or in flight, or out."""
        lanes = self.declared[limit] = self.declared.get(limit, 0) + change
        if not lanes:
            del self.declared[limit]
        if lanes in (0, change):
            self.update_limit()

    def update_limit(self) -> None:
        before, self.limit = self.limit, self.ceiling
        if self.declared:
            starts, self.period = min(self.declared, key=lambda rate: rate.starts / rate.seconds)
            self.limit = min(self.ceiling, starts)
        if self.limit > before:
            self.wake()

    @property
    def free(self) -> float:
        """What is neither taken nor reserved."""
        return self.limit - self.used - (self.reserver[1] if self.reserver else 0)

    def fits(self, lane: Lane[T], amount: int) -> bool:
        if self.reserver and self.reserver[0] is not lane:
            amount += self.reserver[1]
        return self.used + amount <= self.limit

    def obstacle(self, amount: int) -> Obstacle:
        reserved = self.used + amount <= self.limit
        return Obstacle(self.kind, self.name, self.used / UNIT, self.limit / UNIT, reserved)

    def park(self, lane: Lane[T], amount: int) -> None:
        queue = lane.backlog.queue
        if queue not in self.lines:
            self.lines[queue] = Line(self, queue)
        self.lines[queue].join(lane, amount)
        lane.lacked = self.kind
        if lane.share not in self.turns:
            self.turns[lane.share] = next(_arrivals)

    def wake(self) -> None:
        for line in tuple(self.lines.values()):
            line.wake()

    def served(self, share: Share[T]) -> None:
        """Send a run that has had its turn to the back."""
        self.turns.pop(share, None)
        for line in self.lines.values():
            if share in line.runs:
                if any(line.runs[share]) or (line.woken and line.woken.share is share):
                    line.runs.move_to_end(share)
                    self.turns[share] = next(_arrivals)
                else:
                    del line.runs[share]

    def forget(self, share: Share[T]) -> None:
        """Drop what is left of a run that has withdrawn all its tasks."""
        self.turns.pop(share, None)
        for key, line in tuple(self.lines.items()):
            line.runs.pop(share, None)
            if not (line.runs or line.woken):
                del self.lines[key]

    def seniors(self, lane: Lane[T]) -> list[Lane[T]]:
        """The woken waiters that should have this resource before `lane`, the best first."""
        found = []
        for line in self.lines.values():
            rival = line.woken
            if rival and rival is not lane and self._is_before(rival, lane):
                found.append(rival)
        return sorted(found, key=self._seniority) if len(found) > 1 else found

    def _is_before(self, rival: Lane[T], lane: Lane[T]) -> bool:
        if rival.share is lane.share:
            return rival.order < lane.order
        return self._seniority(rival)[:2] < self._seniority(lane)[:2]

    def _seniority(self, lane: Lane[T]) -> tuple[float, float, int]:
        return -lane.weight, self.turns.get(lane.share, inf), lane.order
