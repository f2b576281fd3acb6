"""Asking the kernel whether a folder has changed, which is far quicker than a scan."""

import ctypes
import os
import select
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

_EVENT: Final = struct.Struct("iIII")
_CHANGES: Final = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
"""Modified, attributes, closed after writing, moved out and in, created, deleted."""
NAMES: Final = 0x40 | 0x80 | 0x100 | 0x200
_LOCAL: Final = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630)
"""The magic numbers of ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs."""
_FOLDERS_ONLY, _NO_LINKS = 0x1000000, 0x2000000
_LIBRARY: Final = ctypes.CDLL(None)


def sees_all(folder: str) -> bool:
    """Not on a network's file system, which other machines write too."""
    facts = (ctypes.c_ulong * 32)()
    known = sys.platform == "linux" and not _LIBRARY.statfs(os.fsencode(folder), facts)
    return known and facts[0] in _LOCAL


class Watch:
    """Where the kernel cannot tell, or will watch no more, it is never quiet."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            flags = os.O_NONBLOCK | os.O_CLOEXEC
            descriptor = _LIBRARY.inotify_init1(flags) if sys.platform == "linux" else -1
        self.descriptor: int = descriptor
        self.works = descriptor >= 0
        self._poll = select.poll()
        if self.works:
            self._poll.register(descriptor, select.POLLIN)

    def add(self, folder: str, changes: int = _CHANGES) -> int:
        """The number by which `events` tells of that folder."""
        return self.add_file(folder, changes | _FOLDERS_ONLY)

    def add_file(self, file: str, changes: int) -> int:
        number = -1
        if self.works:
            path = os.fsencode(file)
            number = _LIBRARY.inotify_add_watch(self.descriptor, path, changes | _NO_LINKS)
            self.works = number >= 0
        return number

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers if self.descriptor >= 0 else ():
            _LIBRARY.inotify_rm_watch(self.descriptor, number)

    def is_quiet(self) -> bool:
        return self.works and not self._poll.poll(0)

    def take(self) -> bool:
        """Forget what has happened. Tell whether that was more than Python making `__pycache__`."""
        return any(name != "__pycache__" for name in self.names())

    def names(self) -> list[str]:
        """Those that changed since it was last asked. An empty one may stand for any."""
        return [""] * (not self.works) + [name for _, _, name in self.events()]

    def events(self) -> list[tuple[int, int, str]]:
        """Those since it was last asked: the folder's number, what happened, and to which name."""
        found = []
        with suppress(BlockingIOError):
            while self.descriptor >= 0:
                events, at = os.read(self.descriptor, 1 << 16), 0
                while at < len(events):
                    number, what, _, length = _EVENT.unpack_from(events, at)
                    at += _EVENT.size + length
                    name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
                    found.append((number, what, name))
        return found

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor, self.works = -1, False
