"""Gives ticks their runs.

That takes three steps, each safe to repeat and to race: decide on a tick by a compare-and-swap,
submit its run under a key made of the tick, and note the run. Whoever finds a tick decided and not
noted carries on from there, so a tick gets one run even if a process dies or two race.
"""

from collections.abc import Callable, Container, Generator, Iterator, Mapping
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import partial
from typing import Final

from msgspec.structs import replace

from dagdispatch.errors import DagDispatchError, NotFoundError, ServerError
from dagdispatch.model.graph import Graph, with_childrens_tasks
from dagdispatch.model.seen import stale
from dagdispatch.model.states import FAILED, LATE, SKIPPED
from dagdispatch.phrases import printable, quoted
from dagdispatch.schedules.late_ticks import late_ticks, next_alarm, why_no_run
from dagdispatch.schedules.ticks import ticks_of
from dagdispatch.schedules.turns import PAUSED, Decision, Turns
from dagdispatch.session import Session
from dagdispatch.state.channel import Call
from dagdispatch.state.notices import tick_notice
from dagdispatch.state.schedules import LIVE, Schedule, Schedules, Start, StoredSchedule, Tick
from dagdispatch.state.stored import Origin
from dagdispatch.state.ticks import MISSED, Begun, Ended, Fact, ended_fact, noting
from dagdispatch.state.webhooks import queueing, wanted

TICK: Final = "tick"
"""The parameter that holds the tick's time."""
_STEPS_IN_A_ROW: Final = 20
"""Then the other schedules have their turn."""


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


def run_key(schedule: str, start: Start) -> str:
    return f"schedule:{schedule}:{start.tick}" + (f":{start.take}" if start.take > 1 else "")


def with_tick(graph: Graph, *, ship: bool) -> Graph:
    """`graph` checked, with the tick among its parameters."""
    from dagdispatch.manifest.checker import check  # Listing schedules needs none of it.

    graph = graph if graph.checked else check(graph)
    settings = graph.settings
    declared = changed(settings, params={TICK: None, **settings.params}, ship=settings.ship or ship)
    return graph.with_settings(declared, checked=True)


def has_an_order(graph: Graph) -> bool:
    return any(task.in_order for task in with_childrens_tasks(graph))


def steered(schedule: Schedule, seen: str | None) -> Schedule:
    """The schedule with its next version. It is refused if the caller has `seen` another."""
    if seen not in (None, schedule.version):
        raise stale("The schedule")
    return replace(schedule, steered=schedule.steered + 1)


class Firing:
    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def store(self) -> Schedules:
        return Schedules(self._session.keys, self._session.channel)

    def get(self, name: str) -> StoredSchedule:
        if not self._session.is_unused() and (entry := self.store.get(name)):
            return entry
        raise NotFoundError(f"No such schedule on {self._session.server}: {quoted(name)}.")

    def fire_due(self, only: Mapping[str, float] | None = None) -> Iterator[Fired]:
        """Do all that is due, the smallest graphs first.

        `only` limits that to some schedules, each with the time up to which its ticks count.
        """
        store, unfinished = self.store, True
        while unfinished:
            yield from self._hear_endings(only)
            now, unfinished = self._session.channel.now(), False
            for each in sorted(store.due(now), key=lambda each: each.tasks):
                if only is None or each.name in only:
                    unfinished |= yield from self._advance(
                        each.name, only[each.name] if only else now
                    )

    def await_more(self, ring: bytes, most: float) -> None:
        """Wait until something may be due. `ring` is `last_ring`, read before `fire_due`."""
        store = self.store
        store.await_ring(ring, min(most, store.next_due() - self._session.channel.now()))

    def change(self, name: str, decide: Callable[[Schedule], Decision | None]) -> Schedule:
        while True:
            entry = self.get(name)
            if (decision := decide(entry.schedule)) is None:
                return entry.schedule
            if stored := self._apply(entry, decision):
                return stored.schedule

    def turns(self, schedule: Schedule) -> Turns:
        return Turns(self.store, schedule, {*self._session.runs.active()})

    def origin(self, schedule: Schedule, start: Start, *, ordered: bool) -> Origin:
        ticks, tick, (since, until) = ticks_of(self.store, schedule), start.tick, schedule.watched
        return Origin(
            *(schedule.name, tick, ticks.text(tick), start.take),
            previous=ticks.before(tick) if ordered else None,
            backfill=start.lane != LIVE,
            zone=ticks.zone.key,
            basis=start.basis,
            told_late=start.is_live_and_first and since < tick <= until,
        )

    def finish_start(self, entry: StoredSchedule, *, detach: bool = False) -> Fired | None:
        """Submit and note the run of the tick that was decided on. None if another caller has."""
        schedule, keys, start = entry.schedule, self._session.keys, entry.schedule.starting
        assert start
        text, run, note, calls = str(start.tick), None, None, list[Call]()
        try:
            origin = self.origin(schedule, start, ordered=schedule.ordered)
            text = origin.text
            run = self._submit(schedule, start, origin, detach=detach)
        except ServerError:
            raise
        except DagDispatchError as error:
            note, now = str(error), self._session.channel.now()
            about = start.tick, start.take, "", FAILED, now, now, False, start.lane != LIVE
            facts: list[Fact] = [Ended(*about, note=note)]
            schedule = replace(schedule, left_out=schedule.left_out + 1)
            calls += self._telling(schedule, text, SKIPPED, note)
        else:
            facts = [Begun(start.tick, start.take, run, text, start.basis), *self._ended(run)]
            schedule = self.turns(schedule).with_run(start, run)
        last = Tick(start.tick, run, note, text) if start.lane == LIVE else schedule.last
        calls += noting(keys, schedule.name, facts)
        stored = self.store.swap(entry, replace(schedule, firing=None, last=last), calls)
        return Fired(schedule.name, text, run, note) if stored else None

    def _hear_endings(self, only: Container[str] | None) -> Iterator[Fired]:
        store = self.store
        endings = [each for each in store.endings() if only is None or each.schedule in only]
        schedules = store.all() if endings else []
        for ending in endings:
            for each in schedules:
                if ending.schedule in (each.name, *each.after):
                    try:
                        after = self.change(each.name, partial(self._hear, *ending[:2]))
                    except NotFoundError:
                        continue
                    if after.last and after.last.note and after.last.time == ending.tick:
                        yield Fired(each.name, after.last.text, None, after.last.note)
            store.forget(ending)

    def _hear(self, name: str, tick: int, schedule: Schedule) -> Decision | None:
        if name == schedule.name:
            return self.turns(schedule).after_its_own(tick)
        return self.turns(schedule).after_a_leaders(tick) if name in schedule.after else None

    def _advance(self, name: str, now: float) -> Generator[Fired, None, bool]:
        """Take a schedule a few steps on. Tell whether there is more to do."""
        store = self.store
        for _ in range(_STEPS_IN_A_ROW):
            if (entry := store.get(name)) is None:
                return False
            if entry.schedule.starting:
                yield from filter(None, [self.finish_start(entry)])
                continue
            turns = self.turns(entry.schedule)
            if decision := turns.by_the_clock(now):
                stored = self._apply(entry, decision)
                skipped = [each for each in decision.left_out if each.state != MISSED]
                if stored and skipped and (last := stored.schedule.last):
                    yield Fired(name, last.text, None, last.note)
            elif moved := turns.next_start():
                store.swap(entry, moved)
            elif (alarm := next_alarm(store, entry.schedule)) <= now:
                self._tell_of_late_ticks(entry, now)
            elif store.rest(entry, alarm):
                return False
        return True

    def _tell_of_late_ticks(self, entry: StoredSchedule, now: float) -> None:
        """Tell the webhooks of late ticks with no run. Many at once make one notice."""
        schedule, store, calls = entry.schedule, self.store, list[Call]()
        if late := late_ticks(store, schedule, schedule.watched[1], now):
            more = f". So are {len(late) - 1:,} after it" if late[1:] else ""
            text = ticks_of(store, schedule).text(late[0])
            calls += self._telling(
                schedule, text, LATE, why_no_run(store, schedule, late[0]) + more
            )
        watched = schedule.watched[0], now - (schedule.deadline or 0)
        store.swap(entry, replace(schedule, watched=watched), calls)

    def _apply(self, entry: StoredSchedule, decision: Decision) -> StoredSchedule | None:
        """Store a decision, or give None if the schedule has changed since it was read.

        Many ticks that are left out together make one notice to the webhooks.
        """
        schedule, left_out = decision
        calls = [*noting(self._session.keys, schedule.name, left_out)]
        if left_out:
            last, ticks = left_out[-1], ticks_of(self.store, schedule)
            text = ticks.text(last.tick)
            schedule = replace(schedule, last=Tick(last.tick, None, last.note, text))
            if last.note != PAUSED:
                schedule = replace(schedule, left_out=schedule.left_out + len(left_out))
                more = f". Nor did the {len(left_out) - 1:,} before it" if left_out[1:] else ""
                calls += self._telling(schedule, text, SKIPPED, last.note + more)
        return self.store.swap(entry, schedule, calls)

    def _telling(self, schedule: Schedule, tick: str, event: str, note: str) -> Iterator[Call]:
        if hooks := wanted(schedule.hooks, event):
            keys, now = self._session.keys, self._session.channel.now()
            self._session.summon_dispatcher()
            yield from queueing(
                keys, hooks, tick_notice(keys, schedule, tick, event, note, now), now
            )

    def _submit(self, schedule: Schedule, start: Start, origin: Origin, *, detach: bool) -> str:
        from dagdispatch.submission.submit import submit  # Listing schedules needs none of it.

        session, key = self._session, run_key(schedule.name, start)
        if run := session.runs.with_key(key):  # Its graph may have been replaced since.
            return run
        if (graph := self.store.graph(schedule)) is None:
            raise NotFoundError("its stored graph is gone; add the schedule again")
        return submit(
            session,
            graph,
            params=schedule.params | {TICK: origin.text},
            key=key,
            detach=detach,
            id_from_key=session.server.shared,
            stored=(schedule.shipment, session.keys.scheduled_graph(schedule.graph)),
            project=schedule.project,
            origin=origin,
            counted_from=start.tick if start.is_live_and_first else None,
        )[0]

    def _ended(self, run: str) -> Iterator[Ended]:
        """The ending of a run that already had the key and has ended, if the log lacks that."""
        for info, header, *_ in self._session.runs.summaries([run]):
            if info.origin and header.ended is not None:
                known = self.store.log(info.origin.schedule).get(info.origin.tick)
                if not (known and known.run == run):
                    yield ended_fact(info, header)
