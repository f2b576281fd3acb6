"""The files that a task would find: those on disk, or those of a shipped run's view.

Paths start at the task's own folder. What is at one is told by a *description*, a short text that
differs if a task could tell the difference, apart from times.
"""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from functools import cached_property, partial
from glob import glob, has_magic
from posixpath import join, normpath, relpath
from typing import Final

from dagdispatch.caching.digests import Digests
from dagdispatch.caching.listings import Listings
from dagdispatch.disk import FileStamp, file_stamp
from dagdispatch.storage.patterns import Disk, Pattern, Patterns
from dagdispatch.storage.selection import select
from dagdispatch.storage.trees import FILE, FOLDER, LINK, Entry, parent, parents
from dagdispatch.storage.views import within_view

A_FOLDER: Final = "folder"
_LISTINGS: Final = Listings()
_MOST_LINKS: Final = 40


def described(entry: Entry) -> str:
    """The description of a tree's entry. That of a link does not cover what it leads to."""
    if entry.kind == FILE:
        return entry.content + "x" * bool(entry.mode & stat.S_IXUSR)
    return A_FOLDER if entry.kind == FOLDER else f"{entry.kind} {entry.content}"


def is_a_file(description: str | None) -> bool:
    return description is not None and not description.endswith((A_FOLDER, " "))


class Files(Disk):
    """The files on disk. It notes the stamp of each that it describes."""

    def __init__(
        self, root: str, digests: Digests, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(root)
        self.stamps: dict[str, FileStamp] = {}
        self.began = time.time_ns()
        self.summaries: dict[str, str] = {}
        """For `shortcuts`: the digest of what a pattern matches."""
        self._digests = digests
        self._meanwhile = meanwhile
        self._matched: dict[Pattern, dict[str, str]] = {}
        self._sendable: dict[str, str] | None = None

    def describe(self, path: str) -> str | None:
        """None if nothing is there. A link is described with what it leads to."""
        place, link = self.place(path), ""
        try:
            found = os.lstat(place)
            if stat.S_ISLNK(found.st_mode):
                link = f"{LINK} {os.readlink(place)} "
                found = os.stat(place)
            if not stat.S_ISREG(found.st_mode):
                return link + (A_FOLDER if stat.S_ISDIR(found.st_mode) else "special ")
            self.stamps[path] = file_stamp(found)
            content = self._digests.of(place, found, self._meanwhile)
        except (FileNotFoundError, NotADirectoryError):
            return link or None
        except OSError:
            if not link:
                raise
            return link
        return link + content + "x" * bool(found.st_mode & stat.S_IXUSR)

    def read(self, path: str, most: int) -> bytes:
        with open(self.place(path), "rb") as file:
            return file.read(most)

    def named(self, word: str) -> list[str]:
        """The files that a shell would find for a word."""
        found = ((path, self.place(path)) for path in map(normpath, glob(word, root_dir=self.root)))
        return [path for path, at in found if os.path.isfile(at) and os.access(at, os.R_OK)]

    def matching(self, patterns: Patterns, pattern: Pattern) -> Mapping[str, str]:
        """The descriptions of what one of the patterns matches. Tasks often share one."""
        if not pattern.wild and (found := self.describe(pattern.literal)) and is_a_file(found):
            return {} if patterns.excludes(pattern.literal) else {pattern.literal: found}
        shared = not patterns.unwanted
        if shared and pattern in self._matched:
            return self._matched[pattern]
        paths = sorted(
            path for path, _ in patterns.find(pattern, self) if not _in_git(path, pattern)
        )
        matched = {path: each for path in paths if (each := self.describe(path))}
        if shared:
            self._matched[pattern] = matched
        return matched

    def sendable(self, folder: str, ship: bool | Sequence[str]) -> Mapping[str, str]:
        """The descriptions of the files that a fleet would be sent of a folder."""
        if self._sendable is None:
            top, here = os.path.realpath(folder), os.path.realpath(self.root)
            found = select(folder, ship).files.items()
            paths = (relpath(join(top, p), here) for p, e in found if not stat.S_ISDIR(e.st_mode))
            self._sendable = {path: each for path in paths if (each := self.describe(path))}
        return self._sendable

    def listing(self, folder: str, pattern: Pattern | None) -> Iterable[tuple[str, bool]]:
        read = partial(super().listing, folder, pattern)
        if pattern is None:
            return read()
        place, prefix = self.place(folder), "" if folder == "." else join(folder, "")
        key = place, folder, pattern.written
        try:
            return _LISTINGS.of(key, place, lambda name: pattern.matches(prefix + name), read)
        except (FileNotFoundError, NotADirectoryError):
            return ()


def _in_git(path: str, pattern: Pattern) -> bool:
    return "/.git/" in f"/{path}/" and ".git" not in pattern.stem.split("/")


class Index:
    """A view's entries, with what tasks that have the same view can share."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    @cached_property
    def children(self) -> Mapping[str, list[str]]:
        children = defaultdict(list)
        for path in self.entries:
            children[parent(path)].append(path.rpartition("/")[2])
        return children

    @cached_property
    def descriptions(self) -> dict[str, str]:
        return {path: described(entry) for path, entry in self.entries.items()}


class View(Files):
    """The files of a shipped run's view. It reads the disk only for paths that lead out of that."""

    def __init__(
        self, index: Index, cwd: str, read: Callable[[str, Entry], bytes], outside: Files
    ) -> None:
        super().__init__("/", outside._digests, outside._meanwhile)
        self.index = index
        self.cwd = cwd
        self._read = read

    def real(self, path: str) -> str:
        return self._resolve(path)[0]

    def exists(self, path: str) -> bool:
        return self.describe(path) is not None

    def is_folder(self, path: str) -> bool:
        return (self.describe(path) or "").endswith(A_FOLDER)

    def place(self, path: str) -> str:
        return self.real(path)

    def listing(self, folder: str, pattern: Pattern | None) -> Iterable[tuple[str, bool]]:
        if (real := self.real(folder)).startswith("/"):
            return super().listing(folder, pattern)
        entries, names = self.index.entries, self.index.children.get(real, ())
        kinds = ((name, entries[f"{real}/{name}" if real else name].kind) for name in names)
        return [
            (name, self.is_folder(join(folder, name)) if kind == LINK else kind == FOLDER)
            for name, kind in kinds
        ]

    def describe(self, path: str) -> str | None:
        real, link = self._resolve(path)
        if real.startswith("/"):
            return (link + (super().describe(real) or "")) or None
        entry = self.index.entries.get(real)
        return (link + (described(entry) if entry else "")) or None

    def read(self, path: str, most: int) -> bytes:
        if (real := self.real(path)).startswith("/"):
            return super().read(real, most)
        entry = self.index.entries[real]
        return self._read(real, entry)[:most] if entry.size <= most else b""

    def named(self, word: str) -> list[str]:
        paths = ["."]
        for part in word.split("/"):
            if has_magic(part):
                inside = ((path, name) for path in paths for name, _ in self.listing(path, None))
                paths = [join(path, name) for path, name in inside if fnmatchcase(name, part)]
            else:
                paths = [join(path, part) for path in paths]
        return [normpath(path) for path in paths if is_a_file(self.describe(path))]

    def with_links(self, opened: Set[str]) -> set[str]:
        """Those of the view's paths that are in it, and the links that may have led to them."""
        entries = self.index.entries
        files = opened & entries.keys()
        reached = files.union(*map(parents, files))
        links = (path for path, entry in entries.items() if entry.kind == LINK)
        return {*files, *(link for link in links if self.real(relpath(link, self.cwd)) in reached)}

    def _resolve(self, path: str) -> tuple[str, str]:
        """Follow links. Give a path of the view or an absolute one, and the last link's
        description."""
        entries, link = self.index.entries, ""
        if (plain := normpath(join(self.cwd, path))) in entries and entries[plain].kind != LINK:
            return plain, ""
        at, left, links = "", join(self.cwd, path).split("/")[::-1], 0
        while left and links < _MOST_LINKS:
            if (name := left.pop()) == "" and not at:
                absolute = normpath("/" + "/".join(left[::-1]))
                if not (own := within_view(absolute)):
                    return absolute, link
                left = own.split("/")[::-1]
                continue
            step = normpath(join(at, name))
            if (entry := entries.get(step)) and entry.kind == LINK:
                link, links = link or ("" if left else f"{described(entry)} "), links + 1
                at = "" if entry.content.startswith("/") else at
                left += entry.content.split("/")[::-1]
            else:
                at = "" if step == "." else step
        return at if not left else "?", link
