"""What a local run needs around it that a shared server's runs do not: a pool, and its plugins."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from runpy import run_path
from typing import Self

from dagdispatch.client.session import Session
from dagdispatch.errors import UsageError
from dagdispatch.graph.errors import printable, quoted
from dagdispatch.local import launching
from dagdispatch.local.orders import pool_queue
from dagdispatch.readiness.plugins import load_plugins


def check_options(session: Session, slots: int | None, plugins: Sequence[str] = ()) -> None:
    if slots is not None and not session.local:
        raise UsageError(
            f"Slots (-j) are for local runs. On {session.server} the workers bring their own: "
            "use `dagdispatch worker -j N`, or maxParallel in the graph."
        )
    if plugins and not session.local:
        raise UsageError(
            f"Plugins given at submit are for local runs. On {session.server}, start the "
            "dispatchers with --plugin MODULE."
        )
    if slots is not None and slots < 1:
        raise UsageError(f"A run needs at least one slot, not {slots}.")


def plugin_files(plugins: Sequence[str]) -> tuple[str, ...]:
    """Load each module or .py file here, so that a bad one is refused now, and give its path."""
    return tuple(map(_plugin_file, [plugins] if isinstance(plugins, str) else plugins))


def _plugin_file(plugin: str) -> str:
    if plugin.endswith(".py"):
        try:
            run_path(plugin)
        except (Exception, SystemExit) as error:
            why = f"The plugin {quoted(plugin)} cannot be loaded: {type(error).__name__}: {error}."
            raise UsageError(printable(why)) from error
        return os.path.abspath(plugin)
    load_plugins([plugin])
    if not (file := getattr(sys.modules[plugin], "__file__", None)):
        raise UsageError(f"The plugin {quoted(plugin)} has no file. Name a module or a .py file.")
    return os.path.abspath(str(file))


class Pooling:
    """A new run's pool, which starts while the run is planned. On a shared server there is none."""

    def __init__(
        self, session: Session, run: str, path: str | None, slots: int | None, key: str | None
    ) -> None:
        self._session = session
        self._run = run
        self._launch: launching.Launch | None = None
        self.queue = pool_queue(run) if session.local else None
        if local := session.local:
            self._place = launching.place_for(path, slots)
            local.wake(dispatcher=True)
            if not (key and session.runs.has_key(key)):
                self._launch = launching.launch(local, run, self._place)

    def slots(self) -> int | None:
        if self._session.local:
            return self._place.slots
        return sum(worker.slots for worker in self._session.fleet().workers.values()) or None

    def await_workers(self) -> None:
        if self._launch:
            self._launch.await_joining()

    def settle(self, stored: str, *, detach: bool) -> None:
        """`stored` is another run if that had the key first. It has its own pool."""
        if stored == self._run and self._launch:
            self._launch.hand_over(detach=detach)
            self._launch = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._launch:
            self._launch.close()  # It finds no run, and leaves.


@contextmanager
def reopening(session: Session, run: str, slots: int | None, *, detach: bool) -> Iterator[None]:
    """Around a command that may give a run more to do: afterwards, a local run has a pool."""
    check_options(session, slots)
    if session.local:
        launching.await_departure(session.local, session.runs, run)
    yield
    if session.local:
        launching.relaunch(session.local, session.runs, run, slots, detach=detach)
