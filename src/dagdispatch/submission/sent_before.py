"""What this machine last sent of a folder, so that unchanged files need not be read again."""

import os
from collections.abc import Mapping
from typing import Final

from dagdispatch.disk import FileStamp, file_stamp, settled_by
from dagdispatch.errors import MissingBlobError
from dagdispatch.storage.notes import keep_note, read_note
from dagdispatch.storage.trees import FILE, Entry
from dagdispatch.storage.writer import Writer

_NOTE: Final = "sent"
_KEPT_SECONDS: Final = 7 * 86400
Found = Mapping[str, os.stat_result]


def unchanged(writer: Writer, root: str, found: Found) -> dict[str, Entry]:
    """The entries of the files that are as they were last sent. `writer` adopts their blobs.

    A pack that also holds a changed or deleted file is not used again.
    """
    noted = read_note(_NOTE, root, dict[str, tuple[FileStamp, Entry]]) or {}
    same = {p for p, (stamp, _) in noted.items() if p in found and file_stamp(found[p]) == stamp}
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
        path: (file_stamp(found[path]) if settled_by(found[path].st_ctime_ns, began) else (), entry)
        for path, entry in entries.items()
        if entry.kind == FILE and entry.size
    }
    keep_note(_NOTE, root, noted, _KEPT_SECONDS)
