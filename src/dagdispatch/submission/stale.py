"""Which successes of a run cannot be kept, since their files have changed."""

import os
from collections.abc import Mapping
from contextlib import suppress

from dagdispatch.caching.digests import Digests
from dagdispatch.caching.disks import Files
from dagdispatch.caching.sources import Sources
from dagdispatch.model.edges import reachable
from dagdispatch.model.expansion import joined
from dagdispatch.model.records import Record, Row
from dagdispatch.model.states import SUCCESS
from dagdispatch.session import Session
from dagdispatch.state.messages import Shipment
from dagdispatch.state.stored import RunInfo
from dagdispatch.storage.trees import GONE, LINK, Entry, read_trees
from dagdispatch.submission.stale_lists import Lists


def stale_successes(
    session: Session,
    run: RunInfo,
    rows: Mapping[str, Row],
    records: Mapping[str, Record],
    resumer: Shipment | None = None,
) -> list[str]:
    """`resumer` is what the run that resumes it has. A `retry` has none."""
    noted = {
        id: Sources.read(record.notes.sources)
        for id, record in records.items()
        if record.state == SUCCESS and record.notes.sources and id in rows
    }
    lists = Lists(session, run, rows, records)
    if old := run.shipment.snapshot:
        edited = edited_since(session, old, (resumer and resumer.snapshot) or old, records)
        return [*lists.resting_on(*edited), *(id for id in noted if noted[id].include(*edited))]
    digests, disks = Digests(), dict[str, Files]()
    stale = [*lists.changed_here()] if session.on_demand or resumer else []
    unseen, altered = list[str](), list[str]()
    for id, sources in noted.items():
        if not (sources.are_here and os.path.isdir(sources.folder)):
            unseen.append(id)
            continue
        files = disks.setdefault(sources.folder, Files(sources.folder, digests))
        with suppress(OSError):
            if sources.have_changed(files) or (session.on_demand and sources.differ_in(os.environ)):
                stale.append(id)
            elif (made := sources.outputs_now(files)) != sources.made:
                (altered if made else unseen).append(id)
    if not (unseen or altered):
        return stale
    # A worker finds these in the cache if all is well. That costs nothing, unless a success that
    # is not cached would have to be redone after them.
    needs = joined(dict(sorted(rows.items(), key=lambda each: each[1].position)))
    done = {id for id, record in records.items() if record.state == SUCCESS and id in rows}
    consumers: dict[str, list[str]] = {id: [] for id in needs}
    for id, own in needs.items():
        for need in own:
            consumers[need].append(id)
    done -= reachable(consumers, stale)  # They are redone anyway.
    acting = (id for id in done if rows[id].task.has_action and not rows[id].task.expands)
    costly = reachable(needs, (id for id in acting if id not in noted))
    needed = reachable(needs, rows.keys() - done)
    stale += (id for id in altered if id in needed or id not in costly)
    return stale + [id for id in unseen if id not in costly]


def edited_since(
    session: Session, old: str, new: str, records: Mapping[str, Record]
) -> tuple[list[str], dict[str, str]]:
    """The paths in which two snapshots differ, but for what `pull` has brought; and all links."""
    if old == new:
        return [], {}
    changes = {record.notes.changes for record in records.values() if record.notes.changes}
    before, now, *trees = read_trees(session.storage, [old, new, *changes])
    gone = Entry(GONE)
    edited = {
        path: entry
        for path in before.entries.keys() | now.entries.keys()
        if not (entry := now.entries.get(path, gone)).is_like(before.entries.get(path, gone))
    }
    for tree in trees:
        for path in edited.keys() & tree.entries.keys():
            if tree.entries[path].is_like(edited[path]):
                del edited[path]
    entries = (pair for tree in (now, before, *trees) for pair in tree.entries.items())
    return [*edited], {path: entry.content for path, entry in entries if entry.kind == LINK}
