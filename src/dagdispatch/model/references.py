"""`${{ ... }}` references: reading them, giving them values, and testing `when`.

A reference is a root and a path: `params.day`, `item.files[0]`, `results["a.b"].size`. In a
checked graph the first step after `results` is a whole task id. `${{ '${{' }}` is a literal `${{`.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, Self

from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.results import Gathered, Load, Packed, inline_json, json_form, loaded
from dagdispatch.model.task import Task, keys_with
from dagdispatch.model.values import NUMBER, as_boolean, read_json, read_scalar
from dagdispatch.phrases import printable, quoted

OPENING = "${{"
LITERAL_OPENING = "${{ '${{' }}"
DISPATCHER_KEYS = keys_with(references="dispatcher")
"""The keys whose references the dispatcher expands."""
WORKER_KEYS = keys_with(references="worker")
"""The keys whose references the worker expands."""
NO_ITEM: Any = object()

_NAME = r"""[^\s.\[\]{}=!<>&|()'"]+"""
_TEXT = r""""(?:[^"\\]|\\.)*"|'[^']*\'"""
_STEP = rf"\.{_NAME}|\[(?:-?[0-9]{{1,18}}|{_TEXT})\]"
_PATH = rf"(?:item(?:{_STEP})*+|(?:params|matrix|results|env)(?:{_STEP})++)"
_REFERENCE = rf"\$\{{\{{\s*(?:({_PATH})|'\$\{{\{{')\s*\}}\}}"
_TEST = rf"""(?:\s*(==|!=)\s*({_TEXT}|[^\s'"{{}}=&|]+|\{{\}}))?"""
A_WHOLE_RESULT = re.compile(r"\$\{\{ results\.([\w-]+) \}\}")
"""The usual reference, in its usual spelling. A large graph has a million that all differ."""
_SCALARS = frozenset({int, float, bool, type(None)})
_CONDITIONS = (
    rf"\$\{{\{{\s*({_PATH})\s*\}}\}}{_TEST}",
    rf"\$\{{\{{\s*({_PATH}){_TEST}\s*\}}\}}",
    rf"({_PATH}){_TEST}",
)


class Reference(NamedTuple):
    root: str
    path: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        return f"{OPENING} {self.root}{''.join(map(_spell, self.path))} }}}}"


class Condition(NamedTuple):
    """A `when`. `value` is as typed, with its quotes."""

    reference: Reference
    operator: str | None
    value: str | None

    def __str__(self) -> str:
        return " ".join(str(part) for part in self if part)


@dataclass(slots=True)
class Lookup:
    """Where references get their values. `env` is None everywhere but on a worker."""

    params: Mapping[str, Any] = field(default_factory=dict)
    matrix: Mapping[str, Any] = field(default_factory=dict)
    item: Any = NO_ITEM
    result: Callable[[str], Any] | None = None
    env: Mapping[str, str] | None = None
    load: Load = inline_json
    scope: Mapping[str, Any] = field(default_factory=dict)
    """The task's, which says whether its item or a param is the JSON form of something else."""

    def __call__(self, reference: Reference) -> Any:
        root, path = reference
        if root == "results" and self.result:
            value, path = self.result(str(path[0])), path[1:]
        else:
            value = getattr(self, root, None)
            if value is NO_ITEM or (value is None and root != "item"):
                raise ExpansionError(f"{printable(str(reference))} has no value here")
        for step in path:
            if type(value) is Gathered:  # So only the member that is read gets loaded.
                value = value.members
            value = _follow(self.load(value) if type(value) is Packed else value, step, reference)
        return loaded(value, self.load)

    def original(self, reference: Reference) -> str | None:
        """If an item or a param is only the JSON form of a value, a digest of that value."""
        root, path = reference
        if root == "item" and "source" in self.scope:
            return str(self.scope["source"][-1])
        digests: Mapping[Any, str] = self.scope.get("passed", {})
        return digests.get(path[0]) if root == "params" and path else None

    def noting_pickles(self) -> tuple[Self, list[str]]:
        """The same, and a list that gets the pickle of each result which is read with that."""
        pickles: list[str] = []

        def load(packed: Packed) -> Any:
            pickles.extend(filter(None, [packed.pickled]))
            return self.load(packed)

        return replace(self, load=load), pickles


def expand(value: Any, lookup: Lookup) -> Any:
    """JSON data with its references replaced. What they are replaced by is not read again.

    >>> expand(["${{ params.n }}", "n=${{ params.n }}"], Lookup(params={"n": [1]}))
    [[1], 'n=[1]']
    """

    def fill(text: str) -> Any:
        if lookup.result and (usual := A_WHOLE_RESULT.fullmatch(text)):
            return loaded(lookup.result(usual[1]), lookup.load)
        parts = split(text)
        values = [part if isinstance(part, str) else lookup(part) for part in parts]
        return values[0] if len(values) == 1 else "".join(map(as_text, values))

    return map_templates(value, fill)


def expand_patterns(written: Sequence[str], lookup: Lookup) -> list[str]:
    return texts_of([expand(each, lookup) for each in written])


def texts_of(value: Any) -> list[str]:
    """A value as a flat list of texts, so that a reference to a list stands for its items.

    >>> texts_of(["a", [1, ["b"]]])
    ['a', '1', 'b']
    """
    if isinstance(value, list):
        return [text for each in value for text in texts_of(each)]
    return [as_text(value)]


def map_templates(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of JSON data, in which each text that holds `${{` has gone through `change`."""
    if isinstance(value, str):
        return change(value) if OPENING in value else value
    if isinstance(value, (list, tuple)):
        return [map_templates(each, change) for each in value]
    if type(value) not in _SCALARS and isinstance(value, Mapping):
        return {key: map_templates(each, change) for key, each in value.items()}
    return value


def references(value: Any) -> list[Reference]:
    """Every reference in JSON data, in order."""
    parts: list[str | Reference] = []
    map_templates(value, lambda text: parts.extend(split(text)))
    return [part for part in parts if isinstance(part, Reference)]


def as_text(value: Any) -> str:
    """A value in a string or an environment variable: text as it is, the rest as JSON."""
    if isinstance(value, str):
        return value
    try:
        text = json.dumps(value, ensure_ascii=False, default=json_form)
    except (TypeError, ValueError) as error:
        raise ExpansionError(f"a value that it reads cannot be put into text: {error}") from None
    return str(json.loads(text)) if text[0] == '"' else text


def holds(when: str | bool | None, lookup: Lookup) -> bool:
    """Whether a task with this `when` is to run."""
    if not isinstance(when, str):
        return when is not False
    if (
        word := as_boolean(when)
    ) is not None:  # Only a graph that was never checked has it as text.
        return word
    reference, operator, typed = condition(when)
    noting, pickles = lookup.noting_pickles()
    value = noting(reference)
    if typed is None:
        # `-p deploy=false` is text when the parameter has no default to give it a type.
        return as_boolean(value) is not False and bool(_read(value, versions=False))
    return _equals(value, typed, bool(pickles or lookup.original(reference))) == (operator == "==")


def task_references(task: Task, keys: Iterable[str]) -> Iterator[Reference]:
    for key in keys:
        value = getattr(task, key)
        if key == "when" and isinstance(value, str):
            yield condition(value).reference
        elif value:
            yield from references(value)


@lru_cache(maxsize=1024)
def split(text: str) -> tuple[str | Reference, ...]:
    """`text` as its literal pieces and its references."""
    parts: list[str | Reference] = []
    at = 0
    while (start := text.find(OPENING, at)) >= 0:
        match = re.compile(_REFERENCE).match(text, start)
        if not match:
            written = "".join(text[start:].partition("}}")[:2])
            raise ExpansionError(f"{quoted(written)} is not a reference")
        parts += text[at:start], _reference(match[1]) if match[1] else OPENING
        at = match.end()
    return tuple(part for part in (*parts, text[at:]) if part)


@lru_cache(maxsize=1024)
def condition(when: str) -> Condition:
    for form in _CONDITIONS:
        if match := re.fullmatch(form, when.strip()):
            if match[3] and match[3][0] == '"':
                _unquote(match[3])
            return Condition(_reference(match[1]), match[2], match[3])
    raise ExpansionError(f"{quoted(when)} is not one reference, alone or compared with a value")


def _reference(text: str) -> Reference:
    steps = re.findall(_STEP, text)
    root = re.split(r"[.\[]", text, maxsplit=1)[0]
    return Reference(root, tuple(map(_step, steps)))


def _step(text: str) -> str | int:
    if text[0] == ".":
        return text[1:]
    return _unquote(text[1:-1]) if text[1] in "'\"" else int(text[1:-1])


def _unquote(text: str) -> str:
    try:
        return text[1:-1] if text[0] == "'" else str(json.loads(text))
    except ValueError:
        raise ExpansionError(f"{printable(text)} is not a JSON string") from None


def _spell(step: str | int) -> str:
    plain = isinstance(step, str) and re.fullmatch(_NAME, step)
    return f".{step}" if plain else f"[{json.dumps(step, ensure_ascii=False)}]"


def _follow(value: Any, step: str | int, reference: Reference) -> Any:
    try:
        if isinstance(value, Mapping):
            # A call's result may have keys that are not text. They are named as JSON writes them.
            return value[next((key for key in (step, str(step)) if key in value), _read(step))]
        if isinstance(value, list | tuple):
            named = step in getattr(value, "_fields", ())
            return getattr(value, str(step)) if named else value[int(step)]
        if is_dataclass(value) and step in {each.name for each in fields(value)}:
            return getattr(value, str(step))
        reason = f"{quoted(value)} is neither a mapping nor a list"
    except (LookupError, ValueError):
        listed = isinstance(value, list | tuple)
        reason = f"the list of {len(value)} has no item" if listed else "there is no"
        reason += f" {quoted(step)}"
    # The value of a variable may be a secret.
    reason = "the worker has no such variable" if reference.root == "env" else reason
    raise ExpansionError(f"{printable(str(reference))} has no value: {reason}")


def _read(value: Any, *, versions: bool = True) -> Any:
    """Text as a file would read it unquoted. A required parameter is always text."""
    try:
        return read_scalar(value, versions=versions) if isinstance(value, str) else value
    except ValueError:
        return value


def _equals(value: Any, typed: str, pickled: bool) -> bool:
    """Text such as `3.10` is a version, unless it may be a `Decimal` or meets a whole number."""
    is_quoted = typed[0] in "'\""
    wanted = _unquote(typed) if is_quoted else _read(typed)
    if isinstance(value, bool) and not is_quoted and wanted == typed and as_boolean(typed) is None:
        raise ExpansionError(
            f"when compares {as_text(value)} with {typed}, which is no boolean; put text in quotes"
        )
    if isinstance(value, bool) or isinstance(wanted, bool):
        return as_boolean(value) == as_boolean(wanted)
    if is_quoted:
        return bool(as_text(value) == wanted)
    if isinstance(value, list | tuple | Mapping) and typed[0] in "[{":
        with suppress(ValueError, RecursionError):
            return bool(value == read_json(typed))
    numbers = isinstance(value, str) and NUMBER.fullmatch(value) and NUMBER.fullmatch(typed)
    if numbers and (pickled or type(wanted) is int):
        with suppress(ArithmeticError):
            return Decimal(value) == Decimal(typed)
    return bool(_read(value) == wanted)


def own_variables(params: Mapping[str, Any], task: Task) -> dict[str, str]:
    """Those that give a command its parameters, its matrix values and its item."""
    values = {"DAGDISPATCH_ITEM": as_text(task.scope["item"])} if "item" in task.scope else {}
    for kind, named in (("PARAM", params), ("MATRIX", task.matrix)):
        for name, value in named.items():
            values[f"DAGDISPATCH_{kind}_{re.sub('[^A-Z0-9]', '_', name.upper())}"] = as_text(value)
    return values
