"""Which files of a folder are sent with a run."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from dagdispatch.errors import UsageError
from dagdispatch.phrases import amount_of_bytes, quoted, some_quoted
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.secret_files import is_secret
from dagdispatch.storage.trees import BYTECODE, FILE, FOLDER, LINK, kind_of, parents

MAX_FILES: Final = 200_000
MAX_BYTES: Final = 4 << 30
_NEVER_WANTED: Final = (".git", ".hg", ".svn")
_REMEDY: Final = 'Leave some out, in .gitignore or as in ship: ["!data"].'

Ignores = Callable[[str, bool], bool]
"""Whether git would ignore a path, given if it is a folder."""


@dataclass
class Selection:
    """Paths start at the folder."""

    files: dict[str, os.stat_result] = field(default_factory=dict)
    """With links and folders."""
    secrets: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    outward_links: list[str] = field(default_factory=list)
    count: int = 0
    size: int = 0
    began: int = field(default_factory=time.time_ns)

    def largest(self) -> str:
        files = sorted(self.files, key=lambda path: -self.files[path].st_size)[:5]
        return ", ".join(f"{quoted(p)} ({amount_of_bytes(self.files[p].st_size)})" for p in files)


def select(root: str, ship: bool | Sequence[str]) -> Selection:
    patterns = None if isinstance(ship, bool) else Patterns(ship)
    try:
        found = _walk(root, patterns)
    except OSError as error:
        raise UsageError(f"Cannot send {error.filename}: {error.strerror}. {_REMEDY}") from None
    if found.size > MAX_BYTES:
        raise UsageError(
            f"The folder {root} has {amount_of_bytes(found.size)} to send, and the limit is "
            f"{amount_of_bytes(MAX_BYTES)}. The largest files: {found.largest()}. {_REMEDY}"
        )
    for pattern in patterns.wanted if patterns else ():
        if not any(map(pattern.matches, found.files)):
            left = [*filter(pattern.matches, found.ignored + found.secrets)]
            why = f" It leaves out {some_quoted(left, most=3)}, unless named outright."
            raise UsageError(
                f"ship's {quoted(pattern.written)} matches nothing to send in {root}."
                + why * bool(left)
            )
    return found


def _walk(root: str, patterns: Patterns | None) -> Selection:
    found, folders = Selection(), dict[str, os.stat_result]()
    stack: list[tuple[str, Ignores | None]] = [("", _ignores_at(root, ""))]
    while stack:
        folder, ignores = stack.pop()
        with os.scandir(os.path.join(root, folder)) as listed:
            entries = sorted(listed, key=lambda each: each.name)
        if folder and ignores and any(each.name == ".git" for each in entries):
            ignores = _ignores_at(root, folder)
        elif folder and isinstance(ignores, _Rules):
            ignores = ignores.within(root, folder)
        prefix = os.path.join(folder, "")
        for each in entries:
            path = prefix + each.name
            facts = each.stat(follow_symlinks=False)
            kind, named = kind_of(facts.st_mode), bool(patterns and patterns.names_outright(path))
            wanted = not patterns or patterns.matches(path)
            leads_on = kind == FOLDER and patterns and patterns.may_match_within(path)
            if not (kind and (wanted or leads_on)) or each.name == BYTECODE:
                continue
            if not named and (each.name in _NEVER_WANTED or _is_environment(each, kind)):
                continue
            if (ignored := bool(ignores and ignores(path, kind == FOLDER))) and not named:
                found.ignored += [path] * wanted
            elif kind == FILE and not named and is_secret(path, each.path):
                found.secrets.append(path)
            else:
                if kind == FOLDER:
                    folders[path] = facts
                    stack.append((path, None if ignored else ignores))
                if wanted:
                    _add(found, root, path, facts)
    found.files |= {above: folders[above] for path in found.files for above in parents(path)}
    return found


def _add(found: Selection, root: str, path: str, facts: os.stat_result) -> None:
    found.files[path], kind = facts, kind_of(facts.st_mode)
    found.count += kind != FOLDER
    found.size += facts.st_size * (kind == FILE)
    if kind == LINK:
        target = os.path.join(os.path.dirname(path), os.readlink(os.path.join(root, path)))
        found.outward_links += [path] * f"{os.path.normpath(target)}/".startswith(("/", "../"))
    if len(found.files) > MAX_FILES:
        raise UsageError(
            f"The folder {root} has more than {MAX_FILES:,} files to send, with "
            f"{quoted(path)} among them. The largest so far: {found.largest()}. {_REMEDY}"
        )


def _is_environment(entry: os.DirEntry[str], kind: str | None) -> bool:
    signs = ("pyvenv.cfg", "conda-meta") if kind == FOLDER else ()
    return any(os.path.exists(f"{entry.path}/{sign}") for sign in signs)


def _ignores_at(root: str, folder: str) -> Ignores:
    """In a repository git itself says. It also knows the ignored files that are tracked."""
    place = os.path.join(root, folder)
    if any(os.path.exists(f"{above}/.git") for above in (place, *parents(place), "")):
        words = [
            "git",
            "ls-files",
            "-z",
            "--others",
            "--ignored",
            "--exclude-standard",
            "--directory",
        ]
        with suppress(OSError, subprocess.CalledProcessError):
            listed = subprocess.run(words, cwd=place, capture_output=True, check=True).stdout
            names = {os.fsdecode(name).rstrip("/") for name in listed.split(b"\0") if name}
            if "." not in names:  # Or else all of it is ignored, by a repository above.
                paths = {os.path.join(folder, name) for name in names}
                return lambda path, _: path in paths
    return _Rules(()).within(root, folder)


class _Rules:
    """The `.gitignore` files of a folder and of those above it, for where there is no git."""

    def __init__(self, files: Sequence[tuple[str, Callable[[str], bool | None]]]) -> None:
        self._files = files

    def within(self, root: str, folder: str) -> "_Rules":
        try:
            with open(
                os.path.join(root, folder, ".gitignore"),
                encoding="utf-8-sig",
                errors="surrogateescape",
            ) as file:
                lines = file.read().splitlines()
        except (FileNotFoundError, IsADirectoryError):
            return self
        from pathspec import GitIgnoreSpec  # It takes long to load.

        try:
            spec = GitIgnoreSpec.from_lines(lines)
        except ValueError as error:
            raise UsageError(f"{os.path.join(root, folder, '.gitignore')}: {error}") from None
        own = os.path.join(folder, ""), lambda path: spec.check_file(path).include
        return _Rules([own, *self._files])

    def __call__(self, path: str, is_folder: bool) -> bool:
        verdicts = (says(path.removeprefix(at) + "/" * is_folder) for at, says in self._files)
        return next((verdict for verdict in verdicts if verdict is not None), False)
