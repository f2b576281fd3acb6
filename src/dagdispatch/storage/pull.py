"""Writing a shipped run's changed files into a folder of the user's."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from dagdispatch.errors import RefusedError
from dagdispatch.phrases import counted, quoted, some_quoted
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.notes import keep_note, read_note
from dagdispatch.storage.trees import FOLDER, GONE, Entry, Tree, describe, parents, write_files
from dagdispatch.storage.views import Changes, contents

_NOTE: Final = "pulled"
_NOTED_SECONDS: Final = 30 * 86400


@dataclass(frozen=True)
class Pulled:
    written: list[str]
    deleted: list[str]
    conflicts: dict[str, list[str]]
    """Paths that were left out, each with the tasks that wrote different things there."""


def pull(
    storage: Storage,
    snapshot: Tree,
    changes: Changes,
    top: str,
    folder: str,
    *,
    force: bool,
) -> Pulled:
    """Those changes whose paths begin with `top`. If it refuses, it has changed nothing."""
    found = contents(snapshot, changes)

    def inner(path: str) -> str:
        return path.removeprefix(f"{top}/")

    def is_ours(path: str) -> bool:
        return path.startswith(f"{top}/")

    wanted = {path: found.entries[path] for path in changes.versions if path in found.entries}
    wanted |= {above: found.entries[above] for path in [*wanted] for above in parents(path)}
    wanted |= {
        path: Entry(GONE)
        for path, versions in changes.versions.items()
        if all(each.kind == GONE for each in versions.values())
    }
    plan, earlier = _Plan(folder, force=force), read_note(_NOTE, folder, dict[str, Entry]) or {}
    for path in sorted(filter(is_ours, wanted)):
        plan.add(inner(path), wanted[path], snapshot.entries.get(path), earlier.get(inner(path)))
        if wanted[path].kind not in (FOLDER, GONE):
            earlier[inner(path)] = wanted[path]
    written, deleted = plan.carry_out(storage)
    keep_note(_NOTE, folder, earlier, _NOTED_SECONDS)
    # Nobody misses a hidden cache, as .pytest_cache is. Cargo's `target` is another matter.
    missed = {path: by for path, by in found.caches.items() if "/." not in path} | found.conflicts
    conflicts = {inner(path): by for path, by in missed.items() if is_ours(path)}
    return Pulled(written, deleted, conflicts)


class _Plan:
    """It never follows a link, since that may lead out of the folder."""

    def __init__(self, folder: str, *, force: bool) -> None:
        self._folder = folder
        self._force = force
        self._real_folders = {""}
        self._remove: dict[str, Entry] = {}
        self._make: dict[str, Entry] = {}
        self._edited: list[str] = []

    def add(self, path: str, wanted: Entry, *replaceable: Entry | None) -> None:
        """Folders come before what is in them."""
        above = os.path.dirname(path)
        here = describe(self._place(path)) if self._is_real(above) else None
        if wanted.is_like(here) or (wanted.kind == GONE and here is None):
            return
        if here and not (self._force or any(map(here.is_like, replaceable))):
            self._edited.append(path)
        if here:
            self._remove[path] = here
        if wanted.kind != GONE:
            self._make[path] = wanted

    def carry_out(self, storage: Storage) -> tuple[list[str], list[str]]:
        for path, here in self._remove.items():
            if here.kind == FOLDER and path in self._make and self._holds_others(path):
                raise RefusedError(
                    f"The run made {quoted(path)} a file, and here it is a folder with other "
                    "files in it. Nothing was written. Move that folder away."
                )
        if self._edited:
            raise RefusedError(
                f"In {self._folder}, {counted(len(self._edited), 'file')} would be replaced that "
                f"the run was not sent as it is now: {some_quoted(self._edited)}. Nothing "
                "was written. Pull with --force, or --to another folder."
            )
        files = {path: each for path, each in self._make.items() if each.kind != FOLDER}
        os.makedirs(self._folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dagdispatch-", dir=self._folder) as staging:
            staged = {path: f"{staging}/{at}" for at, path in enumerate(files)}
            write_files(storage, ((staged[path], each) for path, each in files.items()))
            deleted = [path for path in reversed(self._remove) if self._delete(path)]
            for path, entry in self._make.items():
                if entry.kind == FOLDER:
                    os.mkdir(self._place(path))
                else:
                    os.rename(staged[path], self._place(path))
        for path, entry in reversed(self._make.items()):
            if entry.kind == FOLDER:
                os.chmod(self._place(path), entry.mode & 0o777)
                os.utime(self._place(path), ns=(entry.time, entry.time))
        return [*files], sorted(path for path in deleted if path not in self._make)

    def _delete(self, path: str) -> bool:
        if self._remove[path].kind != FOLDER:
            os.unlink(self._place(path))
            return True
        with suppress(OSError):  # It stays for the sake of files that the run never saw.
            os.rmdir(self._place(path))
            return True
        return False

    def _holds_others(self, path: str) -> bool:
        return any(
            os.path.relpath(os.path.join(folder, name), self._folder) not in self._remove
            for folder, folders, files in os.walk(self._place(path))
            for name in (*folders, *files)
        )

    def _is_real(self, path: str) -> bool:
        if path not in self._real_folders and self._is_real(os.path.dirname(path)):
            place = self._place(path)
            if os.path.isdir(place) and not os.path.islink(place):
                self._real_folders.add(path)
        return path in self._real_folders

    def _place(self, path: str) -> str:
        return os.path.join(self._folder, path)
