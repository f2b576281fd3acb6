"""Whether an entry whose key and checks hold can stand for a run of its task."""

import os
import stat
from collections.abc import Mapping
from functools import cache
from posixpath import relpath

from dagdispatch.caching.disks import A_FOLDER, View, described
from dagdispatch.caching.entries import Entries, Found, Success
from dagdispatch.caching.keys import OUTPUT, Key, shown
from dagdispatch.caching.outputs import on_disk
from dagdispatch.storage.trees import FILE, GONE


def obstacle(
    key: Key, found: Found, present: Mapping[str, os.stat_result], entries: Entries
) -> tuple[str | None, list[str]]:
    """Why it cannot. Or else those of the outputs `present` on disk that a hit has to remove."""
    success, files = found.success, key.files
    assert success
    if key.only_latest and found.name != found.latest:
        return "it declares no outputs, so only its latest success counts", []
    left = _left_by(success, key)

    @cache
    def own() -> dict[str, str]:
        """What this task made last time. The cache still has it, so a hit may replace that."""
        latest = None if key.task.shares_outputs else entries.get(found.latest)
        others = {*latest.before, *latest.untouched} if latest else ()
        return {p: e for p, e in _left_by(latest, key).items() if p not in others} if latest else {}

    def told(path: str) -> tuple[str, list[str]]:
        return f"{shown(OUTPUT + path)} {'changed' if path in left else 'is new'}", []

    for path, was in success.before.items():
        if key.rewritten.get(path) not in (was, left.get(path)):
            return f"{shown(OUTPUT + path)} changed", []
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
        return None, []
    may_add = key.task.shares_outputs or ">>" in str(key.task.run)
    named = () if may_add else {each.literal for each in key.outputs.wanted}
    for path, facts in present.items():
        entry = success.outputs.get(path)
        if entry and entry.kind == FILE and stat.S_ISREG(facts.st_mode) and path in named:
            continue
        now = (on_disk(files, path, facts) or "").removesuffix("x")
        if now != _content(left, path) and now != _content(own(), path):
            return told(path)
    return None, [path for path in present if path not in success.outputs]


def _content(descriptions: Mapping[str, str], path: str) -> str | None:
    return descriptions[path].removesuffix("x") if path in descriptions else None


def _left_by(success: Success, key: Key) -> dict[str, str]:
    files = key.files
    if not isinstance(files, View):
        return {path: described(entry) for path, entry in success.outputs.items()}
    left = {relpath(path, files.cwd): entry for path, entry in success.outputs.items()}
    return {path: described(entry) for path, entry in left.items() if entry.kind != GONE}
