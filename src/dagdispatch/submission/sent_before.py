"""What this machine last sent of a folder, so that unchanged files need not be read again."""

import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec import DecodeError, json

from dagdispatch.caching.digests import Stamp, settled_by, stamp_of
from dagdispatch.disk import machine_folder
from dagdispatch.errors import MissingBlobError
from dagdispatch.storage.blobs import name_of
from dagdispatch.storage.trees import FILE, Entry
from dagdispatch.storage.writer import Writer

_KEPT_SECONDS: Final = 7 * 86400
Found = Mapping[str, os.stat_result]


def _place(root: str) -> Path:
    return machine_folder() / f"sent-{name_of(os.fsencode(root))[:16]}"


def unchanged(writer: Writer, root: str, found: Found) -> dict[str, Entry]:
    """`writer` adopts their blobs. A pack that also holds anything else is not used again."""
    try:
        noted = json.decode(_place(root).read_bytes(), type=dict[str, tuple[Stamp, Entry]])
    except (OSError, DecodeError):
        return {}
    same = {p for p, (stamp, _) in noted.items() if p in found and stamp_of(found[p]) == stamp}
    spoilt = {noted[path][1].blobs for path in noted.keys() - same}
    entries = {path: noted[path][1] for path in same if noted[path][1].blobs not in spoilt}
    try:
        writer.adopt({name for each in entries.values() for name in each.blobs.split("+")})
    except MissingBlobError:
        return {}
    return entries


def note(root: str, found: Found, entries: Mapping[str, Entry], began: int) -> None:
    """`found` was read after `began`."""
    noted = {
        path: (stamp_of(found[path]) if settled_by(found[path].st_ctime_ns, began) else (), entry)
        for path, entry in entries.items()
        if entry.kind == FILE and entry.size
    }
    with suppress(OSError, UnicodeError):
        text, partial = json.encode(noted), _place(root).with_suffix(f".{secrets.token_hex(4)}")
        partial.write_bytes(text)
        partial.rename(_place(root))
        for old in machine_folder().glob("sent-*"):
            if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                old.unlink()
