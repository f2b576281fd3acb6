"""From a graph to a stored run: check it, order its tasks, upload it."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final

from dagdispatch.client.session import Session
from dagdispatch.graph.dag import Graph
from dagdispatch.manifest.prepare import prepare
from dagdispatch.planning.order import expected_seconds, ranks
from dagdispatch.readiness.policy import TINY
from dagdispatch.readiness.states import SUCCESS
from dagdispatch.store.stored import RunInfo
from dagdispatch.store.submit import new_run_id, store_run

MEASURED_TASKS: Final = 20_000
"""Larger graphs are not worth reading the times of earlier runs for."""


def submit(
    session: Session,
    graph: Graph,
    *,
    params: Mapping[str, Any] | None,
    key: str | None,
    goal: str | Sequence[str],
    exec: str | Sequence[str] | None,
    fail_fast: bool,
    no_cache: bool,
) -> str:
    with _collector_off():
        graph = prepare(graph, params, goal, exec)
        session.server.check(session.channel)
        fleet, settings = session.fleet(), graph.settings
        slots = sum(worker.slots for worker in fleet.workers.values()) or None
        measured = _measured(session, graph)
        order = ranks(graph, slots, measured)
        info = RunInfo(
            id=new_run_id(),
            name=settings.name,
            created=session.channel.now(),
            limits=settings.limits,
            params=dict(settings.params),
            path=settings.path,
            key=key,
            fail_fast=fail_fast,
            no_cache=no_cache,
            sorter=settings.sorter,
            filters=tuple(settings.filters),
            webhook=settings.webhook,
            expected_seconds=expected_seconds(graph, order, slots, measured),
        )
        return store_run(session.channel, session.keys, info, graph, order, {})


@contextmanager
def _collector_off() -> Iterator[None]:
    """Submitting makes many objects and no garbage, which the collector would scan in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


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
            executed = record.state == SUCCESS and "how" not in (record.notes or {})
            if executed and record.started and record.ended:
                measured[task] = record.ended - record.started
        missing = [task for task in missing if task not in measured]
    return measured
