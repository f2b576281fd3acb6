"""The loop of a slot's process: take a job, run its steps, say how they ended."""

import faulthandler
import os
import pickle
import select
import sys
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import BinaryIO, NoReturn

from dagdispatch.readiness.states import SUCCESS
from dagdispatch.store.cache import Cache
from dagdispatch.store.inputs import Reader
from dagdispatch.store.messages import decode_assignment, encode
from dagdispatch.worker import leftovers, tethers, wire
from dagdispatch.worker.attempt import Attempts
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.endings import TaskError, bounded
from dagdispatch.worker.job import Job, Setup

_RESUME = "import pickle, sys; file = open({}, 'rb'); sys.path += pickle.load(file); " + (
    "import dagdispatch.worker.runner as runner; runner.resume(file)"
)


def start(setup: Setup, deadlines: Deadlines, index: int, ends: wire.Ends) -> NoReturn:
    """Begin in a process that the keeper has just forked."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (ends.feed, 1), (ends.feed, 2)):
        os.dup2(source, target)
    os.close(nothing)
    tethers.adopt_orphans()
    for lifeline in ends.lifelines:
        tethers.arm(lifeline)
    tethers.tie(ends.own_lifeline, os.getpid())
    Runner(setup, deadlines, index, ends).serve()


def resume(file: BinaryIO) -> NoReturn:
    """Carry on in the new Python that `Runner._start_python` began."""
    with file:
        setup, deadlines, index, ends, raw = pickle.load(file)
    for descriptor in (*ends.open, deadlines.descriptor):
        os.set_inheritable(descriptor, False)
    Runner(setup, deadlines, index, ends).serve(raw)


class Runner:
    def __init__(self, setup: Setup, deadlines: Deadlines, index: int, ends: wire.Ends) -> None:
        # Whole lines are written at once, so that they keep their order and outlast a crash.
        streams = {
            name: open(number, mode, 1, "utf-8", errors, closefd=False)  # noqa: SIM115
            for name, number, mode, errors in (
                ("stdin", 0, "r", "strict"),
                ("stdout", 1, "w", "backslashreplace"),
                ("stderr", 2, "w", "backslashreplace"),
            )
        }
        vars(sys).update(streams, **{f"__{name}__": each for name, each in streams.items()})
        faulthandler.enable(2, all_threads=False)
        self._setup = setup
        self._deadlines = deadlines
        self._index = index
        self._ends = ends
        channel = setup.server.channel()
        self._reader = Reader(setup.server, channel)
        self._cache = Cache(setup.server.keys, channel)
        self._attempts = Attempts(setup, f"{setup.scratch}/{index}", ends.command_lifeline)
        self._output = select.poll()
        self._output.register(ends.output, select.POLLIN)

    def serve(self, prepare_for: bytes | None = None) -> NoReturn:
        """The first job only says what kind of process to become. It is then offered again."""
        attempts, done = self._attempts, self._ends.done
        with open(self._ends.jobs, "rb") as jobs:
            if prepare_for is None:
                prepare_for = wire.read_job(jobs)[1] or os._exit(wire.RETIRED)
                if env := attempts.needs_new_python(self._job(prepare_for)):
                    try:
                        self._start_python(env, prepare_for)
                    except Exception as error:
                        attempts.refuse(TaskError(f"cannot start a Python with its env: {error}"))
            first = self._job(prepare_for)
            attempts.prepare(first)
            wire.write_all(done, wire.READY + b"\n")
            just_prepared = bool(first.steps)
            while (offer := wire.read_job(jobs))[1]:
                if not just_prepared and attempts.is_stale():
                    wire.write_all(done, wire.STALE + b"\n")
                    continue
                just_prepared = False
                answer = self._run(self._job(offer[1]), offer[0])
                if attempts.spent:
                    self._exit(answer)
                wire.write_all(done, answer + b"\n")
        self._end_program()
        self._exit(wire.NOT_STARTED)

    def _job(self, raw: bytes) -> Job:
        return Job(decode_assignment(raw), raw, self._setup, self._reader, self._cache)

    def _run(self, job: Job, clock_offset: float) -> bytes:
        """Give the record of the last step that ran, or say that none did."""
        if job.guarded and not self._deadlines.guard(self._index):
            return wire.NOT_STARTED
        attempts, ends, record = self._attempts, self._ends, b""
        for step in job.steps:
            if record:
                wire.write_all(ends.journal, record + b"\n")
                try:
                    os.read(ends.permits, 1)
                except BlockingIOError:
                    break
            started = monotonic() + clock_offset
            if (ended := attempts.run(job, step)) is None:
                record = wire.PASSED
                break
            if attempts.spent:
                self._end_program()
            ending, detail = ended
            outcome = (
                step.task,
                ending,
                started,
                monotonic() + clock_offset,
                detail and bounded(detail),
            )
            output = b""
            while self._output.poll(0) and len(output) < wire.LARGEST_PIPE:
                output += wire.take(ends.output)
            record = encode((outcome, output))
            if ending != SUCCESS or attempts.spent:
                break
        self._deadlines.release(self._index)
        return record

    def _end_program(self) -> None:
        if interpreter := self._attempts.interpreter:
            for standard in (1, 2):
                os.dup2(self._ends.feed, standard)
            interpreter.end()
            leftovers.close_pipes(but=self._ends.open)
            leftovers.end_leftovers()

    def _exit(self, answer: bytes) -> NoReturn:
        with suppress(BrokenPipeError):
            wire.write_all(self._ends.done, wire.RETIRING + answer + b"\n")
        os._exit(wire.RETIRED)

    def _start_python(self, env: Mapping[str, str], raw: bytes) -> NoReturn:
        """Replace this process by a Python that starts with `env`."""
        descriptor = wire.scratch_file()
        state = self._setup, self._deadlines, self._index, self._ends, raw
        wire.write_all(descriptor, pickle.dumps(sys.path) + pickle.dumps(state))
        os.lseek(descriptor, 0, os.SEEK_SET)
        for each in (descriptor, self._deadlines.descriptor, *self._ends.open):
            os.set_inheritable(each, True)
        env = {name: value for name, value in env.items() if name != "PYTHONPATH"}
        os.execve(sys.executable, [sys.executable, "-P", "-c", _RESUME.format(descriptor)], env)
