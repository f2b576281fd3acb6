"""Trees: lists of files, each with the place of its bytes in storage.

A small file lies in a *pack* with its neighbours, and a large one in blobs of its own.
"""

import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, Final, NamedTuple
from zlib import crc32

from dagdispatch.disk import write_all
from dagdispatch.errors import StorageError
from dagdispatch.phrases import quoted
from dagdispatch.storage.blobs import CHUNK, Storage, name_of
from dagdispatch.storage.writer import Writer

WORK: Final = "work"
"""Every path in a tree begins with this, for the graph's folder, or with the next."""
RUN_DIR: Final = "run"
BYTECODE: Final = "__pycache__"
SLOTS_FOLDER: Final = "dagdispatch-work"
"""Attempts see their folders at numbered paths inside a temporary folder of this name."""
SLOT_PATH: Final = re.compile(rf"/(?:.*/)?{SLOTS_FOLDER}(?:-[0-9]+)*/[0-9]+")

FILE, FOLDER, LINK, GONE = "f", "d", "l", "x"

_KINDS: Final = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
_PACKED: Final = CHUNK // 8
_FILES_IN_A_PACK: Final = 128


class Entry(NamedTuple):
    kind: str
    mode: int = 0
    time: int = 0
    """When it was last modified, in nanoseconds."""
    size: int = 0
    content: str = ""
    """A file's digest, or a link's target."""
    blobs: str = ""
    """The handle of a file's own blobs, or its pack."""
    offset: int = 0
    replaces: Sequence[str] = ()
    """For a change: the layers whose versions of this path its writer saw, and so replaces."""
    mentions: Sequence[str] = ()
    """The absolute paths of its writer's folder that it holds."""

    def is_like(self, other: "Entry | None") -> bool:
        """Whether the two have the same content, whatever their times."""
        if other is None or (self.kind, self.content) != (other.kind, other.content):
            return False
        return self.kind != FILE or not (self.mode ^ other.mode) & stat.S_IXUSR


class Tree(NamedTuple):
    entries: dict[str, Entry]
    time: int = 0
    """A task that saw this tree has its own changes dated after this time."""


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def parents(path: str) -> Iterator[str]:
    """The nearest first."""
    while path := parent(path):
        yield path


def kind_of(mode: int) -> str | None:
    """None for what cannot be carried, such as a socket."""
    return _KINDS.get(stat.S_IFMT(mode))


def store_tree(writer: Writer, tree: Tree) -> str:
    return writer.add_bytes(json.dumps(tree, separators=(",", ":")).encode())


def read_trees(storage: Storage, handles: Sequence[str]) -> Iterator[Tree]:
    blobs = storage.fetch(name for handle in handles for name in handle.split("+"))
    for handle in handles:
        entries, time = json.loads(b"".join(next(blobs) for _ in handle.split("+")))
        for path in entries:
            parts = path.split("/")
            if parts[0] not in (WORK, RUN_DIR) or "\0" in path or {"", ".", ".."} & {*parts}:
                raise StorageError(f"A tree in storage has the path {quoted(path)}.")
        yield Tree({path: Entry(*fields) for path, fields in entries.items()}, time)


def _open(path: str) -> BinaryIO:
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 512)


def _digest_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else name_of("+".join(names).encode())


def digest(file: BinaryIO, size: int, meanwhile: Callable[[], None] = lambda: None) -> str:
    """What `Entry.content` would be. `size` only spares a small file a large buffer."""
    names = []
    while data := file.read(min(size + 1, CHUNK)):
        names.append(name_of(data))
        if len(data) == CHUNK:
            meanwhile()
    return _digest_of(names)


def read_file(storage: Storage, entry: Entry) -> bytes:
    return storage.read(entry.blobs)[entry.offset :][: entry.size] if entry.size else b""


def describe(path: str) -> Entry | None:
    """What is at a path, with no place in storage. None if nothing is."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    entry = _bare(path, found)
    if entry.kind != FILE:
        return entry
    with _open(path) as file:
        return entry._replace(size=found.st_size, content=digest(file, found.st_size))


def _bare(path: str, found: os.stat_result) -> Entry:
    kind = kind_of(found.st_mode) or "?"
    target = os.readlink(path) if kind == LINK else ""
    return Entry(kind, found.st_mode & 0o777, found.st_mtime_ns, 0, target)


def store_files(
    writer: Writer,
    files: Mapping[str, os.stat_result],
    locate: Callable[[str], str],
    mentions: Sequence[str] = (),
) -> dict[str, Entry]:
    """`locate` gives the place of a path on disk. Entries note which of `mentions` they hold.

    A pack ends after certain paths, so one that changes leaves the other packs as they were.
    """
    entries, pack, filled = dict[str, Entry](), dict[str, bytes](), 0
    sought = {os.fsencode(each): each for each in mentions}
    overlap = max(map(len, sought), default=1)

    def found_in(data: bytes) -> list[str]:
        return [text for needle, text in sought.items() if needle in data]

    def end_pack() -> None:
        nonlocal filled
        name = writer.add(b"".join(pack.values())) if filled else ""
        entries.update((path, entries[path]._replace(blobs=name)) for path in pack)
        pack.clear()
        filled = 0

    for path in sorted(files):
        entry = _bare(locate(path), files[path])
        if entry.kind != FILE:
            entries[path] = entry._replace(mentions=found_in(os.fsencode(entry.content)))
            continue
        with _open(locate(path)) as file:
            data = file.read(min(files[path].st_size + 1, CHUNK))
            if len(data) > files[path].st_size:  # It has grown.
                data += file.read(CHUNK - len(data))
            if len(data) < _PACKED:
                content = name_of(data) if data else _digest_of([])
                entries[path] = Entry(
                    *entry[:3], len(data), content, "", filled, (), found_in(data)
                )
                pack[path], filled = data, filled + len(data)
            else:
                names, held, edge = list[str](), set[str](), b""
                while data:
                    names.append(writer.add(data))
                    held.update(found_in(data), found_in(edge + data[:overlap]))
                    edge, data = data[-overlap:], file.read(CHUNK)
                entry = entry._replace(size=file.tell(), content=_digest_of(names))
                entries[path] = entry._replace(blobs="+".join(names), mentions=sorted(held))
        if filled > CHUNK - _PACKED or not crc32(os.fsencode(path)) % _FILES_IN_A_PACK:
            end_pack()
    end_pack()
    return entries


def write_files(storage: Storage, files: Iterable[tuple[str, Entry]]) -> None:
    """Make files and links at these places on disk, where nothing may be yet."""
    packs, large = defaultdict[str, list[tuple[str, Entry]]](list), list[tuple[str, Entry]]()
    for place, entry in files:
        if entry.kind == LINK:
            os.symlink(entry.content, place)
            os.utime(place, ns=(entry.time, entry.time), follow_symlinks=False)
        elif not entry.size:
            _write(place, entry, ())
        else:
            (packs[entry.blobs] if entry.size < _PACKED else large).append((place, entry))
    if not (packs or large):
        return
    blobs = storage.fetch([*packs, *(name for _, each in large for name in each.blobs.split("+"))])
    for members in packs.values():
        pack = memoryview(next(blobs))
        for place, entry in members:
            _write(place, entry, [pack[entry.offset : entry.offset + entry.size]])
    for place, entry in large:
        _write(place, entry, (next(blobs) for _ in entry.blobs.split("+")))


def _write(place: str, entry: Entry, chunks: Iterable[bytes | memoryview]) -> None:
    descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        for chunk in chunks:
            write_all(descriptor, chunk)
        os.chmod(descriptor, entry.mode & 0o777)
        os.utime(descriptor, ns=(entry.time, entry.time))
    finally:
        os.close(descriptor)
