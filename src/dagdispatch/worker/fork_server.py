"""The fork server: a process with one thread that forks slots, reaps them, and kills their trees.

It needs neither Redis nor a running supervisor, so tasks die with their worker, also on `kill -9`,
and a task that holds a limit dies before the lease does.
"""

import gc
import math
import os
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from dagdispatch.clocks import Clocks
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.process_tree import RESCAN, ProcessTable, ProcessTree
from dagdispatch.worker.wire import PID, RETIRED, STATUS, Ends, take

_REQUEST = struct.Struct("i")
"""With descriptors, the index of a slot to fork. Without, the pid of one to stop."""
_ENDS = len(Ends._fields)
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

SlotMain = Callable[[int, Ends], None]


def _fork(main: Callable[[], None]) -> int:
    """Run `main` in a child that leads a new session and never returns to the caller's code."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class ForkServer:
    """The supervisor's handle on the fork server. Make it before any thread starts."""

    def __init__(self, main: SlotMain, deadlines: Deadlines, clocks: Clocks, scratch: str) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)

        def serve() -> None:
            self._socket.close()
            gc.freeze()  # Collections in the slots would copy every page that they share.
            _Serving(theirs, main, deadlines, clocks).run()
            shutil.rmtree(scratch, ignore_errors=True)

        sys.stdout.flush()
        sys.stderr.flush()
        with theirs:
            self.pid = _fork(serve)

    def fork(self, index: int, ends: Ends, lifelines: Sequence[int]) -> None:
        socket.send_fds(self._socket, [_REQUEST.pack(index)], [*ends, *lifelines])

    def stop(self, pid: int) -> None:
        """SIGTERM to the slot's tree, then SIGKILL. If the server is dead, `status` shows it."""
        with suppress(OSError):
            self._socket.sendall(_REQUEST.pack(pid))

    def wait(self) -> None:
        """Return when the fork server has ended."""
        with suppress(OSError):
            self._socket.recv(1)

    def close(self) -> bool:
        """Have every slot's tree killed, and wait. False if the server died before it could."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        with self._socket, suppress(ChildProcessError):
            return os.waitpid(self.pid, 0)[1] == 0
        return False


@dataclass
class _Child:
    index: int
    status: int
    lifelines: Sequence[int]
    tree: ProcessTree
    code: int | None = None
    kill_at: float = math.inf
    warned: bool = False
    cut_off: bool = False


class _Serving:
    def __init__(
        self, requests: socket.socket, main: SlotMain, deadlines: Deadlines, clocks: Clocks
    ) -> None:
        self._requests = requests
        self._main = main
        self._deadlines = deadlines
        self._clocks = clocks
        self._children: dict[int, _Child] = {}
        self._orphaned = False
        self._bell, self._ringer = os.pipe()
        self._poll = select.poll()

    def run(self) -> None:
        self._requests.setblocking(False)
        os.set_blocking(self._bell, False)
        os.set_blocking(self._ringer, False)
        for number in ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._ringer, warn_on_full_buffer=False)
        self._poll.register(self._requests, select.POLLIN)
        self._poll.register(self._bell, select.POLLIN)
        while self._children or not self._orphaned:
            self._poll.poll(1000 * self._patience())
            take(self._bell)
            self._serve()
            self._reap()
            self._cut_off()
            self._finish_off()

    def _patience(self) -> float:
        if any(child.kill_at < math.inf for child in self._children.values()):
            return RESCAN
        now = monotonic()
        left = [self._deadlines.of(child.index) - now for child in self._children.values()]
        return max(0, min([self._clocks.heartbeat, *left]))

    def _serve(self) -> None:
        while not self._orphaned:
            try:
                data, descriptors, _, _ = socket.recv_fds(self._requests, _REQUEST.size, 2 * _ENDS)
            except BlockingIOError:
                return
            if not data:
                self._orphaned = True
                self._poll.unregister(self._requests)
            elif descriptors:
                ends, lifelines = Ends(*descriptors[:_ENDS]), descriptors[_ENDS:]
                self._fork_slot(_REQUEST.unpack(data)[0], ends, lifelines)
            elif child := self._children.get(_REQUEST.unpack(data)[0]):
                child.kill_at = min(child.kill_at, monotonic() + self._clocks.stop_grace)

    def _fork_slot(self, index: int, ends: Ends, lifelines: list[int]) -> None:
        self._deadlines.release(index)
        with suppress(OSError):  # The supervisor sees `status` close, and says so.
            pid = _fork(lambda: self._become_slot(index, ends, lifelines))
            status, *kept = map(os.dup, (ends.status, *lifelines))
            self._children[pid] = _Child(index, status, kept, ProcessTree(pid))
        for descriptor in (*ends, *lifelines):
            os.close(descriptor)

    def _become_slot(self, index: int, ends: Ends, lifelines: list[int]) -> None:
        signal.set_wakeup_fd(-1)
        for number in (*ENDING_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in ends:
            os.set_inheritable(descriptor, False)
        try:
            os.write(ends.status, PID.pack(os.getpid()))
        except BrokenPipeError:  # The supervisor died while this slot was being forked.
            return
        self._requests.close()
        others = [end for each in self._children.values() for end in (each.status, *each.lifelines)]
        for descriptor in (self._bell, self._ringer, ends.status, *lifelines, *others):
            os.close(descriptor)
        self._main(index, ends)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                child = self._children[ended[0]]
                child.code = os.waitstatus_to_exitcode(ended[1])
                if child.kill_at == math.inf:
                    child.kill_at = 0

    def _cut_off(self) -> None:
        now = monotonic()
        for child in self._children.values():
            if child.kill_at and (self._orphaned or self._deadlines.of(child.index) <= now):
                child.kill_at, child.cut_off = 0, True

    def _finish_off(self) -> None:
        dying = {pid: child for pid, child in self._children.items() if child.kill_at < math.inf}
        if not dying:
            return
        table = ProcessTable()
        now = monotonic()
        for pid, child in dying.items():
            number = signal.SIGKILL if child.kill_at <= now else 0
            if number and child.code is None:
                # Frozen, no process can open a session between the last look and its slot's death.
                child.tree.signal(table, signal.SIGSTOP)
                table = ProcessTable()
            elif not (number or child.warned):
                # The slot goes first, and then starts no more. Freezing the tree would let any
                # thread take the signal, and leave a main thread asleep.
                child.warned = True
                child.tree.signal(table, 0)
                with suppress(OSError):
                    os.killpg(pid, signal.SIGTERM)
                table = ProcessTable()
                child.tree.signal(table, signal.SIGTERM, but=pid)
            lives = child.tree.signal(table, number, only_ours=child.code == RETIRED)
            if not lives and child.code is not None:
                with suppress(BrokenPipeError):
                    os.write(child.status, STATUS.pack(child.code, child.cut_off))
                for descriptor in (child.status, *child.lifelines):
                    os.close(descriptor)
                del self._children[pid]
