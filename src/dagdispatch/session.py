"""A client's dealings with its server. `local.session` has the form for the private one."""

import os
import shlex
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Final, TypeVar

from dagdispatch.errors import ServerError, UnfitServerError, UsageError
from dagdispatch.model.offers import Offer
from dagdispatch.state.channel import Channel
from dagdispatch.state.fleet import Fleet, read_fleet
from dagdispatch.state.keys import DEFAULT_NAMESPACE
from dagdispatch.state.runs import Runs, Summary
from dagdispatch.state.server import Server

if TYPE_CHECKING:
    from dagdispatch.model.graph import Graph
    from dagdispatch.storage.blobs import Storage

T = TypeVar("T")

OUTAGE: Final = 60.0
"""How long something that is already waiting keeps trying to reach the server."""
_PAUSE: Final = 0.2


class NewRunsWorkers:
    """The workers of a run that is being submitted. A shared server's are there already."""

    def __init__(self, slots: int | None, queue: str | None = None) -> None:
        self.slots = slots
        self.queue = queue
        """The one queue of a pool of its own."""

    def await_joining(self) -> None:
        """Call before the run is stored."""

    def hand_over(self, *, detach: bool) -> None:
        """Call once the run is stored."""


class _Connection:
    """One thread's. It is closed when that thread ends."""

    def __init__(self, server: Server) -> None:
        self.pid = os.getpid()
        self.channel = server.client_channel()
        self.runs = Runs(server, self.channel)
        weakref.finalize(self, self.channel.close).atexit = False


class Session:
    """It has a connection for each thread, and is patient through outages."""

    on_demand = False
    """Its dispatcher and workers start by themselves when a run needs them."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.keys = server.keys
        self._local = threading.local()
        self._all: weakref.WeakSet[_Connection] = weakref.WeakSet()

    @staticmethod
    def at(url: str, namespace: str | None) -> "Session":
        return Session(Server(url, namespace or DEFAULT_NAMESPACE))

    @property
    def channel(self) -> Channel:
        return self._own().channel

    @property
    def runs(self) -> Runs:
        return self._own().runs

    @property
    def storage(self) -> "Storage":
        from dagdispatch.storage.blobs import Storage  # `status` needs none of it.

        return Storage(self.server, self.channel)

    def fleet(self) -> Fleet:
        return read_fleet(self.channel, self.keys).living()

    def ping(self) -> None:
        self.channel.one("PING")

    def is_unused(self) -> bool:
        """Nothing was ever stored, which can be told without starting a server."""
        return False

    def summon_dispatcher(self) -> None:
        """See that a dispatcher is running. On a shared server that is the operator's job."""

    def prepare_to_write(self) -> None:
        """Refuse a server that is unfit."""
        self.server.check(self.channel)

    def check_options(self, slots: int | None, plugins: Sequence[str] = ()) -> None:
        if slots is not None:
            raise UsageError(
                f"Slots (-j) are for local runs. On {self.server} the workers bring their own: "
                "use `dagdispatch worker -j N`, or maxParallel in the graph."
            )
        if plugins:
            raise UsageError(
                f"Plugins given at submit are for local runs. On {self.server}, start the "
                "dispatchers with --plugin MODULE."
            )

    def offer_for(self, graph: "Graph", given: Mapping[str, object]) -> Offer:
        """What a new run's own workers offer."""
        if given:
            raise UsageError(
                f"An offer at submit is for local runs. On {self.server}, use "
                "`dagdispatch worker --offer`."
            )
        return {}

    @contextmanager
    def opening(
        self, run: str, path: str | None, slots: int | None, key: str | None, offer: Offer
    ) -> Iterator[NewRunsWorkers]:
        """Around the planning and storing of a new run."""
        self.server.check(self.channel)
        yield NewRunsWorkers(sum(worker.slots for worker in self.fleet().workers.values()) or None)

    @contextmanager
    def reopening(
        self, run: str, slots: int | None, *, detach: bool, current_env: bool
    ) -> Iterator[None]:
        """Around a command that may give a run more to do."""
        yield

    def hosts(self, run: str) -> bool:
        """Whether the run is cancelled if this process is killed or interrupted."""
        return False

    def await_exit_handlers(self, run: str) -> None:
        """Wait for the exit handlers of an ended run's calls, if this process hosts the run."""

    def command(self, *words: str) -> str:
        """A command to paste into this shell. It reaches the same server, and shows no password."""
        server, line = self.server, ["dagdispatch", *words]
        if server.shared and server.url != os.environ.get("DAGDISPATCH_REDIS_URL"):
            line += "--redis-url", server.url if server.url == server.label else "URL"
        if server.namespace != (os.environ.get("DAGDISPATCH_NAMESPACE") or DEFAULT_NAMESPACE):
            line += "--namespace", server.namespace
        return shlex.join(line)

    def patiently(self, action: Callable[[], T], until: float | None = None) -> T:
        """Repeat `action` while the server is away, at most `until` this monotonic time."""
        give_up = None
        while True:
            try:
                return action()
            except UnfitServerError:
                raise
            except ServerError:
                give_up = give_up or min(time.monotonic() + OUTAGE, until or float("inf"))
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_PAUSE)

    def await_ending(self, run: str, seconds: float, until: float | None) -> Summary:
        """The run once it has ended or after `seconds`, read `patiently`."""
        return self.patiently(lambda: self.runs.await_ending(run, seconds), until)

    def remove_files(self, runs: Sequence[str]) -> None:
        """Remove the files of runs that were deleted. On a shared server, workers see to that."""

    def close(self) -> None:
        self._local = threading.local()
        for own in [*self._all]:
            own.channel.close()

    def _own(self) -> _Connection:
        own: _Connection | None = getattr(self._local, "own", None)
        if own is None or own.pid != os.getpid():
            own = self._local.own = _Connection(self.server)
            self._all.add(own)
        return own
