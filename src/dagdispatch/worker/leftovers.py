"""Ending the processes that a task left behind. It needs Linux."""

import os
import signal
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import psutil

from dagdispatch.disk import write_all
from dagdispatch.worker.endings import remark

_STARTUP_CPU: Final = 0.02
"""A busy process that has had less processor time may not have its final files open yet."""
_STARTUP_WAIT: Final = 2.0
_GRACE: Final = 0.3
"""For any leftover that is about to end by itself."""
_DAEMON_GRACE: Final = 1.0
"""How long the reader of a pipe that a daemon keeps open gets to write out what it has."""
_LONGEST_PAUSE: Final = 0.1


def has_children() -> bool:
    """Reap those that have ended, and tell whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _pipes(pid: int) -> Iterator[tuple[int, int, bool]]:
    """The descriptor and inode of each pipe that a process has open, and whether for writing."""
    with suppress(OSError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if stat.S_ISFIFO(entry.stat().st_mode):
                    writes = entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    yield int(entry.name), entry.stat().st_ino, bool(writes)


def _fed_in_the_background(pid: int, descriptor: int) -> bool:
    """Whether it reads a here-document in the background, as in `server <<EOF &`.

    The sign is that a shell has what it starts with `&` ignore SIGINT and SIGQUIT.
    """
    ignored = Path(f"/proc/{pid}/status").read_bytes().partition(b"\nSigIgn:")[2][:17] or b"0"
    unnamed = os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith("pipe:")
    return unnamed and int(ignored, 16) & 0b110 == 0b110


def close_pipes(but: Collection[int]) -> None:
    """Close this process's pipes, as its exit would, so that their readers can finish."""
    for descriptor, _, _ in [*_pipes(os.getpid())]:
        if descriptor > 2 and descriptor not in but:
            os.close(descriptor)


def _say(text: str) -> None:
    with suppress(OSError):
        write_all(2, remark(text))


class _Family:
    """This process's descendants at one moment."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        """By process id, a name for each descendant that is not a daemon."""
        self.starting = False
        self.given: set[tuple[int, int]] = set()
        """Each process with the pipe that is its standard input or one of its arguments."""
        self._parents: dict[int, int] = {}
        self._reads: defaultdict[int, set[int]] = defaultdict(set)
        self._writers: defaultdict[int, set[int]] = defaultdict(set)
        inherited = {inode for _, inode, _ in _pipes(os.getpid())}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                self._add(process, inherited)

    def _add(self, process: psutil.Process, inherited: set[int]) -> None:
        pid, status = process.pid, process.status()
        if status == psutil.STATUS_ZOMBIE:
            return
        self._parents[pid] = process.ppid()
        if os.getsid(pid) == os.getsid(0):
            self.names[pid] = f"{process.name()} (process {pid})"
            busy = status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            self.starting |= busy and sum(process.cpu_times()[:4]) < _STARTUP_CPU
        for descriptor, inode, writes in _pipes(pid):
            if writes:
                self._writers[inode].add(pid)
            elif inode not in inherited and not _fed_in_the_background(pid, descriptor):
                self._reads[pid].add(inode)
                if descriptor == 0:
                    self.given.add((pid, inode))
        for word in process.cmdline()[1:]:  # `sort PIPE` closes its pipe before it writes.
            with suppress(OSError):
                found = os.stat(os.path.join(f"/proc/{pid}/cwd", word))
                if stat.S_ISFIFO(found.st_mode) and not word.startswith(("/dev/", "/proc/")):
                    self._reads[pid].add(found.st_ino)
                    self.given.add((pid, found.st_ino))

    def _lineage(self, pid: int) -> Iterator[int]:
        while pid in self._parents:
            yield pid
            pid = self._parents[pid]

    def readers(self, *, of_daemons: bool) -> set[tuple[int, int]]:
        """Each process with each pipe that it reads and that ends if the others are killed.

        A pipe that its reader or the reader's own child writes, as in a server, never ends.
        """
        return {
            (pid, pipe)
            for pid in self.names
            for pipe in self._reads[pid]
            if not any(pid in self._lineage(writer) for writer in self._writers[pipe])
            and (of_daemons or self._writers[pipe] <= self.names.keys())
        }

    def outside(self, spared: set[int]) -> list[int]:
        """Those that are neither in `spared` nor descend from one that is."""
        return [pid for pid in self.names if spared.isdisjoint(self._lineage(pid))]


def end_leftovers() -> None:
    """Wait for those that read a pipe, as `sort` does in `cmd > >(sort)`, and kill the others.

    A daemon, which has a session of its own, is let go.
    """
    began, pause, told = time.monotonic(), 0.001, False
    awaited: set[int] = set()
    reading: set[tuple[int, int]] = set()
    killed: set[int] = set()
    out_of_reach: set[int] = set()
    while has_children() and (family := _Family()).names.keys() - out_of_reach:
        waited = time.monotonic() - began
        # A reader that has closed its pipe may still be writing its file, so it stays awaited. It
        # must be seen reading twice, since one look can catch a process between two forks.
        before, reading = reading, family.readers(of_daemons=False) & family.given
        awaited |= {pid for pid, _ in before & reading}
        spared = awaited | {pid for pid, _ in family.readers(of_daemons=waited < _DAEMON_GRACE)}
        too_soon = waited < (_STARTUP_WAIT if family.starting else _GRACE)
        for pid in () if too_soon else family.outside(spared):
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:  # It has just ended, or is a child of sudo.
                out_of_reach.add(pid)
            else:
                if pid not in killed:
                    _say(f"killed {family.names[pid]}, which the task left running")
                killed.add(pid)
        if waited > 2 * _DAEMON_GRACE and not told and (left := awaited & family.names.keys()):
            told = True
            _say(f"waiting for {', '.join(family.names[pid] for pid in left)} to read a pipe")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
