"""Whether an entry whose key and checks hold can stand for a run of its task."""

import os
from collections.abc import Mapping
from posixpath import relpath

from dagdispatch.caching.disks import View, described
from dagdispatch.caching.entries import Entries, Found, Success
from dagdispatch.caching.keys import OUTPUT, Key, shown
from dagdispatch.caching.outputs import on_disk
from dagdispatch.storage.trees import GONE


def obstacle(
    key: Key, found: Found, present: Mapping[str, os.stat_result], entries: Entries
) -> tuple[str | None, list[str]]:
    """Why it cannot. Or else those of the outputs `present` on disk that a hit has to remove."""
    assert found.success
    if key.only_latest and found.name != found.latest:
        return "it declares no outputs, so only its latest success counts", []
    left = _left_by(found.success, key) if key.rewritten or found.success.before else {}
    for path, was in found.success.before.items():
        # It must be as the task found it or left it. What it made from nothing is only an output.
        if key.rewritten.get(path) not in (was, left.get(path)):
            return f"{shown(OUTPUT + path)} changed", []
    if isinstance(key.files, View):
        new = [
            path for path in key.rewritten if path not in left and path not in found.success.before
        ]
        return (f"{shown(OUTPUT + new[0])} is new" if new else None), []
    if not (surplus := [path for path in present if path not in found.success.outputs]):
        return None, []
    latest = entries.get(found.latest)
    own = _left_by(latest, key) if latest else {}
    others = {*latest.before, *latest.untouched} if latest else set()
    for path in surplus:
        # Nothing is removed but what this task made last time, and the cache still has.
        if path in others or own.get(path) != on_disk(key.files, path, present[path]):
            return f"{shown(OUTPUT + path)} is new", []
    return None, surplus


def _left_by(success: Success, key: Key) -> dict[str, str]:
    files = key.files
    if not isinstance(files, View):
        return {path: described(entry) for path, entry in success.outputs.items()}
    left = {relpath(path, files.cwd): entry for path, entry in success.outputs.items()}
    return {path: described(entry) for path, entry in left.items() if entry.kind != GONE}
