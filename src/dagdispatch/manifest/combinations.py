"""Which task keys go together, and so which `defaults` reach a task."""

from collections.abc import Mapping
from typing import Any

from dagdispatch.graph.errors import Problem, quoted
from dagdispatch.graph.task import Task
from dagdispatch.manifest.draft import Draft, field_line
from dagdispatch.manifest.keys import TASK_KEYS
from dagdispatch.manifest.limits import MAX_PROBLEMS
from dagdispatch.manifest.spelling import TASK

ACTIONS = ("run", "call", "graph", "external")
_RETRYING = ("retry_delay", "retry_max_delay", "retry_on_exit")
_ON_A_WORKER = frozenset({"queue", "env", "cwd", "cache", "retry_on_exit", "skip_on_exit"})
FOR_WORK = _ON_A_WORKER | {
    "mutex",
    "category",
    "resources",
    "retries",
    "timeout",
    "on_lost",
    *_RETRYING,
}
"""What means nothing on a task that does no work."""
_NEEDS = {"args": "call", "params": "graph", "shell": "run"}
_ON_TROUBLE = ("one_failed", "all_failed", "all_skipped")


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
            or (field in FOR_WORK and milestones and not action)
            or (field == "timeout" and own == "external")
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
    if task.retry_max_delay < fields.get("retry_delay", 0) and "retry_max_delay" in fields:
        message = "has a retryDelay above its retryMaxDelay"
        draft.refuse(task, "retry_delay", "conflict", message, "Raise retryMaxDelay.")
    if both := set(task.retry_on_exit) & set(task.skip_on_exit):
        message = f"has {min(both)} in both retryOnExit and skipOnExit"
        draft.refuse(task, "retry_on_exit", "conflict", message, "Keep it in one of them.")
    if task.external and task.timeout:
        fields["ready_timeout"] = task.timeout
    if task.finally_:
        fields.setdefault("trigger", "all_done")


def idle_keys(draft: Draft) -> list[Problem]:
    """The faults of milestones that have keys for work. They count unless `--exec` is given."""
    if not any(task.has_action for task in draft.tasks.values()):
        return []
    idle = [
        (task, field)
        for task in draft.tasks.values()
        if not task.has_action
        for field, value in vars(task).items()
        if (field in FOR_WORK or field == "shell") and value
    ]
    hint = "Give it run or call, remove the key, or pass --exec."
    return [
        Problem(
            "conflict",
            "field",
            f"task {quoted(task.id)} has no action, so its {TASK_KEYS[field].name} has no effect",
            hint,
            draft.report.file,
            field_line(draft.sources.get(task.id), field, TASK),
        )
        for task, field in idle[:MAX_PROBLEMS]
    ]


def _misfit(field: str, action: str | None, fields: Mapping[str, Any]) -> str | None:
    """Why `field` means nothing beside this action, if it does not."""
    if action == "graph" and field in FOR_WORK:
        return "A graph task does no work itself. Put the key on the child's tasks or defaults."
    if action == "external" and field in _ON_A_WORKER:
        return "That key is for a worker, and none runs an external task."
    if field in _RETRYING and "retries" not in fields:
        return "That key goes with retries."
    if field == "trigger" and not fields.get("depends_on"):
        rule = fields["trigger"]
        if rule in _ON_TROUBLE or (fields.get("finally_") and rule not in ("all_done", "always")):
            return "A rule looks only at dependsOn, so with none the task would always run."
    if field == "shell" and action is None:
        return None  # `--exec` may give it a script.
    if field in _NEEDS and action != _NEEDS[field]:
        return f"That key goes with {_NEEDS[field]}."
    if field == "shell" and not isinstance(fields["run"], str):
        return "An argument list runs without a shell."
    return None
