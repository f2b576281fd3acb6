"""What keeps a task's processes from outliving it. It needs Linux."""

import ctypes
import fcntl
import os
import signal
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that it stays in the tree."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def arm(lifeline: int) -> None:
    """Have the kernel kill the group that is tied to this pipe when its last writer has gone.

    The writers are the supervisor and the keeper, so this acts when both are killed at once.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # Some sandboxes lack it.
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def tie(lifeline: int, group: int) -> None:
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
