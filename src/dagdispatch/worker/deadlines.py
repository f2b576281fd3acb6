"""When each slot's right to hold a mutex, cap or budget ends, in memory that forks share."""

import mmap
from time import monotonic


class Deadlines:
    """The supervisor moves the deadlines, a slot's process raises its flag, the keeper kills."""

    def __init__(self, slots: int) -> None:
        cells = memoryview(mmap.mmap(-1, 16 * slots)).cast("d")
        self._until = cells[:slots]
        self._guarded = cells[slots:]
        self._latest = 0.0

    def renew(self, until: float, revoked: set[int]) -> None:
        """A deadline that has lapsed stays so: the slot's job may be another worker's by now."""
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
        """Put the slot under the keeper's watch, unless it is too late to start."""
        in_time = self._until[index] > monotonic()
        self._guarded[index] = in_time
        return in_time

    def release(self, index: int) -> None:
        self._guarded[index] = False

    def of(self, index: int) -> float:
        """The monotonic time at which the slot's tree must die."""
        return self._until[index] if self._guarded[index] else float("inf")
