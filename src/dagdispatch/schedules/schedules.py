"""Runs that start by the clock.

A tick is fired in three steps, each safe to repeat and to race: decide on it by a compare-and-swap,
submit its run under a key made of the tick, and note the run. Whoever finds a tick decided and not
noted carries on from there, so it gets one run whoever dies or doubles.
"""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, get_args

from msgspec import structs

from dagdispatch.caching.project import project_of
from dagdispatch.errors import DagDispatchError, NotFoundError, ServerError, UsageError
from dagdispatch.model.graph import Graph
from dagdispatch.phrases import printable, quoted
from dagdispatch.schedules.ticks import Ticks
from dagdispatch.session import Session
from dagdispatch.state.schedules import Overlap, Schedule, Schedules, StoredSchedule, Tick

TICK: Final = "tick"
"""The parameter that holds the tick's time."""
_NAME: Final = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True)
class Fired:
    schedule: str
    tick: str
    run: str | None
    note: str | None
    """Why there is no run."""

    @property
    def outcome(self) -> str:
        return f"{self.tick}: {self.note or f'run {self.run}'}"

    def __str__(self) -> str:
        return printable(f"{self.schedule} at {self.outcome}")


@dataclass(frozen=True)
class ScheduleView:
    """Times are ISO 8601, in the schedule's time zone."""

    name: str
    cron: str
    timezone: str
    overlap: str
    params: dict[str, Any]
    path: str | None
    next: str
    overdue: bool
    """Its next tick is over a minute past, so nothing is firing schedules."""
    last: Fired | None


class Scheduling:
    """`Client.schedules`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def add(
        self,
        graph: Graph,
        cron: str,
        *,
        timezone: str = "UTC",
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        overlap: Overlap = "skip",
        replace: bool = False,
        ship: bool = False,
        say: Callable[[str], object] = lambda _: None,
    ) -> ScheduleView:
        """Check `graph` and keep it, to be run at each tick. `name` defaults to the graph's.

        If it is shipped, its folder is kept as it is now, and `say` is told what was sent.
        """
        from dagdispatch.submission import shipping  # Listing schedules needs none of it.

        name, given = graph.settings.name if name is None else name, dict(params or {})
        _check_options(name, overlap, given)
        ticks, session = Ticks(cron, timezone), self._session
        graph = _checked(graph, given | {TICK: ticks.text(ticks.after(time.time()))}, ship)
        session.prepare_to_write()
        stored, shipment = secrets.token_hex(8), None
        owner = session.keys.scheduled_graph(stored)
        while True:
            old = self._store.get(name)
            if old and not replace:
                raise UsageError(
                    f"There is already a schedule {quoted(name)}. Pass --replace or another --name."
                )
            if shipment is None:
                shipment = shipping.ship(session, graph, owner, say)
                self._store.upload(stored, graph)
                session.storage.ledger.end_wait(owner)
            now, path = session.channel.now(), graph.settings.path
            new = Schedule(
                name, cron, timezone, overlap, given, path, len(graph), stored, ticks.after(now)
            )
            new = structs.replace(new, shipment=shipment, project=project_of(graph.settings))
            if old:
                new = _carrying_on(old.schedule, new, now)
            if self._store.swap(old, new):
                return _view(new, now)

    def all(self) -> list[ScheduleView]:
        if self._session.is_unused():
            return []
        now = self._session.channel.now()
        return [_view(schedule, now) for schedule in self._store.all()]

    def remove(self, name: str) -> None:
        """Runs that it has started go on."""
        while old := self._store.get(name):
            if self._store.remove(old):
                return
        raise NotFoundError(f"No such schedule on {self._session.server}: {quoted(name)}.")

    def fire_due(self) -> Iterator[Fired]:
        """Deal with each tick that is due, the smallest graphs first. Callers may overlap."""
        due = self._store.due(self._session.channel.now())
        for entry in sorted(due, key=lambda entry: entry.schedule.tasks):
            if fired := self._fire(entry):
                yield fired

    @property
    def _store(self) -> Schedules:
        return Schedules(self._session.keys, self._session.channel)

    def _fire(self, entry: StoredSchedule) -> Fired | None:
        """None if another caller got there first."""
        current: StoredSchedule | None = entry
        if entry.schedule.firing is None:
            current = self._store.swap(entry, self._decide(entry.schedule))
        if current and current.schedule.firing is not None:
            tick = self._submit(current.schedule, current.schedule.firing)
            run = tick.run or current.schedule.last_run
            done = structs.replace(current.schedule, firing=None, last=tick, last_run=run)
            current = self._store.swap(current, done)
        return _last(current.schedule) if current else None

    def _decide(self, schedule: Schedule) -> Schedule:
        ticks, now = Ticks(schedule.cron, schedule.timezone), self._session.channel.now()
        tick = ticks.latest(schedule.next, now)
        moved_on = structs.replace(schedule, next=ticks.after(max(now, tick)))
        if schedule.overlap == "skip" and schedule.last_run in self._session.runs.active():
            note = f"skipped, because run {schedule.last_run} had not ended"
            return structs.replace(moved_on, last=Tick(tick, note=note))
        return structs.replace(moved_on, firing=tick)

    def _submit(self, schedule: Schedule, tick: float) -> Tick:
        from dagdispatch.submission.submit import submit  # Listing schedules needs none of it.

        graph = self._store.graph(schedule)
        if graph is None:
            return Tick(tick, note="its stored graph is gone; add the schedule again")
        params = schedule.params | {TICK: Ticks(schedule.cron, schedule.timezone).text(tick)}
        key = f"schedule:{schedule.name}:{tick:.0f}"
        try:
            run, _ = submit(
                self._session,
                graph,
                params=params,
                key=key,
                id_from_key=self._session.server.shared,
                stored=(schedule.shipment, self._session.keys.scheduled_graph(schedule.graph)),
                project=schedule.project,
            )
            return Tick(tick, run)
        except ServerError:
            raise
        except DagDispatchError as error:
            return Tick(tick, note=str(error))


def _check_options(name: str, overlap: str, params: Mapping[str, Any]) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"A schedule's name is 1 to 100 letters, digits, _, . or -, not {quoted(name)}. "
            "Pass another with --name."
        )
    if overlap not in get_args(Overlap):
        raise UsageError(f'overlap is "skip" or "allow", not {quoted(overlap)}.')
    if TICK in params:
        raise UsageError(f'The schedule sets the parameter "{TICK}" itself. Leave it out.')


def _checked(graph: Graph, params: Mapping[str, Any], ship: bool) -> Graph:
    """`graph` with the tick among its parameters. It raises whatever a tick's submit would."""
    from dagdispatch.manifest.checker import check
    from dagdispatch.manifest.prepare import prepare

    graph = graph if graph.checked else check(graph)
    declared = replace(graph.settings, params={TICK: None, **graph.settings.params})
    graph = graph.with_settings(replace(declared, ship=declared.ship or ship), checked=True)
    prepare(graph, params)
    return graph


def _carrying_on(old: Schedule, new: Schedule, now: float) -> Schedule:
    """A replacement loses neither a tick that is due nor sight of the last run."""
    same_times = (old.cron, old.timezone) == (new.cron, new.timezone)
    next = old.next if same_times and old.next <= now else new.next
    return structs.replace(new, next=next, firing=old.firing, last=old.last, last_run=old.last_run)


def _last(schedule: Schedule) -> Fired | None:
    if (last := schedule.last) is None:
        return None
    tick = Ticks(schedule.cron, schedule.timezone).text(last.time)
    return Fired(schedule.name, tick, last.run, last.note)


def _view(schedule: Schedule, now: float) -> ScheduleView:
    due = schedule.due
    return ScheduleView(
        *(schedule.name, schedule.cron, schedule.timezone, schedule.overlap),
        *(schedule.params, schedule.path),
        Ticks(schedule.cron, schedule.timezone).text(due),
        due < now - 60,
        _last(schedule),
    )
