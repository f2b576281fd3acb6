"""Gives a local run its pool: a fresh process with the caller's environment and import path."""

import atexit
import os
import re
import select
import socket
import sys
import time
from contextlib import suppress
from typing import BinaryIO, Final

from msgspec import DecodeError, Struct, json

from dagdispatch.disk import graph_folder, try_lock
from dagdispatch.errors import RefusedError, UsageError
from dagdispatch.local.on_demand import LocalServer
from dagdispatch.local.spawning import start_pool
from dagdispatch.machine import usable_cpus
from dagdispatch.phrases import some
from dagdispatch.session import NewRunsWorkers
from dagdispatch.state.runs import Runs

JOINED: Final = b"joined\n"
"""The pool's answer to its orders. Any other line says why it could not start."""
OWNED: Final = b"o"
"""The run exists. If the socket closes after this, the submitter was killed."""
RELEASED: Final = b"r"
"""The run exists, and goes on without the submitter."""
RETIRED: Final = b"retired\n"
"""The pool's last word: the run has ended, and its calls' exit handlers have run."""
_QUIETLY: Final = getattr(socket, "MSG_NOSIGNAL", 0)
_HANDOVER: Final = 5.0
"""How long the pool of a run that has ended may take to notice."""

_OF_THE_TERMINAL: Final = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|(WAYLAND_)?DISPLAY|XAUTHORITY|WINDOW(ID|PATH)?|STY|MAIL|PS\d"
    r"|LS_?COLORS|MOTD_SHOWN|GPG_TTY|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|NO_COLOR"
    r"|(COLOR|I|WEZ|LC_)?TERM.*|TMUX.*|(SSH|XDG_SESSION|XDG_SEAT|XDG_VTNR|DBUS|VTE|GNOME_TERMINAL"
    r"|KONSOLE|KITTY|ALACRITTY|GHOSTTY|ZELLIJ|WT|WSL|VSCODE|XPC|DAGDISPATCH)(_.*)?|__CF.*"
)
"""Variables that differ from one shell to the next without anyone having set them."""
_owned: dict[tuple[int, str], "Launch"] = {}
"""By process and run: those that are cancelled if this process is killed."""


class Place(Struct):
    """What a run's later pools take over from its first. It is kept in the pool's lock file."""

    directory: str
    slots: int
    script_folder: str | None = None
    variables: list[str] = []
    """The names in the environment of the latest pool."""
    offer: dict[str, float | list[str]] = {}


class Orders(Struct):
    """The first line."""

    namespace: str
    run: str
    place: Place
    import_path: list[str]


def pool_queue(run: str) -> str:
    return f"local-{run}"


def place_for(graph_path: str | None, slots: int | None) -> Place:
    if graph_path:
        return Place(graph_folder(graph_path), slots or usable_cpus())
    return Place(os.getcwd(), slots or usable_cpus(), os.path.abspath(sys.path[0]))


def _variables() -> set[str]:
    return {
        name for name in os.environ if name.isprintable() and not _OF_THE_TERMINAL.fullmatch(name)
    }


class Launch(NewRunsWorkers):
    """A pool, from its start until it is left to itself."""

    def __init__(self, server: LocalServer, run: str, place: Place, lock: BinaryIO) -> None:
        super().__init__(place.slots, pool_queue(run))
        self._log = server.home.log
        self._run = run
        place.variables = sorted(_variables())
        lock.truncate(0)
        lock.write(json.encode(place))
        lock.flush()
        folders = filter(None, (place.script_folder, *map(os.path.abspath, sys.path)))
        orders = json.encode(Orders(server.namespace, run, place, list(folders)))
        self._socket = start_pool(server.home)
        with suppress(OSError):
            socket.send_fds(self._socket, [b"l"], [lock.fileno()], _QUIETLY)
        self._say(orders + b"\n")

    def await_joining(self) -> None:
        answer = b""
        with suppress(OSError), self._socket.makefile("rb") as lines:
            answer = lines.readline()
        if answer != JOINED:
            self.close()
            why = answer.decode(errors="replace").strip() or f"see {self._log}"
            raise UsageError(f"The run's local workers did not start: {why}")

    def hand_over(self, *, detach: bool) -> None:
        """The run exists now. Unless `detach`, it is cancelled if this process is killed."""
        _forget_ended()
        if detach:
            self.release()
        else:
            self._say(OWNED)
            _owned[os.getpid(), self._run] = self

    def release(self) -> None:
        self._say(RELEASED)
        self.close()

    def close(self) -> None:
        self._socket.close()

    def has_left(self, seconds: float = 0) -> bool:
        """All that it says after joining is that it has retired."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * seconds))

    def _say(self, words: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(words, _QUIETLY)


def launch(server: LocalServer, run: str, place: Place) -> Launch:
    """Start the first pool of a run that is about to be stored."""
    with _lock_file(server, run) as lock:
        try_lock(lock.fileno())
        return Launch(server, run, place, lock)


def await_departure(server: LocalServer, runs: Runs, run: str) -> None:
    """Let the pool of an ended run go, so that what reopens the run gets fresh code."""
    give_up = time.monotonic() + _HANDOVER
    while runs.summary(run).header.ended is not None and time.monotonic() < give_up:
        with _lock_file(server, run) as lock:
            if try_lock(lock.fileno()):
                return
        time.sleep(0.005)


def relaunch(server: LocalServer, runs: Runs, run: str, slots: int | None, *, detach: bool) -> None:
    """Start another pool, if the run is unfinished and has none."""
    summary = runs.summary(run)
    with _lock_file(server, run) as lock:
        if summary.header.ended is not None or not try_lock(lock.fileno()):
            return
        place = _last_place(lock) or place_for(summary.info.path, slots)
        place.slots = slots or place.slots
        pool = Launch(server, run, place, lock)
    pool.await_joining()
    pool.hand_over(detach=detach)


def _last_place(lock: BinaryIO) -> Place | None:
    lock.seek(0)
    with suppress(DecodeError):
        return json.decode(lock.read(), type=Place)
    return None


def check_environment(server: LocalServer, run: str) -> None:
    """Refuse to give a run a new pool that lacks variables which its last one had."""
    with _lock_file(server, run) as lock:
        place = _last_place(lock) if try_lock(lock.fileno()) else None
    if place and (gone := sorted(set(place.variables) - _variables())):
        raise RefusedError(
            f"Run {run} ran with variables that are not set here: {some(gone, most=20)}. Nothing "
            "was changed. Set them, or pass --current-env to go on without them."
        )


def owned(run: str) -> Launch | None:
    return _owned.get((os.getpid(), run))


def _lock_file(server: LocalServer, run: str) -> BinaryIO:
    server.home.prepare()
    return (server.home.pools / run).open("a+b")


def _forget_ended() -> None:
    for key, pool in list(_owned.items()):
        with suppress(ValueError, KeyError):  # Another thread may have come first.
            if pool.has_left():
                del _owned[key]
                pool.close()


@atexit.register
def _release_all() -> None:
    """A program that simply ends leaves its runs going."""
    for (process, _), pool in list(_owned.items()):
        if process == os.getpid():
            pool.release()
