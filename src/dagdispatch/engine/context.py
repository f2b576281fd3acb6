"""What all the runs of one engine share: the time, admission, the jobs in flight and the timers."""

from collections.abc import Container, Hashable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from random import Random
from typing import Any, Literal

from dagdispatch.admission.admission import Admission, Allocation
from dagdispatch.engine.changes import Changes, RunChanges
from dagdispatch.engine.nodes import Node
from dagdispatch.model.records import Job

Timer = tuple[Literal["wake", "time out", "lapse", "cool"], Any]
"""What is due, and for which node, job's token, or token and category."""


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        """Also holds entries that were replaced or cancelled, until they come first."""
        self._live: dict[Hashable, tuple[float, int, Timer]] = {}
        self._ids = count()

    def __len__(self) -> int:
        return len(self._live)

    def set(self, timer: Timer, when: float) -> None:
        self._live[timer] = entry = when, next(self._ids), timer
        heappush(self._heap, entry)

    def cancel(self, timer: Timer) -> None:
        if self._live.pop(timer, None) and len(self._heap) > 2 * len(self._live):
            self._heap = [*self._live.values()]
            heapify(self._heap)

    def cancel_all(self, subjects: Container[Any]) -> None:
        for _, _, timer in [*self._live.values()]:
            if timer[1] in subjects:
                self.cancel(timer)

    def __contains__(self, timer: Timer) -> bool:
        return timer in self._live

    @property
    def next(self) -> float | None:
        """When the earliest is due."""
        heap = self._heap
        while heap and self._live.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][0] if heap else None

    def due(self, now: float) -> Iterator[Timer]:
        while (when := self.next) is not None and when <= now:
            yield self._live.pop(heappop(self._heap)[2])[2]


class LiveJob:
    """A job in flight."""

    __slots__ = ("allocation", "inherited", "job", "started", "stopping", "tasks", "worker")

    def __init__(self, job: Job, allocation: Allocation[Node]) -> None:
        self.job = job
        self.allocation = allocation
        self.tasks = dict.fromkeys(job.tasks)
        """Those that the worker has not reported on."""
        self.worker: str | None = None
        """None until it is known to have been claimed."""
        self.started: float | None = None
        self.stopping = False
        self.inherited = False
        """An earlier dispatcher opened it, and may have asked for it to be stopped."""


def _batch_size(node: Node, at_once: float) -> int:
    policy = node.policy
    if not policy.batchable or node.notes.alone or (node.group.owner and node.cleans_up):
        return 0
    return policy.pace.batch or policy.pace.batch_among(at_once, policy.task.timeout)


class Context:
    def __init__(
        self, random: Random, now: float, fence: int, *, batches: bool, places: bool
    ) -> None:
        self.random = random
        self.now = now
        self.fence = fence
        self.admission = Admission[Node](0, _batch_size if batches else None, places=places)
        self.timers = Timers()
        self.jobs: dict[str, LiveJob] = {}
        self.changes = Changes()
        self.opened: dict[str, LiveJob] = {}
        """The jobs that are new in this step."""
        self.stirred: dict[str, None] = {}
        """The runs in which something may now be decided."""

    def changes_of(self, run: str) -> RunChanges:
        changes = self.changes.runs.get(run)
        if changes is None:
            changes = self.changes.runs[run] = RunChanges()
        return changes
