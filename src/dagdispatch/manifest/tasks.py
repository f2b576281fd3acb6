"""From tasks as they were written to a draft's tasks: fields, defaults and ids."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dagdispatch.graph.errors import quoted
from dagdispatch.graph.references import OPENING
from dagdispatch.graph.task import Task
from dagdispatch.manifest import values
from dagdispatch.manifest.combinations import HELD, action_of, check_combination, with_defaults
from dagdispatch.manifest.draft import PLAIN_FIELDS, Draft, field_line, written_key
from dagdispatch.manifest.fields import FieldReader
from dagdispatch.manifest.kinds import expected
from dagdispatch.manifest.limits import MAX_TASKS
from dagdispatch.manifest.nodes import Pairs, line_of, lines_of
from dagdispatch.manifest.report import listed
from dagdispatch.manifest.spelling import TASK, TOP

_PLAIN_CALL = PLAIN_FIELDS | {"call", "args"}
_PLAIN_RUN = PLAIN_FIELDS | {"run"}


def read_tasks(draft: Draft) -> None:
    """Fill the draft from the `tasks` and `defaults` of a file."""
    reader = FieldReader(TASK, draft.report)
    read = [(source, reader.read(source)) for source in _sources(draft)]
    named = _with_ids(draft, read)
    milestones = any(action_of(fields) for _, fields in named)
    if milestones:
        _refuse_foreign_actions(draft, named)
    if defaults := _read_defaults(draft):
        named = [(s, with_defaults(f, defaults, milestones=milestones)) for s, f in named]
        if milestones:
            draft.exec_defaults = {key: defaults[key] for key in defaults if key in HELD}
    for source, fields in named:
        if fields["id"] in draft.sources:
            _refuse_repeat(draft, fields["id"], source)
        else:
            draft.sources[fields["id"]] = source
            add_task(draft, fields)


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


def _sources(draft: Draft) -> Iterator[Mapping[str, Any]]:
    """Each task as a mapping that holds its id."""
    given = draft.top.get("tasks") or []
    top_line = field_line(draft.top_source, "tasks", TOP)
    if not isinstance(given, list | dict):
        message = "tasks must be a list, or a mapping from id to task"
        raise draft.report.fatal("invalid_value", message, 'Start each with "- id:".', top_line)
    if len(given) > MAX_TASKS:
        message = f"there are more than {MAX_TASKS:,} tasks"
        raise draft.report.fatal("limit", message, "Split the graph.", top_line)
    for entry, line in zip(given, lines_of(given), strict=True):
        source = given[entry] if isinstance(given, dict) else entry
        if not isinstance(source, Pairs) and not values.is_nothing(source):
            error = expected("a mapping of keys", source, "Write {id: a, run: COMMAND}.")
            draft.report.add("invalid_value", f"a task {error}", error.hint, line)
        elif isinstance(given, dict):
            yield _keyed(draft, entry, source if isinstance(source, Pairs) else None, line or 1)
        elif isinstance(source, Pairs):
            source.lines = source.lines or [(line or 1) - 1]
            yield source


def _keyed(draft: Draft, id: str, body: Pairs | None, line: int) -> Pairs:
    source = Pairs(id=id)
    source.lines = [line - 1]
    for (key, value), at in zip(body.items(), body.lines, strict=True) if body else ():
        if TASK.field(key) != "id":
            source[key] = value
            source.lines.append(at)
        elif value != id:
            message = f"task {quoted(id)} also has the id {quoted(value)}"
            hint = 'In a mapping the key is the id. In a list, start each task with "- ".'
            draft.report.add("conflict", message, hint, at + 1)
    return source


def _with_ids(draft: Draft, read: list[Any]) -> list[tuple[Any, dict[str, Any]]]:
    # An id that was given but refused has been reported already.
    nameless = [s for s, f in read if not f.get("id") and not s.get(written_key(s, "id", TASK))]
    hint = "Give each task an id, which dependsOn and every command use to name it."
    if len(nameless) == len(read) > 1:
        message = f"none of the {len(read):,} tasks has an id (the first has {listed(nameless[0])})"
        draft.report.add("missing_id", message, hint, line_of(nameless[0]))
    else:
        for source in nameless:
            draft.report.add("missing_id", "a task has no id", hint, line_of(source))
    return [pair for pair in read if pair[1].get("id")]


def _refuse_repeat(draft: Draft, id: str, source: Any) -> None:
    first, line = (field_line(each, "id", TASK) for each in (draft.sources[id], source))
    message = f"task {quoted(id)} is defined twice, on lines {first} and {line}"
    draft.report.add("duplicate_id", message, "Rename one of them.", line, first_line=first)


def _refuse_foreign_actions(draft: Draft, named: Iterable[tuple[Any, dict[str, Any]]]) -> None:
    """A task whose action is under another tool's key would succeed without doing anything."""
    defaults = draft.top.get("defaults")
    if isinstance(defaults, dict) and action_of({TASK.field(k) or k: k for k in defaults}):
        return
    for source, fields in named:
        if "attrs" not in fields or any(field in fields for field in ("run", "call", "graph")):
            continue
        keys = [key for key in fields["attrs"] if not key.startswith("x-")]
        if keys and not fields.get("external"):
            message = f"task {quoted(fields['id'])} has no action, but has {listed(keys)}"
            hint = "Give it run or call. If it is a milestone, start its own keys with x-."
            draft.report.add("unknown_key", message, hint, line_of(source, keys[0]))


def _read_defaults(draft: Draft) -> dict[str, Any]:
    given = draft.top.get("defaults") or {}
    if not isinstance(given, dict):
        line = field_line(draft.top_source, "defaults", TOP)
        hint = "Write {retries: 1}."
        draft.report.add("invalid_value", "defaults must be a mapping of task keys", hint, line)
        return {}
    defaults = FieldReader(TASK, draft.report, "defaults").read(given)
    if defaults.pop("id", None):
        line = field_line(given, "id", TASK)
        draft.report.add("conflict", "defaults cannot hold an id", "Give each task its own.", line)
    return {field: value for field, value in defaults.items() if value is not None}
