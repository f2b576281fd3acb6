"""A run that resumes a schedule's run stands for its tick from then on, as a redo would."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from dagdispatch.errors import RefusedError
from dagdispatch.model.graph import Graph
from dagdispatch.model.labels import param_text
from dagdispatch.model.states import RUNNING
from dagdispatch.schedules.firing import TICK, Firing, has_an_order, run_key, with_tick
from dagdispatch.session import Session
from dagdispatch.state.schedules import BEHIND, LIVE, Schedule, Start
from dagdispatch.state.stored import RunInfo
from dagdispatch.state.ticks import Begun, noting
from dagdispatch.submission.resume import resumable
from dagdispatch.submission.submit import check_arguments, submit


def resubmit(
    session: Session,
    graph: Graph,
    *,
    resume: str,
    params: Mapping[str, Any] | None,
    key: str | None,
    **options: Any,
) -> tuple[str, bool]:
    """`submit` with `resume`. If the earlier run was a tick's, the new one is that tick's too."""
    check_arguments(graph, params, key)
    firing, earlier = Firing(session), resumable(session, resume)
    origin, given, store = earlier.origin, dict(params or {}), firing.store
    entry = store.get(origin.schedule) if origin else None
    if origin and entry and (difference := _difference(earlier, graph, given, options["goal"])):
        options["say"](f"This run will not count for {earlier.label}, since {difference}.")
        entry = None
    if not (origin and entry):
        return submit(session, graph, resume=earlier.id, params=params, key=key, **options)
    schedule = entry.schedule
    graph = with_tick(graph, ship=bool(earlier.shipment.snapshot))
    inherited = {n: v for n, v in schedule.params.items() if n in graph.settings.params}
    take = 0 if key and session.runs.with_key(key) else _next_take(firing, schedule, earlier)
    start = Start(origin.tick, take, BEHIND if origin.backfill else LIVE, origin.basis)
    run, joined = submit(
        session,
        graph,
        resume=earlier.id,
        params=inherited | given | {TICK: origin.text},
        key=key or run_key(schedule.name, start),
        origin=firing.origin(schedule, start, ordered=has_an_order(graph)),
        **options,
    )
    begun = Begun(start.tick, take, run, origin.text, start.basis)
    while not joined and (entry := store.get(schedule.name)):
        noted, last = firing.turns(entry.schedule).with_run(start, run), entry.schedule.last
        if last and last.time == start.tick:
            noted = replace(noted, last=replace(last, run=run, note=None))
        if store.swap(entry, noted, noting(session.keys, schedule.name, [begun])):
            break
    return run, joined


def _difference(earlier: RunInfo, graph: Graph, given: Mapping[str, Any], goal: object) -> str:
    """Why the new run cannot stand for the earlier one's tick. Empty if it can."""
    if graph.settings.name != earlier.name:
        return "its graph has another name"
    if any(param_text(earlier.params.get(n, v)) != param_text(v) for n, v in given.items()):
        return "it has other parameters"
    return "--goal leaves tasks out" if goal else ""


def _next_take(firing: Firing, schedule: Schedule, earlier: RunInfo) -> int:
    assert earlier.origin
    origin = earlier.origin
    latest = firing.store.log(schedule.name).get(origin.tick)
    if origin.tick in schedule.owed or (latest and latest.state == RUNNING):
        raise RefusedError(f"{earlier.label} has another run, which has yet to end. Wait for it.")
    if latest and latest.run and latest.basis != origin.basis:
        raise RefusedError(
            f"What {earlier.label} follows has been redone since run {earlier.id}. "
            f"Resume run {latest.run} instead."
        )
    return max(origin.take, latest.take if latest else 0) + 1
