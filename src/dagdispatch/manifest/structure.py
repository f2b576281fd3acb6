"""The rules between tasks: dependencies, cycles, `finally` and the ids of members."""

import re
from collections.abc import Collection

from dagdispatch.manifest.draft import Draft, written_key
from dagdispatch.manifest.fields import TASK
from dagdispatch.manifest.nodes import line_of
from dagdispatch.manifest.problems import did_you_mean
from dagdispatch.model.edges import Edges
from dagdispatch.model.errors import CycleError
from dagdispatch.model.references import OPENING
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted

_SUGGESTION_EFFORT = 200_000
"""How many ids may be compared, in all, to guess what unknown dependencies meant."""
_WITNESSES = 20


def check_structure(draft: Draft) -> None:
    """Afterwards every dependency names a task: unknown ones are reported and dropped."""
    if not _written_in_order(draft.tasks.values()):
        _check_dependencies(draft)
        _check_cycles(draft)
    _check_finally(draft)
    _check_member_ids(draft)


def _written_in_order(tasks: Collection[Task]) -> bool:
    """Whether each task follows all that it needs, which rules out cycles and unknown ids."""
    seen: set[str] = set()
    for task in tasks:
        if not seen.issuperset(task.depends_on):
            return False
        seen.add(task.id)
    return True


def _check_dependencies(draft: Draft) -> None:
    known = set(draft.tasks)
    guesses = _SUGGESTION_EFFORT // len(known)
    for task in draft.tasks.values():
        if known.issuperset(task.depends_on):
            continue
        for id in task.depends_on:
            if id not in known:
                guesses -= 1
                _refuse_dependency(draft, task, str(id), guess=guesses >= 0)
        vars(task)["depends_on"] = [id for id in task.depends_on if id in known]


def _refuse_dependency(draft: Draft, task: Task, id: str, *, guess: bool) -> None:
    parts = re.split(r"[,;\s]+", id)
    hint = None
    if len(parts) > 1 and all(part in draft.tasks for part in parts):
        hint = f"Write several ids as a list: [{', '.join(parts)}]."
    elif OPENING in id:
        hint = "Only a task with a matrix can have a reference there, to its own values."
    elif guess:
        hint = did_you_mean(id, (draft.tasks.keys() | draft.matrices.keys()) - {task.id})
    source = draft.sources.get(task.id)
    key = written_key(source, "depends_on", TASK)
    line = (line_of(source[key], id) if source and key else None) or line_of(source, key)
    message = f"task {quoted(task.id)} depends on {quoted(id)}, which is not defined"
    draft.report.add("unknown_dependency", message, hint or "Define it, or remove it here.", line)


def _check_cycles(draft: Draft) -> None:
    """One problem for each cyclic group. The first also speaks for the whole graph."""
    edges = Edges(draft.tasks)
    cycles = edges.cycles()
    as_written = sorted(cycles, key=lambda group: edges.index[group[0]])
    for number, group in enumerate(as_written[:_WITNESSES]):
        covered = cycles if number == 0 else [group]
        in_cycles = [id for each in covered for id in each]
        error = CycleError(edges.witness(group), edges.blocked_by(in_cycles), covered)
        hint = "Each task depends on the next; remove one of these dependencies."
        if number == 0 and len(error.blocked) > len(group):
            hint += (
                f" Cyclic groups: {len(cycles):,}, with {len(in_cycles):,} tasks;"
                f" blocked downstream: {len(error.blocked) - len(in_cycles):,}."
            )
        line = line_of(draft.sources.get(group[0]))
        draft.report.add("cycle", str(error), hint, line, **vars(error))


def _check_finally(draft: Draft) -> None:
    last = {task.id for task in draft.special if task.finally_}
    for task in draft.tasks.values() if last else ():
        if not task.finally_ and not last.isdisjoint(task.depends_on):
            other = quoted(min(last.intersection(task.depends_on)))
            message = f"depends on {other}, a finally task, which runs after all others"
            hint = "Give this task `finally: true` too, or remove the dependency."
            draft.refuse(task, "depends_on", "finally", message, hint)


def _check_member_ids(draft: Draft) -> None:
    looped = {task.id for task in draft.special if task.for_each is not None}
    parents = {task.id for task in draft.special if task.graph is not None} - looped
    for task in draft.tasks.values() if looped or parents else ():
        for mark in re.finditer(r"/|\[[0-9]+\]", task.id):
            owner = task.id[: mark.start()]
            if owner in (parents if mark[0] == "/" else looped):
                message = f"has an id that {quoted(owner)} may give to one of its own tasks"
                draft.refuse(task, "id", "duplicate_id", message, "Rename one of the two.")
