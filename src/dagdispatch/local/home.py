"""Where the local server keeps things."""

import os
import stat
import sys
from hashlib import sha256
from pathlib import Path
from typing import Final, Self

from dagdispatch.errors import UsageError

_LONGEST_SOCKET_FOLDER: Final = 90
"""Bytes. With a socket's name, that stays under the 104 of macOS."""


def user_folder(variable: str, usual: str, on_macos: str) -> Path:
    """Our folder in one of the XDG base directories."""
    base = os.environ.get(variable, "")
    if not os.path.isabs(base):
        base = os.path.expanduser(on_macos if sys.platform == "darwin" else usual)
    return Path(base, "dagdispatch")


class Home:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.realpath(root))
        self.runs = self.root / "runs"
        """Each run's `DAGDISPATCH_RUN_DIR`."""
        self.private = self.root / "server"
        self.storage = self.private / "storage"
        self.data = self.private / "data"
        self.pools = self.private / "pools"
        self.busy = self.private / "busy"
        """A file for each namespace that may have unfinished runs."""
        self.program = self.private / "program"
        """A link to the server program that the host is to run."""
        self.writer = self.data / "written-by"
        """A link to the last one that could read the data."""
        self.lock = self.private / "host.lock"
        self.log = self.private / "local.log"
        self.server_log = self.private / "server.log"
        self._sockets = _socket_folder(self.private)
        self.host_socket = str(self._sockets / "host.sock")
        self.server_socket = str(self._sockets / "server.sock")

    @classmethod
    def from_env(cls) -> Self:
        named = os.path.expanduser(os.environ.get("DAGDISPATCH_HOME", ""))
        return cls(
            named
            or user_folder("XDG_STATE_HOME", "~/.local/state", "~/Library/Application Support")
        )

    def __str__(self) -> str:
        return f"the local server in {self.root}"

    def prepare(self) -> None:
        """Make the folders, and refuse those that someone else controls."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.root.stat().st_uid not in (0, os.getuid()):
                raise PermissionError(0, "it belongs to another user", str(self.root))
            for folder in (self.private, self.runs, self._sockets, self.pools, self.busy):
                _make_private(folder)
        except OSError as error:
            raise UsageError(
                f"The local server cannot use {error.filename}: {error.strerror}. "
                "Set DAGDISPATCH_HOME to a short path that is yours."
            ) from None


def _socket_folder(private: Path) -> Path:
    name = os.fsencode(private)
    if len(name) <= _LONGEST_SOCKET_FOLDER and str(private).isprintable():
        return private
    # Not under TMPDIR, which may be long, and may differ between two users of one server.
    return Path(f"/tmp/dagdispatch-{os.getuid()}-{sha256(name).hexdigest()[:16]}")


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise PermissionError(0, "it is a link, or belongs to another user", str(folder))
    if found.st_mode & 0o077:
        folder.chmod(0o700)
