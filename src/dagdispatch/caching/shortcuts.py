"""Hits that had nothing to restore, noted on this machine with all that they rested on.

While each of those things is as it was, the task is a hit again, and no key need be worked out.
"""

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec import DecodeError, Struct, json

from dagdispatch.caching.disks import Files
from dagdispatch.caching.entries import Found, records_of
from dagdispatch.caching.keys import MODULE, OUTPUT, VARIABLE, Key, digest
from dagdispatch.disk import FileStamp, file_stamp, machine_folder, settled_by
from dagdispatch.state.cache import CACHE_SECONDS
from dagdispatch.storage.patterns import Patterns

_MOST_PROJECTS: Final = 8
_MOST_TASKS: Final = 500_000


class Shortcut(Struct, array_like=True, gc=False):
    task: str
    premises: str
    """The digest of the task, of its dependencies' fingerprints, and of its run's settings."""
    records: list[str]
    """The names of those that its entry uses. See `records_of`."""
    entry: int
    """That record's checksum."""
    sources: str
    files: dict[str, FileStamp]
    others: dict[str, str | None]
    """The descriptions of paths that are not plain files, or not there."""
    matches: dict[str, str]
    """For each wild pattern, the digest of what it matched."""
    variables: dict[str, str]
    noted: float

    def holds(self, files: Files, variables: Mapping[str, str]) -> bool:
        try:
            for path, stamp in self.files.items():
                if file_stamp(os.lstat(files.place(path))) != stamp:
                    return False
            for pattern, matched in self.matches.items():
                if _matched(files, pattern) != matched:
                    return False
            if any(files.describe(path) != each for path, each in self.others.items()):
                return False
        except OSError:
            return False
        return all(digest(variables.get(name)) == each for name, each in self.variables.items())


def _matched(files: Files, written: str) -> str:
    if written not in files.summaries:
        patterns = Patterns([written])
        files.summaries[written] = digest(files.matching(patterns, patterns.wanted[0]))
    return files.summaries[written]


def shortcut_for(key: Key, found: Found, premises: str, sources: str) -> Shortcut | None:
    """A shortcut for a hit. None unless the task is simple: its outputs are files that it names."""
    files, inputs = key.files, Patterns(key.written_inputs or ())
    made = [each.literal for each in key.outputs.wanted]
    if not found.success or {*made} != found.success.outputs.keys() or key.rewritten:
        return None
    if inputs.unwanted or key.in_place or key.has_references:
        return None
    if not all(path in files.stamps for path in made):
        return None
    described, variables, matches = dict(key.tried), {}, {}
    for name, value in found.checks.items():
        if name.startswith(VARIABLE):
            variables[name.removeprefix(VARIABLE)] = value or ""
        elif name.startswith((MODULE, OUTPUT)):
            described[name.partition(" ")[2]] = value
        else:
            return None
    for pattern in inputs.wanted:
        if pattern.literal in key.inputs and pattern.literal in files.stamps and not pattern.wild:
            described[pattern.literal] = key.inputs[pattern.literal]
        else:
            matches[pattern.written] = _matched(files, pattern.written)
    stamps = {path: files.stamps[path] for path in (*described, *made) if path in files.stamps}
    if not all(settled_by(stamp[0], files.began) for stamp in stamps.values()):
        return None
    others = {path: each for path, each in described.items() if path not in stamps}
    records = records_of(key, found.name)
    rested_on = stamps, others, matches, variables
    return Shortcut(
        key.task.id, premises, records, found.checksum, sources, *rested_on, time.time()
    )


class Shortcuts:
    """This machine's shortcuts. Threads may share it.

    Each project has a file with one a line, in which a later line replaces an earlier one.
    """

    def __init__(self) -> None:
        self._known: dict[str, dict[str, Shortcut]] = {}
        self._lock = threading.Lock()

    def of(self, project: str) -> Mapping[str, Shortcut]:
        """By their tasks' ids."""
        with self._lock:
            if project not in self._known:
                if len(self._known) == _MOST_PROJECTS:
                    self._known.clear()
                self._known[project] = {}
                with suppress(OSError):
                    self._read(project)
            return self._known[project]

    def add(self, project: str, new: Sequence[Shortcut]) -> None:
        with self._lock, suppress(OSError, UnicodeError):
            lines = _lines(new)
            self._known.get(project, {}).update((each.task, each) for each in new)
            with self._place(project).open("ab", buffering=0) as file:
                file.write(lines)

    def _read(self, project: str) -> None:
        place = self._place(project)
        if not place.exists():
            place.parent.mkdir(exist_ok=True)
            for other in place.parent.iterdir():
                if other.stat().st_mtime < time.time() - CACHE_SECONDS:
                    other.unlink()
        try:
            lines = json.Decoder(Shortcut).decode_lines(place.read_bytes())
        except (DecodeError, UnicodeError):
            place.unlink()
            return
        known = self._known[project] = {each.task: each for each in lines[-_MOST_TASKS:]}
        if len(lines) > 2 * len(known) + 1000:
            place.write_bytes(_lines(known.values()))

    def _place(self, project: str) -> Path:
        return machine_folder() / "shortcuts" / project


def _lines(shortcuts: Iterable[Shortcut]) -> bytes:
    return json.Encoder().encode_lines(shortcuts)
