"""The patterns of `ship`, `inputs`, `outputs` and a `forEach`."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import inf
from posixpath import dirname, join, normpath
from typing import Final, NamedTuple

from dagdispatch.errors import UsageError
from dagdispatch.phrases import quoted
from dagdispatch.storage.trees import BYTECODE

_SPECIAL: Final = re.compile(r"[*?\[{\\]")


class Pattern(NamedTuple):
    written: str
    literal: str
    """The path that it names if it has no wildcard. A file may have brackets in its name, too."""
    stem: str
    """Its part before the first name with a wildcard."""
    wild: re.Pattern[str] | None
    depth: float
    """How many names below its stem a match can be, apart from what lies in a matched folder."""

    def matches(self, path: str) -> bool:
        literal = self.literal
        if path == literal or literal == "." or path.startswith(f"{literal}/"):
            return True
        return bool(self.wild and self.wild.match(path))

    def is_a_name(self, exists: Callable[[str], bool]) -> bool:
        """Whether it means just the path that it spells. A stray file called `*.o` hides none."""
        return not (self.wild and self.wild.match(self.literal)) and exists(self.literal)


def _flags() -> int:
    from wcmatch import glob  # It takes long to load.

    return glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX


@lru_cache(4096)
def _read(written: str, base: str) -> Pattern:
    literal = normpath(join(base, written))
    if not _SPECIAL.search(written):
        return Pattern(written, literal, literal, None, 0)
    from wcmatch import glob

    first = written.rfind("/", 0, next(_SPECIAL.finditer(written)).start()) + 1
    stem, rest = normpath(join(base, written[:first])), written[first:].rstrip("/")
    whole = rest if stem == "." else join(glob.escape(stem, unix=True), rest)
    try:
        wild = re.compile("|".join(glob.translate([whole, f"{whole}/**"], flags=_flags())[0]))
    except Exception as error:  # wcmatch's errors share no root.
        raise UsageError(f"The pattern {quoted(written)} cannot be used: {error}") from None
    return Pattern(written, literal, stem, wild, inf if "**" in rest else rest.count("/") + 1)


class Disk:
    """Where patterns look for files. Links count as what they lead to."""

    def __init__(self, root: str) -> None:
        self.root = root

    def place(self, path: str) -> str:
        return path if path[:1] == "/" else f"{self.root}/{path}"

    def real(self, path: str) -> str:
        return os.path.realpath(self.place(path))

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.place(path))

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self.place(path))

    def listing(self, folder: str, pattern: Pattern | None) -> Iterable[tuple[str, bool]]:
        """Each name, and whether it is a folder. Only the matches of a `pattern` are needed."""
        try:
            if pattern and pattern.wild:
                prefix = "" if folder == "." else join(folder, "")
                names = os.listdir(self.place(folder))
                paths = filter(pattern.wild.match, map(prefix.__add__, names) if prefix else names)
                return [(path.removeprefix(prefix), self.is_folder(path)) for path in paths]
            with os.scandir(self.place(folder)) as found:
                return [(e.name, os.path.isdir(e) if e.is_symlink() else e.is_dir()) for e in found]
        except (FileNotFoundError, NotADirectoryError):
            return []


class Patterns:
    """They match what some pattern does and none with a `!` does. With only those, all else.

    >>> patterns = Patterns(["src", "*.{c,h}", "!src/big/**"])
    >>> [patterns.matches(path) for path in ("src/.a/b", ".x.h", "lib/x.h", "src/big/c")]
    [True, True, False, False]
    """

    def __init__(self, written: Sequence[str], base: str = ".") -> None:
        """They start at the folder `base` of the paths that are matched."""
        self.wanted = [_read(each, base) for each in written if not each.startswith("!")]
        self.unwanted = [_read(each[1:], base) for each in written if each.startswith("!")]
        self.only_excludes = bool(self.unwanted and not self.wanted)

    @property
    def to_look_for(self) -> list[Pattern]:
        return [_read(".", ".")] if self.only_excludes else self.wanted

    def excludes(self, path: str) -> bool:
        return any(each.matches(path) for each in self.unwanted)

    def matches(self, path: str) -> bool:
        wanted = self.only_excludes or any(each.matches(path) for each in self.wanted)
        return wanted and not self.excludes(path)

    def may_match_within(self, folder: str) -> bool:
        """False only if nothing below `folder` can match."""
        if self.excludes(folder):
            return False
        for each in self.wanted:
            stem = "" if each.stem == "." else f"{each.stem}/"
            depth = folder.count("/") + 1 - stem.count("/")
            below = folder.startswith(stem) and depth < each.depth
            if below or stem.startswith(f"{folder}/") or each.matches(folder):
                return True
        return self.only_excludes

    def names_outright(self, path: str) -> bool:
        """Whether a pattern spells out this path, or one in it."""
        return any(f"{each.stem}/".startswith(f"{path}/") for each in self.wanted)

    def find(self, pattern: Pattern, disk: Disk) -> Iterator[tuple[str, bool]]:
        """The paths that one of them matches, and which are folders."""
        start, depth = pattern.stem, pattern.depth
        if pattern.is_a_name(disk.exists):
            start, depth, is_folder = pattern.literal, 0, disk.is_folder(pattern.literal)
            if not self.excludes(start):
                yield start, is_folder
            if not is_folder:
                return
        elif not pattern.wild:
            return
        stack = [(start, depth, tuple[str, ...]())]
        while stack:
            folder, depth, above = stack.pop()
            if (real := disk.real(folder)) in above:
                continue
            for name, is_folder in disk.listing(folder, pattern if depth == 1 else None):
                path = name if folder == "." else join(folder, name)
                if (matched := pattern.matches(path)) or (is_folder and depth > 1):
                    if name == BYTECODE or self.excludes(path):
                        continue
                    if matched:
                        yield path, is_folder
                    if is_folder:
                        stack.append((path, depth - 1, (*above, real)))

    def outright(self, root: str) -> Iterator[str]:
        """The paths that they match under `root`, without what lies in a folder that they match."""
        from wcmatch import glob

        seen = set[str]()
        for each in self.wanted:
            found: Iterable[str] = [each.literal]
            if not each.is_a_name(Disk(root).exists):
                flags = _flags() | (glob.NODIR if each.written.endswith("**") else 0)
                found = map(normpath, glob.iglob(each.written, flags=flags, root_dir=root))
            for path in found:
                if not (path in seen or self.excludes(path) or BYTECODE in path.split("/")):
                    seen.add(path)
                    yield path

    def missing_start(self, root: str) -> str | None:
        """The first path that one of them spells out before any wildcard, and that is missing."""
        from bracex import iexpand

        for each in self.wanted:
            wild_name = _SPECIAL.search(each.written.rpartition("/")[2])
            for form in () if os.path.lexists(join(root, each.literal)) else iexpand(each.written):
                stem = _read(form, ".").stem
                stem = dirname(stem) or "." if wild_name and stem == normpath(form) else stem
                if not os.path.lexists(join(root, stem)):
                    return stem
        return None

    def lacking(self, root: str) -> list[str]:
        """Those, as they were written, that match nothing under `root`."""
        return [each.written for each in self.wanted if not any(self.find(each, Disk(root)))]
