"""The digests of files on disk, remembered by inode, size and times."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from dagdispatch.disk import FileStamp, file_stamp, machine_folder, remove_tree, settled_by
from dagdispatch.storage.trees import digest

_WORTH_A_NOTE: Final = 256 << 10
"""A smaller file is read sooner than a note of its digest."""
_MOST_REMEMBERED: Final = 500_000
_MOST_NOTES: Final = 100_000


def is_settled(found: os.stat_result) -> bool:
    """Whether a write from now on would change its stamp."""
    return settled_by(found.st_ctime_ns, time.time_ns())


class Digests:
    """Remembers files' digests. Threads may share it.

    Those of large files are also noted on disk, for other processes.
    """

    def __init__(self) -> None:
        self._known: dict[FileStamp, str] = {}
        self._pruned = False

    def of(self, path: str, found: os.stat_result, meanwhile: Callable[[], None]) -> str:
        """The digest of a regular file, whose `os.stat` was just read as `found`."""
        if known := self._known.get(stamp := file_stamp(found)):
            return known
        settled, large = is_settled(found), found.st_size >= _WORTH_A_NOTE
        if not (known := self._noted(stamp) if large else None):
            with open(path, "rb", buffering=0) as file:
                known = digest(file, found.st_size, meanwhile)
                settled = settled and file_stamp(os.fstat(file.fileno())) == stamp
            if settled and large:
                self._note(stamp, known)
        if settled:
            if len(self._known) > _MOST_REMEMBERED:
                self._known = {}
            self._known[stamp] = known
        return known

    def _noted(self, stamp: FileStamp) -> str | None:
        with suppress(OSError):
            noted, _, content = os.readlink(self._place(stamp)).rpartition(" ")
            return content if noted == repr(stamp) else None
        return None

    def _note(self, stamp: FileStamp, content: str) -> None:
        """Note a digest on disk as a link's target, which is written whole or not at all."""
        with suppress(OSError):
            place = self._place(stamp)
            if not self._pruned and place.parent.is_dir():
                self._pruned = True
                if len(os.listdir(place.parent)) > _MOST_NOTES:
                    remove_tree(str(place.parent))
            place.parent.mkdir(exist_ok=True)
            place.unlink(missing_ok=True)
            place.symlink_to(f"{stamp!r} {content}")

    def _place(self, stamp: FileStamp) -> Path:
        return machine_folder() / "digests" / f"{stamp[4]}-{stamp[3]}"
