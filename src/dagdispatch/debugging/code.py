"""Today's code: which folder has it, and which of a shipped run's files it replaces."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Final

from dagdispatch.disk import graph_folder
from dagdispatch.errors import UsageError
from dagdispatch.phrases import some_quoted
from dagdispatch.storage.selection import select
from dagdispatch.storage.trees import FILE, FOLDER, WORK, Entry, describe, parents

_SOURCE: Final = re.compile(
    r"\.(py[ix]?|ipynb|sh|bash|zsh|awk|r|rmd|jl|[cm]?[jt]sx?|rb|p[lm]|php|lua|sql|[ch](pp|xx|h)?|cc|cu"
    r"|f90|go|rs|java|kt|scala|cs|swift|mk|cmake)$|/(GNU)?makefile$|/CMakeLists\.txt$",
    re.IGNORECASE,
)


def _is_code(path: str, entry: Entry) -> bool:
    """Whether a file is source code or a program.

    Some file systems call every file executable, so that counts only where it has no suffix.
    """
    is_program = entry.mode & stat.S_IXUSR and not os.path.splitext(path)[1]
    return entry.kind == FILE and bool(is_program or _SOURCE.search(path))


def find_project(graph_file: str | None, snapshot: Mapping[str, Entry] | None) -> str | None:
    """The current folder, or else the one that the run came from, if it is the run's project."""
    here, recorded = os.getcwd(), graph_folder(graph_file or "")
    if snapshot is None:
        return recorded if os.path.isdir(recorded) else here
    code = [path for path, entry in snapshot.items() if _is_code(path, entry)]
    for folder in filter(None, (here, recorded)):
        has_graph = not graph_file or os.path.isfile(f"{folder}/{os.path.basename(graph_file)}")
        found = sum(os.path.isfile(folder + path.removeprefix(WORK)) for path in code)
        if has_graph and (folder == recorded or (found and 2 * found >= len(code))):
            return folder
    return None


def bring_up_to_date(
    project: str,
    root: str,
    has: Mapping[str, Entry],
    shipped: Mapping[str, Entry],
    written: Callable[[], Collection[str]],
) -> Iterator[str]:
    """Copy the code that has changed into `root`, which `has` a task's files. Say what differs.

    What the run's tasks have `written` is no source, though it may have been pulled since.
    """
    taken, kept = list[str](), list[str]()
    for path, entry in has.items():
        was_sent = entry.kind == FILE and entry.is_like(shipped.get(path))
        if was_sent and not entry.is_like(today := _today(project, path, entry)):
            is_source = _is_code(path, entry) and today and today.kind == FILE
            (taken if is_source else kept).append(path)
    new = [
        path
        for path in _sources(project)
        if path not in has
        and path not in shipped
        and all(has[above].kind == FOLDER for above in parents(path) if above in has)
    ]
    taken += sorted({*new} - {*written()}) if new else ()
    for path in taken:
        os.makedirs(os.path.dirname(f"{root}/{path}"), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(f"{root}/{path}")
        shutil.copy(project + path.removeprefix(WORK), f"{root}/{path}")
    yield f"Today's code, from {project}: {_listed(taken) or 'none of it has changed'}."
    if kept:
        yield f"As the run had them, though they differ there: {_listed(kept)}."


def _today(project: str, path: str, shipped: Entry) -> Entry | None:
    place = project + path.removeprefix(WORK)
    with suppress(OSError):
        found = os.lstat(place)
        unchanged = (found.st_size, found.st_mtime_ns) == (shipped.size, shipped.time)
        return shipped if unchanged and not _is_code(path, shipped) else describe(place)
    return None


def _sources(project: str) -> list[str]:
    """The source files that `ship: true` would send from this folder."""
    with suppress(UsageError):  # The folder is too large, so the run had patterns of its own.
        files = select(project, True).files.items()
        paths = (f"{WORK}/{path}" for path, found in files if stat.S_ISREG(found.st_mode))
        return [*filter(_SOURCE.search, paths)]
    return []


def _listed(paths: list[str]) -> str:
    return some_quoted(path.removeprefix(f"{WORK}/") for path in paths)
