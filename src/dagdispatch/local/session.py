"""A session with the private server, whose dispatcher and pools start when they are needed."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from dagdispatch.clocks import Clocks
from dagdispatch.errors import UsageError
from dagdispatch.local import launching
from dagdispatch.local.home import Home
from dagdispatch.local.on_demand import LocalServer
from dagdispatch.machine import offer_with
from dagdispatch.model.graph import Graph
from dagdispatch.model.offers import GPU, Offer, lacking, refusal
from dagdispatch.session import NewRunsWorkers, Session
from dagdispatch.state.keys import DEFAULT_NAMESPACE

_TO_LOOK_AT = frozenset({"requests", "graph"})


class LocalSession(Session):
    on_demand = True
    server: LocalServer

    def __init__(self, namespace: str | None) -> None:
        super().__init__(LocalServer(Home.from_env(), namespace or DEFAULT_NAMESPACE))

    def is_unused(self) -> bool:
        return self.server.unused

    def summon_dispatcher(self) -> None:
        self.server.wake(dispatcher=True)

    def prepare_to_write(self) -> None:
        if self.server.unused:
            self.summon_dispatcher()
        super().prepare_to_write()

    def check_options(self, slots: int | None, plugins: Sequence[str] = ()) -> None:
        if slots is not None and (type(slots) is not int or slots < 1):
            raise UsageError(f"A run needs at least one slot, and a whole number, not {slots!r}.")

    def offer_for(self, graph: Graph, given: Mapping[str, object]) -> Offer:
        """What a local run has. If a task that surely runs would not fit, the run is refused."""
        offer, graphs, seen = offer_with(given), [graph], set[str]()
        for each in graphs:
            for task in each.tasks.values():
                if _TO_LOOK_AT.isdisjoint(task.__dict__) or task.when or task.completed:
                    continue
                if task.graph and task.graph not in seen:
                    seen.add(task.graph)
                    graphs.append(graph.settings.children[task.graph])
                known = (*(pair for pair in task.requests.items() if not isinstance(pair[1], str)),)
                if lacking(offer, known):
                    raise UsageError(f"Nothing was submitted: {refusal(task.id, known, offer)}.")
        return offer

    @contextmanager
    def opening(
        self, run: str, path: str | None, slots: int | None, key: str | None, offer: Offer
    ) -> Iterator[NewRunsWorkers]:
        """The run's pool starts while it is planned."""
        if fleet := os.environ.get("DAGDISPATCH_FLEET"):
            raise UsageError(
                f"This is a task on {fleet}, whose URL tasks are not given. On a private server "
                "the run would ignore that fleet's mutexes and caps. To use the fleet, give the "
                'task `env: {DAGDISPATCH_REDIS_URL: "${{ env.DAGDISPATCH_REDIS_URL }}"}` and set '
                "that variable on the worker. To run privately, unset DAGDISPATCH_FLEET."
            )
        place = launching.place_for(path, slots)
        place.offer = {GPU: [], **offer}
        self.summon_dispatcher()
        if key and self.runs.with_key(key):
            yield NewRunsWorkers(place.slots, launching.pool_queue(run))
            return
        pool = launching.launch(self.server, run, place)
        try:
            self.server.check(self.channel)
            yield pool
        finally:
            if not self.hosts(run):
                pool.close()  # If it finds no run, it leaves.

    @contextmanager
    def reopening(
        self, run: str, slots: int | None, *, detach: bool, current_env: bool
    ) -> Iterator[None]:
        """Afterwards the run has a pool, if it needs one."""
        launching.await_departure(self.server, self.runs, run)
        if not current_env:
            launching.check_environment(self.server, run)
        yield
        launching.relaunch(self.server, self.runs, run, slots, detach=detach)

    def remove_files(self, runs: Sequence[str]) -> None:
        from dagdispatch.storage.collection import delete_unused

        home = self.server.home
        for folder in home.runs.glob("[!.]*"):  # Also those that stayed for one of these to resume.
            if self.runs.reader.was_deleted(folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        for run in runs:
            (home.pools / run).unlink(missing_ok=True)
            self.storage.ledger.release(self.keys.run(run).meta, "lapsed")
        delete_unused(self.storage, 0)

    def hosts(self, run: str) -> bool:
        return launching.owned(run) is not None

    def await_exit_handlers(self, run: str) -> None:
        if pool := launching.owned(run):
            with suppress(ValueError):  # Another thread has closed it.
                pool.has_left(2 * Clocks.from_env().stop_grace)
