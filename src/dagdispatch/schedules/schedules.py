"""Adding, listing and steering schedules."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, get_args

from msgspec import structs

from dagdispatch.caching.project import project_of
from dagdispatch.errors import NotFoundError, RefusedError, UsageError
from dagdispatch.model.graph import Graph
from dagdispatch.phrases import quoted, some
from dagdispatch.schedules.firing import (
    TICK,
    Fired,
    Firing,
    has_an_order,
    run_key,
    steered,
    with_tick,
)
from dagdispatch.schedules.late_ticks import is_watched
from dagdispatch.schedules.ticks import Ticks, followed, ticks_of
from dagdispatch.schedules.turns import Decision
from dagdispatch.session import Session
from dagdispatch.state.schedules import CatchUp, Era, Overlap, Schedule, Schedules
from dagdispatch.state.stored import hooks_of

_NAME: Final = re.compile(r"\w[\w.-]{0,99}")
_CARRIED_ON: Final = (
    *("firing", "last", "last_run", "added", "paused", "queue", "behind", "backfills", "going"),
    *("last_success", "left_out", "former", "last_backfilled"),
)
_MOST_ERAS: Final = 20


@dataclass(frozen=True)
class BackfillView:
    first: str
    last: str
    total: int
    started: int
    max_runs: int


@dataclass(frozen=True)
class ScheduleView:
    """Ticks are ISO 8601, in the schedule's time zone. A follower has no `cron` and no `next`."""

    name: str
    cron: str | None
    timezone: str
    overlap: str
    params: dict[str, Any]
    path: str | None
    next: str | None
    overdue: bool
    """Its next tick is over a minute past, so nothing is firing schedules."""
    last: Fired | None
    graph: str
    paused: bool
    after: list[str]
    catch_up: str
    queued: int
    """Ticks that wait for an earlier run to end, or for `resume`."""
    last_success: float | None
    backfills: list[BackfillView]
    version: str
    """Pass it as `seen` to have a change refused if the schedule was changed meanwhile."""


class Scheduling:
    """`Client.schedules`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._firing = Firing(session)

    def add(
        self,
        graph: Graph,
        cron: str | None = None,
        *,
        timezone: str | None = None,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        overlap: Overlap | None = None,
        catch_up: CatchUp | None = None,
        after: str | Sequence[str] = (),
        replace: bool = False,
        ship: bool = False,
        say: Callable[[str], object] = lambda _: None,
    ) -> ScheduleView:
        """Check `graph` and keep it, to be run at each tick. `name` defaults to the graph's.

        In place of `cron`, `after` names schedules whose successes it follows.
        If it is shipped, its folder is kept as it is now, and `say` is told what was sent.
        """
        from dagdispatch.manifest.prepare import prepare  # Listing schedules needs neither.
        from dagdispatch.submission import shipping

        name, given = graph.settings.name if name is None else name, dict(params or {})
        leaders = (*dict.fromkeys([after] if isinstance(after, str) else after),)
        _check_timing(cron, leaders, timezone, catch_up)
        graph = with_tick(graph, ship=ship)
        ordered = has_an_order(graph)  # A tick that was left out could only follow out of order.
        overlap = overlap or ("queue" if leaders or ordered else "skip")
        catch_up = catch_up or ("all" if ordered and not leaders else "latest")
        _check_options(name, overlap, catch_up, given)
        session, stored, shipment = self._session, secrets.token_hex(8), None
        timing = cron or "", "UTC" if timezone is None else timezone, overlap
        new = Schedule(name, *timing, given, graph.settings.path, len(graph), stored, 0.0)
        new = structs.replace(new, after=leaders, catch_up=catch_up, ordered=ordered)
        ticks = self._ticks_of_new(new)
        prepare(graph, given | {TICK: ticks.text(ticks.after(time.time()))})  # As a tick will.
        session.prepare_to_write()
        store, owner = self._firing.store, session.keys.scheduled_graph(stored)
        while True:
            old = store.get(name)
            if old and not replace:
                raise UsageError(
                    f"There is already a schedule {quoted(name)}. Pass --replace or another --name."
                )
            if shipment is None:
                shipment = shipping.ship(session, graph, owner, say)
                store.upload(stored, graph)
                session.storage.ledger.end_wait(owner)
            now = session.channel.now()
            new = structs.replace(new, shipment=shipment, added=now, next=float(ticks.after(now)))
            whole = _of_graph(structs.replace(new, watched=(now, now)), graph)
            whole = _carrying_on(store, old.schedule, whole, now) if old else whole
            if store.swap(old, whole):
                self._wake_followers(name)
                return self._view(whole, now)

    def all(self) -> list[ScheduleView]:
        if self._session.is_unused():
            return []
        now = self._session.channel.now()
        return [self._view(schedule, now) for schedule in self._firing.store.all()]

    def get(self, name: str) -> ScheduleView:
        return self._view(self._firing.get(name).schedule, self._session.channel.now())

    def remove(self, name: str) -> None:
        """Runs that it has started go on, and its history stays."""
        while True:
            old, store = self._firing.get(name), self._firing.store
            if followers := [each.name for each in store.all() if name in each.after]:
                raise RefusedError(f"First remove what follows {quoted(name)}: {some(followers)}.")
            if store.remove(old):
                return

    def pause(self, name: str, *, seen: str | None = None) -> ScheduleView:
        """Skip its ticks until `resume`; those of a follower are queued. Runs and backfills go
        on."""
        return self._set_paused(name, seen, paused=True)

    def resume(self, name: str, *, seen: str | None = None) -> ScheduleView:
        return self._set_paused(name, seen, paused=False)

    def trigger(self, name: str, *, seen: str | None = None) -> Fired:
        """Start a run whose tick is this second, whatever else is going on."""
        firing, session = self._firing, self._session
        firing.get(name)
        session.prepare_to_write()
        tick, start = int(session.channel.now()), None
        while True:
            entry = firing.get(name)
            schedule = entry.schedule
            if start and schedule.starting != start:  # A dispatcher has carried on.
                run = session.runs.with_key(run_key(name, start))
                note = None if run else "it could not be submitted; `history` says why"
                return Fired(name, ticks_of(firing.store, schedule).text(tick), run, note)
            if schedule.starting:
                if (fired := firing.finish_start(entry, detach=True)) and start:
                    return fired
            elif stored := firing.store.swap(
                entry, firing.turns(steered(schedule, seen)).on_request(tick)
            ):
                start = stored.schedule.starting

    def fire_due(self) -> Iterator[Fired]:
        """Start each run that is due, the smallest graphs first. Callers may overlap."""
        return self._firing.fire_due()

    def keep_firing(self, tell: Callable[[Fired], object]) -> None:
        """Until interrupted."""

        def fire() -> None:
            ring = self._firing.store.last_ring()
            for fired in self.fire_due():
                tell(fired)
            self._firing.await_more(ring, 1)

        while True:
            self._session.patiently(fire)

    def _set_paused(self, name: str, seen: str | None, *, paused: bool) -> ScheduleView:
        firing = self._firing

        def decide(schedule: Schedule) -> Decision:
            """Ticks that are already due are first dealt with under the old setting."""
            now = self._session.channel.now()
            schedule, left_out = firing.turns(schedule).by_the_clock(now) or Decision(schedule)
            return Decision(structs.replace(steered(schedule, seen), paused=paused), left_out)

        firing.get(name)
        self._session.prepare_to_write()
        return self._view(firing.change(name, decide), self._session.channel.now())

    def _wake_followers(self, name: str) -> None:
        """Have its followers work out their next deadlines again, from its new times."""
        store = self._firing.store
        for each in store.all():
            if is_watched(each) and name in followed(store, each.after):
                with suppress(NotFoundError):
                    self._firing.change(each.name, Decision)

    def _ticks_of_new(self, new: Schedule) -> Ticks:
        if not new.after:
            return Ticks(new.cron, new.timezone)
        for leader in new.after:
            if leader != new.name:
                self._firing.get(leader)
            if leader == new.name or new.name in followed(self._firing.store, [leader]):
                raise UsageError(
                    f"{quoted(new.name)} cannot follow {quoted(leader)}: that would make a circle, "
                    "in which none ever runs."
                )
        return ticks_of(self._firing.store, new)

    def _view(self, schedule: Schedule, now: float) -> ScheduleView:
        ticks, last = ticks_of(self._firing.store, schedule), schedule.last
        return ScheduleView(
            name=schedule.name,
            cron=schedule.cron or None,
            timezone=ticks.zone.key,
            overlap=schedule.overlap,
            params=schedule.params,
            path=schedule.path,
            next=ticks.text(schedule.next) if schedule.cron else None,
            overdue=bool(schedule.cron) and schedule.next < now - 60,
            last=Fired(schedule.name, ticks.text(last.time), last.run, last.note) if last else None,
            graph=schedule.graph_name or schedule.name,
            paused=schedule.paused,
            after=[*schedule.after],
            catch_up=schedule.catch_up,
            queued=len(schedule.queue) + len(schedule.behind),
            last_success=schedule.last_success,
            backfills=[
                BackfillView(
                    ticks.text(b.first),
                    ticks.text(b.last),
                    b.total,
                    b.total - len(b.todo),
                    b.max_runs,
                )
                for b in schedule.backfills
            ],
            version=schedule.version,
        )


def _check_timing(cron: str | None, after: Sequence[str], *of_a_clock: str | None) -> None:
    if (cron is None) == (not after):
        raise UsageError("A schedule needs either --cron or --after, and not both.")
    if after and any(each is not None for each in of_a_clock):
        raise UsageError(
            "--timezone and --catch-up go with --cron. A follower has the ticks of what it follows."
        )


def _check_options(name: str, overlap: str, catch_up: str, params: Mapping[str, Any]) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"A schedule's name is 1 to 100 letters, digits, _, . or -, not {quoted(name)}. "
            "Pass another with --name."
        )
    if overlap not in get_args(Overlap):
        raise UsageError(f'overlap is "skip", "queue" or "allow", not {quoted(overlap)}.')
    if catch_up not in get_args(CatchUp):
        raise UsageError(f'catch_up is "latest" or "all", not {quoted(catch_up)}.')
    if TICK in params:
        raise UsageError(f'The schedule sets the parameter "{TICK}" itself. Leave it out.')


def _of_graph(schedule: Schedule, graph: Graph) -> Schedule:
    """With what must be known of the graph without reading it."""
    settings = graph.settings
    return structs.replace(
        schedule,
        project=project_of(settings),
        graph_name=settings.name,
        hooks=hooks_of(settings.webhook),
        deadline=settings.deadline,
    )


def _carrying_on(store: Schedules, old: Schedule, new: Schedule, now: float) -> Schedule:
    """The replacement `new`, with the due and waiting ticks, the runs and the counts of `old`."""
    same_times = (old.cron, old.timezone) == (new.cron, new.timezone)
    kept = {name: getattr(old, name) for name in _CARRIED_ON}
    kept["added"] = old.added if old.after == new.after else now
    kept["watched"] = (old if is_watched(old) and old.after == new.after else new).watched
    if old.cron and not same_times:
        kept["former"] = _with_era(store, old, now)
    return structs.replace(
        new, next=old.next if same_times and old.next <= now else new.next, **kept
    )


def _with_era(store: Schedules, old: Schedule, now: float) -> tuple[Era, ...]:
    """Its `former` times, with the present ones added.

    Past ticks stay as they were, so that a change of hour gives no day a second tick.
    """
    known = filter(None, [store.log(old.name).earliest(), *old.owed])
    first = old.former[-1].last + 1 if old.former else min(known, default=None)
    if first is None or first > now:
        return old.former
    return (*old.former, Era(old.cron, old.timezone, first, int(now)))[-_MOST_ERAS:]
