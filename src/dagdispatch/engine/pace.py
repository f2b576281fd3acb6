"""How long one kind of task has been taking, and so how many of them make one job.

A batch holds as many tasks as fit in a certain time, and no more than have been measured. That
time is `BATCH_SECONDS` for tiny tasks. Tasks of up to `SHORT` get batches too if they are polls,
or if so many run at once that single jobs would outrun the dispatcher.
"""

from typing import Final

from dagdispatch.model.demand import TINY

BATCH_SECONDS: Final = 0.024
SHORT: Final = 0.1
LONGEST_BATCH: Final = 0.5
JOBS_A_SECOND: Final = 1000


class Pace:
    __slots__ = ("_longest_batch", "_longest_task", "batch", "mean", "seen")

    def __init__(self, *, polled: bool = False) -> None:
        """Polls come due together, again and again, and nobody waits on their "not yet"."""
        self._longest_task, self._longest_batch = (
            (SHORT, 2 * SHORT) if polled else (TINY, BATCH_SECONDS)
        )
        self.mean = 0.0
        self.seen = 0
        self.batch = 0
        """The size of a batch however few run at once, or 0. It is read for every task."""

    def observe(self, seconds: float, tasks: int) -> None:
        # One very long task must not hide for long that the others are tiny.
        sample = min(seconds / tasks, 10 * TINY)
        self.mean += (sample - self.mean) * (tasks / (tasks + 4) if self.seen else 1)
        self.seen += tasks
        short_enough = self.mean <= self._longest_task
        self.batch = max(1, self._fitting(self._longest_batch)) if short_enough else 0

    def batch_among(self, at_once: float, timeout: float | None) -> int:
        """If `batch` is 0: a size that keeps `at_once` slots from outrunning the dispatcher."""
        if not self.seen or self.mean > SHORT or (timeout and timeout < 2 * LONGEST_BATCH):
            return 0
        fitting = self._fitting(min(at_once / JOBS_A_SECOND, LONGEST_BATCH))
        return fitting if fitting > 1 else 0

    def _fitting(self, seconds: float) -> int:
        return min(int(seconds / max(self.mean, 1e-6)), self.seen)
