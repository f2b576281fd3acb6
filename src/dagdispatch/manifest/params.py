"""Giving params their values: those of a run, and those that a task passes to its child."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

from dagdispatch.manifest import values
from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.limits import MAX_PARAMS_BYTES
from dagdispatch.manifest.nodes import Bare
from dagdispatch.manifest.param_types import KINDS, MADE_FROM_TEXT, ParamType, missing
from dagdispatch.manifest.problems import ProblemReport, did_you_mean
from dagdispatch.manifest.values import BadValueError, expected
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.graph import Settings
from dagdispatch.model.literals import MAKERS
from dagdispatch.model.references import OPENING, Reference, split
from dagdispatch.model.results import json_form
from dagdispatch.model.task import Task
from dagdispatch.model.values import NUMBER, read_json
from dagdispatch.phrases import quoted, some_quoted

_HINTS = {
    "list": "Write it as JSON.",
    "dict": "Write it as JSON.",
    "date": "Write it like 2027-01-02.",
    "datetime": "Write it like 2027-01-02T03:04.",
}


def bind(
    defaults: Mapping[str, Any],
    given: Mapping[str, Any],
    report: ProblemReport,
    types: Mapping[str, str],
) -> dict[str, Any]:
    bound, faulty = dict(defaults), set()
    for name, value in given.items():
        stated = ParamType.of(types, name)
        if name not in defaults:
            known = f"It has {some_quoted(defaults)}." if defaults else "Declare it under params."
            hint = did_you_mean(str(name), defaults) or known
            report.add("param", f"the graph has no parameter {quoted(name)}", hint)
        elif value is not None or stated.optional:
            try:
                read = _as_a(stated.kind, value) if stated.kind else _like(defaults[name], value)
                bound[name] = values.data(read)
            except BadValueError as error:
                faulty.add(name)
                report.add("param", f"the parameter {quoted(name)} {error}", error.hint)
    for name in missing(bound, types):
        if name not in faulty:
            hint = f"Pass it with -p {name}=VALUE, or give it a default."
            report.add("param", f"the parameter {quoted(name)} is required", hint)
    if len(json.dumps(bound, ensure_ascii=False).encode()) > MAX_PARAMS_BYTES:
        message = f"the parameters take more than {MAX_PARAMS_BYTES >> 10} KiB as JSON"
        report.add("param", message, "Put large data in a file, and pass its path.")
    return bound


def _as_a(name: str, value: Any) -> Any:
    """`value` as the type `name`, which a `@graph` states for its parameter."""
    if value is None:
        return None
    kind = KINDS[name]
    if kind in (list, dict) and type(value) is kind:
        return values.data(value)
    with suppress(TypeError, ValueError):
        if name in MADE_FROM_TEXT:
            text = json_form(value) if isinstance(value, date | os.PathLike) else value
            return json_form(MAKERS[name](values.text(text)))
        read = values.data(_like(kind(), value))
        if type(read) is kind or (kind, type(read)) == (float, int):
            return read
        if kind is float and isinstance(read, str):  # It might have been a version, as 3.10 is.
            return float(read)
    raise expected(f"of the type {name}", value, _HINTS.get(name, "The graph's function says so."))


def _like(default: Any, value: Any) -> Any:
    """Text takes the type of the default, and is then read as the file would read it."""
    if not isinstance(value, str):
        return value
    if default is None or isinstance(default, str):
        return values.text(value)
    if isinstance(default, bool):
        return values.boolean(value)
    numeric = isinstance(default, int | float)
    if numeric and NUMBER.fullmatch(value.strip()):
        return values.label_data(Bare(value.strip()))
    with suppress(ValueError, RecursionError):
        if not numeric and type(parsed := read_json(value)) is type(default):
            return parsed
    what = "a number" if numeric else "a JSON list" if type(default) is list else "a JSON mapping"
    raise expected(what, value, f"Its default is {json.dumps(default)[:80]}.")


def check_passed(draft: Draft, task: Task, child: Settings) -> None:
    """Check the params that a task passes to its child, and convert them to the child's types."""
    passed = dict(task.params)
    for name, value in task.params.items():
        if name not in child.params:
            hint = did_you_mean(name, child.params) or "Declare it under the child's params."
            message = f"passes {quoted(name)}, which its child does not declare"
            draft.refuse(task, "params", "param", message, hint)
        elif (wanted := ParamType.of(child.param_types, name)).kind:
            try:
                if OPENING in str(value):
                    _check_kind(draft, task, value, wanted)
                else:
                    passed[name] = _as_a(wanted.kind, value)
            except BadValueError as error:
                message = f"passes {quoted(name)}, which {error}"
                draft.refuse(task, "params", "param", message, error.hint)
    if passed:
        vars(task)["params"] = passed
    given = {name: passed.get(name, default) for name, default in child.params.items()}
    if lacking := missing(given, child.param_types):
        message = f"does not pass {some_quoted(lacking)}, which its child requires"
        draft.refuse(task, "params", "param", message, "Add it to the task's params.")


def _check_kind(draft: Draft, task: Task, value: Any, wanted: ParamType) -> None:
    """Refuse a value with references that is known to be of another type than `wanted`."""
    found = ParamType(type(value).__name__)
    with suppress(ExpansionError):  # That has been reported.
        match split(value) if isinstance(value, str) else ():
            case [Reference("params", [str(name)])]:
                default = (draft.top.get("params") or {}).get(name)
                found = ParamType.of(draft.param_types, name).with_default(default)
            case [Reference("matrix", [str(name)])]:
                found = ParamType().with_default(task.matrix.get(name))
            case [Reference()]:
                return
    fits = found.kind == wanted.kind or (found.kind, wanted.kind) == ("int", "float")
    if not (fits or (found.is_text and wanted.is_text)):
        hint = "Give it that type, by an annotation or a default."
        raise BadValueError(f"must be of the type {wanted.kind}, not {found.kind}", hint)
