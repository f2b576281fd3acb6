"""Each slot's clocks, in memory that forks share.

One says when its right to hold a mutex, cap or budget ends. The other says how much of its
attempt's time was not the task's own, and so does not count toward a timeout.
"""

import mmap
import os
import threading
from time import monotonic

from dagdispatch.worker.wire import scratch_file


class Deadlines:
    """Shared by three processes.

    The supervisor sets each slot's deadline. The slot's process says when it holds a limit. The
    fork server kills it if it still does at the deadline.
    """

    def __init__(self, slots: int, descriptor: int | None = None) -> None:
        self.descriptor = scratch_file() if descriptor is None else descriptor
        os.ftruncate(self.descriptor, 24 * slots)
        cells = memoryview(mmap.mmap(self.descriptor, 24 * slots)).cast("d")
        self._until = cells[:slots]
        self._guarded = cells[slots : 2 * slots]
        self.excused = cells[2 * slots :]
        """By slot, the seconds of its attempt that do not count toward the timeout. While timing is
        off, the monotonic time is subtracted, so the cell is negative."""
        self._latest = 0.0
        self._pauses, self._pausing = 0, threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        """For a new Python that inherits the descriptor."""
        return Deadlines, (len(self._until), self.descriptor)

    def renew(self, until: float, revoked: set[int]) -> None:
        """Move deadlines on to `until`. A lapsed one stays lapsed: its job may be another
        worker's."""
        self._latest = until
        now = monotonic()
        for index, deadline in enumerate(self._until):
            if deadline > now and index not in revoked:
                self._until[index] = until

    def reset(self, index: int) -> bool:
        """Call before a claim. Tell whether the worker's lease is surely alive."""
        self._until[index] = self._latest
        return self._latest > monotonic()

    def guard(self, index: int) -> bool:
        """Put the slot under the fork server's watch, unless it is too late to start."""
        in_time = self._until[index] > monotonic()
        self._guarded[index] = in_time
        return in_time

    def release(self, index: int) -> None:
        self._guarded[index] = False

    def of(self, index: int) -> float:
        """The monotonic time at which the slot's tree must die."""
        return self._until[index] if self._guarded[index] else float("inf")

    def timing(self, index: int, *, on: bool) -> None:
        """Stop or restart the attempt's clock. It runs only while no thread has it stopped."""
        with self._pausing:
            self._pauses += -1 if on else 1
            if self._pauses == (0 if on else 1):
                cell = self.excused[index]
                self.excused[index] = max(cell + monotonic(), 0) if on else cell - monotonic()

    def seconds_excused(self, index: int) -> float:
        cell = self.excused[index]
        return cell if cell >= 0 else cell + monotonic()
