"""Which task keys go together, and so which `defaults` reach a task."""

from collections.abc import Mapping
from typing import Any

from dagdispatch.graph.task import Task
from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.keys import TASK_KEYS

ACTIONS = ("run", "call", "graph", "external")
HELD = frozenset({"mutex", "category", "resources", "cache"})
"""What would make a milestone wait, or fail, for nothing."""
_FOR_WORK = HELD | {
    *("queue", "retries", "retry_delay", "retry_max_delay", "retry_on_exit", "timeout"),
    *("on_lost", "skip_on_exit", "env", "cwd"),
}
_NEEDS = {"args": "call", "params": "graph", "shell": "run"}


def action_of(fields: Mapping[str, Any]) -> str | None:
    for action in ACTIONS:
        if fields.get(action) not in (None, False):
            return action
    return None


def with_defaults(
    fields: dict[str, Any], defaults: Mapping[str, Any], *, milestones: bool
) -> dict[str, Any]:
    """`fields` over the defaults that suit them. `milestones`: other tasks have actions."""
    merged = {**defaults, **fields}
    own = action_of(fields)
    action = own or action_of(merged)
    for field in defaults.keys() - fields.keys():
        if (
            (field in ACTIONS and own)
            or _misfit(field, action, merged)
            or (field in HELD and milestones and not action)
            or (field == "trigger" and merged.get("finally_"))
            or (field == "depends_on" and fields["id"] in defaults[field])
        ):
            del merged[field]
    for field in ("env", "attrs"):
        if fields.get(field) and field in defaults:
            merged[field] = defaults[field] | fields[field]
    return merged


def check_combination(draft: Draft, task: Task) -> None:
    fields = vars(task)
    actions = [each for each in ACTIONS if fields.get(each, False) is not False]
    if len(actions) > 1:
        hint = "A task has one action. Split it in two."
        draft.refuse(task, actions[1], "conflict", f"has both {actions[0]} and {actions[1]}", hint)
        return
    action = actions[0] if actions else None
    for field, value in fields.items():
        if value not in ((), [], {}) and (why := _misfit(field, action, fields)):
            draft.refuse(task, field, "conflict", f"cannot use {TASK_KEYS[field].name}", why)
    if task.retry_on_exit and not task.retries:
        draft.report.note("retryOnExit has no effect on a task that has no retries.")
    if task.finally_:
        fields.setdefault("trigger", "all_done")


def _misfit(field: str, action: str | None, fields: Mapping[str, Any]) -> str | None:
    """Why `field` means nothing beside this action, if it does not."""
    if action == "graph" and field in _FOR_WORK:
        return "A graph task does no work itself. Put the key on the child's tasks or defaults."
    if action == "external" and field == "cache":
        return "Only a worker can look a task up in the cache, and none runs an external task."
    if field == "shell" and action is None:
        return None  # `--exec` may give it a script.
    if field in _NEEDS and action != _NEEDS[field]:
        return f"That key goes with {_NEEDS[field]}."
    if field == "shell" and not isinstance(fields["run"], str):
        return "An argument list runs without a shell."
    return None
