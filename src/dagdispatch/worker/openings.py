"""Which files of a slot's folder an attempt opens, as the kernel tells it."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from posixpath import join
from typing import Final

from dagdispatch.storage.trees import BYTECODE

CAN_TELL: Final = sys.platform == "linux"
_EVENT: Final = struct.Struct("iIII")
_OPENED, _OVERFLOW, _OF_A_FOLDER, _NO_LINKS = 0x20, 0x4000, 0x40000000, 0x3000000
_LIBRARY: Final = ctypes.CDLL(None)


class Openings:
    def __init__(self) -> None:
        self._descriptor = -1
        self._folders: dict[int, str] = {}
        self._sees_all = False

    def begin(self, root: str, folders: Iterable[str]) -> None:
        if self._descriptor < 0:
            self._descriptor = _LIBRARY.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders, self._sees_all = {}, True
        for folder in folders:
            self._sees_all &= self._watch(root, folder)
            if os.path.isdir(join(root, folder, BYTECODE)):
                self._sees_all &= self._watch(root, join(folder, BYTECODE))
        self._events()

    def since(self) -> set[str] | None:
        """None if the kernel has lost count. Python's bytecode stands for its source."""
        opened, events, at = set[str](), self._events(), 0
        while at < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            if mask & _OVERFLOW:
                return None
            if mask & _OPENED and not mask & _OF_A_FOLDER and watch in self._folders:
                name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
                above, last = os.path.split(self._folders[watch])
                source = f"{name.partition('.')[0]}.py"
                opened.add(join(above, source) if last == BYTECODE else join(above, last, name))
        return opened if self._sees_all else None

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1

    def _watch(self, root: str, folder: str) -> bool:
        place = os.fsencode(join(root, folder))
        watch: int = _LIBRARY.inotify_add_watch(self._descriptor, place, _OPENED | _NO_LINKS)
        self._folders[watch] = folder
        return watch >= 0

    def _events(self) -> bytes:
        parts = []
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                parts.append(os.read(self._descriptor, 1 << 16))
        return b"".join(parts)
