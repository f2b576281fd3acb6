"""What a corrected graph keeps of an earlier run.

A success is kept when its definition is unchanged and all that it depends on is kept too, so no
kept result rests on one that will be replaced.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from graphlib import TopologicalSorter
from itertools import count
from typing import Any, Final

from msgspec.json import Encoder

from dagdispatch.client.session import Session
from dagdispatch.errors import DagDispatchError, RefusedError
from dagdispatch.graph.dag import Graph
from dagdispatch.graph.expansion import lookup_for, members
from dagdispatch.graph.task import Task
from dagdispatch.phrases import counted, some
from dagdispatch.readiness.jobs import without
from dagdispatch.readiness.records import Record, members_note
from dagdispatch.readiness.states import FAILED, SKIPPED, SUCCESS
from dagdispatch.store.messages import Row
from dagdispatch.store.runs import Runs
from dagdispatch.store.stored import RunInfo
from dagdispatch.store.submit import Kept

_INCIDENTAL: Final = frozenset(
    {"title", "attrs", "weight", "estimate", "mutex", "category", "resources", "cache"}
    | {"retries", "retry_delay", "retry_max_delay", "retry_on_exit", "timeout", "on_lost"}
    | {"allow_failure", "ready_timeout"}
)
"""Keys that say when and how often a task is tried, but not what a success of it did."""
_OF_ATTEMPTS: Final = (
    "failures",
    "losses",
    "first_started",
    "ran_before",
    "lacked",
    "alone",
    "due",
)
_canonical = Encoder(order="sorted").encode


def resumable(session: Session, prefix: str) -> RunInfo:
    summary = session.runs.summary(session.runs.find(prefix))
    if summary.header.ended is None:
        raise RefusedError(
            f"Run {summary.info.id} has not ended, so it cannot be resumed. Wait for it, or "
            "cancel it first."
        )
    return summary.info


def kept_from(runs: Runs, earlier: RunInfo, graph: Graph, ranks: Sequence[int]) -> dict[str, Kept]:
    if _changed(earlier.params, graph.settings.params):
        return {}  # Every command and callable can read every parameter.
    comparison = _Comparison(runs, earlier.id, graph)
    kept = comparison.keep(graph.tasks.values(), dict(zip(graph.tasks, ranks, strict=True)))
    with_result = [
        task for task, each in kept.items() if (each.record.notes or {}).get("has_result")
    ]
    for task, result in zip(with_result, runs.raw_results(earlier.id, with_result), strict=True):
        kept[task] = kept[task]._replace(result=result)
    return kept


def what_was_kept(runs: Runs, run: str) -> str:
    """One line on what a run took over from the run that it resumes."""
    info = runs.summary(run).info
    if not info.resumes:
        return f"Nothing is resumed: the key already belongs to run {run}."
    earlier = runs.summary(info.resumes[0]).info
    if changed := _changed(earlier.params, info.params):
        return (
            f"Nothing is kept from run {earlier.id}: every task can read the parameters, and "
            f"these differ: {some(changed)}."
        )
    records = (record for page in runs.record_pages(run) for record in page.values())
    kept = sum((record.notes or {}).get("how") == "resumed" for record in records)
    return f"Kept {counted(kept, 'unchanged task')} from run {earlier.id}."


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return sorted(n for n in {*old, *new} if _canonical(old.get(n)) != _canonical(new.get(n)))


def _essence(task: Task) -> bytes:
    keys: dict[str, Any] = {
        key: value
        for key, value in vars(task).items()
        if key not in _INCIDENTAL and value != getattr(Task, key, None)
    }
    return _canonical(keys | {"depends_on": sorted(task.depends_on)})


class _Comparison:
    def __init__(self, runs: Runs, run: str, graph: Graph) -> None:
        self._rows = runs.all_rows(run)
        self._records = runs.all_records(run)
        self._result = partial(runs.reader.result, run)
        self._settings = graph.settings
        self._positions = count(len(graph))

    def keep(self, group: Iterable[Task], ranks: dict[str, int]) -> dict[str, Kept]:
        """What is kept of tasks that are siblings, and of their members at any depth."""
        tasks = {task.id: task for task in group}
        needs = {id: [d for d in t.depends_on if d in tasks] for id, t in tasks.items()}
        ordinary = [id for id, task in tasks.items() if not task.finally_]
        order = list(TopologicalSorter(needs).static_order())
        kept: dict[str, Kept] = {}
        settled: set[str] = set()
        for final in (False, True):
            for id in order:
                task = tasks[id]
                if task.finally_ == final and (task.completed or settled.issuperset(needs[id])):
                    kept |= self._keep_one(task, ranks[id])
                    if id in kept and kept[id].record.ended is not None:
                        settled.add(id)
            if not settled.issuperset(ordinary):
                break
        return kept

    def _keep_one(self, task: Task, rank: int) -> dict[str, Kept]:
        old, record = self._rows.get(task.id), self._records.get(task.id)
        if old is None or record is None or _essence(old.task) != _essence(task):
            return {}
        if "members" in (record.notes or {}):
            return self._keep_expansion(task, record, rank)
        return _ending(task, record)

    def _keep_expansion(self, owner: Task, record: Record, rank: int) -> dict[str, Kept]:
        """Expand it anew, since the correction may be in a child's file, or be a timeout."""
        lookup = lookup_for(owner, self._settings.params, self._result)
        try:
            tasks = members(owner, lookup, self._settings.children)
        except DagDispatchError:
            return {}
        kept = self.keep(tasks, {task.id: rank for task in tasks})
        note = members_note(owner, tasks)
        whole = note == (record.notes or {}).get("members") and all(
            task.id in kept and kept[task.id].record.ended is not None for task in tasks
        )
        ending = _ending(owner, record) if whole else {}
        if not (kept or ending):
            return {}
        for task in tasks:
            row = Row(next(self._positions), rank, vars(task), owner.id)
            kept[task.id] = kept.get(task.id, Kept(Record(), None))._replace(row=row)
        return kept | (ending or {owner.id: Kept(Record(notes={"members": note}), None)})


def _ending(task: Task, record: Record) -> dict[str, Kept]:
    """As with `retry`, a skip or a tolerated failure stays: its consumers have used it."""
    if record.state not in (SUCCESS, SKIPPED) and not (
        record.state == FAILED and task.allow_failure
    ):
        return {}
    notes = without(record.notes or {}, *_OF_ATTEMPTS)
    if record.state == SUCCESS and notes.get("how") != "completed":
        notes["how"] = "resumed"
    return {task.id: Kept(Record(record.state, ended=record.ended or 0.0, notes=notes), None)}
