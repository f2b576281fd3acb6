"""Loading and making a `call`, and telling how it ended."""

import asyncio
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import cache
from types import CoroutineType, FrameType
from typing import Any

from dagdispatch.disk import write_all
from dagdispatch.errors import StorageError
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.states import FAILED, FATAL, SKIPPED, Detail
from dagdispatch.model.task import Task
from dagdispatch.worker.current import Fail, Skip
from dagdispatch.worker.depot import OutOfReachError
from dagdispatch.worker.endings import (
    HANDED_BACK,
    NOT_STARTED,
    PLAIN_SUCCESS,
    Ending,
    NotStartedError,
    TaskError,
    exited,
)
from dagdispatch.worker.job import RunningJob

_OURS = (f"{os.path.dirname(__file__)}/", "<frozen importlib", importlib.__file__)
_EVENT_LOOP = os.path.dirname(asyncio.__file__)


class Stopped(KeyboardInterrupt):
    """Raised in a call that is timed out or cancelled, as Ctrl-C would be in a terminal."""


@cache
def load(call: str) -> Callable[..., Any]:
    module_name, _, path = call.partition(":")
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        package = sys.modules.get((error.name or "").rpartition(".")[0])
        if package:
            raise TaskError(f"{package!r} has no module {error.name!r}") from None
        raise TaskError(f"no module named {module_name!r} on the worker") from None
    function: Any = module
    for name in path.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        raise TaskError(f"{module!r} has no function {path!r}")
    return function  # type: ignore[no-any-return]


def run_call(job: RunningJob, task: Task) -> Ending:
    """Results among its arguments are unpickled only now, when their modules can be imported."""
    function = load(task.call)
    args = job.arguments(task) if job.has_references else task.args
    value = function(**args) if type(args) is dict else function(*args)
    if type(value) is CoroutineType:
        value = _awaited(value)
    return PLAIN_SUCCESS if value is None else job.success(value)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One serves the process, since clients that modules keep are bound to it."""
    return asyncio.new_event_loop()


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Like `asyncio.run`, but the loop stays open."""
    loop = _event_loop()
    main = loop.create_task(coroutine)
    try:
        loop.stop()  # So it takes one turn, in which a call that schedules nothing ends.
        loop.run_forever()
        if main.done() and not getattr(loop, "_ready", True):
            return main.result()
        return loop.run_until_complete(main)
    except Stopped:
        waiting: Any = coroutine
        frames = []
        while getattr(waiting, "cr_frame", None):
            frames.append((waiting.cr_frame, waiting.cr_frame.f_lineno))
            waiting = waiting.cr_await
        _show_stack(traceback.StackSummary.extract(frames))
        raise
    finally:
        if main.done() and not main.cancelled():
            main.exception()  # Or a `SystemExit` would be logged as never retrieved.
        while left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left))
        for timer in getattr(loop, "_scheduled", ()):
            timer.cancel()


def _tasks_frames(stack: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    frames = [frame for frame in stack if not frame.filename.startswith(_OURS)]
    while frames and frames[0].filename.startswith(_EVENT_LOOP):
        del frames[0]
    return traceback.StackSummary.from_list(frames)


def _show(lines: Iterable[str]) -> None:
    with suppress(OSError):
        write_all(2, "".join(lines).encode(errors="backslashreplace"))


def _show_stack(stack: Iterable[traceback.FrameSummary]) -> None:
    if frames := _tasks_frames(stack):
        _show(["Stopped here (most recent call last):\n", *frames.format()])


def show_stop(frame: FrameType | None) -> None:
    """Write to the task's output where it is. An idle event loop's own frames say nothing."""
    stack = traceback.extract_stack(frame)
    inside = [at for at, each in enumerate(stack) if each.filename == __file__]
    idle = stack[-1].filename.endswith("/selectors.py")
    if inside and not (idle and stack[inside[-1]].name == _awaited.__name__):
        _show_stack(stack[inside[0] :])


def raised(error: BaseException) -> Ending:
    """The ending of a task that raised `error`. A traceback goes to the task's output."""
    if isinstance(error, Stopped):
        return exited(-signal.SIGTERM)
    if isinstance(error, Skip):
        return SKIPPED, Detail(note=str(error) or None)
    if isinstance(error, Fail):
        return FATAL, Detail(error=str(error) or "it raised Fail")
    if isinstance(error, NotStartedError):
        return NOT_STARTED, Detail(error=str(error))
    if isinstance(error, OutOfReachError):
        return HANDED_BACK, None
    if isinstance(error, TaskError | ExpansionError | StorageError):
        return FAILED, Detail(error=str(error))
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return exited(int(error.code or 0) % 256)
        return FAILED, Detail(error=f"exit code 1: {error.code}", exit_code=1)
    told = traceback.TracebackException.from_exception(error)
    told.stack = _tasks_frames(told.stack)
    _show(told.format())
    return FAILED, Detail(error=f"{type(error).__name__}: {told}".strip().removesuffix(":"))
