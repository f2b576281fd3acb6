"""A cached task's outputs on disk, in a run that is not shipped: finding and restoring them."""

import os
import secrets
import stat
import time
from collections.abc import Mapping
from contextlib import suppress

from dagdispatch.caching.disks import Files, described
from dagdispatch.disk import FileStamp, file_stamp
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.trees import FILE, FOLDER, GONE, LINK, Entry, kind_of, write_files

_RESOLUTION = 1000
"""Nanoseconds between two restored times that differed."""


def present(outputs: Patterns, files: Files) -> dict[str, os.stat_result]:
    """The files, links and folders that the patterns of `outputs` match now."""
    found = {}
    for pattern in outputs.wanted:
        with suppress(FileNotFoundError, NotADirectoryError):
            facts = os.lstat(files.place(pattern.literal))
            if stat.S_ISREG(facts.st_mode):
                found[pattern.literal] = facts
                continue
        for path, _ in outputs.find(pattern, files):
            with suppress(FileNotFoundError):
                found[path] = os.lstat(files.place(path))
    return {path: facts for path, facts in found.items() if kind_of(facts.st_mode) and path != "."}


def stamps(found: Mapping[str, os.stat_result]) -> dict[str, FileStamp]:
    return {path: file_stamp(facts) for path, facts in found.items()}


def on_disk(files: Files, path: str, facts: os.stat_result) -> str | None:
    """As `described` has an entry: a link by itself."""
    if stat.S_ISLNK(facts.st_mode):
        return f"{LINK} {os.readlink(files.place(path))}"
    return files.describe(path)


def descriptions(files: Files, found: Mapping[str, os.stat_result]) -> dict[str, str]:
    return {path: on_disk(files, path, facts) or "" for path, facts in found.items()}


def dated_now(entries: Mapping[str, Entry], after: int = 0) -> dict[str, Entry]:
    """The entries with their times moved to now, and past `after`, in their original order."""
    times = sorted({entry.time for entry in entries.values()})
    first = max(time.time_ns() - _RESOLUTION * len(times), after + 1)
    new = {old: first + _RESOLUTION * at for at, old in enumerate(times)}
    return {path: entry._replace(time=new[entry.time]) for path, entry in entries.items()}


def restore(
    storage: Storage,
    files: Files,
    outputs: Mapping[str, Entry],
    found: Mapping[str, os.stat_result],
    there: Mapping[str, str],
) -> None:
    """Put the outputs on disk and remove the `surplus`. If all is as it should be, touch
    nothing."""
    right = {path for path, entry in outputs.items() if there.get(path) == described(entry)}
    modes = [
        p for p in right if outputs[p].kind == FILE and found[p].st_mode & 0o777 != outputs[p].mode
    ]
    surplus = sorted(found.keys() - outputs.keys(), reverse=True)
    if len(right) == len(outputs) and not (modes or surplus):
        return
    for path in surplus:
        _remove(files.place(path), found[path])
    dated = dated_now(outputs)
    for kind in (FOLDER, LINK, FILE):
        wrong = {p: e for p, e in sorted(dated.items()) if e.kind == kind and p not in right}
        _make(storage, files, wrong, found)
    for path, entry in sorted(dated.items(), reverse=True):
        if entry.kind != GONE:
            if entry.kind != LINK:
                os.chmod(files.place(path), entry.mode)
            os.utime(files.place(path), ns=(entry.time, entry.time), follow_symlinks=False)


def _remove(place: str, facts: os.stat_result) -> None:
    with suppress(FileNotFoundError):
        (os.rmdir if stat.S_ISDIR(facts.st_mode) else os.unlink)(place)


def _make(
    storage: Storage,
    files: Files,
    entries: Mapping[str, Entry],
    found: Mapping[str, os.stat_result],
) -> None:
    """A file is made beside its place and then moved there, so no reader sees half of it."""
    staged = {}
    try:
        for path, entry in entries.items():
            place = files.place(path)
            os.makedirs(folder := os.path.dirname(place), exist_ok=True)
            if path in found and (entry.kind == FOLDER or stat.S_ISDIR(found[path].st_mode)):
                _remove(place, found[path])
            if entry.kind == FOLDER:
                os.makedirs(place, exist_ok=True)
            else:
                staged[path] = f"{folder}/.dagdispatch-{secrets.token_hex(6)}"
        write_files(storage, ((staged[path], entries[path]) for path in staged))
        for path in [*staged]:
            os.rename(staged[path], files.place(path))
            del staged[path]
    finally:
        for place in staged.values():
            with suppress(OSError):
                os.unlink(place)
