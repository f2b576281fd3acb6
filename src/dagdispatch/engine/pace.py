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
    __slots__ = ("_batch", "_longest_batch", "_longest_task", "mean", "seen")

    def __init__(self, *, polled: bool = False) -> None:
        """Polls come due together, again and again, and nobody waits on their "not yet"."""
        self._longest_task, self._longest_batch = (
            (SHORT, 2 * SHORT) if polled else (TINY, BATCH_SECONDS)
        )
        self.mean = 0.0
        self.seen = 0
        self._batch = 0
        """The size that holds however few run at once."""

    def observe(self, seconds: float, tasks: int) -> None:
        # One very long task must not hide for long that the others are tiny.
        sample = min(seconds / tasks, 10 * TINY)
        self.mean += (sample - self.mean) * (tasks / (tasks + 4) if self.seen else 1)
        self.seen += tasks
        fitting = int(self._longest_batch / max(self.mean, 1e-6))
        self._batch = 0 if self.mean > self._longest_task else max(1, min(fitting, self.seen))

    def batch(self, at_once: float, timeout: float | None) -> int:
        """How many go in one job while `at_once` can run. With 0, each travels alone."""
        if self._batch:
            return self._batch
        if not self.seen or self.mean > SHORT or (timeout and timeout < 2 * LONGEST_BATCH):
            return 0
        fitting = min(int(min(at_once / JOBS_A_SECOND, LONGEST_BATCH) / self.mean), self.seen)
        return fitting if fitting > 1 else 0
