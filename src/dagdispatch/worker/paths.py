"""The path at which an attempt sees its slot's folder. Environments and build trees hold it.

With mount namespaces every slot has the same one. Without, each has a number of its own, and a
slot whose files mention another number takes that path over for the attempt.
"""

import errno
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from posixpath import join, normpath
from typing import Final

from dagdispatch.disk import remove_tree, try_lock
from dagdispatch.errors import UsageError
from dagdispatch.model.task import Task
from dagdispatch.phrases import some_quoted
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.trees import FILE, SLOT_PATH, SLOTS_FOLDER, WORK, Entry
from dagdispatch.storage.views import shown
from dagdispatch.worker import mounts
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.folders import make_private

USUAL: Final = f"/tmp/{SLOTS_FOLDER}/0"
"""The path that stored results hold. A slot with another swaps the two, going in and out."""
_QUIET_TRIES: Final = 200
_DATABASE: Final = b"SQLite format 3"


def _is_usable(base: str) -> bool:
    with suppress(OSError, UsageError):
        make_private(base)
        return True
    return False


def _free_base(temporary: str) -> str:
    """A folder to hold the numbered paths.

    The usual one may be another user's, or be in use by the task that runs this worker.
    """
    names = (SLOTS_FOLDER, *(f"{SLOTS_FOLDER}-{os.getuid()}-{number}" for number in range(10)))
    for base in (f"{temporary}/{name}" for name in names):
        if not os.path.ismount(base) and _is_usable(base):
            return base
    raise OSError(errno.EACCES, f"no folder can be made in {temporary}")


def _check(path: str) -> None:
    if not (SLOT_PATH.fullmatch(path) and _is_usable(os.path.dirname(path))):
        raise TaskError(
            f"its files were made at {path}, which this worker cannot use. Give all workers the "
            "same TMPDIR and user"
        )


def check_agreement(entries: Mapping[str, Entry], place: Callable[[str], str]) -> None:
    """Refuse SQLite databases that name their folder by different paths.

    In one such as coverage.py's a path is a key, so one file would count as several.
    """
    databases = dict[str, str]()
    for path, entry in entries.items():
        if entry.mentions and entry.kind == FILE:
            with suppress(OSError), open(place(path), "rb") as file:
                if file.read(len(_DATABASE)) == _DATABASE:
                    databases |= dict.fromkeys(entry.mentions, path)
    if len(databases) > 1:
        names = some_quoted(map(shown, dict.fromkeys(databases.values())), most=3)
        raise TaskError(
            f"it was not started, since the databases {names} name their folder by different "
            "paths: some workers have no mount namespaces. Have them store relative paths (for "
            "coverage.py, relative_files = true), or give their writers one path with an earlier "
            "task that runs `pwd > .folder`"
        )


def path_for_mounts(scratch: str) -> str | None:
    """The path at which every slot mounts its folder.

    None if this machine allows no mount namespaces, or its operator wants none.
    """
    if sys.platform != "linux" or os.environ.get("DAGDISPATCH_MOUNTS", "") in ("0", "no", "false"):
        return None
    with suppress(OSError):
        path = f"{_free_base('/tmp')}/0"
        probe = [sys.executable, "-I", "-S", mounts.__file__, scratch, path]
        return None if subprocess.run(probe, capture_output=True).returncode else path
    return None


class Paths:
    """The paths that one slot holds for its attempt."""

    def __init__(self, index: int, mounted: str | None) -> None:
        self.mounted = mounted
        self.held: tuple[str, ...] = ()
        self._number = index + 1
        self._undo = ExitStack()

    def take(
        self,
        folder: str,
        mentioned: Collection[str],
        meanwhile: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """Hold the paths that the files mention, or else any one. `meanwhile` may raise."""
        paths = sorted(mentioned)
        for path in paths:
            _check(path)
        if self.mounted:
            self.held = tuple(paths or [self.mounted])
            return
        try:
            for path in paths:
                tries = count()
                while not self._lock(path):
                    if next(tries) == _QUIET_TRIES:
                        say(f"waiting for the attempt that runs at {path}, which its files name")
                    meanwhile()
                    time.sleep(0.005)
            self.held = self._occupy(folder, paths or [self._lock_any()])
        except BaseException:
            self.give_back()
            raise

    def give_back(self) -> None:
        self.held = ()
        self._undo.close()

    def _lock_any(self) -> str:
        base = _free_base(os.path.realpath(tempfile.gettempdir()))
        self._number = next(n for n in count(self._number) if self._lock(f"{base}/{n}"))
        return f"{base}/{self._number}"

    def _lock(self, path: str) -> bool:
        descriptor = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        if not try_lock(descriptor):
            os.close(descriptor)
            return False
        self._undo.callback(os.close, descriptor)
        if os.path.lexists(path):  # A worker that was killed has left it.
            remove_tree(path)
        return True

    def _occupy(self, folder: str, paths: list[str]) -> tuple[str, ...]:
        """The folder moves to the first path on its file system. The others are links to it."""
        device = os.stat(folder).st_dev
        near = (path for path in paths if os.stat(os.path.dirname(path)).st_dev == device)
        home = next(near, None) or self._lock_any()
        os.rename(folder, home)
        self._undo.callback(_quietly, os.rename, home, folder)
        others = [path for path in paths if path != home]
        for path in others:
            os.symlink(home, path)
            self._undo.callback(_quietly, os.unlink, path)
        return home, *others


def _quietly(call: Callable[..., None], *paths: str) -> None:
    """Ignore a failure: a task may have removed the paths. The slot then makes its folder anew."""
    with suppress(OSError):
        call(*paths)


def folder_in_view(task: Task) -> str:
    """The path of the task's `cwd`, as a tree has it."""
    return normpath(join(WORK, task.cwd or "."))


def patterns_in_view(written: Sequence[str], cwd: str) -> Patterns:
    """A pattern that was made from a result may hold the folder's absolute path."""
    to_root = os.path.relpath(".", cwd)
    return Patterns([each.replace(f"{USUAL}/", f"{to_root}/") for each in written], cwd)
