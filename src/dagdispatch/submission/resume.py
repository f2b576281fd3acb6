"""What a corrected graph keeps of an earlier run.

A success is kept when its definition is unchanged and all that it depends on is kept too, so no
kept result rests on one that will be replaced.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, Final

from msgspec.json import Encoder

from dagdispatch.errors import DagDispatchError, RefusedError
from dagdispatch.model.expansion import children_of, lookup_for, members
from dagdispatch.model.graph import Graph
from dagdispatch.model.records import Notes, Record, Row, members_note
from dagdispatch.model.results import Load
from dagdispatch.model.states import FAILED, SKIPPED, SUCCESS
from dagdispatch.model.task import Task, keys_with
from dagdispatch.model.views import Layer, add_layer
from dagdispatch.phrases import counted, some
from dagdispatch.queries.results import json_or_null
from dagdispatch.session import Session
from dagdispatch.state.messages import Shipment
from dagdispatch.state.runs import Runs
from dagdispatch.state.stored import RunInfo
from dagdispatch.state.submit import Kept, Resumed
from dagdispatch.storage.trees import read_trees
from dagdispatch.storage.writer import share
from dagdispatch.submission.shipping import UNTIL_STORED
from dagdispatch.submission.stale import edited_since, stale_successes

_INCIDENTAL: Final = keys_with(affects="nothing")
_canonical = Encoder(order="sorted").encode


def resumable(session: Session, prefix: str) -> RunInfo:
    summary = session.runs.summary(session.runs.find(prefix))
    if summary.header.ended is None:
        raise RefusedError(
            f"Run {summary.info.id} has not ended, so it cannot be resumed. Wait for it, or "
            "cancel it first."
        )
    return summary.info


def resume_from(
    session: Session, earlier: RunInfo, graph: Graph, shipment: Shipment, owner: str
) -> Resumed:
    """What a new run keeps of an `earlier` one. The key `owner` comes to own its blobs too."""
    runs, storage = session.runs, session.storage
    if _obstacle(session, earlier, graph.settings.params, shipment):
        return Resumed()
    if not share(storage, session.keys.run(earlier.id).meta, owner, UNTIL_STORED):
        return Resumed()
    header = runs.summary(earlier.id).header
    comparison = _Comparison(runs, earlier.id, graph, partial(json_or_null, storage))
    layers = runs.all_layers(earlier.id)
    comparison.forget(_overwritten(session, earlier.shipment, shipment, comparison.records))
    comparison.forget(
        stale_successes(session, earlier, comparison.rows, comparison.records, shipment)
    )
    kept = comparison.keep(Row(task, at) for at, task in enumerate(graph.tasks.values()))
    with_result = [task for task, each in kept.items() if each.record.notes.has_result]
    for task, result in zip(with_result, runs.raw_results(earlier.id, with_result), strict=True):
        kept[task] = kept[task]._replace(result=result)
    # It was read in several steps, so its successes might otherwise be kept without their results.
    if header.ended is None or [each.header for each in runs.summaries([earlier.id])] != [header]:
        raise RefusedError(
            f"Run {earlier.id} was retried, marked or deleted while it was being read. Nothing was "
            "submitted. Submit again."
        )
    live = {each.record.notes.view for each in kept.values() if each.record.notes.changes}
    drops = tuple(sorted(id for id, layer in layers.items() if layer.changes and id not in live))
    return Resumed(kept, layers, add_layer(Layer("", drops=drops), layers) if drops else "")


def _obstacle(
    session: Session, earlier: RunInfo, params: Mapping[str, Any], shipment: Shipment
) -> str | None:
    """Why nothing at all can be kept."""
    if changed := _changed(earlier.params, params):
        return f"every task can read the parameters, and these differ: {some(changed)}"
    if bool(earlier.shipment.snapshot) != bool(shipment.snapshot):
        return "only one of the two is shipped, so its files are not where the other needs them"
    if session.storage.ledger.was_evicted(earlier.id):
        return "storage was over its budget, and has dropped its files and large results"
    return None


def _overwritten(
    session: Session, old: Shipment, new: Shipment, records: Mapping[str, Record]
) -> list[str]:
    """The tasks that changed a file which has since been edited. Kept, they would undo the edit."""
    if not (old.snapshot and new.snapshot):
        return []
    writers = {id: each.notes.changes for id, each in records.items() if each.notes.changes}
    edited = set(edited_since(session, old.snapshot, new.snapshot, records)[0])
    trees = read_trees(session.storage, [*writers.values()])
    return [id for id, tree in zip(writers, trees, strict=True) if edited & tree.entries.keys()]


def what_was_kept(session: Session, run: str) -> str:
    """One line on what a run took over from the run that it resumes."""
    runs = session.runs
    info = runs.summary(run).info
    if not info.resumes:
        return f"Nothing is resumed: the key already belongs to run {run}."
    earlier = runs.summary(info.resumes[0]).info
    if obstacle := _obstacle(session, earlier, info.params, info.shipment):
        return f"Nothing is kept from run {earlier.id}: {obstacle}."
    records = (record for page in runs.record_pages(run) for record in page.values())
    kept = sum(record.notes.how == "resumed" for record in records)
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
    def __init__(self, runs: Runs, run: str, graph: Graph, load: Load) -> None:
        self._load = load
        self.rows = runs.all_rows(run)
        self.records = runs.all_records(run)
        self._result = partial(runs.reader.result, run)
        self._settings = graph.settings
        self._children = children_of(graph)
        self._positions = len(graph)

    def forget(self, tasks: Iterable[str]) -> None:
        """They are not to be kept."""
        for task in tasks:
            self.records.pop(task, None)

    def keep(self, group: Iterable[Row]) -> dict[str, Kept]:
        """What is kept of tasks that are siblings, and of their members at any depth."""
        rows = {row.task.id: row for row in group}
        needs = {id: row.needs for id, row in rows.items()}
        ordinary = [id for id, row in rows.items() if not row.task.finally_]
        order = list(TopologicalSorter(needs).static_order())
        kept: dict[str, Kept] = {}
        settled: set[str] = set()
        for final in (False, True):
            for id in order:
                task = rows[id].task
                if task.finally_ == final and (task.completed or settled.issuperset(needs[id])):
                    kept |= self._keep_one(rows[id])
                    if id in kept and kept[id].record.ended is not None:
                        settled.add(id)
            if not settled.issuperset(ordinary):
                break
        return kept

    def _keep_one(self, row: Row) -> dict[str, Kept]:
        old, record = self.rows.get(row.task.id), self.records.get(row.task.id)
        if old is None or record is None or _essence(old.task) != _essence(row.task):
            return {}
        # With other mutexes, a task of a shipped run would see other files.
        if record.notes.view and {*old.task.mutex} != {*row.task.mutex}:
            return {}
        if record.notes.members is None:
            return _ending(row.task, record)
        return self._keep_expansion(row, record)

    def _keep_expansion(self, owner: Row, record: Record) -> dict[str, Kept]:
        """Expand it anew, since the correction may be in a child's file, or be a timeout."""
        lookup = lookup_for(owner.task, self._settings.params, self._result, None, self._load)
        try:
            rows = [*members(owner, lookup, self._children, self._positions)[1]]
        except DagDispatchError:
            return {}
        self._positions += len(rows)
        kept, note = self.keep(rows), members_note(owner.task, [row.task.id for row in rows])
        whole = note == record.notes.members and all(
            row.task.id in kept and kept[row.task.id].record.ended is not None for row in rows
        )
        ending = _ending(owner.task, record) if whole else {}
        if not (kept or ending):
            return {}
        for row in rows:
            kept[row.task.id] = kept.get(row.task.id, Kept(Record(), None))._replace(row=row)
        return kept | (ending or {owner.task.id: Kept(Record(notes=Notes(members=note)), None)})


def _ending(task: Task, record: Record) -> dict[str, Kept]:
    """The ending that is kept, if any. As with `retry`, a skip or a tolerated failure stays."""
    state, old = record.state, record.notes
    if state not in (SUCCESS, SKIPPED) and not (state == FAILED and task.allow_failure):
        return {}
    notes = Notes(
        how="resumed" if state == SUCCESS and old.how != "completed" else old.how,
        has_result=old.has_result,
        fingerprint=old.fingerprint,
        sources=old.sources,
        error=old.error,
        exit_code=old.exit_code,
        note=old.note,
        cause=old.cause,
        redo=old.redo,
        members=old.members,
        view=old.view,
        changes=old.changes,
        turn=old.turn,
    )
    return {task.id: Kept(Record(state, ended=record.ended or 0.0, notes=notes), None)}
