"""Running a `call`."""

import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import CoroutineType
from typing import Any, NamedTuple

from dagdispatch.graph.errors import ExpansionError
from dagdispatch.readiness.states import FAILED, FATAL, SKIPPED, Detail
from dagdispatch.worker.current import Fail, Skip
from dagdispatch.worker.endings import Ending, TaskError, exited, one_line, returned

_MACHINERY = ("dagdispatch.worker.", "asyncio.", "importlib")


class Loaded(NamedTuple):
    function: Callable[..., Any]
    code: list[str | None]
    """Digests of the module that was named and of the one that defines the function."""


@cache
def module_digest(name: str) -> str | None:
    """Taken once, on import: a warm slot keeps running that code, whatever happens to the file."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or not Path(file).is_file():
        return None
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


@cache
def load(call: str) -> Loaded:
    module_name, _, path = call.partition(":")
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise TaskError(
            f"no module named {module_name!r} on the worker; code is not shipped, so install it"
            " there or start the worker in its folder"
        ) from None
    function: Any = module
    for name in path.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        raise TaskError(f"module {module_name!r} has no function {path!r}")
    home = inspect.getmodule(function) or module
    return Loaded(function, [module_digest(module_name), module_digest(home.__name__)])


def run_call(call: str, args: Any) -> Ending:
    function = load(call).function
    if not args:
        value = function()
    else:
        value = function(**args) if isinstance(args, Mapping) else function(*args)
    if isinstance(value, CoroutineType):
        import asyncio

        value = asyncio.run(value)
    return returned(value)


def raised(error: BaseException) -> Ending:
    """The ending of a task that raised `error`. A traceback goes to the task's output."""
    if isinstance(error, Skip):
        return SKIPPED, Detail(note=one_line(str(error)) or None)
    if isinstance(error, Fail):
        return FATAL, Detail(error=one_line(str(error)) or "it raised Fail")
    if isinstance(error, TaskError | ExpansionError):
        return FAILED, Detail(error=one_line(str(error)))
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return exited(int(error.code or 0) % 256)
        return FAILED, Detail(error=one_line(f"exit code 1: {error.code}"), exit_code=1)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frames = frames.tb_next
    told = traceback.TracebackException(type(error), error, frames)
    with open(2, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as output:
        output.writelines(told.format())
    return FAILED, Detail(error=one_line(f"{type(error).__name__}: {told}").removesuffix(":"))
