"""A slot's folder for shipped runs: making it hold a view, and finding what an attempt changed."""

import os
import secrets
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Final

from dagdispatch.disk import FileStamp, file_stamp, remove_tree
from dagdispatch.errors import StorageError
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.trees import (
    BYTECODE,
    FILE,
    FOLDER,
    RUN_DIR,
    WORK,
    Entry,
    kind_of,
    parent,
    write_files,
)
from dagdispatch.watch import Watch
from dagdispatch.worker.openings import Openings

DAEMONS: Final = "daemons"
"""A file at its top, with the process ids of those that an attempt left running."""
_UNKNOWN_FILE: Final = Entry("?")
_UNKNOWN_FOLDER: Final = Entry(FOLDER, -1)
_TO_LIST: Final = stat.S_IRUSR | stat.S_IXUSR
_LONGEST_TICK: Final = 2.0


def _stamp(found: os.stat_result) -> FileStamp:
    """Its mode and, unless it is a folder, its stamp. A folder changes with what is in it."""
    if stat.S_ISDIR(found.st_mode):
        return (found.st_mode,)
    return found.st_mode, *file_stamp(found)


class Workspace:
    def __init__(self, parent: str) -> None:
        self.root = f"{parent}/{secrets.token_hex(4)}"
        os.mkdir(self.root, 0o700)
        self.watch = Watch()
        self.watch.add(self.root)
        self.openings = Openings()
        self.revision = 0
        self.run = ""
        """The id of the last run that it was used for."""
        self.has: dict[str, Entry] = {}
        """What is on disk, as of the last scan."""
        self._stamps: dict[str, FileStamp] = {}
        self._identity: list[int] = []
        self._redate: set[str] = set()
        """Folders whose times or modes may be off."""

    def place(self, path: str) -> str:
        return f"{self.root}/{path}"

    def is_intact(self) -> bool:
        """Whether its top folders are still the same. Processes hold them open, so they must be."""
        try:
            return not self._identity or self._identity == self._inodes()
        except OSError:
            return False

    def paths_and_links(self) -> tuple[list[str], dict[str, str]]:
        """All that is on disk now, and the targets of the links among it."""
        places = [f"{at}/{name}" for at, *names in os.walk(self.root) for name in chain(*names)]
        inner = {place: os.path.relpath(place, self.root) for place in places}
        return [*inner.values()], {inner[p]: os.readlink(p) for p in places if os.path.islink(p)}

    def daemons(self) -> list[int]:
        with suppress(OSError, ValueError), open(self.place(DAEMONS), "rb") as file:
            return [*map(int, file.read().split())]
        return []

    def stop_watching(self) -> None:
        self.watch.close()
        self.openings.close()

    def remove(self) -> None:
        self.stop_watching()
        with suppress(OSError):
            remove_tree(self.root)

    def scan(self) -> tuple[dict[str, os.stat_result], dict[str, Entry]]:
        """What is new or touched, and what is gone, since it was last made to hold something."""
        self.watch.take()
        changed, seen, stamps = dict[str, os.stat_result](), set[str](), self._stamps
        folders = [""]
        for folder in folders:
            prefix = f"{folder}/" if folder else ""
            with os.scandir(self.place(folder)) as listed:
                for each in listed:
                    if each.name == BYTECODE:
                        continue
                    path, found = prefix + each.name, each.stat(follow_symlinks=False)
                    seen.add(path)
                    if stamps.get(path) != _stamp(found):
                        changed[path] = found
                    if stat.S_ISDIR(found.st_mode):
                        if ~found.st_mode & _TO_LIST:
                            os.chmod(each.path, found.st_mode | _TO_LIST)
                            self._redate.add(path)
                        folders.append(path)
                        self.watch.add(each.path)
                        if path in self.has and found.st_mtime_ns != self.has[path].time:
                            self._redate.add(path)
        gone = {path: self.has.pop(path) for path in self.has.keys() - seen}
        for path in gone:
            stamps.pop(path, None)
        for path, found in changed.items():
            self.has[path] = _UNKNOWN_FOLDER if kind_of(found.st_mode) == FOLDER else _UNKNOWN_FILE
            stamps[path] = _stamp(found)
        self._forget_bytecode([*changed, *gone])
        self.revision += bool(changed or gone)
        self._await_tick(found.st_ctime_ns for found in changed.values())
        return changed, gone

    def hold(self, storage: Storage, wanted: Mapping[str, Entry]) -> None:
        """Make the folder hold `wanted`, changing only what differs. After an error, `remove`
        it."""
        if not self.watch.is_quiet():
            self.scan()
        has = self.has
        differing = sorted(path for path, entry in wanted.items() if has.get(path) != entry)
        surplus, made = [*has.keys() - wanted.keys()], []
        for path in differing:
            if not self._fits(path, wanted[path]):
                made.append(path)
                surplus += [path] * (path in has)
        folders = {parent(path) for path in (*surplus, *made)} | self._redate
        for path in sorted(folders):
            if path in has and has[path].kind == FOLDER and ~self._stamps[path][0] & stat.S_IRWXU:
                os.chmod(self.place(path), stat.S_IRWXU)
        for path in sorted(surplus, reverse=True):
            remove_tree(self.place(path))
            del has[path], self._stamps[path]
        self._forget_bytecode([*surplus, *made])
        self._make(storage, {path: wanted[path] for path in made}, wanted)
        self._finish(sorted({*differing, *folders} & wanted.keys(), reverse=True), {*made}, wanted)
        self.revision += bool(surplus or differing)
        self._identity = self._inodes()
        self.watch.take()

    def forget_all_bytecode(self) -> None:
        """Delete all bytecode, which holds the path at which it was compiled."""
        folders = (path for path, entry in self.has.items() if entry.kind == FOLDER)
        self._forget_bytecode(f"{folder}/.py" for folder in folders)

    def forget_stray_bytecode(self) -> None:
        """Delete the bytecode in folders with no source, which another run's task may have left."""
        with_source = {parent(path) for path in self.has if path.endswith(".py")}
        folders = [p for p, e in self.has.items() if e.kind == FOLDER and p not in with_source]
        stray = [
            folder for folder in folders if os.path.lexists(self.place(f"{folder}/{BYTECODE}"))
        ]
        self._forget_bytecode(f"{folder}/.py" for folder in stray)

    def _fits(self, path: str, wanted: Entry) -> bool:
        """Whether what is there needs only its mode and time set."""
        has = self.has.get(path)
        if has is None or (has.kind, has.content) != (wanted.kind, wanted.content):
            return False
        return has.kind == FOLDER or (has.kind == FILE and os.lstat(self.place(path)).st_nlink == 1)

    def _make(self, storage: Storage, new: dict[str, Entry], wanted: Mapping[str, Entry]) -> None:
        for path, entry in new.items():
            if "/" in path and wanted.get(parent(path), _UNKNOWN_FILE).kind != FOLDER:
                raise StorageError(f"A tree in storage has {path!r}, but no folder for it.")
            if entry.kind == FOLDER:
                os.mkdir(self.place(path), 0o700)
                self.watch.add(self.place(path))
        write_files(storage, ((self.place(p), e) for p, e in new.items() if e.kind != FOLDER))

    def _finish(self, paths: list[str], made: set[str], wanted: Mapping[str, Entry]) -> None:
        """Set modes and times, the deepest first."""
        latest = 0
        for path in paths:
            entry, place = wanted[path], self.place(path)
            if entry.kind == FOLDER or path not in made:
                os.chmod(place, entry.mode & 0o777)
                os.utime(place, ns=(entry.time, entry.time))
            found = os.lstat(place)
            self.has[path], self._stamps[path] = entry, _stamp(found)
            latest = latest if entry.kind == FOLDER else max(latest, found.st_ctime_ns)
        self._redate.clear()
        self._await_tick([latest])

    def _await_tick(self, times: Iterable[int]) -> None:
        """Wait until the file system's clock has passed `times`.

        A write within the same tick would leave a file's stamp as it is.
        """
        latest, give_up = max(times, default=0), time.monotonic() + _LONGEST_TICK
        above = os.path.dirname(self.root)
        while latest and time.monotonic() < give_up:
            os.utime(above)
            if os.stat(above).st_ctime_ns > latest:
                return
            time.sleep(0.0005)

    def _forget_bytecode(self, paths: Iterable[str]) -> None:
        """Delete the bytecode beside these sources.

        Python would trust it after an edit that kept a source's size and its second.
        """
        for folder in {parent(path) for path in paths if path.endswith(".py")}:
            if folder in self.has and self.has[folder].kind == FOLDER:
                with suppress(OSError):
                    remove_tree(self.place(f"{folder}/{BYTECODE}"))

    def _inodes(self) -> list[int]:
        found = (os.lstat(self.place(top)) for top in (WORK, RUN_DIR))
        return [each.st_ino * stat.S_ISDIR(each.st_mode) for each in found]
