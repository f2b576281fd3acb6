"""Finding and signalling all that a slot's process started, so that none of it outlives a task."""

import ctypes
import fcntl
import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress

import psutil

RESCAN = 0.03
"""Seconds between two looks at a tree that is dying."""
_PR_SET_CHILD_SUBREAPER = 36


class ProcessTable:
    """The machine's live processes at one moment, by session."""

    def __init__(self) -> None:
        self.groups: dict[int, set[int]] = defaultdict(set)
        self.offshoots: dict[int, set[int]] = defaultdict(set)
        """The sessions of the children of a session's members."""
        session_of, parent_of = {}, {}
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                with process.oneshot():
                    if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
                        continue
                    session_of[pid], parent_of[pid] = os.getsid(pid), process.ppid()
                self.groups[session_of[pid]].add(os.getpgid(pid))
        for pid, parent in parent_of.items():
            if parent in session_of:
                self.offshoots[session_of[parent]].add(session_of[pid])


class ProcessTree:
    """A session, and every session that its members' descendants were seen to open."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._sessions = {leader}

    def signal(
        self, table: ProcessTable, number: int, *, only_ours: bool = False, but: int = 0
    ) -> bool:
        """Send signal `number` (0 sends none) to the whole tree. Tell whether any of it lives.

        The process group `but` is left out.
        With `only_ours`, what this user may not signal, such as a child of sudo, does not count.
        """
        unseen = list(self._sessions)
        while unseen:
            found = table.offshoots[unseen.pop()] - self._sessions
            self._sessions |= found
            unseen += found
        # The number of an empty session may be given to a stranger.
        self._sessions = {session for session in self._sessions if table.groups[session]}
        groups = [group for session in self._sessions for group in table.groups[session] - {but}]
        reached = False
        # The slot goes first, or it would report its command's death as the task's own failure.
        groups.sort(key=lambda group: group != self._leader)
        for group in groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)
                reached = True
        return reached if only_ours else bool(self._sessions)

    def kill(self) -> None:
        """Return once all of it is gone."""
        while self.signal(ProcessTable(), signal.SIGKILL):
            time.sleep(RESCAN)


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that it stays in the tree."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_last(*_: object) -> None:
    """Die of SIGTERM once all descendants have ended. Until then their orphans stay in the tree."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def arm(lifeline: int) -> None:
    """Have the kernel kill the group that is tied to this pipe when its last writer has gone.

    The writers are the supervisor and the fork server, so this acts when both are killed at once.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # Some sandboxes lack it.
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def tie(lifeline: int, group: int) -> None:
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
