"""Which of the things that an attempt did to its folder are kept, and the tree that says so."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dagdispatch.disk import CLOCK_TICK
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.secret_files import is_secret
from dagdispatch.storage.trees import (
    FILE,
    FOLDER,
    GONE,
    LINK,
    RUN_DIR,
    WORK,
    Entry,
    Tree,
    kind_of,
    parents,
    store_files,
)
from dagdispatch.storage.views import Changes, Contents, through_links
from dagdispatch.storage.writer import Writer


class Kept(NamedTuple):
    written: dict[str, os.stat_result]
    deleted: set[str]
    secrets: list[str]
    """Files that were not kept, since they seem to hold secrets."""


def select(
    changed: Mapping[str, os.stat_result],
    gone: Mapping[str, Entry],
    view: Contents,
    outputs: Patterns | None,
    run_dir: str,
    place: Callable[[str], str],
) -> Kept:
    """Choose what to keep of an attempt's changes, by its `outputs`.

    The worker makes `run_dir` for any command, so that empty folder alone is no change.
    """
    matched = None
    if outputs:
        links = {p: entry.content for p, entry in view.entries.items() if entry.kind == LINK}
        links |= {p: os.readlink(place(p)) for p in changed if kind_of(changed[p].st_mode) == LINK}
        matched = through_links(outputs, [*changed, *gone], links)

    def is_wanted(path: str) -> bool:
        if path.startswith(f"{RUN_DIR}/"):
            return path in gone or not f"{run_dir}/".startswith(f"{path}/")
        return path.startswith(f"{WORK}/") and (matched is None or path in matched)

    def is_hidden(path: str) -> bool:
        named = outputs and outputs.names_outright(path)
        return kind_of(changed[path].st_mode) == FILE and not named and is_secret(path, place(path))

    wanted = [path for path, found in changed.items() if kind_of(found.st_mode) and is_wanted(path)]
    secrets = [*filter(is_hidden, wanted)]
    paths = {*wanted}.difference(secrets)
    paths |= {folder for path in paths for folder in parents(path) if folder in changed}
    deleted = {*filter(is_wanted, gone)}
    # With a folder goes all that is in it, also what the attempt was not given or does not keep.
    emptied = deleted | {path for path in paths if kind_of(changed[path].st_mode) != FOLDER}
    if left_out := view.caches.keys():
        emptied |= {above for path in paths for above in parents(path) if above in left_out}
    for path in (*gone, *view.unseen) if emptied else ():
        if path not in paths and not emptied.isdisjoint(parents(path)):
            deleted.add(path)
    return Kept({path: changed[path] for path in paths}, deleted, secrets)


def store(
    writer: Writer,
    kept: Kept,
    place: Callable[[str], str],
    paths: Sequence[str],
    view: Contents,
) -> dict[str, Entry]:
    """Store the kept files and give their entries.

    A file that is just as the view has it, as after a new hard link to it, keeps its old entry.
    """
    entries = store_files(writer, kept.written, place, paths)
    for path, entry in entries.items():
        if (old := view.entries.get(path)) and old[:5] == entry[:5]:
            entries[path] = old
    return entries


def as_tree(
    entries: Mapping[str, Entry], kept: Kept, view: Contents, seen: Changes, began: int
) -> Tree:
    """The attempt's changes as a tree.

    What was written since `began` is dated after the view, whatever this host's clock says.
    """
    now, floor = time.time_ns(), view.time
    new = {path: entry for path, entry in entries.items() if entry is not view.entries.get(path)}
    new |= dict.fromkeys(kept.deleted, Entry(GONE, 0, now))
    fresh = {p for p, entry in new.items() if began - CLOCK_TICK <= entry.time <= now + CLOCK_TICK}
    shift = max(0, floor + 1 - min((new[path].time for path in fresh), default=floor + 1))
    dated = {
        path: entry._replace(
            time=entry.time + shift * (path in fresh), replaces=view.replaced(path, entry, seen)
        )
        for path, entry in sorted(new.items())
    }
    return Tree(dated, max((dated[path].time for path in fresh), default=0))
