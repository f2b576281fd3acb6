"""The supervisor's handle on one slot's process."""

import os
import select
import tempfile
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from dagdispatch.errors import DagDispatchError
from dagdispatch.readiness.states import FAILED, LOST, STOPPED, Detail
from dagdispatch.worker import wire
from dagdispatch.worker.endings import exit_detail
from dagdispatch.worker.keeper import Keeper
from dagdispatch.worker.trees import Tree

_LONGEST_POLL = 3600.0


class WorkerError(DagDispatchError):
    """The worker cannot go on."""

    exit_code = 1


class Verdict(NamedTuple):
    """Why a slot's process ends, as the ending of the task that it runs."""

    ending: str
    detail: Detail | None
    at: float


def _open_journal() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("journal")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _connect() -> tuple[wire.Ends, wire.Ends]:
    """The supervisor's ends, and the slot's."""
    jobs, done, output, permits, fate, own, command = (os.pipe() for _ in range(7))
    for descriptor in (output[0], *permits):
        os.set_blocking(descriptor, False)
    shared = (output[0], permits[0], _open_journal())
    ours = (jobs[1], done[0], *shared, fate[0], permits[1], own[1], command[1])
    theirs = (jobs[0], done[1], *map(os.dup, shared), fate[1], output[1], own[0], command[0])
    return wire.Ends(*ours), wire.Ends(*theirs)


class SlotProcess:
    """Only `stop` may be called from another thread than the slot's."""

    def __init__(self, keeper: Keeper, index: int) -> None:
        self._keeper = keeper
        self.verdict: Verdict | None = None
        self.gone = False
        self._granted = 0
        self._ends, theirs = _connect()
        try:
            with suppress(ConnectionError):  # A dead keeper shows as a closed `fate`.
                keeper.fork(index, theirs, self._ends.lifelines)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        ready = os.read(self._ends.fate, wire.PID.size)
        if not ready:
            raise WorkerError("cannot start a slot's process; check memory and `ulimit -u`")
        (self._pid,) = wire.PID.unpack(ready)
        self._end_poll, self._full_poll = select.poll(), select.poll()
        for poll in (self._end_poll, self._full_poll):
            poll.register(self._ends.done, select.POLLIN)
            poll.register(self._ends.fate, select.POLLIN)
        self._full_poll.register(self._ends.output, select.POLLIN)

    def begin(self, raw: bytes, steps: int, clock_offset: float) -> None:
        """Hand a job over. Raises BrokenPipeError if the process has died."""
        if steps > 1:
            os.ftruncate(self._ends.journal, 0)
            os.lseek(self._ends.journal, 0, os.SEEK_SET)
            self._granted = os.write(self._ends.feed, bytes(steps - 1))
        wire.write_all(self._ends.jobs, wire.JOB_HEADER.pack(clock_offset, len(raw)) + raw)

    def close_batch(self, patience: float) -> list[wire.StepRecord]:
        """Wait for the batch, then let no more steps start. Give all that began, but the last."""
        self._end_poll.poll(1000 * patience)
        finished = self._granted - len(wire.take(self._ends.permits))
        journal = os.pread(self._ends.journal, os.fstat(self._ends.journal).st_size, 0)
        return wire.decode_records(journal[: journal.rfind(b"\n") + 1])[:finished]

    def listen(self, seconds: float) -> tuple[bytes, list[wire.StepRecord] | None]:
        """Wait for output, for the job's last record (none if it did not start), or for `gone`."""
        output, last = b"", None
        for descriptor, event in self._full_poll.poll(1000 * max(0, min(seconds, _LONGEST_POLL))):
            if descriptor == self._ends.done:
                last = self._read_last()
            elif descriptor == self._ends.fate:
                self._read_fate()
            elif not (output := wire.take(descriptor)) and event & select.POLLHUP:
                self._full_poll.unregister(descriptor)
        if self.gone:
            output += wire.take(self._ends.output)
        return output, last

    def stop(self, ending: str, detail: Detail | None = None) -> None:
        if self.verdict is None:
            self.verdict = Verdict(ending, detail, monotonic())
            self._keeper.stop(self._pid)

    def close(self) -> None:
        for descriptor in self._ends:
            os.close(descriptor)

    def kill(self) -> None:
        """Do the keeper's work, when it has died."""
        if not self.gone:
            Tree(self._pid).kill()

    def _read_last(self) -> list[wire.StepRecord] | None:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := os.read(self._ends.done, wire.PIPE_READ)):
                self._full_poll.unregister(self._ends.done)
                return None
            line += more
        if line.startswith(wire.RETIRING):
            self.verdict = self.verdict or Verdict(STOPPED, None, monotonic())
        return wire.decode_records(line.removeprefix(wire.RETIRING))

    def _read_fate(self) -> None:
        if fate := os.read(self._ends.fate, wire.FATE.size):
            code, cut_off = wire.FATE.unpack(fate)
            ending, detail = FAILED, exit_detail(code, "its process crashed: ")
            if cut_off:
                ending, detail = LOST, Detail(error="its worker was cut off from the server")
        else:
            self.kill()
            ending, detail = LOST, Detail(error="its worker's keeper process died")
        self.verdict = self.verdict or Verdict(ending, detail, monotonic())
        self.gone = True
