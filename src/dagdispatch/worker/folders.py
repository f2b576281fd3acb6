"""The folders that carry a run's files between its tasks."""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from dagdispatch.disk import is_private
from dagdispatch.errors import UsageError
from dagdispatch.model.states import Outcome
from dagdispatch.worker import authors
from dagdispatch.worker.endings import WorkerError

SWEEP_PAUSE = 30.0
_MONTH = 30 * 86400
_LONGEST_PAUSE = 3600.0
_PAUSE_PER_SECOND_SWEPT = 1000


def make_private(folder: str) -> None:
    """Make a temporary folder if it is missing. Refuse one that another user has made."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise UsageError(f"{folder} is not private to this user; remove it, or set TMPDIR")


def usual_root() -> str:
    """Where runs' folders are without `--shared-dir`."""
    return f"{tempfile.gettempdir()}/dagdispatch-runs-{os.getuid()}"


def instance_path(folder: str, instances: Sequence[str]) -> str:
    """The folder of the last of these nested instances of child graphs, given by their ids."""
    for id in instances:
        # No brackets, which a glob would read as a pattern.
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", id).strip("-")[-60:]
        folder += f"/{readable}-{hashlib.sha256(id.encode()).hexdigest()[:12]}".replace("/-", "/")
    return folder


def instance_folder(folder: str, instances: Sequence[str]) -> str:
    folder = instance_path(folder, instances)
    if instances:
        os.makedirs(folder, exist_ok=True)
    return folder


def _copy_whole(source: str, folder: str, amend: Callable[[str], None]) -> None:
    """Copy a folder so that no task sees half of it. Of several slots, the first to finish wins."""
    with tempfile.TemporaryDirectory(prefix=".copy-", dir=os.path.dirname(folder)) as scratch:
        copy = shutil.copytree(source, f"{scratch}/files", symlinks=True)
        amend(copy)
        try:
            os.rename(copy, folder)
        except OSError:
            if not os.path.isdir(folder):
                raise


def _postpone(due: Path, seconds: float) -> None:
    due.unlink(missing_ok=True)  # Only a file's owner may set its time.
    due.touch()
    os.utime(due, (time.time() + seconds,) * 2)


class RunFolders:
    """`<root>/<run id>` for each run of one namespace.

    The root may hold other things, and other namespaces' runs. So each folder that is made here
    gets a mark, and only marked ones are ever removed. The mark holds its jobs' notes.
    """

    def __init__(self, root: str | os.PathLike[str] | None, world: str) -> None:
        self.root = os.path.abspath(root or usual_root())
        self.make_root = partial(
            partial(os.makedirs, exist_ok=True) if root else make_private, self.root
        )
        try:
            self.make_root()
        except OSError as error:
            raise WorkerError(f"cannot make the folder for runs' files: {error}") from None
        digest = hashlib.sha256(world.encode()).hexdigest()[:16]
        self._marks = Path(self.root, ".dagdispatch", digest)

    def identity(self) -> str | None:
        """A random mark kept in the root, which tells whether workers share one."""
        marker = self._marks.with_name("marker")
        with suppress(OSError):
            marker.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                marker.symlink_to(secrets.token_hex(4))
            return os.readlink(marker)
        return None

    def path(self, run: str) -> str:
        return f"{self.root}/{run}"

    def make(self, run: str, resumes: Sequence[str], records: authors.Records) -> str:
        """The run's folder. A new one is a copy of that of the first run in `resumes` that has
        one, less the files of tasks that its `records` do not show as kept."""
        folder = self.path(run)
        if not os.path.isdir(folder):
            self.make_root()
            self._marks.mkdir(parents=True, exist_ok=True)
            (self._marks / run).touch()
            if earlier := next((r for r in resumes if os.path.isdir(self.path(r))), None):

                def amend(copy: str) -> None:
                    holding = authors.drop_stale(copy, self._marks / earlier, records)
                    authors.append(self._marks / run, holding)

                _copy_whole(self.path(earlier), folder, amend)
            os.makedirs(folder, exist_ok=True)
        return folder

    def listing(self, run: str) -> authors.Listing | None:
        return authors.listing(self.path(run))

    def note(self, run: str, before: authors.Listing | None, outcomes: Sequence[Outcome]) -> None:
        """Note what a job has changed since the `listing` from before it."""
        now = None if before is None else self.listing(run)
        if outcomes and (now is None or now != before):
            endings = {each.task: each.ending for each in outcomes}
            with suppress(OSError):
                authors.append(self._marks / run, [authors.note_for(endings, before, now)])

    def sweep(self, was_deleted: Callable[[str], bool | None]) -> None:
        """Remove the folders of runs that have expired or were deleted, if a sweep is due.

        That a server does not know a run proves nothing: it may be empty or behind. Such a folder
        stays for a month after the run was last seen.

        A file's time says when, so all workers on this root, however short-lived, share the work.
        """
        due, began = self._marks.with_suffix(".due"), time.time()
        if not self._marks.is_dir():
            return
        if due.exists() and began < due.stat().st_mtime <= began + _LONGEST_PAUSE:
            return
        _postpone(due, SWEEP_PAUSE)
        kept = 0.0
        for mark in self._marks.glob("*"):
            asked = time.monotonic()
            deleted = was_deleted(mark.name)
            with suppress(OSError):
                unseen = began - mark.stat().st_mtime
                if deleted or (deleted is None and unseen > _MONTH):
                    shutil.rmtree(Path(self.root, mark.name), ignore_errors=True)
                    mark.unlink()
                    continue
                if deleted is False and unseen > _MONTH / 30:
                    _postpone(mark, 0)
            kept += time.monotonic() - asked
        _postpone(due, min(max(SWEEP_PAUSE, kept * _PAUSE_PER_SECOND_SWEPT), _LONGEST_PAUSE))
