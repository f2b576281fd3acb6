"""Turning what a task did into how its attempt ended."""

import json
import signal
from typing import Any

from dagdispatch.errors import DagDispatchError
from dagdispatch.model.states import FAILED, SUCCESS, Detail

Ending = tuple[str, Detail | None]

PLAIN_SUCCESS: Ending = (SUCCESS, None)
NOT_STARTED = "not started"
"""An ending that never leaves the worker."""
MAX_RESULT = 1 << 20
_MAX_LINE = 500
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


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
    """With texts that can be sent. They stay long, so that no cut hides a secret from masking."""
    if not (detail.error or detail.note):
        return detail
    error, note = (
        text and text[:MAX_RESULT].encode(errors="backslashreplace").decode()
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


def returned(value: Any) -> Ending:
    if value is None:
        return PLAIN_SUCCESS
    try:
        # A lone surrogate becomes its JSON escape.
        data = _to_json(value).encode(errors="backslashreplace")
    except (TypeError, ValueError, RecursionError) as error:
        raise TaskError(f"its result is not JSON: {error}") from None
    _check_size(data)
    return SUCCESS, Detail(data.decode())


def wrote(data: bytes) -> Ending:
    """The ending of a command that succeeded and left `data` in its output file."""
    _check_size(data)
    try:
        value = json.loads(data) if data.strip() else None
    except (ValueError, RecursionError) as error:
        raise TaskError(f"what it wrote to $DAGDISPATCH_OUTPUT is not JSON: {error}") from None
    return returned(value)


def _check_size(result: bytes) -> None:
    if len(result) > MAX_RESULT:
        raise TaskError(
            "its result is larger than 1 MiB; write it to a file in the run's folder"
            " ($DAGDISPATCH_RUN_DIR) and give the path as the result"
        )
