"""Replacing each matrix task by its instances."""

import re
from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Any

from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.limits import MAX_DEPENDENCIES
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.expansion import MAX_TASKS
from dagdispatch.model.references import OPENING, Lookup, as_text, expand, references
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted

_LONGEST_LABEL = 120
_INSTANCE = re.compile(r"([^[]+)\[(.+)\]", re.DOTALL)


def expand_matrices(draft: Draft) -> None:
    done = {id for ids in draft.matrices.values() for id in ids}
    pending = [task for task in draft.special if task.matrix and task.id not in done]
    if len(draft.tasks) + sum(_size(task.matrix) - 1 for task in pending) > MAX_TASKS:
        largest = max(pending, key=lambda task: _size(task.matrix), default=None)
        if largest:
            message = f"has a matrix that takes the graph past {MAX_TASKS:,} tasks"
            draft.refuse(largest, "matrix", "limit", message, "Use fewer values.")
            raise draft.report.error()
    instances = {task.id: _instances(draft, task) for task in pending}
    if instances:
        draft.matrices |= {id: [task.id for task in each] for id, each in instances.items()}
        draft.special = [new for old in draft.special for new in instances.get(old.id, [old])]
        tasks = [new for old in draft.tasks.values() for new in instances.get(old.id, [old])]
        draft.tasks = {}
        for task in tasks:
            if draft.tasks.setdefault(task.id, task) is not task:
                hint = "A matrix makes this id. Remove the repeated value, or rename the task."
                draft.refuse(task, "matrix", "duplicate_id", "is defined twice", hint)
    _name_counterparts(draft)
    if draft.matrices:
        _depend_on_instances(draft)


def _size(matrix: Any) -> int:
    return len(matrix) if isinstance(matrix, list) else prod(map(len, matrix.values()))


def _instances(draft: Draft, task: Task) -> list[Task]:
    rows: Any = task.matrix
    if OPENING in str(rows):
        hint = "A matrix is fixed before the run. Use forEach for a list that is not."
        draft.refuse(task, "matrix", "reference", "has a reference in its matrix", hint)
    if not isinstance(rows, list):
        rows = [dict(zip(rows, each, strict=True)) for each in product(*rows.values())]
    instances = []
    source = draft.sources.get(task.id) or {"id": task.id}
    for number, row in enumerate(rows):
        label = ",".join(f"{axis}={as_text(value)}" for axis, value in row.items())
        id = f"{task.id}[{label if len(label) <= _LONGEST_LABEL else f'row={number}'}]"
        instances.append(task.with_keys(id=id, matrix=row))
        draft.sources.setdefault(id, source)
    return instances


class Counterparts:
    """Fills in `lint[p=${{ matrix.p }}]`, which stands for the instances that have that value."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._indexes: dict[tuple[str, tuple[str, ...]], dict[tuple[str, ...], list[str]]] = {}

    def named(self, task: Task, written: str) -> list[str]:
        """With no such instance, the text as it is filled in."""
        id, parts = _filled(task, written), _INSTANCE.fullmatch(written)
        if id in self._draft.tasks or not (parts and parts[1] in self._draft.matrices):
            return [id]
        _, *pairs = re.split(r"(?:^|,)\s*([\w-]+)=", parts[2])
        wanted = {a: _filled(task, v) for a, v in zip(pairs[::2], pairs[1::2], strict=True)}
        return (wanted and self._instances(parts[1], wanted)) or [id]

    def _instances(self, name: str, wanted: Mapping[str, str]) -> list[str]:
        if (key := (name, tuple(wanted))) not in self._indexes:
            index, tasks = self._indexes.setdefault(key, {}), self._draft.tasks
            for id in filter(tasks.__contains__, self._draft.matrices[name]):
                if (row := tasks[id].matrix).keys() >= wanted.keys():
                    index.setdefault(tuple(as_text(row[axis]) for axis in wanted), []).append(id)
        return self._indexes[key].get(tuple(wanted.values()), [])


def _name_counterparts(draft: Draft) -> None:
    named = Counterparts(draft).named
    for task in draft.special if draft.matrices else ():
        if task.matrix and any(OPENING in str(id) for id in task.depends_on):
            try:
                ids = [id for written in task.depends_on for id in named(task, str(written))]
            except ExpansionError as error:
                hint = "Only the task's own matrix values work there."
                draft.refuse(
                    task, "depends_on", "reference", f"has a fault in dependsOn: {error}", hint
                )
                ids = []
            vars(task)["depends_on"] = [*dict.fromkeys(ids)]


def _filled(task: Task, text: str) -> str:
    if others := [each for each in references(text) if each.root != "matrix"]:
        raise ExpansionError(f"{others[0]} is not known when the graph is read")
    return as_text(expand(text, Lookup(matrix=task.matrix)))


def _depend_on_instances(draft: Draft) -> None:
    matrices = draft.matrices
    for id in matrices.keys() & draft.tasks.keys():
        hint = f"A matrix task is called {quoted(id)} already. Rename one."
        draft.refuse(draft.tasks[id], "id", "duplicate_id", "is defined twice", hint)
    widened: dict[tuple[str, ...], list[str]] = {}
    total = 0
    for task in draft.tasks.values():
        needs = tuple(task.depends_on)
        if matrices.keys().isdisjoint(needs):
            continue
        if needs not in widened:
            widened[needs] = list({i: None for id in needs for i in matrices.get(id, (id,))})
        vars(task)["depends_on"] = widened[needs]
        total += len(widened[needs])
        if total > MAX_DEPENDENCIES:
            message = f"takes the graph past {MAX_DEPENDENCIES:,} dependencies"
            hint = "Put a task with no action between the two matrices."
            draft.refuse(task, "depends_on", "limit", message, hint)
            raise draft.report.error()
