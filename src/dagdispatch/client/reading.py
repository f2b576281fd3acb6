"""Reads the tasks of one run: a few by id, or all of them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Final

from dagdispatch.client.causes import passes_failure, root_failures, sources
from dagdispatch.client.views import TaskView
from dagdispatch.collector import collector_paused
from dagdispatch.errors import NotFoundError, RefusedError
from dagdispatch.graph.errors import quoted
from dagdispatch.phrases import some
from dagdispatch.readiness.records import Record
from dagdispatch.readiness.states import SKIPPED, SUCCESS
from dagdispatch.store.messages import decode_row
from dagdispatch.store.runs import Runs

SEARCHED: Final = 10_000
"""A question about one task reads about this many others at most."""
_LEVELS: Final = 200
_SUGGESTED_PAGES: Final = 3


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
            row.keys["id"]: TaskView(
                row.task, records.get(row.keys["id"], pending), group=row.group
            )
            for row in rows
        }
        for task, causes in root_failures(views).items():
            views[task] = replace(views[task], causes=causes)
        return views

    def with_results(self, views: dict[str, TaskView]) -> dict[str, TaskView]:
        records = {task: view.record for task, view in views.items() if view.record.notes}
        results = self._runs.reader.results(self._run, records)
        return views | {task: replace(views[task], result=each) for task, each in results.items()}

    def causes(self, view: TaskView) -> tuple[str, ...]:
        """The root failures behind one task, as far as a bounded search upstream finds them."""
        if view.causes or "cause" not in view.notes:
            return view.causes
        seen, level = {view.id: view}, [view]
        for _ in range(_LEVELS):
            names = dict.fromkeys(n for each in level for n in sources(each) if n not in seen)
            found = self.some(list(islice(names, max(0, SEARCHED - len(seen)))))
            seen.update((each.id, each) for each in found)
            level = list(filter(passes_failure, found))
        return root_failures(seen)[view.id]

    def result(self, task: str) -> Any:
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
        from dagdispatch.manifest.report import did_you_mean  # Its package loads pydantic.

        self._runs.summary(self._run)  # The run itself may have expired.
        if instances := self._instances(task):
            return NotFoundError(
                f"{quoted(task)} is a matrix. Name one of its tasks: "
                f"{some([quoted(each) for each in instances])}."
            )
        pages = islice(self._runs.row_pages(self._run), _SUGGESTED_PAGES)
        ids = [decode_row(row).keys["id"] for page in pages for row in page]
        hint = did_you_mean(task, ids) or "`dagdispatch status --tasks` lists them."
        return NotFoundError(f"Run {self._run} has no task {quoted(task)}. {hint}")
