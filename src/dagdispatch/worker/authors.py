"""Which job made which file of a run's folder, so that a resumed run copies none that are stale.

A job's *note* has what changed in the folder while it ran. Jobs that overlap may name the same
file, which then stays if either of them is kept.
"""

import fcntl
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec import DecodeError, Struct, json

from dagdispatch.model.records import Record
from dagdispatch.model.states import FAILED, SUCCESS

MOST_LISTED: Final = 2000
Listing = dict[bytes, tuple[int, int] | None]
"""By path, a file's time of change and size. A folder has none."""
Records = Callable[[Sequence[str]], Sequence[Record]]


class Note(Struct, array_like=True):
    endings: dict[str, str]
    """By task."""
    made: set[bytes] | None = None
    """None if the folder was too large to list."""
    changed: set[bytes] = set()
    removed: set[bytes] = set()


def listing(folder: str, most: float = MOST_LISTED) -> Listing | None:
    """None if it has more."""
    entries, folders = list[os.DirEntry[bytes]](), [top := os.fsencode(folder)]
    for each in folders:
        with suppress(OSError), os.scandir(each) as inside:
            for entry in inside:
                entries.append(entry)
                if len(entries) > most:
                    return None
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
    found: Listing = {}
    for entry in entries:
        with suppress(OSError):
            facts = not entry.is_dir(follow_symlinks=False) and entry.stat(follow_symlinks=False)
            found[entry.path[len(top) + 1 :]] = (
                (facts.st_ctime_ns, facts.st_size) if facts else None
            )
    return found


def note_for(endings: dict[str, str], before: Listing | None, now: Listing | None) -> Note:
    if before is None or now is None:
        return Note(endings)
    changed = {path for path in before.keys() & now.keys() if before[path] != now[path]}
    return Note(endings, now.keys() - before.keys(), changed, before.keys() - now.keys())


def append(file: Path, notes: Iterable[Note]) -> None:
    with file.open("ab") as lines:
        with suppress(OSError):
            fcntl.flock(lines, fcntl.LOCK_EX)  # NFS does not append atomically.
        lines.write(json.Encoder().encode_lines(notes))


def drop_stale(copy: str, file: Path, records: Records) -> list[Note]:
    """Remove what only tasks that are not kept have made. Give the notes that still hold.

    `file` has the earlier run's notes, and `records` reads the new run.
    """
    try:
        notes = json.Decoder(Note).decode_lines(file.read_bytes())
    except (FileNotFoundError, DecodeError):
        return []
    tasks = [*{task for note in notes for task in note.endings}]
    states = {t: r.state for t, r in zip(tasks, records(tasks), strict=True) if not r.attempts}
    holding, others, edited = list[Note](), list[Note](), set[bytes]()
    for note in reversed(notes):
        kept = any(states.get(t) in (SUCCESS, FAILED, end) for t, end in note.endings.items())
        # A file that a kept task went on to edit may be an index of the others, as git's is.
        built_on = not edited.isdisjoint((*(note.made or ()), *note.changed))
        (holding if kept or built_on else others).append(note)
        if kept:
            edited |= note.changed
    others.reverse()
    holding.reverse()
    if any(note.made is None for note in holding):
        return notes
    present = set(listing(copy, float("inf")) or ())
    needed = {path for note in holding for path in (*(note.made or ()), *note.changed)}
    stale = set[bytes]()
    if unlisted := next((note for note in others if note.made is None), None):
        others = [note for note in others if note.made is not None]
        gone = needed.difference(present, *(note.removed for note in holding))
        others.append(Note(unlisted.endings, present, set(), gone))
    for note in others:
        if needed.isdisjoint(note.removed):
            stale |= note.made or set()
        else:  # It may have moved a kept task's file, whose only copy is then among these.
            needed |= note.made or set()
            holding.append(note)
    for path in sorted((stale - needed) & present, reverse=True):
        place = os.path.join(os.fsencode(copy), path)
        with suppress(OSError):  # A folder may hold files that stay.
            (os.rmdir if os.path.isdir(place) and not os.path.islink(place) else os.unlink)(place)
    return holding
