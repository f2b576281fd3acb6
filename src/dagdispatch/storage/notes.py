"""What this machine remembers of a folder of the user's. A note may be gone at any time."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, json

from dagdispatch.disk import machine_folder
from dagdispatch.storage.blobs import name_of

T = TypeVar("T")


def _place(kind: str, folder: str) -> Path:
    return machine_folder() / f"{kind}-{name_of(os.fsencode(folder))[:16]}"


def read_note(kind: str, folder: str, shape: type[T]) -> T | None:
    try:
        return json.decode(_place(kind, folder).read_bytes(), type=shape)
    except (OSError, DecodeError):
        return None


def keep_note(kind: str, folder: str, note: object, seconds: float) -> None:
    """Those of its kind that are older than `seconds` are removed."""
    with suppress(OSError, UnicodeError):
        text, place = json.encode(note), _place(kind, folder)
        (partial := place.with_suffix(f".{secrets.token_hex(4)}")).write_bytes(text)
        partial.rename(place)
        for old in place.parent.glob(f"{kind}-*"):
            if old.stat().st_mtime < time.time() - seconds:
                old.unlink()
