"""The note that a cached success keeps of its files, by which `retry` and `--resume` check it."""

import json
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Final, NamedTuple, Self

from dagdispatch.caching.disks import A_FOLDER, Files
from dagdispatch.caching.keys import digest
from dagdispatch.caching.outputs import on_disk, present
from dagdispatch.errors import UsageError
from dagdispatch.state.messages import InPlace
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.views import through_links

_MOST_APART: Final = 16


def digest_of_outputs(descriptions: Mapping[str, str | None]) -> str:
    return digest(descriptions)[:16]


class Sources(NamedTuple):
    host: str
    folder: str
    """The task's own, on that host or in the view."""
    inputs: Sequence[str] | None
    outputs: Sequence[str]
    code: Sequence[str]
    variables: Mapping[str, str | None]
    """The digests of those that it names."""
    digest: str = ""
    made: str = ""
    """The digest of its outputs."""
    in_place: InPlace | None = None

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
        """A digest of the files that each of its first patterns matches, and one of the rest."""
        made = Patterns(self.outputs)
        read = {
            path: each
            for path, each in {**inputs, **code}.items()
            if each != A_FOLDER and not (made.wanted and made.matches(path))
        }
        patterns = Patterns(self.inputs or ()).to_look_for[:_MOST_APART]
        groups = [{path: read[path] for path in filter(each.matches, read)} for each in patterns]
        rest = {path: read[path] for path in read.keys() - set[str]().union(*groups)}
        return " ".join(digest(each)[:12] for each in (*groups, rest))

    def have_changed(self, files: Files) -> bool:
        """An input that is not there at all does not count, as after a task that cleans up."""
        patterns, found = Patterns(self.inputs or ()), dict[str, str]()
        if self.in_place:
            with suppress(UsageError):
                found |= files.sendable(*self.in_place)
        gone = set()
        for at, pattern in enumerate(patterns.to_look_for):
            if not (matched := files.matching(patterns, pattern)):
                gone.add(min(at, _MOST_APART))
            found |= matched
        now = self.digest_of(found, {path: files.describe(path) for path in self.code})
        pairs = enumerate(zip(now.split(), self.digest.split(), strict=False))
        return any(new != old for at, (new, old) in pairs if at not in gone)

    def outputs_now(self, files: Files) -> str | None:
        """The digest of its outputs as they are now, or None if one is missing."""
        patterns = Patterns(self.outputs)
        if patterns.lacking(files.root):
            return None
        return digest_of_outputs(
            {p: on_disk(files, p, f) for p, f in present(patterns, files).items()}
        )

    def differ_in(self, environment: Mapping[str, str]) -> bool:
        return any(digest(environment.get(name)) != each for name, each in self.variables.items())

    def include(self, paths: Collection[str], links: Mapping[str, str]) -> bool:
        """Whether the task read one of these paths of a view, or a link on the way to one."""
        made = Patterns(self.outputs, self.folder)
        paths = [path for path in paths if not (made.wanted and made.matches(path))]
        if self.inputs is None:
            return bool(paths)
        return any(
            through_links(read, paths, links)
            or any(read.may_match_within(path) for path in paths if path in links)
            for read in (Patterns(self.inputs, self.folder), Patterns(self.code, self.folder))
        )
