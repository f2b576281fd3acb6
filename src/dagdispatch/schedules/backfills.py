"""Runs for a range of a schedule's past ticks. The range is held in the schedule."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf
from typing import Final, get_args

from msgspec.structs import replace

from dagdispatch.errors import RefusedError, UsageError, WaitTimeoutError
from dagdispatch.model.states import QUEUED, RUNNING, SUCCESS
from dagdispatch.phrases import quoted
from dagdispatch.queries.times import When
from dagdispatch.schedules.firing import Fired, Firing, steered
from dagdispatch.schedules.history import TickView, tick_views
from dagdispatch.schedules.ticks import Ticks, followed, ticks_of
from dagdispatch.schedules.turns import Decision, is_wanted
from dagdispatch.session import Session
from dagdispatch.state.messages import Command
from dagdispatch.state.schedules import MOST_TICKS, Redo, Schedule, StoredBackfill
from dagdispatch.state.ticks import basis_of

MOST_RUNS: Final = 100
MOST_BACKFILLS: Final = 20
_POLL: Final = 1.0


@dataclass(frozen=True)
class Progress:
    schedule: str
    ticks: list[TickView]
    """All of the range, the oldest first."""
    counts: dict[str, int]
    """By state."""
    done: bool
    succeeded: bool


class Backfill:
    """A range of a schedule's ticks, to watch or cancel. Some may get their runs from others."""

    def __init__(
        self, session: Session, name: str, ticks: Sequence[int], planned: list[str]
    ) -> None:
        self.schedule = name
        self.planned = planned
        """The ticks to which this backfill gives a run."""
        self.left = len(ticks) - len(planned)
        """How many ticks it leaves alone, since they have a run or are about to."""
        self._session = session
        self._firing = Firing(session)
        self._ticks = ticks

    def progress(self) -> Progress:
        return self._progress(self.schedule)

    def wait(self, timeout: float | None = None) -> Progress:
        """Block until no tick of the range waits or runs."""
        until = time.monotonic() + (inf if timeout is None else timeout)
        for progress in self.watch():
            if not progress.done and time.monotonic() > until:
                raise WaitTimeoutError(f"The backfill has not ended after {timeout:g} s.")
        return progress

    def watch(self, tell: Callable[[Fired], object] = lambda _: None) -> Iterator[Progress]:
        """Give its progress at each change and each second, until it ends.

        With no shared server, this also starts its runs and its followers'. `tell` hears of each.
        """
        while True:
            ring, progress, over = self._session.patiently(partial(self._look, tell))
            yield progress
            if over:
                return
            self._session.patiently(partial(self._firing.store.await_ring, ring, _POLL))

    def cancel(self) -> int:
        return cancel(self._session, self.schedule, self._ticks[0], self._ticks[-1])

    def oldest_run(self) -> str | None:
        """The oldest of the runs that `watch` is waiting for."""
        names = self.schedule, *(self._followers() if self._session.on_demand else ())
        ticks = (tick for name in names for tick in self._progress(name).ticks)
        return next((tick.run for tick in ticks if tick.state == RUNNING), None)

    def _followers(self) -> list[str]:
        store = self._firing.store
        awake = (each for each in store.all() if not each.paused)
        return [each.name for each in awake if self.schedule in followed(store, each.after)]

    def _look(self, tell: Callable[[Fired], object]) -> tuple[bytes, Progress, bool]:
        store = self._firing.store
        ring = store.last_ring()
        if not self._session.on_demand:
            progress = self.progress()
            return ring, progress, progress.done
        followers = self._followers()
        family, own = dict.fromkeys([self.schedule, *followers], 0), self._firing.get(self.schedule)
        if own.schedule.ordered and own.schedule.catch_up == "all":
            family[self.schedule] = self._ticks[0] - 1  # Its first run waits for those.
        for fired in self._firing.fire_due(family):
            tell(fired)
        progress = self.progress()
        over = progress.done and all(self._progress(each).done for each in followers)
        return ring, progress, over and all(e.schedule not in family for e in store.endings())

    def _progress(self, name: str) -> Progress:
        store, schedule = self._firing.store, self._firing.get(name).schedule
        records = store.log(name).between(self._ticks[0], self._ticks[-1])
        views = tick_views(self._ticks, records, schedule.owed, ticks_of(store, schedule))
        counts = Counter(view.state for view in views)
        done = not (counts[QUEUED] or counts[RUNNING])
        return Progress(name, views, dict(counts), done, counts[SUCCESS] == len(views))


def start(
    session: Session,
    name: str,
    from_: When,
    to: When,
    *,
    max_runs: int = 1,
    redo: Redo | None = None,
    dry_run: bool = False,
    seen: str | None = None,
) -> Backfill:
    if type(max_runs) is not int or not 1 <= max_runs <= MOST_RUNS:
        raise UsageError(f"A backfill has 1 to {MOST_RUNS} runs at a time, not {max_runs!r}.")
    if redo not in (None, *get_args(Redo)):
        raise UsageError(f'redo is "failed" or "all", not {quoted(redo)}.')
    firing = Firing(session)
    schedule, store = firing.get(name).schedule, firing.store
    calendar = ticks_of(store, schedule)
    ticks = _ticks(calendar, name, from_, to, session.channel.now())
    if schedule.after:
        leaders = [store.log(each).between(ticks[0], ticks[-1]) for each in schedule.after]
        ticks = [tick for tick in ticks if basis_of([each.get(tick) for each in leaders])]
        if not ticks:
            raise RefusedError(
                f"{quoted(name)} follows {', '.join(schedule.after)}, and has no success to follow "
                "in that range. Backfill those instead."
            )
    if redo != "all" and (horizon := store.remembers_from(name)):
        known = store.log(name).between(ticks[0], min(ticks[-1], horizon)).keys() | schedule.owed
        if any(tick < horizon and tick not in known for tick in ticks):
            raise RefusedError(
                f"{quoted(name)} no longer knows which ticks before {calendar.text(horizon)} had "
                "a run. To run them whether or not they did, pass --redo all."
            )
    todo: list[tuple[int, int]] = []

    def decide(schedule: Schedule) -> Decision | None:
        schedule = steered(schedule, seen)
        owed, records = schedule.owed, store.log(name).between(ticks[0], ticks[-1])
        wanted = (tick for tick in ticks if tick not in owed and is_wanted(records.get(tick), redo))
        todo[:] = ((tick, records[tick].take + 1 if tick in records else 1) for tick in wanted)
        if dry_run or not todo:
            return None
        if len(schedule.backfills) >= MOST_BACKFILLS:
            raise RefusedError(f"{quoted(name)} has {MOST_BACKFILLS} backfills. Wait, or --cancel.")
        range_ = todo[0][0], todo[-1][0], len(todo)
        new = StoredBackfill(secrets.token_hex(4), *range_, max_runs, redo, (*todo,))
        return Decision(replace(schedule, backfills=(*schedule.backfills, new)))

    if not dry_run:
        session.prepare_to_write()
    firing.change(name, decide)
    return Backfill(session, name, ticks, [calendar.text(tick) for tick, _ in todo])


def cancel(
    session: Session,
    name: str,
    from_: When | None = None,
    to: When | None = None,
    seen: str | None = None,
) -> int:
    """Drop what its backfills have yet to start, and cancel their runs. Give how many ticks."""
    firing = Firing(session)
    entry = firing.get(name)
    calendar, now = ticks_of(firing.store, entry.schedule), session.channel.now()
    first = 0 if from_ is None else calendar.read(from_, now)
    last = inf if to is None else calendar.read(to, now, end=True)
    while True:
        schedule = entry.schedule
        if schedule.starting:
            firing.finish_start(entry)
        else:
            rest = [
                replace(each, todo=(*(t for t in each.todo if not first <= t[0] <= last),))
                for each in schedule.backfills
            ]
            behind = (*(tick for tick in schedule.behind if not first <= tick <= last),)
            kept = replace(steered(schedule, seen), backfills=(*rest,), behind=behind)
            if firing.store.swap(entry, kept):
                break
        entry = firing.get(name)
    active = {*session.runs.active()}
    runs = [e.run for e in schedule.going if e.lane and e.run in active and first <= e.tick <= last]
    for run in runs:
        session.summon_dispatcher()
        session.runs.send(Command.new(run, "cancel"))
    return len(schedule.owed - kept.owed) + len(runs)


def _ticks(calendar: Ticks, name: str, from_: When, to: When, now: float) -> list[int]:
    first, last = calendar.read(from_, now), calendar.read(to, now, end=True)
    if first > last:
        raise UsageError(f"The range is empty: {quoted(from_)} is after {quoted(to)}.")
    if calendar.read(to, now) > now:
        raise UsageError(
            f"{quoted(to)} is in the future. A backfill is for ticks that have passed."
        )
    ticks = [*islice(calendar.between(first, min(last, now)), MOST_TICKS + 1)]
    if not ticks:
        raise UsageError(
            f"The range is empty: {quoted(name)} has no tick that has passed from {quoted(from_)} "
            f"to {quoted(to)}. Its first after that is {calendar.text(calendar.after(first))}."
        )
    if len(ticks) > MOST_TICKS:
        raise UsageError(f"The range has more than {MOST_TICKS:,} ticks. Check it, or split it.")
    return ticks
