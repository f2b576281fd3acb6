"""A bounded copy of the blobs that a machine has fetched. It may lose any of them at any time."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Final

MOST_BYTES: Final = 2 << 30


class Copies:
    def __init__(self, folder: Path, most: int = MOST_BYTES) -> None:
        self._folder = folder
        self._most = most
        self._room = 0
        """Bytes that may be added before it is trimmed again."""

    def get(self, name: str) -> bytes | None:
        with suppress(OSError):
            os.utime(self._folder / name)
            return (self._folder / name).read_bytes()
        return None

    def put(self, name: str, data: bytes) -> None:
        partial = self._folder / f"partial-{secrets.token_hex(8)}"
        try:
            if self._room < len(data):
                self._trim()
            if self._room >= len(data):
                self._room -= len(data)
                partial.write_bytes(data)
                partial.rename(self._folder / name)
        except OSError:
            with suppress(OSError):
                partial.unlink()

    def _trim(self) -> None:
        """Delete the least lately used, to keep within `most` and a tenth of the disk's room."""
        self._folder.mkdir(exist_ok=True)
        found = sorted(
            (e.stat().st_mtime, e.stat().st_size, e.path) for e in os.scandir(self._folder)
        )
        size = sum(each[1] for each in found)
        most = min(self._most, (shutil.disk_usage(self._folder).free + size) // 10)
        for _, bytes_, path in found:
            if size > 0.8 * most:
                Path(path).unlink(missing_ok=True)
                size -= bytes_
        self._room = most // 5
