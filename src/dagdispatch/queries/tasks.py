"""Reads the tasks of one run, with the root failures behind those that are blocked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from heapq import nsmallest
from itertools import islice
from typing import Any, Final

from dagdispatch.collector import collector_paused
from dagdispatch.errors import NotFoundError, RefusedError
from dagdispatch.model.labels import param_text
from dagdispatch.model.records import NO_NOTES, Record
from dagdispatch.model.results import loaded
from dagdispatch.model.states import BLOCKED, FAILED, SKIPPED, SUCCESS
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted, some_quoted
from dagdispatch.queries.results import preview
from dagdispatch.queries.views import TaskView
from dagdispatch.state.codec import decode_row
from dagdispatch.state.runs import Runs

MOST_CAUSES: Final = 100
"""A task names at most this many root failures: the lexically first."""
SEARCHED: Final = 10_000
"""A question about one task reads about this many others at most."""
_LEVELS: Final = 200
_SUGGESTED_PAGES: Final = 3


def item_of(task: Task) -> str | None:
    """What a member of a `forEach` works on, as text."""
    return param_text(task.scope["item"]) if "item" in task.scope else None


def sources(view: TaskView) -> Sequence[str]:
    """The tasks whose failures can have ended this one."""
    if view.state == BLOCKED:
        return view.task.depends_on
    return view.members if view.state == FAILED else ()


def passes_failure(view: TaskView) -> bool:
    return view.state == BLOCKED or (view.state == FAILED and not view.task.allow_failure)


def root_failures(views: Mapping[str, TaskView]) -> dict[str, tuple[str, ...]]:
    """The causes of each task that has any. Where `views` lacks some of a task's sources, the
    one cause that its record keeps stands in for them."""
    found: dict[str, tuple[str, ...]] = {}
    stack = [view for view in views.values() if view.notes.cause]
    opened = set()
    alike: dict[tuple[str | None, ...], tuple[str, ...]] = {}  # Thousands have the same sources.
    while stack:
        view = stack[-1]
        if view.id in found:
            stack.pop()
            continue
        names = sources(view)
        if (kind := (view.notes.cause, *names)) in alike:
            found[stack.pop().id] = alike[kind]
            continue
        known = [views[name] for name in names if name in views]
        failing = list(filter(passes_failure, known))
        if view.id not in opened:
            opened.add(view.id)
            stack += (source for source in failing if source.notes.cause)
            continue
        roots = {root for source in failing for root in found.get(source.id, (source.id,))}
        if len(known) < len(names) or not roots:
            roots.add(view.notes.cause or "")
        alike[kind] = tuple(nsmallest(MOST_CAUSES, roots))
    return found


class Tasks:
    """Remembers what it has read, so make a new one for each question."""

    def __init__(self, runs: Runs, run: str) -> None:
        self._runs = runs
        self._run = run
        self._read: dict[str, TaskView] = {}

    def some(self, ids: Sequence[str]) -> list[TaskView]:
        """Those of `ids` that exist, without results or causes."""
        if unread := [task for task in ids if task not in self._read]:
            rows = self._runs.rows(self._run, unread)
            records = self._runs.reader.records(self._run, list(rows))
            for (task, row), record in zip(rows.items(), records, strict=True):
                self._read[task] = TaskView(row.task, record, group=row.group)
        return [self._read[task] for task in ids if task in self._read]

    def records(self, ids: Sequence[str]) -> list[Record]:
        if all(task in self._read for task in ids):
            return [self._read[task].record for task in ids]
        return self._runs.reader.records(self._run, ids)

    def one(self, task: str) -> TaskView:
        if found := self.some([task]):
            return found[0]
        raise self._unknown(task)

    def named(self, task: str) -> list[TaskView]:
        """A task, or the instances of a matrix."""
        found = self.some([task]) or self.some(self._instances(task))
        return found or [self.one(task)]

    @collector_paused()
    def all(self) -> dict[str, TaskView]:
        """Every task with its causes, in the file's order."""
        rows = sorted(self._runs.all_rows(self._run).values(), key=lambda row: row.position)
        records, pending = self._runs.all_records(self._run), Record()
        views = self._read = {
            row.task.id: TaskView(row.task, records.get(row.task.id, pending), group=row.group)
            for row in rows
        }
        for task, causes in root_failures(views).items():
            views[task] = replace(views[task], causes=causes)
        return views

    def with_results(self, views: dict[str, TaskView]) -> dict[str, TaskView]:
        records = {task: view.record for task, view in views.items() if view.notes is not NO_NOTES}
        results = self._runs.reader.results(self._run, records)
        return views | {
            task: replace(views[task], result=loaded(each, preview))
            for task, each in results.items()
        }

    def causes(self, view: TaskView) -> tuple[str, ...]:
        """The root failures behind one task, as far as a bounded search upstream finds them."""
        if view.causes or not view.notes.cause:
            return view.causes
        seen, level = {view.id: view}, [view]
        for _ in range(_LEVELS):
            names = dict.fromkeys(n for each in level for n in sources(each) if n not in seen)
            found = self.some(list(islice(names, max(0, SEARCHED - len(seen)))))
            seen.update((each.id, each) for each in found)
            level = list(filter(passes_failure, found))
        return root_failures(seen)[view.id]

    def result(self, task: str) -> Any:
        """It may have yet to be `loaded`."""
        for view in self.named(task):
            skipped_instance = view.id != task and view.state == SKIPPED
            if view.state != SUCCESS and not skipped_instance:
                error = f" ({view.error})" if view.error else ""
                raise RefusedError(
                    f"Task {quoted(view.id)} has no result: its state is {view.state}{error}."
                )
        return self._runs.reader.result(self._run, task)

    def _instances(self, task: str) -> list[str]:
        return self._runs.reader.matrices(self._run).get(task, [])

    def _unknown(self, task: str) -> NotFoundError:
        from dagdispatch.manifest.problems import did_you_mean  # Its package loads pydantic.

        self._runs.summary(self._run)  # The run itself may have expired.
        if instances := self._instances(task):
            return NotFoundError(
                f"{quoted(task)} is a matrix. Name one of its tasks: {some_quoted(instances)}."
            )
        pages = islice(self._runs.row_pages(self._run), _SUGGESTED_PAGES)
        ids = [decode_row(row).task.id for page in pages for row in page]
        hint = did_you_mean(task, ids) or "`dagdispatch status --tasks` lists them."
        return NotFoundError(f"Run {self._run} has no task {quoted(task)}. {hint}")
