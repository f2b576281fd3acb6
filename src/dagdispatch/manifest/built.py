"""From a graph built in code to a draft, under the rules for files."""

from functools import lru_cache
from typing import Any

from dagdispatch.manifest import actions
from dagdispatch.manifest.combinations import add_task
from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.fields import TASK, TOP, FieldReader, near_miss
from dagdispatch.manifest.kinds import KINDS, TASK_KEYS
from dagdispatch.manifest.values import BadValueError, Convert
from dagdispatch.model.expansion import MAX_TASKS
from dagdispatch.model.graph import Graph, Settings
from dagdispatch.model.task import KEYS, Task
from dagdispatch.phrases import quoted

# `Graph` has made `depends_on` a sequence without repeats, and each must equal a checked id.
_CONVERTERS: dict[str, Convert] = {name: KINDS[key.kind].read for name, key in KEYS.items()}
_CONVERTERS["depends_on"] = tuple
del _CONVERTERS["scope"]


def read_built(draft: Draft, graph: Graph) -> None:
    settings = graph.settings
    if len(graph) > MAX_TASKS:
        message = f"there are more than {MAX_TASKS:,} tasks"
        raise draft.report.fatal("limit", message, "Split the graph.")
    given = vars(settings) | vars(settings.limits)
    draft.top = FieldReader(TOP, draft.report, "").read({k: given.get(k) for k in TOP.keys})
    if not settings.named and (settings.path or settings.name == Settings.name):
        del draft.top["name"]
    draft.top["attrs"] = dict(settings.attrs)
    draft.matrices = {id: list(ids) for id, ids in settings.matrices.items()}
    draft.exec_defaults = dict(settings.exec_defaults)
    instances = {id for ids in draft.matrices.values() for id in ids}
    for_instances = _CONVERTERS | {"matrix": actions.named_values}
    for id, task in graph.tasks.items():
        converters = for_instances if id in instances else _CONVERTERS
        fields = {}
        try:
            for field, value in vars(task).items():
                fields[field] = converters[field](value)
        except (BadValueError, KeyError):
            fields = _read_carefully(draft, task, converters)
        if "attrs" in fields:
            _refuse_misspelt(draft, task)
        add_task(draft, fields)


def _read_carefully(draft: Draft, task: Task, converters: dict[str, Any]) -> dict[str, Any]:
    """The fields of a task that has an empty value or a fault."""
    fields = {"id": task.id}
    for field, value in vars(task).items():
        if field not in converters:
            message = f"has the unknown field {quoted(field)}"
            draft.refuse(task, field, "unknown_key", message, "Put it in attrs.")
        elif field == "id" or not (value is None or (isinstance(value, str) and not value)):
            try:
                fields[field] = converters[field](value)
            except BadValueError as error:
                message = f"task {quoted(task.id)}: {field} {error}"
                draft.report.add("invalid_value", message, error.hint)
    return fields


def _refuse_misspelt(draft: Draft, task: Task) -> None:
    """Attributes are opaque, but one that was meant as a key would be lost without a word."""
    for key in task.attrs:
        lost_action = not task.has_action and TASK.field(key) == "run"
        if meant := "run" if lost_action else _meant(key):
            hint = f"Did you mean {meant}=? If not, give the attribute another name."
            draft.refuse(task, "attrs", "unknown_key", f"has the keyword {quoted(key)}", hint)


@lru_cache(maxsize=1024)
def _meant(keyword: str) -> str | None:
    return "depends_on" if TASK.field(keyword) == "depends_on" else near_miss(keyword, TASK_KEYS)
