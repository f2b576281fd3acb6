"""What a task must be given before it starts, and what can stand in its way."""

from collections.abc import Iterator
from typing import Final, NamedTuple, Self

from dagdispatch.model.offers import Requests
from dagdispatch.model.task import Task

MUTEX: Final = "mutex"
CAP: Final = "cap"
BUDGET: Final = "budget"
RATE: Final = "rate"
PARALLEL: Final = "maxParallel"
REQUESTS: Final = "requests"

EXTERNAL: Final = ",external"
"""Stands for the queue of tasks that no worker runs. A real queue's name has no comma."""

TINY: Final = 0.02
"""Tasks that take less than this many seconds are admitted ahead, and in batches."""


class Demand(NamedTuple):
    queue: str = "default"
    mutexes: tuple[str, ...] = ()
    category: str | None = None
    resources: tuple[tuple[str, float], ...] = ()
    requests: Requests = ()

    @classmethod
    def of(cls, task: Task, pool: str | None = None) -> Self:
        """What `task` needs. With a `pool`, that one queue serves the tasks of every queue."""
        return cls(
            EXTERNAL if task.external else pool or task.queue,
            tuple(sorted(set(task.mutex))),
            task.category,
            tuple(sorted(task.resources.items())),
            tuple(sorted(task.requests.items())),
        )

    def amounts(self) -> Iterator[tuple[str, str, float]]:
        """The kind, name and amount of each thing that it takes besides a slot and `requests`."""
        for name in self.mutexes:
            yield MUTEX, name, 1
        if self.category is not None:
            yield CAP, self.category, 1
            yield RATE, self.category, 1
        for name, amount in self.resources:
            yield BUDGET, name, amount


class Obstacle(NamedTuple):
    """One thing that a demand lacks."""

    kind: str
    name: str
    used: float
    limit: float
    reserved: bool = False
    """There would be room, but it is kept for a task that has waited longer."""
