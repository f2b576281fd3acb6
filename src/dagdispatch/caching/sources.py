"""The note that a cached success keeps of its files, by which `retry` and `--resume` check it."""

import json
import socket
from collections.abc import Iterable, Mapping, Sequence
from posixpath import relpath
from typing import NamedTuple, Self

from dagdispatch.caching.disks import A_FOLDER, Files
from dagdispatch.caching.keys import digest
from dagdispatch.storage.patterns import Patterns


class Sources(NamedTuple):
    host: str
    folder: str
    """The task's own, on that host or in the view."""
    inputs: Sequence[str] | None
    outputs: Sequence[str]
    code: Sequence[str]
    digest: str = ""

    @classmethod
    def read(cls, text: str) -> Self:
        return cls(*json.loads(text))

    @property
    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @property
    def are_here(self) -> bool:
        return self.host == socket.gethostname()

    def digest_of(self, inputs: Mapping[str, str], code: Mapping[str, str | None]) -> str:
        made = Patterns(self.outputs)
        read = {
            path: each
            for path, each in {**inputs, **code}.items()
            if each != A_FOLDER and not (made.wanted and made.matches(path))
        }
        return digest(read)[:16]

    def have_changed(self, files: Files) -> bool:
        """Not if some input is not there at all, as after a task that cleans up."""
        patterns, found = Patterns(self.inputs or ()), dict[str, str]()
        for pattern in patterns.to_look_for:
            if not (matched := files.matching(patterns, pattern)):
                return False
            found |= matched
        return self.digest_of(found, {p: files.describe(p) for p in self.code}) != self.digest

    def include(self, paths: Iterable[str]) -> bool:
        """Whether one of these paths of a view is among them."""
        inputs, made = Patterns(self.inputs or ()), Patterns(self.outputs)
        return any(
            (self.inputs is None or inputs.matches(path) or path in self.code)
            and not (made.wanted and made.matches(path))
            for path in (relpath(each, self.folder) for each in paths)
        )
