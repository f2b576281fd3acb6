"""From a graph file to a draft: its tasks, their defaults and their ids."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from dagdispatch.manifest import values
from dagdispatch.manifest.combinations import (
    FOR_WORK,
    action_of,
    add_task,
    with_defaults,
)
from dagdispatch.manifest.document import parse
from dagdispatch.manifest.draft import Draft, field_line, written_key
from dagdispatch.manifest.fields import TASK, TOP, FieldReader, only_describes
from dagdispatch.manifest.limits import MAX_FILE_BYTES
from dagdispatch.manifest.nodes import Pairs, line_of, lines_of
from dagdispatch.manifest.problems import ProblemReport
from dagdispatch.manifest.values import expected
from dagdispatch.model.expansion import MAX_TASKS
from dagdispatch.phrases import quoted, some_quoted

_SHAPE = "A graph file has `tasks:`, and under it one `- id: NAME` for each task."


def read_tasks(draft: Draft) -> None:
    """Fill the draft from the `tasks` and `defaults` of a file."""
    reader = FieldReader(TASK, draft.report)
    named = _with_ids(draft, [(source, reader.read(source)) for source in _sources(draft)])
    milestones = any(action_of(fields) for _, fields in named)
    if defaults := _read_defaults(draft):
        named = [(s, with_defaults(f, defaults, milestones=milestones)) for s, f in named]
        if milestones:
            draft.exec_defaults = {key: defaults[key] for key in defaults if key in FOR_WORK}
    if milestones or action_of(defaults):
        _refuse_foreign_keys(draft, named)
    for source, fields in named:
        if fields["id"] in draft.sources:
            _refuse_repeat(draft, fields["id"], source)
        else:
            draft.sources[fields["id"]] = source
            add_task(draft, fields)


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
        message = (
            f"none of the {len(read):,} tasks has an id (the first has {some_quoted(nameless[0])})"
        )
        draft.report.add("missing_id", message, hint, line_of(nameless[0]))
    else:
        for source in nameless:
            draft.report.add("missing_id", "a task has no id", hint, line_of(source))
    return [pair for pair in read if pair[1].get("id")]


def _refuse_repeat(draft: Draft, id: str, source: Any) -> None:
    first, line = (field_line(each, "id", TASK) for each in (draft.sources[id], source))
    message = f"task {quoted(id)} is defined twice, on lines {first} and {line}"
    draft.report.add("duplicate_id", message, "Rename one of them.", line, first_line=first)


def _refuse_foreign_keys(draft: Draft, named: Iterable[tuple[Any, dict[str, Any]]]) -> None:
    """Where tasks have actions, another tool's key would be expected to act, and would not.

    An external task may have any attribute, for whoever claims it.
    """
    hint = "If it is only for people or plugins, start it with x-."
    report, defaults, executes = draft.report, draft.top.get("defaults"), False
    for source, fields in named:
        action = action_of(fields)
        executes = executes or action not in (None, "external")
        if "attrs" not in fields or action == "external":
            continue
        subject = f"task {quoted(fields['id'])}"
        own = [key for key in fields["attrs"] if key in source and not key.startswith("x-")]
        if own and not action:
            message = f"{subject} has no action, but has {some_quoted(own)}"
            advice = "Give it run or call. If it is a milestone, start its own keys with x-."
            report.add("unknown_key", message, advice, line_of(source, own[0]))
        for key in fields["attrs"] if action else ():
            if not only_describes(key):
                where, place = (subject, source) if key in source else ("defaults", defaults)
                message = f"{where}: {quoted(key)} is not a key, and would have no effect"
                report.add("unknown_key", message, hint, line_of(place, key))
    for key in draft.top.get("attrs", ()) if executes else ():
        line = line_of(draft.top_source, key)
        if not (only_describes(key) or key.startswith(".") or line in report.anchor_lines):
            message = f"{quoted(key)} is not a key, and would have no effect"
            report.add("unknown_key", message, hint, line)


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


def read_file(draft: Draft, path: str) -> None:
    report = draft.report
    top = parse(_read_bytes(path, report), report)
    if top is None:
        return
    if isinstance(top, list):
        draft.top = {"tasks": top}
    elif isinstance(top, dict):
        faults = len(report.problems)
        draft.top_source = top
        draft.top = FieldReader(TOP, report, "").read(top)
        if "tasks" not in draft.top and "attrs" in draft.top and faults == len(report.problems):
            message = f"the file has no tasks, but has {some_quoted(draft.top['attrs'])}"
            report.add("unknown_key", message, _SHAPE, line_of(top))
    else:
        raise report.fatal("syntax", "the file holds only text", _SHAPE, 1)
    read_tasks(draft)


def _read_bytes(path: str, report: ProblemReport) -> bytes:
    chunks, size = [], 0
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            stated = 0 if path == "-" else os.fstat(file.fileno()).st_size
            while max(size, stated) <= MAX_FILE_BYTES and (chunk := file.read(2**20)):
                chunks.append(chunk)
                size += len(chunk)
    except (OSError, ValueError) as error:
        message = f"the file cannot be read: {getattr(error, 'strerror', None) or error}"
        raise report.fatal("unreadable", message, "Check the path.") from None
    if max(size, stated) > MAX_FILE_BYTES:
        message = f"the file is larger than {MAX_FILE_BYTES >> 20} MiB"
        raise report.fatal("limit", message, "Use matrix or forEach for tasks that repeat.")
    return b"".join(chunks)
