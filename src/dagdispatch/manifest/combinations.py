"""Which task keys go together, and so which `defaults` reach a task."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from dagdispatch.manifest.draft import PLAIN_FIELDS, Draft, field_line
from dagdispatch.manifest.fields import TASK
from dagdispatch.manifest.limits import MAX_PROBLEMS
from dagdispatch.model.errors import Problem
from dagdispatch.model.references import OPENING
from dagdispatch.model.states import NOT_YET_EXIT_CODE
from dagdispatch.model.task import ACTIONS, KEYS, Task, spelling
from dagdispatch.phrases import quoted

FOR_WORK = frozenset(name for name, key in KEYS.items() if "run" in key.actions)
"""The keys that mean nothing on a task that does no work."""
_ON_TROUBLE = ("one_failed", "all_failed", "all_skipped")

_DEPEND_ON_VALUES = frozenset(
    {"external", "trigger", "shell", "retry_max_delay", "retry_on_exit", "finally_", "poll"}
)
_PLAIN_CALL = PLAIN_FIELDS | {"call", "args"}
_PLAIN_RUN = PLAIN_FIELDS | {"run"}


def action_of(fields: Mapping[str, Any]) -> str | None:
    for action in ACTIONS:
        if fields.get(action) not in (None, False):
            return action
    return None


def with_defaults(
    fields: dict[str, Any], defaults: Mapping[str, Any], *, milestones: bool
) -> dict[str, Any]:
    """A task's `fields`, with the defaults that suit it.

    `milestones` says that other tasks have actions, so one with none is a milestone.
    """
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
    if _always_go_together(*fields):
        return
    actions = [each for each in ACTIONS if fields.get(each, False) is not False]
    if len(actions) > 1:
        hint = "A task has one action. Split it in two."
        draft.refuse(task, actions[1], "conflict", f"has both {actions[0]} and {actions[1]}", hint)
        return
    action = actions[0] if actions else None
    for field, value in fields.items():
        given = value not in ((), [], {}) or (field == "cache" and task.poll)
        if given and (why := _misfit(field, action, fields)):
            draft.refuse(task, field, "conflict", f"cannot use {spelling(field)}", why)
    if task.retry_max_delay < fields.get("retry_delay", 0) and "retry_max_delay" in fields:
        message = "has a retryDelay above its retryMaxDelay"
        draft.refuse(task, "retry_delay", "conflict", message, "Raise retryMaxDelay.")
    if both := set(task.retry_on_exit) & set(task.skip_on_exit):
        message = f"has {min(both)} in both retryOnExit and skipOnExit"
        draft.refuse(task, "retry_on_exit", "conflict", message, "Keep it in one of them.")
    if task.poll and action != "graph" and not task.external:
        _check_poll(draft, task)
    if (task.external or task.poll) and task.timeout:
        fields["ready_timeout"] = task.timeout
    if task.finally_:
        fields.setdefault("trigger", "all_done")


@lru_cache(256)
def _always_go_together(*keys: str) -> bool:
    """Whether `check_combination` has nothing to say or do, whatever their values."""
    actions = [key for key in keys if key in ACTIONS]
    if len(actions) != 1 or not _DEPEND_ON_VALUES.isdisjoint(keys):
        return False
    return not any(_misfit(key, actions[0], dict.fromkeys(keys)) for key in keys)


def _check_poll(draft: Draft, task: Task) -> None:
    if not task.timeout:
        hint = "Add one, such as timeout: 6h. It covers the whole wait."
        draft.refuse(task, "poll", "conflict", "has poll and no timeout", hint)
    for field in ("skip_on_exit", "retry_on_exit"):
        if NOT_YET_EXIT_CODE in getattr(task, field):
            message = f"has 1 in {spelling(field)}"
            draft.refuse(task, field, "conflict", message, 'With poll, 1 means "not yet".')


def idle_keys(draft: Draft) -> list[Problem]:
    """The faults of milestones that have keys for work. They count unless `--exec` is given."""
    if not any(task.has_action for task in draft.tasks.values()):
        return []
    idle = [
        (task, field)
        for task in draft.tasks.values()
        if not task.has_action
        for field, value in vars(task).items()
        if field in FOR_WORK and value
    ]
    hint = "Give it run or call, remove the key, or pass --exec."
    return [
        Problem(
            "conflict",
            "field",
            f"task {quoted(task.id)} has no action, so its {spelling(field)} has no effect",
            hint,
            draft.report.file,
            field_line(draft.sources.get(task.id), field, TASK),
        )
        for task, field in idle[:MAX_PROBLEMS]
    ]


def _misfit(field: str, action: str | None, fields: Mapping[str, Any]) -> str | None:
    """Why `field` means nothing beside this action, if it does not."""
    actions, needs = KEYS[field].actions, KEYS[field].needs
    if actions and (action or "run") not in actions:  # `--exec` may give a milestone a script.
        if len(actions) == 1:
            return f"That key goes with {actions[0]}."
        if action == "graph":
            return "A graph task does no work itself. Put the key on the child's tasks or defaults."
        return "That key is for a worker, and none runs an external task."
    if needs and needs not in fields:
        return f"That key goes with {spelling(needs)}."
    if field == "trigger" and not fields.get("depends_on"):
        rule = fields["trigger"]
        if rule in _ON_TROUBLE or (fields.get("finally_") and rule not in ("all_done", "always")):
            return "A rule looks only at dependsOn, so with none the task would always run."
    if field == "cache" and fields.get("poll") and fields[field] is not None:
        return "A polled task asks about the world as it is now."
    if field == "outputs" and fields.get("poll") and action == "call":
        return "A call that returns False makes none. Make them in the next task."
    if field == "in_order" and fields[field] and fields.get("finally_"):
        return "A finally task cannot wait for another run."
    if field == "shell" and isinstance(fields.get("run"), list):
        return "An argument list runs without a shell."
    return None


def add_task(draft: Draft, fields: dict[str, Any]) -> None:
    if None in fields.values():
        fields = {field: value for field, value in fields.items() if value is not None}
    task = draft.tasks[fields["id"]] = Task.of(fields)
    if not _is_plain(fields):
        draft.special.append(task)
        check_combination(draft, task)


def _is_plain(fields: dict[str, Any]) -> bool:
    if OPENING in fields.get("category", ""):
        return False
    if "call" not in fields:
        return _PLAIN_RUN.issuperset(fields) and OPENING not in str(fields.get("run"))
    args = fields.get("args", ())
    if type(args) is not tuple:
        args = (str(args),)
    for each in args:
        if type(each) is str and OPENING in each:
            return False
    return _PLAIN_CALL.issuperset(fields)
