"""Running a `run`: a script or an argument list, in a process group of its own."""

import errno
import json
import os
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from dagdispatch.errors import UsageError
from dagdispatch.model.references import as_text, own_variables
from dagdispatch.model.results import MAX_RESULT
from dagdispatch.model.task import Task
from dagdispatch.worker import leftovers, process_tree
from dagdispatch.worker.command_files import CommandFiles, ReusedFile
from dagdispatch.worker.current import Context
from dagdispatch.worker.endings import (
    PLAIN_SUCCESS,
    Ending,
    NotStartedError,
    TaskError,
    exited,
)
from dagdispatch.worker.fork_server import ENDING_SIGNALS
from dagdispatch.worker.plain_commands import without_shell
from dagdispatch.worker.results import too_large
from dagdispatch.worker.usage import Meter

_SHELLS = {"bash": ["bash", "-eo", "pipefail"], "sh": ["sh", "-e"]}
_LONGEST_ARGUMENT = 30_000
"""In characters: Linux takes 128 KiB for one argument."""
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE)
_DEFAULT_SIGNALS = (*ENDING_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ)


class Commands:
    """Runs one slot's commands. Its files' paths start with `prefix`."""

    def __init__(self, prefix: str, lifeline: int, meter: Meter) -> None:
        self._meter = meter
        self._lifeline = lifeline
        os.set_inheritable(lifeline, True)  # It must stay open when the slot's process is killed.
        self._files = CommandFiles(prefix)
        self._output = f"{prefix}-output.json"
        self._script = ReusedFile(f"{prefix}-script")
        self._take_output()

    def run(self, task: Task, context: Context) -> Ending:
        if not task.run:
            return PLAIN_SUCCESS
        with ExitStack() as files:
            try:
                # Going through os.environ would cost more than starting the process.
                env = vars(os.environ)["_data"] | self._variables(task, context)
                files.enter_context(self._files.written(context))
                pid = self._start(task.run, task.shell or "bash", env)
            except (OSError, UsageError) as error:
                raise NotStartedError(f"its files could not be prepared: {error}") from None
            try:
                code = self.wait(pid)
            finally:
                output = self._take_output()
        return context.job.success(_parsed(output)) if output and not code else exited(code)

    def spawn(self, arguments: Sequence[str], env: Mapping[bytes, bytes]) -> int:
        """`debug` replaces this and `wait`, to keep a command in the terminal."""
        return _spawn(arguments, env)

    def wait(self, pid: int) -> int:
        return _wait(pid, self._lifeline, self._meter)

    def _start(self, action: str | Sequence[str], shell: str, env: Mapping[bytes, bytes]) -> int:
        if not isinstance(action, str):
            return self.spawn([as_text(argument) for argument in action], env)
        if shell in _SHELLS and (direct := without_shell(action, env)):
            with suppress(TaskError):  # The shell may know better, or says what is wrong.
                return self.spawn(*direct)
        if shell in _SHELLS and len(action) <= _LONGEST_ARGUMENT:
            return self.spawn([*_SHELLS[shell], "-c", action], env)
        self._script.write(os.fsencode(action))
        words = _SHELLS.get(shell) or shlex.split(shell)
        words = words if "{0}" in shell else [*words, "{0}"]
        return self.spawn([word.replace("{0}", self._script.path) for word in words], env)

    def _variables(self, task: Task, context: Context) -> dict[bytes, bytes]:
        run_dir = context.job.run_dir(task)
        values = {
            "RUN_ID": context.run_id,
            "TASK_ID": context.task_id,
            "ATTEMPT": str(context.attempt),
            "FENCE": str(context.fence),
            "TASK_TITLE": task.title or "",
            "TASK": self._files.task.path,
            "INPUTS": self._files.inputs.path,
            "OUTPUT": self._output,
            "RUN_DIR": run_dir,
            "ROOT_DIR": context.job.root_dir() if "instances" in task.scope else run_dir,
        }
        values = {f"DAGDISPATCH_{name}": text for name, text in values.items()}
        values |= own_variables(context.params, task)
        return {name.encode(): os.fsencode(text) for name, text in values.items()}

    def _take_output(self) -> bytes:
        if not os.access(self._output, os.F_OK):
            return b""
        with open(self._output, "rb") as file:
            os.unlink(self._output)
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_RESULT) + 1)


def _parsed(output: bytes) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"it has {word}")

    if len(output) > MAX_RESULT:
        raise too_large()
    try:
        return None if output.isspace() else json.loads(output, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise TaskError(f"what it wrote to $DAGDISPATCH_OUTPUT is not JSON: {error}") from None


def _spawn(arguments: Sequence[str], env: Mapping[bytes, bytes]) -> int:
    try:
        return os.posix_spawnp(
            arguments[0],
            list(arguments),
            env,
            setpgroup=0,
            setsigdef=_DEFAULT_SIGNALS,
            setsigmask=(),
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        if getattr(error, "errno", None) == errno.E2BIG:
            reason = "an argument, parameter or item is too long; pass large values in a file"
        short = getattr(error, "errno", None) in _SHORTAGES
        raise (NotStartedError if short else TaskError)(
            f"cannot run {arguments[0]!r}: {reason}"
        ) from None


def _wait(pid: int, lifeline: int, meter: Meter) -> int:
    process_tree.tie(lifeline, pid)
    while (ended := os.wait3(0))[0] != pid:  # The others are orphans that came to this process.
        pass
    meter.note_child(ended[2])
    os.set_blocking(1, True)  # Some programs leave it non-blocking, for every later one.
    if sys.platform == "linux":
        leftovers.end_leftovers()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])
