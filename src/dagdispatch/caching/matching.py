"""Whether an entry whose key and checks hold can stand for a run of its task."""

import re
from collections import ChainMap
from collections.abc import Mapping
from functools import cache
from posixpath import basename, relpath
from typing import Final

from dagdispatch.caching.disks import A_FOLDER, View, described, is_a_file
from dagdispatch.caching.entries import Entries, Found, Success
from dagdispatch.caching.keys import OUTPUT, Key, shown
from dagdispatch.storage.trees import GONE, LINK

_DATABASE: Final = re.compile(b"SQLite format 3|.{8}DUCK", re.DOTALL)


def obstacle(key: Key, found: Found, there: Mapping[str, str], entries: Entries) -> str | None:
    """Why the entry cannot be used, or None. With None, the `present` outputs that a hit
    removes."""
    success, files = found.success, key.files
    assert success
    if key.only_latest and found.name != found.latest:
        return "it declares no outputs, so only its latest success counts"
    left = _left_by(success, key)

    @cache
    def own() -> dict[str, str]:
        """What this task made last time. The cache still has it, so a hit may replace that."""
        latest = None if key.task.shares_outputs else entries.get(found.latest)
        others = {*latest.before, *latest.untouched} if latest else ()
        return {p: e for p, e in _left_by(latest, key).items() if p not in others} if latest else {}

    def told(path: str) -> str:
        return f"{shown(OUTPUT + path)} {'changed' if path in left else 'is new'}"

    for path, was in success.before.items():
        if key.rewritten.get(path, there.get(path)) not in (was, left.get(path)):
            return f"{shown(OUTPUT + path)} changed"
    for path, now in key.rewritten.items():
        if (
            path not in success.before
            and now not in (A_FOLDER, left.get(path))
            and now != own().get(path)
        ):
            return told(path)
    if isinstance(files, View):
        known = {*success.untouched, *(relpath(path, files.cwd) for path in success.outputs)}
        for pattern in key.outputs.wanted:
            for path, now in files.matching(key.outputs, pattern).items():
                if path not in known and now != A_FOLDER:
                    return told(path)
        return None
    # Unless others write them too, it may replace those that are as it found them.
    as_found = {} if key.task.shares_outputs else ChainMap(success.before, key.inputs)
    for path, now in there.items():
        content = now.removesuffix("x")
        if content in (_content(left, path), _content(as_found, path)):
            continue
        if content != _content(own(), path) or _would_add_to(key, path, now):
            return told(path)
    return None


def _would_add_to(key: Key, path: str, description: str) -> bool:
    """A success that made a file from nothing does not show what the task does if it is there."""
    if not is_a_file(description) or description.startswith(f"{LINK} "):
        return False
    appends = rf">>\s*\S*{re.escape(basename(path))}"
    return bool(re.search(appends, str(key.task.run)) or _DATABASE.match(key.files.read(path, 16)))


def _content(descriptions: Mapping[str, str], path: str) -> str | None:
    return descriptions[path].removesuffix("x") if path in descriptions else None


def _left_by(success: Success, key: Key) -> dict[str, str]:
    files = key.files
    if not isinstance(files, View):
        return {path: described(entry) for path, entry in success.outputs.items()}
    left = {relpath(path, files.cwd): entry for path, entry in success.outputs.items()}
    return {path: described(entry) for path, entry in left.items() if entry.kind != GONE}
