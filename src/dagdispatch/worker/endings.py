"""Turning what a task did into how its attempt ended."""

import signal
from collections.abc import Sequence

from dagdispatch.errors import DagDispatchError
from dagdispatch.model.states import FAILED, SUCCESS, Detail
from dagdispatch.phrases import some_quoted

Ending = tuple[str, Detail | None]

PLAIN_SUCCESS: Ending = (SUCCESS, None)
NOT_STARTED = "not started"
HANDED_BACK = "handed back"
"""Endings that are never reported. After `NOT_STARTED` the worker checks whether it is itself at
fault. After `HANDED_BACK` the task is queued again at no cost."""
_MAX_TEXT = 1 << 20
_MAX_LINE = 500
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class TaskError(DagDispatchError):
    """The task cannot be run as written, or what it gave back cannot be kept."""


class WorkerError(DagDispatchError):
    """The worker cannot go on, though another start may succeed."""

    exit_code = 1


class NotStartedError(TaskError):
    """What a task needs of its worker could not be had, perhaps through no fault of the task."""


def one_line(text: str) -> str:
    line = " ".join(text[: 10 * _MAX_LINE].split())
    line = line if len(line) <= _MAX_LINE else line[: _MAX_LINE - 1] + "…"
    return line.encode(errors="backslashreplace").decode()


def bounded(detail: Detail) -> Detail:
    """Make its texts valid and bounded. They stay long here: a cut secret would not be masked."""
    if not (detail.error or detail.note):
        return detail
    error, note = (
        text and text[:_MAX_TEXT].encode(errors="backslashreplace").decode()
        for text in (detail.error, detail.note)
    )
    return detail._replace(error=error, note=note)


def exit_code(ending: str, detail: Detail | None) -> int:
    return 0 if ending == SUCCESS else (detail and detail.exit_code) or 1


def exit_detail(code: int, prefix: str = "") -> Detail:
    """Describe an exit. A negative code is a signal, numbered as a shell does."""
    if code >= 0:
        return Detail(error=f"{prefix}exit code {code}", exit_code=code or None)
    name = _SIGNAL_NAMES.get(-code, f"signal {-code}")
    return Detail(error=f"{prefix}killed by {name}", exit_code=128 - code)


def exited(code: int) -> Ending:
    return (FAILED, exit_detail(code)) if code else PLAIN_SUCCESS


def succeeded(result: str | None) -> Ending:
    return PLAIN_SUCCESS if result is None else (SUCCESS, Detail(result))


def lacks_outputs(patterns: Sequence[str]) -> Detail:
    return Detail(error=f"it did not make its output {some_quoted(patterns, most=3)}")


def remark(text: str) -> bytes:
    """A line of the worker's own, for an attempt's output."""
    return f"[dagdispatch] {text}\n".encode(errors="backslashreplace")
