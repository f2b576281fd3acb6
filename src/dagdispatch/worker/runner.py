"""A slot's process: it takes a job, runs each attempt, and says how they ended."""

import faulthandler
import os
import pickle
import select
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from typing import BinaryIO, NoReturn

from dagdispatch.disk import write_all
from dagdispatch.model.states import NOT_YET_EXIT_CODE, SUCCESS, Detail
from dagdispatch.state.codec import decode_task, encode
from dagdispatch.state.inputs import Reader
from dagdispatch.state.messages import Attempt, Site, decode_payload
from dagdispatch.watch import Watch
from dagdispatch.worker import current, leftovers, process_tree, site, wire
from dagdispatch.worker.calls import raised, run_call
from dagdispatch.worker.commands import Commands
from dagdispatch.worker.current import Context
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.endings import Ending, TaskError, bounded
from dagdispatch.worker.environment import Environment, task_environment
from dagdispatch.worker.imports import READ_AT_START
from dagdispatch.worker.interpreter import Interpreter
from dagdispatch.worker.job import RunningJob, Setup
from dagdispatch.worker.relay import Requests
from dagdispatch.worker.site import SlotFolder
from dagdispatch.worker.split_folder import SplitFolder
from dagdispatch.worker.usage import Meter

_RESUME = "import pickle, sys; file = open({}, 'rb'); sys.path += pickle.load(file); " + (
    "import dagdispatch.worker.runner as runner; runner.resume(file)"
)


class Attempts:
    """Runs attempts in one process: either commands, or calls that can share an interpreter."""

    def __init__(self, setup: Setup, prefix: str, lifeline: int, requests: Requests) -> None:
        """Its files' paths start with `prefix`."""
        self.spent = False
        """The process must end."""
        self.interpreter: Interpreter | None = None
        self._setup = setup
        self._files = prefix, lifeline
        self._base = task_environment(setup.variables, setup.server)
        self._environment = Environment(self._base)
        self._failure: Ending | None = None
        self._requests = requests
        self.site: Site | None = None
        self.shipped: SlotFolder | None = None
        self._revision = 0
        self._meter = Meter()
        self._split = SplitFolder(setup) if setup.in_a_fleet else None
        self.reads: wire.Reads | None = None
        """What the last attempt read, if the cache needs that."""

    def needs_new_python(self, job: RunningJob) -> Mapping[str, str] | None:
        """The environment to start one with, if the job's first task is a call that needs it."""
        try:
            task = decode_task(job.attempts[0].row)
            env = self._environment.checked(job.expanded(task)) if task.call else {}
        except Exception:  # The attempt itself will fail with it.
            return None
        changes = self._environment.changes(env)
        return {**self._base, **env} if any(map(READ_AT_START.fullmatch, changes)) else None

    def prepare(self, job: RunningJob) -> None:
        """Become the kind of process that the job's first task needs; with none, one for calls."""
        task = decode_task(job.attempts[0].row) if job.attempts else None
        setup, self.site, path = self._setup, job.site, self._setup.import_path
        try:
            if job.site:
                self._enter(job.site)
            if task and not task.call:
                signal.signal(signal.SIGTERM, process_tree.end_last)
                return
            if job.site:
                path = site.import_path(job.site, path, keep_workers=bool(setup.imports))
            folder, cwd = (task.scope.get("folder", ""), task.cwd) if task else ("", None)
            self.interpreter = Interpreter(self._environment, folder, cwd, self.shipped)
            env = self._environment.checked(job.expanded(task)) if task else {}
            self.interpreter.prepare(env, path, setup.imports)
        except BaseException as error:
            self.refuse(error)

    def _enter(self, where: Site) -> None:
        self._environment = Environment(site.enter(where, self._base))
        if where.paths:
            self.shipped = SlotFolder(where.paths[0], Watch(self._requests.watch()))

    def refuse(self, error: BaseException) -> None:
        """The process could not be prepared, so the task that it was for fails."""
        self._failure, self.spent = raised(error), True

    def is_stale(self, job: RunningJob) -> bool:
        if self.shipped:
            changed, self._revision = job.revision != self._revision, job.revision
            if not self.shipped.exists() or (changed and self.shipped.has_open_files()):
                return True
        return self.spent or bool(self.interpreter and self.interpreter.is_stale())

    def run(self, job: RunningJob, attempt: Attempt) -> Ending | None:
        """Run one attempt. None if its task needs another process."""
        if self._failure:
            return self._failure
        task, interpreter, self.reads = decode_task(attempt.row), self.interpreter, None
        if (task.call is None) != (interpreter is None):
            return None
        if not job.is_tiny:
            self._meter.start(own_peak=bool(interpreter))
        try:
            if job.has_references:
                task = job.expanded(task)
            context = current.running = Context(job, attempt, task, split := self._split)
            env = self._environment.checked(task) if task.env or task.cwd else task.env
            if interpreter and task.call:
                if not interpreter.serves(task.call, task.scope.get("folder", ""), task.cwd, env):
                    return None
                work = partial(run_call, job, task)
            else:
                self._environment.declare(env)
                self._environment.enter(task.cwd)
                work = partial(self._commands.run, task, context)
                if split:
                    split.check(job, task)
            ending = interpreter.run(task.call, work) if interpreter and task.call else work()
            if split and (task.run or "run_dir" in context.used):
                split.note(job, task)
            if interpreter and task.id in job.fingerprinted:
                self.reads = wire.Reads(interpreter.project_files, (*context.used,))
        except Exception as error:
            ending = raised(error)
        current.running = None
        self.spent = interpreter.spent if interpreter else leftovers.has_children()
        if job.devices and interpreter:  # Only an exit frees all that a library holds of a device.
            self.spent = True
        if ending and not job.is_tiny:
            return ending[0], (ending[1] or Detail())._replace(usage=self._meter.read())
        return ending

    @cached_property
    def _commands(self) -> Commands:
        return Commands(*self._files, self._meter)


def start(setup: Setup, deadlines: Deadlines, index: int, ends: wire.Ends) -> NoReturn:
    """Begin in a process that the fork server has just forked."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (ends.feed, 1), (ends.feed, 2)):
        os.dup2(source, target)
    os.close(nothing)
    process_tree.adopt_orphans()
    for lifeline in ends.lifelines:
        process_tree.arm(lifeline)
    process_tree.tie(ends.own_lifeline, os.getpid())
    Runner(setup, deadlines, index, ends).serve()


def resume(file: BinaryIO) -> NoReturn:
    """Carry on in the new Python that `Runner._start_python` began."""
    with file:
        setup, deadlines, index, ends, raw = pickle.load(file)
    for descriptor in (*ends.open, deadlines.descriptor, setup.relay):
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
        self._timing = partial(deadlines.timing, index)
        self._ends = ends
        self._reader = Reader(setup.server)
        self._requests = Requests(setup.relay, index)
        self._attempts = Attempts(
            setup, f"{setup.scratch}/{index}", ends.command_lifeline, self._requests
        )
        self._output = select.poll()
        self._output.register(ends.output, select.POLLIN)

    def serve(self, prepare_for: bytes | None = None) -> NoReturn:
        """The first job only says what kind of process to become. It is then sent again."""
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
            write_all(done, wire.READY + b"\n")
            just_prepared = bool(first.attempts)
            while (received := wire.read_job(jobs))[1]:
                job = self._job(received[1])
                if job.site != attempts.site:
                    write_all(done, wire.PASSED + b"\n")
                    continue
                if not just_prepared and attempts.is_stale(job):
                    write_all(done, wire.STALE + b"\n")
                    continue
                just_prepared = False
                answer = self._run(job, received[0])
                if attempts.spent:
                    self._exit(answer)
                write_all(done, answer + b"\n")
        self._end_program()
        self._exit(wire.NOT_STARTED)

    def _job(self, raw: bytes) -> RunningJob:
        return RunningJob(
            decode_payload(raw), raw, self._setup, self._reader, self._requests, self._timing
        )

    def _run(self, job: RunningJob, clock_offset: float) -> bytes:
        """Give the record of the last attempt that ran, or say that none did."""
        attempts, ends, record = self._attempts, self._ends, b""
        watch = attempts.shipped and attempts.shipped.watch
        for attempt in job.attempts:
            if record:
                write_all(ends.journal, record + b"\n")
                try:
                    os.read(ends.permits, 1)
                except BlockingIOError:
                    break
            if job.guarded and not self._deadlines.guard(self._index):
                return wire.NOT_STARTED
            self._deadlines.excused[self._index] = 0
            started = monotonic() + clock_offset
            ended = attempts.run(job, attempt)
            if attempts.spent:
                self._end_program()
            if ended is None:
                record = wire.PASSED
                break
            ending, detail = ended
            outcome = (
                attempt.task,
                ending,
                started,
                monotonic() + clock_offset,
                detail and bounded(detail),
            )
            output = b""
            while self._output.poll(0) and len(output) < wire.LARGEST_PIPE:
                output += wire.take(ends.output)
            record = encode((outcome, output, attempts.reads))
            # A poll's "not yet" is no reason to hand the rest of its batch back.
            goes_on = ending == SUCCESS or (
                detail and detail.exit_code == NOT_YET_EXIT_CODE and decode_task(attempt.row).poll
            )
            if not goes_on or attempts.spent or (watch and not watch.is_quiet()):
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
        if self._attempts.shipped and leftovers.has_children():
            self._attempts.shipped.note_daemons()

    def _exit(self, answer: bytes) -> NoReturn:
        with suppress(BrokenPipeError):
            write_all(self._ends.done, wire.RETIRING + answer + b"\n")
        if self._attempts.interpreter and self._attempts.interpreter.stopped:
            process_tree.end_last()
        os._exit(wire.RETIRED)

    def _start_python(self, env: Mapping[str, str], raw: bytes) -> NoReturn:
        """Replace this process by a Python that starts with `env`."""
        descriptor = wire.scratch_file()
        state = self._setup, self._deadlines, self._index, self._ends, raw
        write_all(descriptor, pickle.dumps(sys.path) + pickle.dumps(state))
        os.lseek(descriptor, 0, os.SEEK_SET)
        for each in (descriptor, self._deadlines.descriptor, self._setup.relay, *self._ends.open):
            os.set_inheritable(each, True)
        env = {name: value for name, value in env.items() if name != "PYTHONPATH"}
        os.execve(sys.executable, [sys.executable, "-P", "-c", _RESUME.format(descriptor)], env)
