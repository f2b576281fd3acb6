"""Each kind of value: from what a file or a program gives to its stored form.

Every function here takes its own result unchanged, so a checked graph can be checked again.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import CoreSchema, core_schema

from dagdispatch.graph.durations import in_seconds
from dagdispatch.graph.errors import quoted
from dagdispatch.graph.scalars import NUMBER, WORDS, as_boolean, read_scalar
from dagdispatch.graph.settings import Rate
from dagdispatch.manifest.kinds import BadValueError, Convert, checker, expected, number, read_by
from dagdispatch.manifest.limits import MAX_DEPTH, MAX_NAME_LENGTH, MAX_SECONDS
from dagdispatch.manifest.nodes import Bare

COUNT = number(1, whole=True)
_count = checker(COUNT)
_span = checker(number(0, MAX_SECONDS))
_JSON_HINT = "Use text, finite numbers, booleans, None, lists and mappings with text keys."


def is_nothing(value: Any) -> bool:
    return value is None or (type(value) is Bare and WORDS.get(value, value) is None)


def _unicode(value: str) -> str:
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise BadValueError(f"holds a lone surrogate in {quoted(value)}", "Use valid Unicode.")
    return str.__str__(value)


def text(value: Any) -> str:
    """Text that can go into a command line or an environment variable."""
    if type(value) is str and value.isprintable():
        return value
    if not isinstance(value, str):
        raise expected("text", value, "Give one value, in quotes if it holds punctuation.")
    if "\0" in value:
        raise BadValueError("holds a NUL character", "Remove it.")
    return _unicode(value)


def name(value: Any) -> str:
    checked = text(value)
    if not 0 < len(checked) <= MAX_NAME_LENGTH:
        raise expected(f"1 to {MAX_NAME_LENGTH} characters long", value, "Choose another name.")
    return checked


def shared_name(value: Any) -> str:
    """The name of a mutex or a queue."""
    checked = name(text(value).strip())
    if "," in checked:
        hint = "A name has no comma. Write several mutexes as a list, [a, b]; a task has one queue."
        raise BadValueError(f"has a comma in {quoted(checked)}", hint)
    if not checked.isprintable():
        raise BadValueError(f"has a control character in {quoted(checked)}", "Remove it.")
    return checked


def boolean(value: Any) -> bool:
    if (found := as_boolean(value)) is not None:
        return found
    raise expected("true or false", value, "Write true or false.")


def duration(value: Any) -> float:
    """Seconds."""
    if not (isinstance(value, str) and NUMBER.fullmatch(value)):
        value = in_seconds(value)
        if isinstance(value, str):
            raise expected("a duration", value, "Write 90 (seconds), 500ms, 1.5h, 1h 30m or 2d.")
    return float(_span(value))


def positive_duration(value: Any) -> float:
    if seconds := duration(value):
        return seconds
    raise expected("longer than zero", value, "Leave it out for no limit.")


def rate(value: Any) -> Rate:
    if isinstance(value, str) and "/" in value:
        starts, _, period = value.partition("/")
        value = starts, (f"1{period}" if period.strip().isalpha() else period)
    if not isinstance(value, tuple) or len(value) != 2:
        raise expected("starts per period", value, "Write 10/s, 100/m or 5/30s.")
    return Rate(_count(value[0]), positive_duration(value[1]))


def data(value: Any, depth: int = 0, *, labels: bool = False) -> Any:
    """A copy as plain JSON data. With `labels`, a bare `3.10` stays text, as a version would."""
    if isinstance(value, list | tuple | Mapping):
        if depth == MAX_DEPTH:
            raise BadValueError(f"is nested more than {MAX_DEPTH} deep", "Flatten it.")
        if isinstance(value, list | tuple):
            return [data(each, depth + 1, labels=labels) for each in value]
        return {_key(key): data(each, depth + 1, labels=labels) for key, each in value.items()}
    if type(value) is Bare:
        value = _typed(str(value), labels)
    if isinstance(value, str):
        return _unicode(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if value.bit_length() > 14_000:
            raise BadValueError("holds an integer too long for JSON", "Pass it as text.")
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise expected("JSON data", value, _JSON_HINT)


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise expected("keyed by text", key, _JSON_HINT)
    return _unicode(key)


def _typed(bare: str, labels: bool) -> Any:
    try:
        return read_scalar(bare, versions=labels)
    except ValueError:
        raise expected("a shorter number", bare, "Put it in quotes to pass it as text.") from None


def label_data(value: Any) -> Any:
    return data(value, labels=True)


def mapping_of(kind: CoreSchema, key: Convert = name) -> CoreSchema:
    return core_schema.dict_schema(read_by(key), kind)
