"""Each kind of value that a key can take, the keys of a file's top, and the JSON Schema of both."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from dagdispatch.manifest import actions, values, webhooks
from dagdispatch.manifest.limits import MAX_NUMBER
from dagdispatch.manifest.values import Convert
from dagdispatch.model.rules import RULES
from dagdispatch.model.states import EVENTS
from dagdispatch.model.task import KEYS, Key, spelling
from dagdispatch.model.values import BOOLEANS

Schema = dict[str, Any]
# An editor reads `id: 010` or `run: true` as a number or a boolean, where we keep the text.
_SCALAR: Final[Schema] = {"type": ["string", "number", "boolean"]}
_BOOLEAN: Final[Schema] = {"enum": [True, False, *BOOLEANS]}
_SPAN: Final[Schema] = {"type": ["string", "number"], "pattern": r"^\s*[0-9.]", "minimum": 0}


class Kind(NamedTuple):
    read: Convert
    """Gives a value's stored form, or raises `BadValueError`."""
    schema: Schema = _SCALAR
    """What an editor should let through."""


def _one_or_more(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _list(kind: Kind) -> Kind:
    return Kind(values.list_of(kind.read), _one_or_more(kind.schema))


def _mapping(kind: Kind, key: Convert = values.name) -> Kind:
    return Kind(
        values.mapping_of(kind.read, key), {"type": "object", "additionalProperties": kind.schema}
    )


def _number(least: int = -MAX_NUMBER, most: int = MAX_NUMBER, *, whole: bool = False) -> Kind:
    schema = {"type": "integer" if whole else "number", "minimum": least, "maximum": most}
    return Kind(values.number(least, most, whole=whole), schema)


_SHARED_NAME: Final = Kind(values.shared_name, _SCALAR | {"pattern": "^[^,]+$"})
_PATHS: Final = dict.fromkeys(actions.CACHE_KEYS, _one_or_more(_SCALAR))
_URL: Final[Schema] = {"type": "string", "pattern": "^https?://"}
_WEBHOOK: Final[Schema] = {
    "type": "object",
    "properties": {
        "url": _URL,
        "name": {"type": "string", "pattern": webhooks.NAME},
        "on": _one_or_more({"enum": [*EVENTS]}),
    },
}
KINDS: Final[Mapping[str, Kind]] = {
    "text": Kind(values.text),
    "texts": _list(Kind(values.text)),
    "name": Kind(values.name),
    "names": _list(Kind(values.name)),
    "shared name": _SHARED_NAME,
    "shared names": _list(_SHARED_NAME),
    "path": Kind(actions.path),
    "boolean": Kind(values.boolean, _BOOLEAN),
    "number": _number(),
    "whole number": _number(0, whole=True),
    "count": _number(1, whole=True),
    "counts": _mapping(_number(1, whole=True)),
    "amounts": _mapping(_number(0)),
    "requests": Kind(actions.requests, {"type": "object", "additionalProperties": _SCALAR}),
    "exit codes": _list(_number(1, 255, whole=True)),
    "duration": Kind(values.duration, _SPAN),
    "positive duration": Kind(values.positive_duration, _SPAN),
    "rates": _mapping(Kind(values.rate, {"type": "string", "pattern": "/"})),
    "webhooks": Kind(webhooks.webhooks, _one_or_more({"anyOf": [_URL, _WEBHOOK]})),
    "data": _mapping(Kind(values.data, {})),
    "command": Kind(actions.command, _one_or_more(_SCALAR)),
    "function": Kind(actions.function, {"type": "string", "pattern": actions.FUNCTION}),
    "arguments": Kind(actions.arguments, {}),
    "child": Kind(actions.child),
    "params": Kind(actions.named_values, {"type": "object"}),
    "trigger": Kind(values.name, {"type": "string", "examples": list(RULES)}),
    "condition": Kind(actions.when),
    "on lost": Kind(actions.on_lost, {"enum": actions.ON_LOST}),
    "variables": _mapping(
        Kind(actions.variable_value, {"type": [*_SCALAR["type"], "null"]}), actions.variable_name
    ),
    "patterns": Kind(actions.patterns, _one_or_more(_SCALAR)),
    "ship": Kind(actions.ship, _one_or_more(_SCALAR)),
    "requirements": Kind(actions.requirements, _one_or_more(_SCALAR)),
    "cache": Kind(
        actions.cache,
        {
            "anyOf": [
                _BOOLEAN,
                {"type": "object", "properties": _PATHS, "additionalProperties": False},
            ]
        },
    ),
    "matrix": Kind(actions.matrix, _one_or_more({"type": "object"})),
    "items": Kind(actions.items, {"type": [*_SCALAR["type"], "array", "object"]}),
    "task": Kind(lambda value: value, {"$ref": "#/$defs/task"}),
    "tasks": Kind(lambda value: value, {"$ref": "#/$defs/tasks"}),
}

TASK_KEYS: Final = {name: key for name, key in KEYS.items() if key.written}
TOP_KEYS: Final = {
    name: Key(kind, summary, "flow")
    for name, kind, summary in (
        ("name", "name", "The graph's name. Default: the file's."),
        ("params", "params", "Parameters and their defaults; null means required."),
        ("caps", "counts", "Per category, the most tasks in flight."),
        ("budgets", "amounts", "How much there is of each resource."),
        ("rates", "rates", "Per category, the most starts a period, such as 10/s."),
        ("max_parallel", "count", "The most tasks of this run in flight."),
        ("sorter", "name", "The registered order of ready tasks."),
        ("filters", "names", "Registered filters of ready tasks."),
        ("webhook", "webhooks", "Who is told when the run ends or is late: a URL, or url and on."),
        ("deadline", "positive duration", "The run is late this long after its tick or submit."),
        ("ship", "ship", "Send the graph's folder to the workers: true, or patterns."),
        ("requirements", "requirements", "Python packages: a requirements file, or a list."),
        ("defaults", "task", "Task keys for every task that does not give them."),
        ("tasks", "tasks", "A list of tasks, or a mapping from id to task."),
    )
}


def json_schema() -> Schema:
    """It checks single values under their usual spellings; `validate` checks the rest."""
    null, task = {"type": "null"}, KINDS["task"].schema

    def mapping(keys: Mapping[str, Key]) -> Schema:
        described = {
            written: {
                "title": spelling(name),
                "description": key.summary,
                "anyOf": [KINDS[key.kind].schema, null],
            }
            for name, key in keys.items()
            for written in (spelling(name), name.rstrip("_"), *key.aliases)
        }
        return {"type": "object", "properties": described}

    listed = {"type": "array", "items": task | {"required": ["id"]}}
    keyed = {"type": "object", "additionalProperties": {"anyOf": [task, null]}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "dagdispatch graph",
        "$defs": {"task": mapping(TASK_KEYS), "tasks": {"anyOf": [listed, keyed]}},
        "anyOf": [mapping(TOP_KEYS), listed, null],
    }
