"""Every key of a graph file: how its value is read, and how the schema describes it."""

from functools import partial
from typing import Any, NamedTuple

from dagdispatch.manifest import actions, values
from dagdispatch.manifest.values import Convert, list_of, mapping_of, number, whole


class Kind(NamedTuple):
    convert: Convert
    schema: dict[str, Any]


class Key(NamedTuple):
    name: str
    """As the docs spell it."""
    kind: Kind
    summary: str
    aliases: tuple[str, ...] = ()


def _one_or_list(kind: Kind) -> Kind:
    either = [kind.schema, {"type": "array", "items": kind.schema}]
    return Kind(list_of(kind.convert), {"anyOf": either})


def _mapping(kind: Kind) -> Kind:
    schema = {"type": "object", "additionalProperties": kind.schema}
    return Kind(mapping_of(kind.convert), schema)


# An editor reads `id: 010` or `run: true` as a number or a boolean, where we keep the text.
_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean"]}
_OBJECT: dict[str, Any] = {"type": "object"}
_SPAN = {"type": ["string", "number"], "minimum": 0, "pattern": r"^\s*[0-9.]"}
_TEXT = Kind(values.text, _SCALAR)
_NAME = Kind(values.name, _SCALAR)
_SHARED_NAME = Kind(values.shared_name, _SCALAR | {"pattern": "^[^,]+$"})
_BOOLEAN = Kind(values.boolean, {"enum": [True, False, *values.BOOLEANS]})
_DURATION = Kind(values.duration, _SPAN)
_CAP = Kind(partial(whole, least=1), {"type": "integer", "minimum": 1})
_AMOUNTS = _mapping(Kind(partial(number, least=0), {"type": "number", "minimum": 0}))
_EXIT_CODES = _one_or_list(
    Kind(partial(whole, least=1, most=255), {"type": "integer", "minimum": 1, "maximum": 255})
)
_PARAMS = Kind(actions.named_values, _OBJECT)
_PATHS = _one_or_list(_TEXT).schema
_CACHE = _OBJECT | {
    "properties": {"inputs": _PATHS, "outputs": _PATHS},
    "additionalProperties": False,
}

TASK_KEYS = {
    "id": Key("id", _NAME, "The task's identity, kept as typed."),
    "title": Key("title", _TEXT, "A label for people."),
    "depends_on": Key(
        "dependsOn",
        _one_or_list(_TEXT),
        "Ids that this task needs.",
        ("needs", "deps", "depends", "dependencies"),
    ),
    "run": Key(
        "run",
        Kind(actions.command, _PATHS),
        "A shell script, or an argument list.",
        ("command", "cmd", "script"),
    ),
    "shell": Key("shell", _NAME, "The shell for `run`. Default: bash -eo pipefail."),
    "call": Key(
        "call",
        Kind(actions.function, {"type": "string", "pattern": "^[^:]+:[^:]+$"}),
        "A Python function, as module:function.",
    ),
    "args": Key("args", Kind(actions.arguments, {}), "A list or mapping of arguments for `call`."),
    "graph": Key("graph", Kind(actions.child, _SCALAR), "Another graph file, run as a child."),
    "params": Key("params", _PARAMS, "The child graph's parameters."),
    "external": Key("external", _BOOLEAN, "A person or a program claims it and reports."),
    "mutex": Key("mutex", _one_or_list(_SHARED_NAME), "Names that it holds while in flight."),
    "category": Key("category", _NAME, "Which cap and rate count it."),
    "resources": Key("resources", _AMOUNTS, "Amounts of budgets that it holds."),
    "queue": Key("queue", _SHARED_NAME, "The queue, and so the worker pool."),
    "weight": Key(
        "weight", Kind(number, {"type": "number"}), "Priority, higher first.", ("priority",)
    ),
    "estimate": Key("estimate", _DURATION, "How long it is expected to take."),
    "trigger": Key(
        "trigger", _NAME, "Which endings of its dependencies let it run.", ("trigger_rule",)
    ),
    "when": Key("when", Kind(actions.when, _SCALAR), "One reference; if false, it is skipped."),
    "finally_": Key("finally", _BOOLEAN, "It runs after all other tasks, also after a cancel."),
    "completed": Key("completed", _BOOLEAN, "It was done before this run."),
    "retries": Key("retries", Kind(whole, {"type": "integer", "minimum": 0}), "Extra attempts."),
    "retry_delay": Key("retryDelay", _DURATION, "The wait before the first retry; it doubles."),
    "retry_max_delay": Key("retryMaxDelay", _DURATION, "The longest wait before a retry."),
    "retry_on_exit": Key("retryOnExit", _EXIT_CODES, "Retry only after these exit codes."),
    "timeout": Key("timeout", Kind(values.positive_duration, _SPAN), "The limit per attempt."),
    "on_lost": Key(
        "onLost", Kind(actions.on_lost, {"enum": ["rerun", "fail"]}), "If its worker dies."
    ),
    "allow_failure": Key("allowFailure", _BOOLEAN, "Its failure blocks and fails nothing."),
    "skip_on_exit": Key("skipOnExit", _EXIT_CODES, "Exit codes that mean skipped."),
    "env": Key("env", Kind(actions.environment, _OBJECT), "Added environment variables."),
    "cwd": Key("cwd", Kind(actions.path, _SCALAR), "The directory that it runs in."),
    "cache": Key("cache", Kind(actions.cache, _CACHE), "Reuse an earlier, identical success."),
    "matrix": Key(
        "matrix",
        Kind(actions.matrix, {"type": ["object", "array"], "items": _OBJECT}),
        "One task per combination, or per row.",
    ),
    "for_each": Key(
        "forEach",
        Kind(actions.items, {"type": ["string", "number", "array"]}),
        "One task per item of a list, of a dependency's result or of a reference.",
    ),
}
"""By the name of the field in `Task`."""

_AS_GIVEN = Kind(lambda value: value, {})
TOP_KEYS = {
    "name": Key("name", _NAME, "The graph's name. Default: the file's."),
    "params": Key("params", _PARAMS, "Parameters and their defaults; null means required."),
    "caps": Key("caps", _mapping(_CAP), "Per category, the most tasks in flight."),
    "budgets": Key("budgets", _AMOUNTS, "How much there is of each resource."),
    "rates": Key(
        "rates",
        _mapping(Kind(values.rate, {"type": "string", "pattern": "/"})),
        "Per category, the most starts a period, such as 10/s.",
    ),
    "max_parallel": Key("maxParallel", _CAP, "The most tasks of this run in flight."),
    "sorter": Key("sorter", _NAME, "The registered order of ready tasks."),
    "filters": Key("filters", _one_or_list(_NAME), "Registered filters of ready tasks."),
    "webhook": Key(
        "webhook",
        Kind(actions.url, {"type": "string", "pattern": "^https?://"}),
        "A URL that is told when the run ends.",
    ),
    "defaults": Key("defaults", _AS_GIVEN, "Task keys for every task that does not give them."),
    "tasks": Key("tasks", _AS_GIVEN, "A list of tasks, or a mapping from id to task."),
}
