"""Finding and signalling everything that a slot started."""

import os
import signal
import time
from collections import defaultdict
from contextlib import suppress

import psutil

RESCAN = 0.03
"""Seconds between two looks at a tree that is dying."""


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


class Tree:
    """A session, and every session that its members' descendants were seen to open."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self._sessions = {leader}

    def signal(self, table: ProcessTable, number: int, *, only_ours: bool = False) -> bool:
        """Send signal `number` (0 sends none) to the whole tree. Tell whether any of it lives.

        With `only_ours`, what this user may not signal, such as a child of sudo, does not count.
        """
        unseen = list(self._sessions)
        while unseen:
            found = table.offshoots[unseen.pop()] - self._sessions
            self._sessions |= found
            unseen += found
        # The number of an empty session may be given to a stranger.
        self._sessions = {session for session in self._sessions if table.groups[session]}
        groups = [group for session in self._sessions for group in table.groups[session]]
        reached = False
        # The slot goes first, or it would report its command's death as the task's own failure.
        # It thaws last: its death would bring SIGHUP to a group that is still frozen.
        groups.sort(key=lambda group: group != self._leader, reverse=number == signal.SIGCONT)
        for group in groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)
                reached = True
        return reached if only_ours else bool(self._sessions)

    def kill(self) -> None:
        """Return once all of it is gone."""
        while self.signal(ProcessTable(), signal.SIGKILL):
            time.sleep(RESCAN)
