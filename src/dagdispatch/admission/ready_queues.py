"""Where ready tasks wait for a slot: by queue, then by run, then by demand."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, Generic, TypeVar

from dagdispatch.model.demand import Demand
from dagdispatch.model.graph import Limits, Rate

if TYPE_CHECKING:
    from dagdispatch.admission.limits import Limit
    from dagdispatch.admission.wait_lists import WaitList

T = TypeVar("T")

_versions = count(1)


class RunQueues(Generic[T]):
    """One run, as admission sees it."""

    __slots__ = (
        "backfill", "backlogs", "held", "in_flight", "parallel", "paused", "ready_queues",
        "settings", "shipped",
    )  # fmt: skip

    def __init__(self, settings: Limits, *, shipped: bool = False, backfill: bool = False) -> None:
        self.backfill = backfill
        self.settings = settings
        self.shipped = shipped
        self.ready_queues: dict[Demand, ReadyQueue[T]] = {}
        self.backlogs: dict[str, Backlog[T]] = {}
        self.parallel: Limit[T] | None = None
        self.in_flight = 0
        self.paused = False
        self.held: list[ReadyQueue[T]] = []
        """Ready queues set aside until the run resumes."""


class ReadyQueue(Generic[T]):
    """The ready tasks of one run that have one demand: if the first cannot start, none can.

    One that has tasks is in one place: a backlog, the wait list of a limit, or its run's `held`.
    It leaves a heap by changing its `version`; the stale entry is dropped when it surfaces.
    """

    __slots__ = (
        "at_risk",
        "backlog",
        "bounces",
        "declared_sizes",
        "demand",
        "in_flight",
        "items",
        "lacked",
        "needs",
        "overtaken",
        "overtaken_in",
        "run",
        "version",
        "wait_list",
        "woken_by",
    )  # fmt: skip

    def __init__(
        self,
        run: RunQueues[T],
        demand: Demand,
        backlog: Backlog[T],
        needs: list[tuple[Limit[T], int]],
    ) -> None:
        self.run = run
        self.demand = demand
        self.backlog = backlog
        self.needs = needs
        self.declared_sizes: list[tuple[Limit[T], Rate]] = []
        """The limits that its run sets on what it needs."""
        self.items: list[tuple[int, float, T]] = []
        """A heap of order, weight and task."""
        self.in_flight = 0
        self.version = 0
        self.wait_list: WaitList[T] | None = None
        """The wait list that it waits in, while it has a `version`."""
        self.woken_by: WaitList[T] | None = None
        """The wait list that woke it. That list wakes no other until this one has been tried."""
        self.lacked: str | None = None
        """The kind of limit that it was last parked on."""
        self.bounces = 0
        """How often it has gone from one mutex's wait list to another's since its last start."""
        self.at_risk = False
        """Others could starve it, so its limits count how often it is overtaken."""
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
        return all(limit.fits(self, amount) for limit, amount in self.needs)

    def enter(self, heap: ReadyHeap[T]) -> None:
        self.wait_list = None
        self.version = version = next(_versions)
        heappush(heap, (self.items[0][0], version, self))

    def activate(self) -> None:
        """Compete for a slot."""
        backlog = self.backlog
        self.enter(backlog.ready_queues)
        backlog.queue.backlogs[backlog] = None

    def wake_next(self) -> None:
        if wait_list := self.woken_by:
            self.woken_by = wait_list.woken = None
            wait_list.wake()


ReadyHeap = list[tuple[int, int, ReadyQueue[T]]]


def first(heap: ReadyHeap[T]) -> ReadyQueue[T] | None:
    while heap:
        _, version, ready = heap[0]
        if version == ready.version:
            return ready
        heappop(heap)
    return None


@dataclass(slots=True)
class Share:
    """The slots of one queue that a run holds. All the runs of backfills have one together."""

    held: float = 0


class Backlog(Generic[T]):
    """One run's ready queues on one queue."""

    __slots__ = ("queue", "ready_queues", "share")

    def __init__(self, queue: Queue[T], *, backfill: bool) -> None:
        self.queue = queue
        self.ready_queues: ReadyHeap[T] = []
        self.share = queue.backfills if backfill else Share()


class Queue(Generic[T]):
    """The slots of one worker pool, and who wants them."""

    __slots__ = ("backfills", "backlogs", "name", "runs", "slots", "urgent", "used")

    def __init__(self, name: str, slots: float) -> None:
        self.name = name
        self.slots = slots
        self.used = 0
        self.runs = 0
        self.backfills = Share(0.5)
        """The share of all backfills. It starts at a half, so any other run wins a tie."""
        self.backlogs: OrderedDict[Backlog[T], None] = OrderedDict()
        """Least recently served first."""
        self.urgent: ReadyHeap[T] = []
        """Ready queues that others wait behind. They get the next slot, whatever their order."""

    @property
    def has_room(self) -> bool:
        return self.used < self.slots

    def best(self) -> ReadyQueue[T] | None:
        """The first ready queue of the run that has the fewest slots here."""
        if self.urgent and (ready := first(self.urgent)):
            return ready
        best = None
        drained = []
        for backlog in self.backlogs:
            ready = first(backlog.ready_queues)
            if ready is None:
                drained.append(backlog)
            elif best is None or backlog.share.held < best.backlog.share.held:
                best = ready
                if not backlog.share.held:
                    break
        for backlog in drained:
            del self.backlogs[backlog]
        return best
