"""Finding and signalling all that a slot's process started, so that none of it outlives a task."""

import ctypes
import fcntl
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil

RESCAN = 0.03
"""Seconds between two looks at a tree that is dying."""
_PR_SET_CHILD_SUBREAPER = 36


class ProcessTable:
    """The machine's processes at one moment, by session.

    A task that is cut off must die before its lease ends, on a machine with thousands of
    processes too. So of most it asks only the session, which costs a hundredth of the rest.
    """

    def __init__(self) -> None:
        session_of: dict[int, int] = {}
        self._members: dict[int, list[int]] = defaultdict(list)
        for pid in psutil.pids():
            with suppress(OSError):
                if session := os.getsid(pid):  # The kernel's threads have none.
                    session_of[pid] = session
                    self._members[session].append(pid)
        self._groups: dict[int, set[int]] = defaultdict(set)
        self.offshoots: dict[int, set[int]] = defaultdict(set)
        """The sessions of the children of a session's members."""
        for session, members in self._members.items():
            # While a session's leader is there, the others descend from where it does.
            for parent in _parents([session] if session in members else []) or _parents(members):
                self.offshoots[session_of.get(parent, 0)].add(session)

    def groups(self, session: int) -> set[int]:
        """The process groups of those of its members that were alive when first asked for."""
        found = self._groups[session]
        for pid in self._members.pop(session, ()):
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    found.add(os.getpgid(pid))
        return found


def _parents(pids: Iterable[int]) -> set[int]:
    found = set()
    for pid in pids:
        with suppress(psutil.Error, OSError):
            found.add(psutil.Process(pid).ppid())
    return found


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
        living = {session: found for session in self._sessions if (found := table.groups(session))}
        self._sessions = {*living}
        groups = [group for found in living.values() for group in found - {but}]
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
