"""Errors in a `@graph`, at the user's line."""

import os
import re
import sys
from types import FrameType
from typing import Final, NamedTuple

from dagdispatch.model.errors import InvalidGraphError, Problem

_NOT_THE_USERS: Final = re.compile(
    rf"<frozen |{re.escape(os.path.dirname(os.path.dirname(__file__)))}/"
    rf"|{re.escape(os.path.dirname(os.__file__))}/(?!site-packages)"
)
IN_A_TASK: Final = "Pass it to a task, and do that there."


class Place(NamedTuple):
    file: str
    line: int


def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.match(file)


def shown_path(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_place() -> Place:
    frame = users_frame()
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place("", 0)


def misuse(message: str, hint: str, place: Place | None = None) -> InvalidGraphError:
    """By default at the user's line that is running."""
    file, line = place or users_place()
    return InvalidGraphError(
        [Problem("reference", "field", message, hint, shown_path(file), line or None)]
    )
