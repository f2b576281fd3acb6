"""The files that a shipped run has changed."""

import os
from collections.abc import Sequence

from dagdispatch.errors import RefusedError, UsageError
from dagdispatch.queries.results import require_bytes
from dagdispatch.queries.tasks import Tasks
from dagdispatch.session import Session
from dagdispatch.storage.pull import Pulled, pull
from dagdispatch.storage.trees import RUN_DIR, WORK
from dagdispatch.storage.views import Changes, Memory


def pull_run(
    session: Session, run: str, tasks: Sequence[str], to: str, *, force: bool, run_dir: bool
) -> Pulled:
    summary, storage, memory = session.runs.summary(run), session.storage, Memory()
    if not (handle := summary.info.shipment.snapshot):
        where = "its workers' folders" if session.server.shared else "its own folder"
        raise RefusedError(f"Run {run} was not shipped, so its files are in {where}.")
    require_bytes(session, run)
    records = session.runs.all_records(run)
    chosen = _with_members(Tasks(session.runs, run), tasks) if tasks else records.keys()
    layers = [
        records[id].notes.view for id in chosen if id in records and records[id].notes.changes
    ]
    changes = Changes(memory)
    changes.move_to(storage, run, "+".join(layers), only={*layers})
    (snapshot,) = memory.trees(storage, [handle])
    try:
        top = RUN_DIR if run_dir else WORK
        return pull(storage, snapshot, changes, top, os.path.abspath(to), force=force)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or to}: {error.strerror}.") from None


def _with_members(tasks: Tasks, names: Sequence[str]) -> list[str]:
    views = [view for name in names for view in tasks.named(name)]
    for view in views:
        views += tasks.some(view.members)
    return [view.id for view in views]
