"""Kinds of value as pydantic schemas. Each both checks a value and gives its JSON Schema.

They are pydantic-core's, because `TypeAdapter` takes four times as long to import.
"""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import CoreSchema, ErrorDetails, SchemaValidator, ValidationError
from pydantic_core import core_schema as cs

from dagdispatch.graph.errors import GraphError, quoted
from dagdispatch.manifest.limits import MAX_NUMBER

Convert = Callable[[Any], Any]

_A_NUMBER = "a number", "Write digits only, with a point for decimals."
_EXPECTED = {
    "multiple_of": ("a whole number", "Write it without decimals."),
    "dict_type": ("a mapping", "Write {name: value}, with a space after the colon."),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number", "string_unicode"), _A_NUMBER),
}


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


def checker(kind: CoreSchema) -> Convert:
    """A function that gives a value's stored form, or raises `BadValueError`."""
    if kind["type"] == "function-plain":
        function: Convert = kind["function"]["function"]
        return function
    validate = SchemaValidator(kind).validate_python

    def check(value: Any) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            raise _located(error.errors()[0]) from None

    return check


def _located(fault: ErrorDetails) -> BadValueError:
    error = _worded(fault["type"], fault["input"], fault.get("ctx", {}))
    steps = fault["loc"][:-2] if fault["loc"][-1:] == ("[key]",) else fault["loc"]
    names = [quoted(step) for step in steps if isinstance(step, str)]
    return BadValueError(" ".join([*names, str(error)]), error.hint)


def _worded(kind: str, value: Any, context: dict[str, Any]) -> BadValueError:
    if isinstance(error := context.get("error"), BadValueError):
        return error
    for bound, words in (("ge", "at least"), ("le", "at most")):
        if bound in context:
            message = f"must be {words} {context[bound]:,.0f}, not {float(value):g}"
            return BadValueError(message, "Change it, or leave it out.")
    what, hint = _EXPECTED[kind]
    return expected(what, value, hint)


def either(*kinds: CoreSchema) -> CoreSchema:
    return cs.union_schema(list(kinds))


# An editor reads `id: 010` or `run: true` as a number or a boolean, where we keep the text.
SCALAR = either(cs.str_schema(), cs.float_schema(), cs.bool_schema())


def read_by(convert: Convert, written: CoreSchema = SCALAR) -> CoreSchema:
    """A kind with a syntax of its own. `written` is what an editor should let through."""
    return cs.no_info_plain_validator_function(convert, json_schema_input_schema=written)


def number(least: int = -MAX_NUMBER, most: int = MAX_NUMBER, *, whole: bool = False) -> CoreSchema:
    step = 1 if whole else None
    bounded = cs.float_schema(ge=least, le=most, multiple_of=step, allow_inf_nan=False)

    def read(value: Any, validate: Callable[[Any], float]) -> float:
        if isinstance(value, bool | bytes):
            raise expected(_A_NUMBER[0], value, _A_NUMBER[1])
        found = validate(value)
        return round(found) if whole or found.is_integer() else found

    return cs.no_info_wrap_validator_function(read, bounded)


def list_of(kind: CoreSchema) -> CoreSchema:
    """A list without repeats. One value stands for a list of one."""
    convert = checker(kind)

    def read(value: Any) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            value = sorted(value, key=str) if isinstance(value, set | frozenset) else (value,)
        found = [convert(each) for each in value if each is not None]
        return list(dict.fromkeys(found)) if len(found) > 1 else found

    return read_by(read, either(kind, cs.list_schema(kind)))
