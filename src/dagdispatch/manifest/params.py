"""A run's parameters: the graph's defaults under the values given at submit."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from dagdispatch.errors import UsageError
from dagdispatch.graph.errors import quoted
from dagdispatch.graph.scalars import NUMBER, read_json
from dagdispatch.manifest import values
from dagdispatch.manifest.kinds import BadValueError, expected
from dagdispatch.manifest.limits import MAX_PARAMS_BYTES
from dagdispatch.manifest.nodes import Bare
from dagdispatch.manifest.report import ProblemReport, did_you_mean, listed


def parse_params(pairs: Iterable[str]) -> dict[str, str]:
    """The values of `-p NAME=VALUE` options. The last one of a name counts."""
    params = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise UsageError(f"-p takes NAME=VALUE, not {quoted(pair)}.")
        params[name] = value
    return params


def bind(
    defaults: Mapping[str, Any], given: Mapping[str, Any], report: ProblemReport
) -> dict[str, Any]:
    bound = dict(defaults)
    for name, value in given.items():
        if name not in defaults:
            known = f"It has {listed(defaults)}." if defaults else "Declare it under params."
            hint = did_you_mean(str(name), defaults) or known
            report.add("param", f"the graph has no parameter {quoted(name)}", hint)
        elif value is not None:
            try:
                bound[name] = values.data(_like(defaults[name], value))
            except BadValueError as error:
                report.add("param", f"the parameter {quoted(name)} {error}", error.hint)
    for name, value in bound.items():
        if value is None and given.get(name) is None:
            hint = f"Pass it with -p {name}=VALUE, or give it a default."
            report.add("param", f"the parameter {quoted(name)} is required", hint)
    if len(json.dumps(bound, ensure_ascii=False).encode()) > MAX_PARAMS_BYTES:
        message = f"the parameters take more than {MAX_PARAMS_BYTES >> 10} KiB as JSON"
        report.add("param", message, "Put large data in a file, and pass its path.")
    return bound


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
