"""The supervisor's handles on one slot's processes."""

import logging
import os
import resource
import select
from collections.abc import Collection
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from msgspec import Raw

from dagdispatch.disk import write_all
from dagdispatch.errors import UsageError
from dagdispatch.model.states import FAILED, LOST, STOPPED, Detail
from dagdispatch.phrases import printable
from dagdispatch.state.codec import encode
from dagdispatch.state.messages import JobPayload
from dagdispatch.worker import wire
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.endings import WorkerError, exit_detail
from dagdispatch.worker.fork_server import ForkServer
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.process_tree import ProcessTree
from dagdispatch.worker.usage import memory_of_tree

log = logging.getLogger("dagdispatch.worker")

_MOST_KEPT = 5
_FILES_PER_PROCESS = 12
_SPARE_FILES = 128
_LONGEST_POLL = 3600.0
_NO_JOB = encode(JobPayload("", "", False, False, 0, Raw(b"{}"), []))


class StopReason(NamedTuple):
    """Why a slot's process ends, as the ending of the task that it runs."""

    ending: str
    detail: Detail | None
    at: float


def processes_per_slot(slots: int) -> int:
    """How many each slot may keep. Raises the limit on open files as far as that needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for kept in range(_MOST_KEPT, 0, -1):
        needed = _FILES_PER_PROCESS * kept * slots + _SPARE_FILES
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < needed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
            return kept
    raise UsageError(
        f"{slots} slots need {needed} open files, and the limit is {hard}:"
        " raise `ulimit -n`, or lower -j"
    )


def _connect() -> tuple[wire.Ends, wire.Ends]:
    """The supervisor's ends, and the slot's."""
    jobs, done, output, permits, status, own, command = (os.pipe() for _ in range(7))
    for descriptor in (output[0], *permits):
        os.set_blocking(descriptor, False)
    shared = (output[0], permits[0], wire.scratch_file())
    ours = (jobs[1], done[0], *shared, status[0], permits[1], own[1], command[1])
    theirs = (jobs[0], done[1], *map(os.dup, shared), status[1], output[1], own[0], command[0])
    return wire.Ends(*ours), wire.Ends(*theirs)


class SlotProcess:
    """Only `stop` may be called from another thread than the slot's."""

    def __init__(self, fork_server: ForkServer, index: int) -> None:
        self._fork_server = fork_server
        self.stop_reason: StopReason | None = None
        self.gone = False
        self.prepared = False
        """It has said READY."""
        self._granted = 0
        self._ends, theirs = _connect()
        try:
            with suppress(ConnectionError):  # A dead fork server shows as a closed `status`.
                fork_server.fork(index, theirs, self._ends.lifelines)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        ready = os.read(self._ends.status, wire.PID.size)
        if not ready:
            raise WorkerError("cannot start a slot's process; check memory and `ulimit -u`")
        (self._pid,) = wire.PID.unpack(ready)
        self._end_poll, self._full_poll = select.poll(), select.poll()
        for poll in (self._end_poll, self._full_poll):
            poll.register(self._ends.done, select.POLLIN)
            poll.register(self._ends.status, select.POLLIN)
        self._full_poll.register(self._ends.output, select.POLLIN)

    def memory(self) -> int:
        return memory_of_tree(self._pid)

    def begin(self, raw: bytes, attempts: int, clock_offset: float) -> None:
        """Hand a job over. Raises BrokenPipeError if the process has died."""
        if attempts > 1:
            os.ftruncate(self._ends.journal, 0)
            os.lseek(self._ends.journal, 0, os.SEEK_SET)
            self._granted = os.write(self._ends.feed, bytes(attempts - 1))
        write_all(self._ends.jobs, wire.JOB_HEADER.pack(clock_offset, len(raw)) + raw)

    def close_batch(self, patience: float) -> list[wire.AttemptRecord]:
        """Wait for the batch for `patience` seconds at most, and then let no more attempts start.

        Give the records of the attempts that were begun, apart from the last.
        """
        self._end_poll.poll(1000 * max(patience, 0))
        finished = self._granted - len(wire.take(self._ends.permits))
        journal = os.pread(self._ends.journal, os.fstat(self._ends.journal).st_size, 0)
        return wire.decode_records(journal[: journal.rfind(b"\n") + 1])[:finished]

    def listen(self, seconds: float) -> tuple[bytes, bytes | None]:
        """Wait for output, for the answer to a job, or for `gone`."""
        output, answer = b"", None
        for descriptor, event in self._full_poll.poll(1000 * max(0, min(seconds, _LONGEST_POLL))):
            if descriptor == self._ends.done:
                answer = self._read_answer()
            elif descriptor == self._ends.status:
                self._read_status()
            elif not (output := wire.take(descriptor)) and event & select.POLLHUP:
                self._full_poll.unregister(descriptor)
        if self.gone:
            output += wire.take(self._ends.output)
        return output, answer

    def stop(self, ending: str, detail: Detail | None = None) -> None:
        if self.stop_reason is None:
            self.stop_reason = StopReason(ending, detail, monotonic())
            self._fork_server.stop(self._pid)

    def retire(self, grace: float) -> bytes:
        """Have an idle process run its exit handlers and end. Give what it wrote meanwhile."""
        with suppress(BrokenPipeError):
            self.begin(b"", 0, 0.0)
        output, give_up = b"", monotonic() + grace
        while not (self.gone or self.stop_reason) and monotonic() < give_up:
            output = (output + self.listen(give_up - monotonic())[0])[-wire.PIPE_READ :]
        if not (self.gone or self.stop_reason):
            self._fork_server.stop(self._pid)
            output += b"Its exit handlers took too long, and were stopped."
        return output + wire.take(self._ends.output)

    def close(self) -> None:
        for descriptor in self._ends:
            os.close(descriptor)

    def kill(self) -> None:
        """Kill its whole tree. The fork server does that, unless it has died."""
        if not self.gone:
            ProcessTree(self._pid).kill()

    def _read_answer(self) -> bytes | None:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := os.read(self._ends.done, wire.PIPE_READ)):
                self._full_poll.unregister(self._ends.done)
                return None
            line += more
        if line.startswith(wire.RETIRING):
            self.stop_reason = self.stop_reason or StopReason(STOPPED, None, monotonic())
        self.prepared = True
        return line[:-1].removeprefix(wire.RETIRING)

    def _read_status(self) -> None:
        if status := os.read(self._ends.status, wire.STATUS.size):
            code, cut_off = wire.STATUS.unpack(status)
            ending, detail = FAILED, exit_detail(code, "its process crashed: ")
            if cut_off:
                ending, detail = LOST, Detail(error="its worker was cut off from the server")
        else:
            self.kill()
            ending, detail = LOST, Detail(error="its worker's fork server died")
        self.stop_reason = self.stop_reason or StopReason(ending, detail, monotonic())
        self.gone = True


class SlotProcesses:
    """One slot's processes, the most lately used first. Only one of them works at a time."""

    def __init__(
        self,
        fork_server: ForkServer,
        index: int,
        deadlines: Deadlines,
        secrets: Secrets,
        grace: float,
        most: int,
    ) -> None:
        self._fork_server = fork_server
        self._index = index
        self._deadlines = deadlines
        self._secrets = secrets
        self._grace = grace
        self._most = most
        self.kept = [SlotProcess(fork_server, index)]

    def seconds_excused(self) -> float:
        return self._deadlines.seconds_excused(self._index)

    def warm_up(self) -> None:
        """Have the first process import the worker's modules, and wait for that."""
        process, answer = self.kept[0], None
        with suppress(BrokenPipeError):
            process.begin(_NO_JOB, 0, 0.0)
        while not (answer or process.gone):
            answer = process.listen(_LONGEST_POLL)[1]
        self.settle(process, answer)

    def first(self, but: Collection[SlotProcess]) -> SlotProcess:
        """The next process to try. With none left it starts one, and may retire the least used."""
        for process in self.kept:
            if process not in but:
                return process
        if len(self.kept) == self._most:
            self._retire(self.kept[-1])
        self.kept.append(SlotProcess(self._fork_server, self._index))
        return self.kept[-1]

    def settle(self, process: SlotProcess, answer: bytes | None) -> None:
        """Keep a process that has had a job, or let it go."""
        if process.stop_reason or answer == wire.STALE:
            self._deadlines.release(self._index)
            self._retire(process)
        elif answer != wire.PASSED and process is not self.kept[0]:
            self.kept.remove(process)
            self.kept.insert(0, process)

    def retire_all(self) -> None:
        for process in [each for each in self.kept if each.prepared]:
            self._retire(process)

    def _retire(self, process: SlotProcess) -> None:
        if not process.stop_reason and (output := process.retire(self._grace)):
            text = self._secrets.mask(output.decode(errors="replace"))
            log.info("a slot's process wrote on its way out: %s", printable(text))
        self.kept.remove(process)
        process.close()
