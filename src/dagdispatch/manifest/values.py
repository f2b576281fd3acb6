"""Plain values: from what a file or a program gives to its stored form.

Every function here takes its own result unchanged, so a checked graph can be checked again.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from dagdispatch.manifest.limits import MAX_DEPTH, MAX_NAME_LENGTH, MAX_NUMBER, MAX_SECONDS
from dagdispatch.manifest.nodes import Bare
from dagdispatch.model.errors import GraphError
from dagdispatch.model.graph import Rate
from dagdispatch.model.values import NUMBER, WORDS, as_boolean, in_seconds, read_scalar
from dagdispatch.phrases import quoted

if TYPE_CHECKING:
    from pydantic_core import ValidationError

Convert = Callable[[Any], Any]

_DIGITS = "Write digits only, with a point for decimals."
_JSON_HINT = "Use text, finite numbers, booleans, None, lists and mappings with text keys."


class BadValueError(GraphError, ValueError):
    """Its message continues a sentence that starts with the key's name."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


def expected(what: str, value: Any, hint: str) -> BadValueError:
    if isinstance(value, Mapping | list | tuple):
        found = "a mapping" if isinstance(value, Mapping) else "a list"
    elif isinstance(value, str):
        found = quoted(value)
    else:
        found = "empty" if value is None else f"the {type(value).__name__} {quoted(value)}"
    return BadValueError(f"must be {what}, not {found}", hint)


@cache
def _validator(least: int, most: int, step: int | None) -> Callable[[Any], float]:
    """Made on first use, with pydantic's core: `TypeAdapter` takes four times as long to import."""
    from pydantic_core import SchemaValidator, core_schema

    schema = core_schema.float_schema(ge=least, le=most, multiple_of=step, allow_inf_nan=False)
    return SchemaValidator(schema).validate_python


def number(least: int, most: int = MAX_NUMBER, *, whole: bool = False) -> Convert:
    def read(value: Any) -> float:
        if isinstance(value, bool | bytes):
            raise expected("a number", value, _DIGITS)
        try:
            found = _validator(least, most, 1 if whole else None)(value)
        except ValueError as error:
            fault = cast("ValidationError", error).errors()[0]["type"]
            if fault == "multiple_of":
                raise expected("a whole number", value, "Write it without decimals.") from None
            if not fault.endswith("_than_equal"):
                raise expected("a number", value, _DIGITS) from None
            bound = f"at least {least:,}" if float(value) < least else f"at most {most:,}"
            message = f"must be {bound}, not {float(value):g}"
            raise BadValueError(message, "Change it, or leave it out.") from None
        return round(found) if whole or found.is_integer() else found

    return read


_count = number(1, whole=True)
_span = number(0, MAX_SECONDS)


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


def list_of(convert: Convert) -> Convert:
    """A list without repeats. One value stands for a list of one."""

    def read(value: Any) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            value = sorted(value, key=str) if isinstance(value, set | frozenset) else (value,)
        present = [each for each in value if each is not None] if None in value else value
        return [*dict.fromkeys(map(convert, present))]

    return read


def mapping_of(convert: Convert, convert_key: Convert = name) -> Convert:
    def read(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise expected("a mapping", value, "Write {name: value}, with a space after the colon.")
        found = {}
        for given, each in value.items():
            key = convert_key(given)
            try:
                found[key] = convert(each)
            except BadValueError as error:
                raise BadValueError(f"{quoted(key)} {error}", error.hint) from None
        return found

    return read
