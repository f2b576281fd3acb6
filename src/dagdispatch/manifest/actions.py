"""The values of the keys that say what a task does, and how many times."""

import os
import re
import sys
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

from dagdispatch.manifest import values
from dagdispatch.manifest.values import BadValueError, expected
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.expansion import MAX_ITEMS
from dagdispatch.model.graph import Graph
from dagdispatch.model.offers import read_amount, read_name
from dagdispatch.model.references import OPENING, as_text, condition
from dagdispatch.model.task import SET_FOR_EACH_TASK
from dagdispatch.model.values import as_boolean
from dagdispatch.phrases import quoted

ON_LOST = ["rerun", "fail"]
FUNCTION = r"^[\w-]+(\.[\w-]+)*:\w+(\.\w+)*$"
_VALUE = re.compile(r"""[\w./:@+-]+|~|\[[-0-9.,]*\]|\{\}|["'].*""", re.DOTALL)
_NOT_A_VALUE = re.compile(r"(params|matrix|results|env|item)[.\[]|(item|None|nil|undefined)$")
_IMPORTABLE = "Workers import it by name, so define it at the top level of a module."


def path(value: Any) -> str:
    is_object = not isinstance(value, str) and isinstance(value, os.PathLike)  # That one is slow.
    return values.text(os.fspath(value) if is_object else value)


def word(value: Any) -> str:
    """An argument or the value of a variable. A file's numbers stay as they were typed."""
    return as_text(values.data(value)) if isinstance(value, int | float) else path(value)


def command(value: Any) -> str | list[str] | None:
    if isinstance(value, list | tuple):
        return [word(each) for each in value] or None
    script = values.text(value)
    return script if script.strip() else None


def script(value: Any) -> str | list[str] | None:
    """Under the name `script`, a list is the lines of one script."""
    return command("\n".join(map(word, value)) if isinstance(value, list) else value)


def function(value: Any) -> str:
    """`module:function`."""
    try:
        return _function_name(value)
    except TypeError:
        raise expected("a function", value, _IMPORTABLE) from None


@lru_cache(maxsize=256)
def _function_name(value: Any) -> str:
    if isinstance(value, str):
        if not re.fullmatch(FUNCTION, value):
            raise expected("module:function", value, "Write it like reports.daily:build.")
        return str(value)
    module, qualname = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    home: Any = sys.modules.get(module or "")
    found = reduce(lambda owner, part: getattr(owner, part, None), qualname.split("."), home)
    if not callable(value) or not module or "<" in qualname or (home and found != value):
        raise BadValueError(f"cannot be {quoted(qualname or value)}", _IMPORTABLE)
    return f"{_script_module(home) if module == '__main__' else module}:{qualname}"


def _script_module(main: Any) -> str:
    if main.__spec__ and main.__spec__.name != "__main__":
        return str(main.__spec__.name)
    stem, suffix = os.path.splitext(os.path.basename(getattr(main, "__file__", "")))
    if suffix != ".py" or "." in stem:
        raise BadValueError("is not in a .py file that can be imported", _IMPORTABLE)
    return stem


def arguments(value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        # Most calls take a few plain values, which need no conversion.
        for each in value:
            kind = type(each)
            if not ((kind is str and each.isascii()) or (kind is int and each.bit_length() < 64)):
                break
        else:
            return tuple(value)
    found = values.data(value)
    return found if isinstance(found, list | dict) else [found]


def child(value: Any) -> str | Graph:
    return value if isinstance(value, Graph) else path(value)


def _identifier(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", values.name(value)):
        hint = "It becomes part of a variable's name: use letters, digits, _ and -."
        raise BadValueError(f"cannot have the name {quoted(value)}", hint)
    return str(value)


_named = values.mapping_of(values.label_data, _identifier)


def named_values(value: Any) -> dict[str, Any]:
    """Params, or one row of a matrix."""
    found: dict[str, Any] = _named(value)
    if len({each.upper().replace("-", "_") for each in found}) < len(found):
        hint = "They would share one environment variable, so rename one."
        raise BadValueError("has names that differ only in case, _ or -", hint)
    return found


def variable_name(value: Any) -> str:
    if "=" in values.name(value):
        raise BadValueError(f"cannot have the name {quoted(value)}", "Write NAME: value.")
    if SET_FOR_EACH_TASK.fullmatch(value):
        raise BadValueError(
            f"cannot set {quoted(value)}", "dagdispatch sets that for each attempt."
        )
    return str(value)


def variable_value(value: Any) -> str:
    return "" if value is None else word(value)


def _pattern(value: Any) -> str:
    if (text := path(value).strip()).lstrip("!"):
        return text
    raise expected("a pattern", value, 'Write one like "src/**" or "!build", in quotes.')


patterns = values.list_of(_pattern)


def ship(value: Any) -> bool | list[str]:
    if (word := as_boolean(value)) is not None:
        return word
    hint = 'Write true, or patterns within the graph\'s folder, like ["src", "*.py"].'
    found: list[str] = patterns(value)
    if not found:
        raise BadValueError("is an empty list", hint)
    for each in found:
        if is_outside(each.removeprefix("!")):
            raise BadValueError(f"has {quoted(each)}, which is outside the graph's folder", hint)
    return found


def is_outside(relative: str) -> bool:
    return f"{os.path.normpath(relative)}/".startswith(("/", "../"))


def requirements(value: Any) -> str | list[str]:
    """A file's path, or lines."""
    return [*map(values.text, value)] if isinstance(value, list | tuple) else path(value)


def requests(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise expected("a mapping", value, "Write {cpu: 4, memory: 8Gi, gpu: 1}.")
    found: dict[str, Any] = {}
    for given, each in value.items():
        try:
            if (name := read_name(values.name(given))) in found:
                raise ValueError(f"{name} is given twice")
            later = isinstance(each, str) and OPENING in each
            found[name] = values.text(each) if later else read_amount(name, each)
        except ValueError as error:
            raise BadValueError(f"is wrong: {error}", "") from None
    return found


CACHE_KEYS = ("inputs", "outputs")
_path_lists = values.mapping_of(patterns, lambda key: values.name(key).lower())


def cache(value: Any) -> dict[str, list[str]] | None:
    hint = "Write true, or {inputs: [patterns], outputs: [patterns]}."
    if (word := as_boolean(value)) is not None:
        return {} if word else None
    if not isinstance(value, Mapping):
        raise expected("true, false or a mapping", value, hint)
    given: dict[str, list[str]] = _path_lists(value)
    if len(given) < len(value) or given.keys() - CACHE_KEYS:
        raise BadValueError("takes only inputs and outputs, once each", hint)
    return given


def when(value: Any) -> str | bool:
    if (word := as_boolean(value)) is not None:
        return word
    try:
        parsed = condition(values.text(value))
    except ExpansionError:
        hint = "Write ${{ params.deploy }} or ${{ params.stage }} == 'prod'; there is no and/or."
        raise expected("one reference, alone or compared with a value", value, hint) from None
    if parsed.value and (_NOT_A_VALUE.match(parsed.value) or not _VALUE.fullmatch(parsed.value)):
        hint = "Compare with a number, true, false, null or a word. Put other text in quotes."
        raise BadValueError(f"cannot compare with {quoted(parsed.value)}", hint)
    return str(parsed)


def matrix(value: Any) -> dict[str, list[Any]] | list[dict[str, Any]]:
    """Axes, or rows."""
    if isinstance(value, Mapping):
        given = named_values(value).items()
        axes = {axis: each if isinstance(each, list) else [each] for axis, each in given}
        if axes.keys() & {"include", "exclude"}:
            hint = "List the rows that you want: [{os: linux, py: 3.12}, ...]."
            raise BadValueError("has no include or exclude", hint)
        if axes and all(each not in ([], [None]) for each in axes.values()):
            return axes
    elif not isinstance(value, list | tuple) or not all(isinstance(r, Mapping) for r in value):
        raise expected("a mapping of lists or a list of mappings", value, "Write {os: [a, b]}.")
    elif value and all(value):
        return [named_values(row) for row in value]
    raise BadValueError("has no combination", "Give each name at least one value.")


def items(value: Any) -> str | list[Any] | dict[str, Any]:
    if isinstance(value, str):
        return values.text(value)
    if isinstance(value, Mapping):
        hint = 'Write {glob: "raw/*.csv"} or {lines: FILE}.'
        if [*value] not in (["glob"], ["lines"]):
            raise BadValueError(f"has the keys {quoted([*value])}", hint)
        ((kind, given),) = value.items()
        if not (found := patterns(given) if kind == "glob" else given and path(given)):
            raise BadValueError(f"has an empty {kind}", hint)
        return {str(kind): found}
    if not isinstance(value, list | tuple | range):
        raise expected("a list, a dependency's id or a reference", value, "Write [a, b].")
    if len(value) > MAX_ITEMS:
        raise BadValueError(f"has more than {MAX_ITEMS:,} items", "Put several in each item.")
    return list(values.label_data(list(value)))


def on_lost(value: Any) -> str:
    if (choice := values.text(value).lower()) not in ON_LOST:
        raise expected("rerun or fail", value, "It says what a dead worker means for the task.")
    return choice
