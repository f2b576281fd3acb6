"""The files that a shipped run has changed."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dagdispatch.errors import NotFoundError, RefusedError, UsageError
from dagdispatch.phrases import quoted
from dagdispatch.queries.results import require_bytes
from dagdispatch.queries.tasks import Tasks
from dagdispatch.session import Session
from dagdispatch.storage.pull import Pulled, pull
from dagdispatch.storage.trees import FILE, FOLDER, LINK, RUN_DIR, WORK, Entry, read_file
from dagdispatch.storage.views import Changes, Memory, shown


class ChangedFile(NamedTuple):
    path: str
    """As a tree has it."""
    name: str
    """As its task knew it."""
    size: int | None
    """None for a link, and for what was deleted."""
    target: str | None
    """Where a link leads."""


class TaskFiles:
    """What the latest attempt of a shipped run's task changed."""

    def __init__(self, session: Session, memory: Memory, run: str, changes: str | None) -> None:
        self._storage = session.storage
        self._entries: dict[str, Entry] = {}
        if changes:
            require_bytes(session, run)
            self._entries = memory.trees(self._storage, [changes])[0].entries

    def listed(self) -> list[ChangedFile]:
        return [
            ChangedFile(
                path,
                shown(path),
                each.size if each.kind == FILE else None,
                each.content if each.kind == LINK else None,
            )
            for path, each in sorted(self._entries.items())
            if each.kind != FOLDER
        ]

    def read(self, path: str) -> tuple[int, Iterator[bytes]]:
        """A file's size, and its bytes a part at a time."""
        entry = self._entries.get(path)
        if entry is None or entry.kind != FILE:
            raise NotFoundError(f"That task wrote no file {quoted(shown(path))}.")
        if "+" in entry.blobs:
            return entry.size, self._storage.stream(entry.blobs)
        return entry.size, iter([read_file(self._storage, entry)])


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
    view = "+".join(filter(None, (*layers, summary.header.dropped)))
    changes.move_to(storage, run, view, only={*layers} if tasks else None)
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
