"""How much memory and processor time an attempt used, and whether it was killed for memory."""

import resource
import signal
import sys
from contextlib import suppress
from io import FileIO
from time import monotonic
from typing import Final

import psutil

from dagdispatch.machine import kills_for_memory
from dagdispatch.model.states import Outcome
from dagdispatch.phrases import amount_of_bytes

_PER_MAXRSS: Final = 1 if sys.platform == "darwin" else 1024


class Meter:
    """Measures each attempt, in a slot's process."""

    def __init__(self) -> None:
        self.largest_child = 0
        self._seconds = 0.0
        self._peak = 0
        self._reset_at = 0.0

    def start(self, *, own_peak: bool) -> None:
        self.largest_child, (peak, self._seconds) = 0, _usage()
        if own_peak and (peak != self._peak or monotonic() > self._reset_at + 1):
            with suppress(OSError), FileIO("/proc/self/clear_refs", "w") as file:
                file.write(b"5")  # It starts the peak anew.
            self._peak, self._reset_at = _usage()[0], monotonic()

    def note_child(self, usage: resource.struct_rusage) -> None:
        self.largest_child = max(self.largest_child, usage.ru_maxrss * _PER_MAXRSS)

    def read(self) -> tuple[int, float]:
        peak, seconds = _usage()
        return self.largest_child or peak, round(seconds - self._seconds, 3)


def _usage() -> tuple[int, float]:
    """This process's peak of memory, and its processor seconds with its children's."""
    own = resource.getrusage(resource.RUSAGE_SELF)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_maxrss * _PER_MAXRSS, own[0] + own[1] + children[0] + children[1]


def memory_of_tree(pid: int) -> int:
    """What a process and its descendants have now, without the files that they share."""
    total = 0
    with suppress(psutil.Error):
        for each in ((top := psutil.Process(pid)), *top.children(recursive=True)):
            with suppress(psutil.Error):
                found = each.memory_info()
                total += found.rss - getattr(found, "shared", 0)
    return total


class MemoryKills:
    """Tells whether the kernel killed an attempt for memory.

    The kernel only counts such kills, for the whole machine, so each heartbeat reads the count.
    """

    def __init__(self) -> None:
        self._count = kills_for_memory()
        self._last = 0.0

    def look(self) -> None:
        if (count := kills_for_memory()) != self._count:
            self._last, self._count = monotonic(), count

    def explain(self, outcome: Outcome, clock_offset: float) -> Outcome:
        detail = outcome.detail
        if not detail or detail.exit_code != 128 + signal.SIGKILL:
            return outcome
        self.look()
        if self._last < outcome.started - clock_offset:
            return outcome
        peak = f", having used {amount_of_bytes(detail.usage[0])}" if detail.usage else ""
        error = f"out of memory: the kernel killed it{peak} ({detail.error})"
        return outcome._replace(detail=detail._replace(error=error))
