"""A local run's pool of workers, which a shared server's runs do not have."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from dagdispatch.client.session import Session
from dagdispatch.errors import UsageError
from dagdispatch.local import launching
from dagdispatch.local.orders import pool_queue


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
    if slots is not None and (type(slots) is not int or slots < 1):
        raise UsageError(f"A run needs at least one slot, and a whole number, not {slots!r}.")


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
def reopening(
    session: Session, run: str, slots: int | None, *, detach: bool, current_env: bool
) -> Iterator[None]:
    """Around a command that may give a run more to do: afterwards, a local run has a pool."""
    check_options(session, slots)
    if session.local:
        launching.await_departure(session.local, session.runs, run)
        if not current_env:
            launching.check_environment(session.local, run)
    yield
    if session.local:
        launching.relaunch(session.local, session.runs, run, slots, detach=detach)
