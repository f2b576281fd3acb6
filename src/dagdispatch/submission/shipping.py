"""What a run brings to its workers: a snapshot of its folder, and its requirements."""

import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from msgspec.structs import replace

from dagdispatch.disk import graph_folder
from dagdispatch.errors import StorageError, UsageError
from dagdispatch.model.graph import Graph, with_childrens_tasks
from dagdispatch.model.views import lists_inputs
from dagdispatch.phrases import amount_of_bytes, counted, quoted, some
from dagdispatch.session import Session
from dagdispatch.state.messages import InPlace, Shipment
from dagdispatch.state.stored import RunInfo
from dagdispatch.storage.selection import Selection, select
from dagdispatch.storage.trees import (
    FOLDER,
    RUN_DIR,
    WORK,
    Entry,
    Tree,
    describe,
    read_trees,
    store_files,
    store_tree,
)
from dagdispatch.storage.writer import Writer
from dagdispatch.submission import sent_before

UNTIL_STORED: Final = 3600.0
"""Seconds for which a snapshot waits for the run that is to own it."""
_INCLUDE: Final = re.compile(r"(?:-r|--requirement)[\s=]*(\S.*)")
_BESIDE_ITS_FILE: Final = re.compile(r"(-c|--constraint|-f|--find-links)[\s=]*([^\s:]+)")
_OF_THE_FOLDER: Final = re.compile(
    r"-e|--editable|(-c|--constraint|-f|--find-links)(?![\s=]*https?:)|\.|[^-][^:;]*/|[^:]*\.whl$"
    r"|[^;]*(\bfile:|@\s*\.)"
)
_MOST_BYTES: Final = 256 << 10

Say = Callable[[str], object]


def folder_of(graph: Graph) -> str:
    path = graph.settings.path
    return graph_folder(path) if path else os.getcwd()


def ship(
    session: Session, graph: Graph, owner: str, say: Say, resumes: RunInfo | None = None
) -> Shipment:
    """Store what a run brings to its workers. The key `owner` comes to own the snapshot.

    A local run works in place, and has none.
    """
    shipment, root = _packages(session, graph), folder_of(graph)
    if not (graph.settings.ship and session.server.shared):
        return shipment
    found = select(root, graph.settings.ship)
    snapshot = _store(session, root, found, owner, resumes)
    for line in _account(found, root):
        say(line)
    builds = shipment.builds and snapshot
    return Shipment(snapshot, _import_path(root, found), shipment.requirements, builds)


def without_sending(session: Session, graph: Graph) -> tuple[Shipment, Tree | None]:
    """What `ship` would give, nearly. The snapshot's files have no place in storage."""
    shipment, root = _packages(session, graph), folder_of(graph)
    if not (graph.settings.ship and session.server.shared):
        return shipment, None
    found = ((path, describe(f"{root}/{path}")) for path in select(root, graph.settings.ship).files)
    entries = {f"{WORK}/{path}": entry for path, entry in found if entry}
    tops = dict.fromkeys((WORK, RUN_DIR), Entry(FOLDER))
    return replace(shipment, snapshot="unsent"), Tree(tops | entries)


def _packages(session: Session, graph: Graph) -> Shipment:
    lines = tuple(_requirements(graph.settings.requirements, folder_of(graph)))
    own = next(filter(_OF_THE_FOLDER.match, lines), None)
    if own and session.server.shared and not graph.settings.ship:
        raise UsageError(f"The requirement {quoted(own)} names a file, so it needs `ship`.")
    return Shipment(
        requirements=lines,
        builds=own and secrets.token_hex(8),
        in_place=None if session.server.shared else _in_place(graph),
    )


def _in_place(graph: Graph) -> InPlace | None:
    sent = graph.settings.ship
    cached = (task for task in with_childrens_tasks(graph) if task.cache is not None)
    if sent and not all(map(lists_inputs, cached)):
        return folder_of(graph), sent if isinstance(sent, bool) else (*sent,)
    return None


def for_another_run(shipment: Shipment) -> Shipment:
    """A schedule's shipment for its next run. Local requirements are built from the folder anew."""
    local = shipment.builds and not shipment.snapshot
    return replace(shipment, builds=secrets.token_hex(8)) if local else shipment


def _store(
    session: Session, root: str, found: Selection, owner: str, resumes: RunInfo | None
) -> str:
    files = {f"{WORK}/{path}": facts for path, facts in found.files.items()}
    try:
        with Writer(session.storage) as writer:
            entries = sent_before.unchanged(writer, root, files)
            new = {path: facts for path, facts in files.items() if path not in entries}
            entries |= store_files(writer, new, lambda path: root + path.removeprefix(WORK))
            entries = dict(sorted(entries.items()))
            sent_before.note(root, files, entries, found.began)
            now = time.time_ns()
            latest = max((each.time for each in entries.values() if each.time <= now), default=0)
            tops = dict.fromkeys((WORK, RUN_DIR), Entry(FOLDER, 0o755, latest))
            tree = Tree(tops | entries, latest)
            snapshot = store_tree(writer, _after(session, resumes, tree) if resumes else tree)
            writer.keep(owner, UNTIL_STORED)
    except OSError as error:
        raise UsageError(f"Cannot send {error.filename}: {error.strerror}.") from None
    except StorageError as error:
        raise StorageError(
            f"Nothing was submitted, since {root} ({amount_of_bytes(found.size)}) could not be "
            f"sent. {error} The largest files: {found.largest()}."
        ) from None
    return snapshot


def _after(session: Session, earlier: RunInfo, new: Tree) -> Tree:
    """The snapshot of a resumed run, with edited files dated after all that the `earlier` built.

    Otherwise `make` would miss an edit that was made while that run went on.
    """
    if not earlier.shipment.snapshot or session.storage.ledger.was_evicted(earlier.id):
        return new
    changes = (each.notes.changes for each in session.runs.all_records(earlier.id).values())
    old, *built = read_trees(session.storage, [earlier.shipment.snapshot, *filter(None, changes)])
    entries, latest = dict(new.entries), max(each.time for each in (old, *built))
    for path, entry in new.entries.items():
        floor = old.entries[path].time if entry.is_like(old.entries.get(path)) else latest + 1
        if entry.kind != FOLDER and entry.time < floor:
            entries[path] = entry._replace(time=floor)
    return Tree(entries, max(new.time, latest + 1))


def _account(found: Selection, root: str) -> Iterator[str]:
    yield f"Sent {counted(found.count, 'file')} ({amount_of_bytes(found.size)}) from {root}."
    if found.secrets:
        yield f"Left out, as secrets: {some(found.secrets)}. To send one, name it under ship."
    if found.ignored:
        yield f"Left out, as git ignores them: {some(found.ignored, most=5)}."
    if found.outward_links:
        yield f"Sent as links, without what they lead to: {some(found.outward_links)}."


def _import_path(root: str, found: Selection) -> tuple[str, ...]:
    """As for a local run, a script's calls are found beside it, and `src` where it is installed."""
    paths = (os.path.relpath(os.path.realpath(each), os.path.realpath(root)) for each in sys.path)
    return tuple(dict.fromkeys(path for path in paths if path in found.files))


def _requirements(
    given: str | Sequence[str], root: str, folder: str = "", depth: int = 0
) -> Iterator[str]:
    """Their lines, with those of the files that they include. Paths come to start at `root`."""
    lines = given
    if isinstance(given, str):
        path = os.path.join(root, folder, given)
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(_MOST_BYTES + 1)
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", "it is not UTF-8")
            raise UsageError(
                f"The requirements file {path} cannot be read: {why}. Packages are written as a "
                "list: requirements: [NAME]."
            ) from None
        if len(text) > _MOST_BYTES or depth > 10:
            raise UsageError(f"The requirements file {path} is over 256 KiB, or includes itself.")
        lines = text.replace("\\\n", " ").splitlines()
        folder = os.path.dirname(os.path.join(folder, given))
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", each).strip() for each in lines)):
        if included := _INCLUDE.fullmatch(line):
            yield from _requirements(included[1], root, folder, depth + 1)
        elif beside := _BESIDE_ITS_FILE.fullmatch(line):
            yield f"{beside[1]} {os.path.normpath(os.path.join(folder, beside[2]))}"
        else:
            yield " ".join(line.split())
