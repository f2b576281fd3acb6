"""Adds to the commit that ends a run: its history, its tick's outcome and its webhooks."""

from itertools import chain

from dagdispatch.engine.changes import Changes
from dagdispatch.model.records import Record
from dagdispatch.state.codec import DamageError
from dagdispatch.state.commit import Commit
from dagdispatch.state.endings import announcing, remembering
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.notices import ending_notice
from dagdispatch.state.runs import Summary
from dagdispatch.state.stored import RunInfo
from dagdispatch.state.webhooks import queueing, wanted


def note_ending(store: Leadership, commit: Commit, info: RunInfo, changes: Changes) -> None:
    own = changes.runs.get(info.id)
    if not (own and own.header):
        return  # It was loaded only to refuse a command.
    keys, header, (tasks, passed) = commit.keys, own.header, changes.outlines[info.id]
    earlier = [task for task in tasks if task not in own.records]
    try:
        stored = dict(zip(earlier, store.records(info.id, earlier), strict=True))
    except DamageError:
        stored = {}
    records = {task: own.records.get(task) or stored.get(task, Record()) for task in tasks}
    calls = [remembering(keys, info, header, records, passed)]
    calls.append(announcing(keys, info, header.ended or 0))
    if hooks := wanted(info.webhook, header.state):
        late = info.is_late(header, 0)
        summary = Summary(info, header, own.counts, changes.ended[info.id], b"", late=late)
        calls.append(queueing(keys, hooks, ending_notice(keys, summary)))
    for call in chain(*calls):
        commit.write(*call)
