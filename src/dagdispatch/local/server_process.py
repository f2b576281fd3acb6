"""The real server, as the host's child."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Final

from dagdispatch.errors import UnfitServerError
from dagdispatch.local.home import Home

_SETTINGS: Final = {
    "port": "0",
    "unixsocketperm": "600",
    "appendonly": "yes",
    "save": "",
    "maxmemory-policy": "noeviction",
    # Each cold start replays what was appended since the last rewrite.
    "auto-aof-rewrite-min-size": "4mb",
}
_UNREADABLE: Final = ("format version", "Wrong signature", "Bad file format", "Unknown command")
_GUARD: Final = 'exec 3<&0; { read -r _ <&3 || kill $$; } & exec "$@"'
"""Stops the server when the host's pipe closes without a word, as it does on `kill -9`."""


def _cut_zeros(home: Home) -> None:
    """A power cut can leave zeros where the append-only file's last writes were to go."""
    for file in (*home.data.glob("appendonlydir/*.incr.aof"), *home.data.glob("appendonly.aof")):
        with suppress(OSError), file.open("r+b") as opened:
            opened.seek(-1, os.SEEK_END)
            if opened.read() == b"\0":
                copy = shutil.copy(file, home.private / f"{file.name}.{time.time():.0f}.damaged")
                opened.truncate(len(file.read_bytes().rstrip(b"\0")))
                print(f"Cut the zeros off {file}. It is kept as it was in {copy}.", file=sys.stderr)


class ServerProcess:
    def __init__(self, home: Home, lock: int) -> None:
        """Return once it answers. It shares `lock`, so no second one can open the same data."""
        self._home = home
        self._program = os.readlink(home.program)
        home.data.mkdir(exist_ok=True)
        _cut_zeros(home)
        settings = _SETTINGS | {"unixsocket": home.server_socket}
        options = [word for name, value in settings.items() for word in (f"--{name}", value)]
        with home.server_log.open("wb") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "dagdispatch-guard", self._program, *options],
                cwd=home.data,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
            )
        while not self._answers():
            if not self.alive:
                self.stop()
                raise UnfitServerError(self._why_not())
            time.sleep(0.002)
        if not home.writer.exists():
            home.writer.unlink(missing_ok=True)
            home.writer.symlink_to(self._program)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # With a full disk it refuses to go.
        self._process.kill()
        self._process.communicate(b"\n")

    def _answers(self) -> bool:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.connect(self._home.server_socket)
            probe.sendall(b"PING\r\n")
            return probe.recv(64).startswith(b"+PONG")
        return False

    def _why_not(self) -> str:
        home = self._home
        lines = home.server_log.read_text(errors="replace").splitlines()
        if any(sign in line for line in lines for sign in _UNREADABLE):
            return (
                f"{self._program} cannot read the data of {home}: a newer server wrote it, or it "
                f"is damaged (see {home.server_log}). Put that server on PATH, or delete "
                f"{home.data} to forget the earlier runs."
            )
        last = lines[-1].rstrip(".") if lines else "it said nothing"
        return f"{self._program} did not start as {home}: {last}. See {home.server_log}."
