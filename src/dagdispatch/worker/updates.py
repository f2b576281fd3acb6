"""Which outputs an attempt builds on, as on a database, where another would write them afresh."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Final, NamedTuple
from zlib import crc32

from dagdispatch.caching.disks import Files
from dagdispatch.disk import file_stamp
from dagdispatch.watch import Watch

_READ, _WRITTEN, _DELETED, _OVERFLOW, _ONCE = 0x1, 0x2, 0x400, 0x4000, 0x80000000
_TAIL: Final = 4096


class _Was(NamedTuple):
    description: str
    facts: os.stat_result
    tail: int | None
    watched: int


class Updates:
    """One slot's, in runs that are not shipped.

    The kernel tells what first happens to each file. It is updated if it is read before it is
    written, or if it only grows. Where the kernel does not tell, it is if it keeps its inode.
    """

    def __init__(self) -> None:
        self._watch: Watch | None = None
        self._was: dict[str, _Was] = {}

    def begin(self, files: Files, present: Mapping[str, os.stat_result]) -> None:
        if self._was and self._watch:
            self._watch.remove(was.watched for was in self._was.values())
        self._was = {}
        plain = {p: f for p, f in present.items() if stat.S_ISREG(f.st_mode) and f.st_size}
        if not plain:
            return
        if not (self._watch and self._watch.works):
            self.close()
            self._watch = Watch()
        self._watch.events()
        # All are read before any is watched, since two may be links to one file.
        read = {p: (files.describe(p) or "", f, _tail(files, p, f)) for p, f in plain.items()}
        for path, found in read.items():
            number = self._watch.add_file(files.place(path), _READ | _WRITTEN | _DELETED | _ONCE)
            self._was[path] = _Was(*found, number)

    def end(self, files: Files) -> dict[str, str]:
        """The descriptions that the updated ones had. Ask before reading any output."""
        first = dict[int, int]()
        for number, what, _ in self._watch.events() if self._was and self._watch else ():
            first.setdefault(number, what)
        return {path: self._was[path].description for path in self._updated(files, first)}

    def _updated(self, files: Files, first: Mapping[int, int]) -> Iterator[str]:
        for path, was in self._was.items():
            with suppress(FileNotFoundError, NotADirectoryError):
                now, what = os.lstat(files.place(path)), first.get(was.watched, 0)
                if file_stamp(now) == file_stamp(was.facts) or what & _DELETED:
                    continue
                grew = now.st_size > was.facts.st_size and _tail(files, path, was.facts) == was.tail
                in_place = now.st_ino == was.facts.st_ino and (grew or not what & _WRITTEN)
                if what & (_READ | _OVERFLOW) or in_place:
                    yield path

    def close(self) -> None:
        if self._watch:
            self._watch.close()


def _tail(files: Files, path: str, was: os.stat_result) -> int | None:
    """A checksum of the bytes with which the file ended."""
    with suppress(OSError), open(files.place(path), "rb") as file:
        start = max(0, was.st_size - _TAIL)
        return crc32(os.pread(file.fileno(), was.st_size - start, start))
    return None
