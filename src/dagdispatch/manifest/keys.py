"""Every key of a graph file, and its kind of value."""

from typing import NamedTuple

from pydantic_core import CoreSchema
from pydantic_core import core_schema as cs

from dagdispatch.graph.scalars import BOOLEANS
from dagdispatch.manifest import actions, values
from dagdispatch.manifest.kinds import SCALAR, either, list_of, number, read_by
from dagdispatch.manifest.values import COUNT, mapping_of


class Key(NamedTuple):
    name: str
    """As the docs spell it."""
    kind: CoreSchema
    summary: str
    aliases: tuple[str, ...] = ()


_SPAN = either(cs.str_schema(pattern=r"^\s*[0-9.]"), cs.float_schema(ge=0))
_TEXT = read_by(values.text)
_NAME = read_by(values.name)
_SHARED_NAME = read_by(
    values.shared_name,
    either(cs.str_schema(pattern="^[^,]+$"), cs.float_schema(), cs.bool_schema()),
)
_BOOLEAN = read_by(values.boolean, cs.literal_schema([True, False, *BOOLEANS]))
_DURATION = read_by(values.duration, _SPAN)
_AMOUNTS = mapping_of(number(0))
_EXIT_CODES = list_of(number(1, 255, whole=True))
_PARAMS = read_by(actions.named_values, cs.dict_schema())
_CACHE = cs.typed_dict_schema(
    dict.fromkeys(actions.CACHE_KEYS, cs.typed_dict_field(actions.PATHS, required=False)),
    extra_behavior="forbid",
)

TASK_KEYS = {
    "id": Key("id", _NAME, "The task's identity, kept as typed."),
    "title": Key("title", _TEXT, "A label for people."),
    "depends_on": Key(
        "dependsOn",
        list_of(_TEXT),
        "Ids that this task needs.",
        ("needs", "deps", "depends", "dependencies"),
    ),
    "run": Key(
        "run",
        read_by(actions.command, actions.PATHS),
        "A shell script, or an argument list.",
        ("command", "cmd", "script"),
    ),
    "shell": Key("shell", _NAME, "The shell for `run`. Default: bash -eo pipefail."),
    "call": Key(
        "call",
        read_by(actions.function, cs.str_schema(pattern=actions.FUNCTION)),
        "A Python function, as module:function.",
    ),
    "args": Key(
        "args",
        read_by(actions.arguments, cs.any_schema()),
        "A list or mapping of arguments for `call`.",
    ),
    "graph": Key("graph", read_by(actions.child), "Another graph file, run as a child."),
    "params": Key("params", _PARAMS, "The child graph's parameters."),
    "external": Key("external", _BOOLEAN, "A person or a program claims it and reports."),
    "mutex": Key("mutex", list_of(_SHARED_NAME), "Names that it holds while in flight."),
    "category": Key("category", _NAME, "Which cap and rate count it."),
    "resources": Key("resources", _AMOUNTS, "Amounts of budgets that it holds."),
    "queue": Key("queue", _SHARED_NAME, "The queue, and so the worker pool."),
    "weight": Key("weight", number(), "Priority, higher first.", ("priority",)),
    "estimate": Key("estimate", _DURATION, "How long it is expected to take."),
    "trigger": Key(
        "trigger", _NAME, "Which endings of its dependencies let it run.", ("trigger_rule",)
    ),
    "when": Key("when", read_by(actions.when), "One reference; if false, it is skipped."),
    "finally_": Key("finally", _BOOLEAN, "It runs after all other tasks, also after a cancel."),
    "completed": Key("completed", _BOOLEAN, "It was done before this run."),
    "retries": Key("retries", number(0, whole=True), "Extra attempts."),
    "retry_delay": Key("retryDelay", _DURATION, "The wait before the first retry; it doubles."),
    "retry_max_delay": Key("retryMaxDelay", _DURATION, "The longest wait before a retry."),
    "retry_on_exit": Key("retryOnExit", _EXIT_CODES, "Retry only after these exit codes."),
    "timeout": Key("timeout", read_by(values.positive_duration, _SPAN), "The limit per attempt."),
    "on_lost": Key(
        "onLost",
        read_by(actions.on_lost, cs.literal_schema(actions.ON_LOST)),
        "If its worker dies.",
    ),
    "allow_failure": Key("allowFailure", _BOOLEAN, "Its failure blocks and fails nothing."),
    "skip_on_exit": Key("skipOnExit", _EXIT_CODES, "Exit codes that mean skipped."),
    "env": Key("env", actions.ENVIRONMENT, "Added environment variables."),
    "cwd": Key("cwd", read_by(actions.path), "The directory that it runs in."),
    "cache": Key("cache", read_by(actions.cache, _CACHE), "Reuse an earlier, identical success."),
    "matrix": Key(
        "matrix",
        read_by(actions.matrix, either(cs.dict_schema(), cs.list_schema(cs.dict_schema()))),
        "One task per combination, or per row.",
    ),
    "for_each": Key(
        "forEach",
        read_by(actions.items, either(SCALAR, cs.list_schema())),
        "One task per item of a list, of a dependency's result or of a reference.",
    ),
}
"""By the name of the field in `Task`."""

_AS_GIVEN = read_by(lambda value: value, cs.any_schema())
TOP_KEYS = {
    "name": Key("name", _NAME, "The graph's name. Default: the file's."),
    "params": Key("params", _PARAMS, "Parameters and their defaults; null means required."),
    "caps": Key("caps", mapping_of(COUNT), "Per category, the most tasks in flight."),
    "budgets": Key("budgets", _AMOUNTS, "How much there is of each resource."),
    "rates": Key(
        "rates",
        mapping_of(read_by(values.rate, cs.str_schema(pattern="/"))),
        "Per category, the most starts a period, such as 10/s.",
    ),
    "max_parallel": Key("maxParallel", COUNT, "The most tasks of this run in flight."),
    "sorter": Key("sorter", _NAME, "The registered order of ready tasks."),
    "filters": Key("filters", list_of(_NAME), "Registered filters of ready tasks."),
    "webhook": Key(
        "webhook",
        read_by(actions.url, cs.str_schema(pattern="^https?://")),
        "A URL that is told when the run ends.",
    ),
    "defaults": Key("defaults", _AS_GIVEN, "Task keys for every task that does not give them."),
    "tasks": Key("tasks", _AS_GIVEN, "A list of tasks, or a mapping from id to task."),
}
