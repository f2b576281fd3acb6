"""Where ready tasks wait for a slot: by queue, then by run, then by demand."""

from __future__ import annotations

from collections import OrderedDict
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, Generic, TypeVar

from dagdispatch.graph.settings import Limits, Rate
from dagdispatch.readiness.demand import Demand

if TYPE_CHECKING:
    from dagdispatch.readiness.line import Line
    from dagdispatch.readiness.resource import Resource

T = TypeVar("T")

_stamps = count(1)


class Share(Generic[T]):
    """One run, as admission sees it."""

    __slots__ = ("backlogs", "held", "in_flight", "lanes", "limits", "parallel", "paused")

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lanes: dict[Demand, Lane[T]] = {}
        self.backlogs: dict[str, Backlog[T]] = {}
        self.parallel: Resource[T] | None = None
        self.in_flight = 0
        self.paused = False
        self.held: list[Lane[T]] = []
        """Lanes set aside until the run resumes."""


class Lane(Generic[T]):
    """The ready tasks of one run that have one demand: if the first cannot start, none can.

    A lane with tasks is in one place: a backlog, the line of a resource, or its run's `held`.
    It leaves a heap by changing its `stamp`; the stale entry is dropped when it surfaces.
    """

    __slots__ = (
        "backlog", "baton", "declares", "demand", "greedy", "in_flight", "items", "lacked", "line",
        "needs", "overtaken", "overtaken_in", "share", "stamp",
    )  # fmt: skip

    def __init__(
        self,
        share: Share[T],
        demand: Demand,
        backlog: Backlog[T],
        needs: list[tuple[Resource[T], int]],
    ) -> None:
        self.share = share
        self.demand = demand
        self.backlog = backlog
        self.needs = needs
        self.declares: list[tuple[Resource[T], Rate]] = []
        """The limits that its run sets on what it needs."""
        self.items: list[tuple[int, float, T]] = []
        """A heap of order, weight and task."""
        self.in_flight = 0
        self.stamp = 0
        self.line: Line[T] | None = None
        """The line that it waits in, while it has a `stamp`."""
        self.baton: Line[T] | None = None
        """The line that woke it, and that waits to hear what became of it."""
        self.lacked: str | None = None
        """The kind of resource that it was last parked on."""
        self.greedy = False
        """It is registered as a waiter that others could starve."""
        self.overtaken = 0
        self.overtaken_in = 0
        """The last round of admission that added to `overtaken`."""

    @property
    def order(self) -> int:
        return self.items[0][0]

    @property
    def weight(self) -> float:
        return self.items[0][1]

    def fits(self) -> bool:
        return all(resource.fits(self, amount) for resource, amount in self.needs)

    def enter(self, heap: LaneHeap[T]) -> None:
        self.line = None
        self.stamp = stamp = next(_stamps)
        heappush(heap, (self.items[0][0], stamp, self))

    def activate(self) -> None:
        """Compete for a slot."""
        backlog = self.backlog
        self.enter(backlog.lanes)
        backlog.queue.backlogs[backlog] = None

    def pass_baton(self) -> None:
        if line := self.baton:
            self.baton = line.woken = None
            line.wake()


LaneHeap = list[tuple[int, int, Lane[T]]]


def first(heap: LaneHeap[T]) -> Lane[T] | None:
    while heap:
        _, stamp, lane = heap[0]
        if stamp == lane.stamp:
            return lane
        heappop(heap)
    return None


class Backlog(Generic[T]):
    """One run's lanes on one queue."""

    __slots__ = ("in_flight", "lanes", "queue")

    def __init__(self, queue: Queue[T]) -> None:
        self.queue = queue
        self.lanes: LaneHeap[T] = []
        self.in_flight = 0


class Queue(Generic[T]):
    """The slots of one worker pool, and who wants them."""

    __slots__ = ("backlogs", "name", "runs", "slots", "urgent", "used")

    def __init__(self, name: str, slots: float) -> None:
        self.name = name
        self.slots = slots
        self.used = 0
        self.runs = 0
        self.backlogs: OrderedDict[Backlog[T], None] = OrderedDict()
        """Least recently served first."""
        self.urgent: LaneHeap[T] = []
        """Lanes that others wait behind. They get the next slot, whatever their order."""

    @property
    def has_room(self) -> bool:
        return self.used < self.slots

    def best(self) -> Lane[T] | None:
        """The first lane of the run that has the fewest slots here."""
        if self.urgent and (lane := first(self.urgent)):
            return lane
        best = None
        drained = []
        for backlog in self.backlogs:
            lane = first(backlog.lanes)
            if lane is None:
                drained.append(backlog)
            elif best is None or backlog.in_flight < best.backlog.in_flight:
                best = lane
                if not backlog.in_flight:
                    break
        for backlog in drained:
            del self.backlogs[backlog]
        return best
