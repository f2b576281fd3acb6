"""From a graph to a stored run: check it, order its tasks, upload it."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from runpy import run_path
from typing import Any, Final

from dagdispatch.caching.project import project_of
from dagdispatch.collector import collector_paused
from dagdispatch.errors import ServerError, UsageError
from dagdispatch.manifest.cache_marks import uses_cache
from dagdispatch.manifest.prepare import prepare
from dagdispatch.model.demand import TINY
from dagdispatch.model.graph import Graph
from dagdispatch.model.plugins import load_plugins
from dagdispatch.model.states import SUCCESS
from dagdispatch.phrases import printable, quoted
from dagdispatch.planning.priority import expected_seconds, ranks
from dagdispatch.session import Session
from dagdispatch.state.ledger import Ledger
from dagdispatch.state.messages import Shipment
from dagdispatch.state.stored import Origin, RunInfo, hooks_of
from dagdispatch.state.submit import Resumed, new_run_id, store_run
from dagdispatch.storage.writer import share
from dagdispatch.submission import shipping
from dagdispatch.submission.shipping import Say

MEASURED_TASKS: Final = 20_000
"""Larger graphs are not worth reading the times of earlier runs for."""
REMEMBERED_RESUMES: Final = 20
_MAY_WAIT: Final = frozenset({"requests", "delay", "poll", "in_order"})
_IMPORTERS: Final = (("dagdispatch.worker.calls", "load"), ("dagdispatch.manifest.modules", "_run"))


def submit(
    session: Session,
    graph: Graph,
    *,
    params: Mapping[str, Any] | None = None,
    key: str | None = None,
    goal: str | Sequence[str] = (),
    exec: str | Sequence[str] | None = None,
    fail_fast: bool = False,
    no_cache: bool = False,
    slots: int | None = None,
    plugins: Sequence[str] = (),
    detach: bool = False,
    resume: str | None = None,
    ship: bool = False,
    say: Say = lambda _: None,
    offer: Mapping[str, object] | None = None,
    id_from_key: bool = False,
    stored: tuple[Shipment, str] | None = None,
    project: str = "",
    origin: Origin | None = None,
    counted_from: float | None = None,
) -> tuple[str, bool]:
    """The run, and whether it is an earlier one that has the key.

    With `id_from_key`, a run that the server forgot gets its id again, and so its workers' work.
    `stored` is a schedule's shipment, with the key that owns its blobs. A deadline is
    `counted_from` that time, or else from now.
    """
    _refuse_on_import()
    check_arguments(graph, params, key)
    session.check_options(slots, plugins)
    files = plugin_files(plugins)
    with collector_paused():
        graph = prepare(graph, params, goal, exec, ship=ship)
        settings, earlier = graph.settings, None
        for note in settings.notes:
            say(note)
        if resume is not None:
            from dagdispatch.submission.resume import resumable, resume_from  # They load the cache.

            earlier = resumable(session, resume)
        run = new_run_id(f"{session.server.namespace}:{key}" if id_from_key else None)
        owner = session.keys.run(run).meta
        offered = session.offer_for(graph, offer or {})
        opening = session.opening(run, settings.path, slots, key, offered)
        with opening as workers, _pins(session, owner):
            slots, shipment = workers.slots, Shipment()
            if (settings.ship or settings.requirements) and not (
                key and session.runs.with_key(key)
            ):
                if stored:
                    shipment = _of_a_schedule(session, owner, *stored)
                else:
                    shipment = shipping.ship(session, graph, owner, say, earlier)
            measured = _measured(session, graph)
            order = ranks(graph, slots, measured)
            resumed = (
                resume_from(session, earlier, graph, shipment, owner) if earlier else Resumed()
            )
            kept = resumed.kept
            expected = (
                None
                if kept or _has_unknown_waits(graph)
                else expected_seconds(graph, order, slots, measured)
            )
            workers.await_joining()
            created, deadline = session.channel.now(), settings.deadline
            info = RunInfo(
                id=run,
                name=settings.name,
                created=created,
                limits=settings.limits,
                params=dict(settings.params),
                path=settings.path,
                key=key,
                fail_fast=bool(fail_fast),
                no_cache=bool(no_cache),
                sorter=settings.sorter,
                filters=tuple(settings.filters),
                webhook=hooks_of(settings.webhook) or None,
                pool=workers.queue,
                plugins=files,
                expected_seconds=expected,
                resumes=(earlier.id, *earlier.resumes)[:REMEMBERED_RESUMES] if earlier else (),
                shipment=shipment,
                project=project or (project_of(settings) if uses_cache(graph) else ""),
                origin=origin,
                due=(counted_from or created) + deadline if deadline else None,
            )
            standing = store_run(session.channel, session.keys, info, graph, order, resumed)
            if standing == run:
                if stored and shipment.snapshot:  # A rival that failed may have let them go.
                    share(session.storage, stored[1], owner, 0)
                workers.hand_over(detach=detach)
            return standing, standing != run


def _of_a_schedule(session: Session, owner: str, stored: Shipment, holder: str) -> Shipment:
    if stored.snapshot and not share(session.storage, holder, owner, shipping.UNTIL_STORED):
        raise ServerError("The schedule was replaced while its run was being submitted.")
    return shipping.for_another_run(stored)


def _has_unknown_waits(graph: Graph) -> bool:
    return not all(_MAY_WAIT.isdisjoint(task.__dict__) for task in graph.tasks.values())


@contextmanager
def _pins(session: Session, owner: str) -> Iterator[None]:
    """Afterwards they last only if the run exists, which even a submit that failed may not know."""
    try:
        yield
    finally:
        with suppress(ServerError):
            Ledger(session.keys, session.channel).end_wait(owner)


def check_arguments(graph: object, params: object, key: object) -> None:
    """No dispatcher could read a run that was stored with a value of the wrong type."""
    if not isinstance(graph, Graph):
        raise UsageError(
            f"submit takes a Graph, not a {type(graph).__name__}. "
            "Make one with load(FILE), Graph() or Graph.from_mapping()."
        )
    if params is not None and not isinstance(params, Mapping):
        raise UsageError(f"params maps each name to its value, unlike {quoted(params)}.")
    if key is not None and not (isinstance(key, str) and key and key.isprintable()):
        raise UsageError(f"A key is printable text that is not empty, unlike {key!r}.")


def _refuse_on_import() -> None:
    """A script that submits whenever it is imported would do so again for each task it holds."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _IMPORTERS:
            raise UsageError(
                "This module submits a run when it is imported, and a worker imports it to call "
                'its functions. Put the submit under `if __name__ == "__main__":`.'
            )


def _measured(session: Session, graph: Graph) -> dict[str, float]:
    """How long each task with no estimate took, the last time that it was executed."""
    if len(graph) > MEASURED_TASKS:
        return {}
    runs, measured = session.runs, dict[str, float]()
    missing = [task.id for task in graph.tasks.values() if task.estimate is None]
    for earlier in runs.summaries(runs.earlier(graph.settings.name, graph.settings.path)):
        ended, done = earlier.header.ended, earlier.counts.states[SUCCESS]
        if not missing or (ended and ended - earlier.info.created < done * TINY / 20):
            break
        for task, record in zip(
            missing, runs.reader.records(earlier.info.id, missing), strict=True
        ):
            executed = record.state == SUCCESS and not record.notes.how
            if executed and record.started and record.ended:
                measured[task] = record.ended - record.started
        missing = [task for task in missing if task not in measured]
    return measured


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
