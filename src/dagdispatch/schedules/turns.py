"""Which tick of a schedule gets a run next, and which get none. It only reads.

A *follower* is a schedule with `--after`, and its *leaders* are the schedules that it names. A
*lane* is a line in which runs take turns: live ticks, or one backfill's. A tick's *take* is 1 for
its first run, and rises with each redo.
"""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dagdispatch.model.states import CANCELLED, FAILED, RUNNING, SKIPPED, SUCCESS
from dagdispatch.schedules.ticks import Ticks
from dagdispatch.state.schedules import (
    BEHIND,
    LIVE,
    MOST_TICKS,
    Going,
    Redo,
    Schedule,
    Schedules,
    Start,
    StoredBackfill,
)
from dagdispatch.state.ticks import MISSED, LeftOut, TickRecord, basis_of

PAUSED = "skipped, because the schedule was paused"


class Decision(NamedTuple):
    schedule: Schedule
    left_out: Sequence[LeftOut] = ()


def is_wanted(record: TickRecord | None, redo: Redo | None) -> bool:
    """Whether a backfill gives this tick a run."""
    if record is None or not record.take:
        return True
    if redo == "all":
        return record.state != RUNNING
    return redo == "failed" and record.state in (FAILED, CANCELLED)


class Turns:
    def __init__(self, store: Schedules, schedule: Schedule, active: set[str]) -> None:
        """`active` are the runs that had not ended after `schedule` was read."""
        self._store = store
        self._log = store.log(schedule.name)
        self._schedule = schedule
        self._going = [each for each in schedule.going if each.run in active]
        if (last := schedule.last_run) in active and all(e.run != last for e in self._going):
            self._going.append(Going(0, last, LIVE))

    def by_the_clock(self, now: float) -> Decision | None:
        """Queue the ticks that have come, or leave them out."""
        schedule = self._schedule
        if not schedule.cron or schedule.next > now:
            return None
        ticks = Ticks(schedule.cron, schedule.timezone)
        come = ticks.last(MOST_TICKS, schedule.next, now)
        backfilled = schedule.owed | {*self._log.between(schedule.next, now)}
        due = [tick for tick in come if tick not in backfilled]
        schedule = replace(schedule, next=float(ticks.after(now)))
        if schedule.paused:
            return Decision(schedule, [LeftOut(tick, SKIPPED, PAUSED) for tick in due])
        owed = [tick for tick in due if schedule.catch_up == "all" or tick == come[-1]]
        note = "missed, because nothing was up to fire it"
        missed = [LeftOut(tick, MISSED, note) for tick in due[: len(due) - len(owed)]]
        schedule, more = self._queued(schedule, LIVE, owed, may_skip=len(owed) == 1)
        return Decision(schedule, [*missed, *more])

    def after_its_own(self, tick: int) -> Decision:
        """The schedule's own run of this tick has ended."""
        record, schedule = self._log.get(tick), self._schedule
        if record and record.ending and record.state == SUCCESS and not record.ending.backfill:
            ended = max(record.ending.ended, schedule.last_success or 0)
            schedule = replace(schedule, last_success=ended)
        return Decision(schedule)

    def after_a_leaders(self, tick: int) -> Decision:
        """A leader's run of this tick has ended. Queue the tick if all leaders have now
        succeeded."""
        schedule, leaders, own = self._schedule, self._leaders(tick), self._log.get(tick)
        basis, start = basis_of(leaders), schedule.starting
        if basis is None or basis in (own and own.basis, start and start.basis):
            return Decision(schedule)
        if any(each and each.ending and each.ending.backfill for each in leaders):
            return self._queued(schedule, BEHIND, [tick], may_skip=False)
        return self._queued(schedule, LIVE, [tick], may_skip=own is None)

    def next_start(self) -> Schedule | None:
        """The schedule, with a tick taken off a queue or a backfill. None if none has its turn."""
        schedule = self._schedule
        for lane, waiting in (
            () if schedule.paused else ((LIVE, schedule.queue), (BEHIND, schedule.behind))
        ):
            if waiting and not self._in_the_way(lane, waiting[0]):
                record = self._log.get(waiting[0])
                if record and record.state == RUNNING and schedule.after:
                    continue
                start = self._start(waiting[0], lane, record)
                if start and record and record.take and start.basis == record.basis:
                    start = None
                return replace(_with_lane(schedule, lane, waiting[1:]), firing=start)
        for backfill in schedule.backfills:
            going = sum(each.lane == backfill.id for each in self._going)
            if backfill.todo and going < backfill.max_runs:
                return self._from_backfill(backfill)
            if not (backfill.todo or going):
                return self._replacing(backfill, ())
        return None

    def on_request(self, tick: int) -> Schedule:
        record = self._log.get(tick)
        return replace(self._schedule, firing=Start(tick, record.take + 1 if record else 1))

    def with_run(self, start: Start, run: str) -> Schedule:
        schedule = self._schedule
        if start.lane != LIVE:
            schedule = replace(schedule, last_backfilled=time.time())
        last = run if start.lane == LIVE else schedule.last_run
        kept = (e for e in schedule.going if e.run == last or e in self._going)
        return replace(schedule, going=(*kept, Going(start.tick, run, start.lane)), last_run=last)

    def _from_backfill(self, backfill: StoredBackfill) -> Schedule:
        (tick, take), record = backfill.todo[0], self._log.get(backfill.todo[0][0])
        wanted = is_wanted(record, backfill.redo) and (record.take if record else 0) < take
        schedule = self._replacing(backfill, [replace(backfill, todo=backfill.todo[1:])])
        return replace(schedule, firing=self._start(tick, backfill.id, record) if wanted else None)

    def _replacing(self, old: StoredBackfill, new: Iterable[StoredBackfill]) -> Schedule:
        backfills = (b for e in self._schedule.backfills for b in (new if e is old else [e]))
        return replace(self._schedule, backfills=(*backfills,))

    def _start(self, tick: int, lane: str, record: TickRecord | None) -> Start | None:
        """None for a follower, if a schedule that it follows no longer stands as a success."""
        basis = basis_of(self._leaders(tick)) if self._schedule.after else ""
        return None if basis is None else Start(tick, record.take + 1 if record else 1, lane, basis)

    def _leaders(self, tick: int) -> list[TickRecord | None]:
        return [self._store.log(name).get(tick) for name in self._schedule.after]

    def _in_the_way(self, lane: str, tick: int) -> str | None:
        """The run in this lane that the tick must wait for, if any.

        With `inOrder`, a later tick's run does not count, since it may be waiting for this one.
        """
        schedule = self._schedule
        for each in self._going if schedule.overlap != "allow" else ():
            if each.lane == lane and not (schedule.ordered and each.tick > tick):
                return each.run
        return None

    def _queued(
        self, schedule: Schedule, lane: str, ticks: list[int], *, may_skip: bool
    ) -> Decision:
        waiting = schedule.queue if lane == LIVE else schedule.behind
        may_skip = may_skip and schedule.overlap == "skip" and not waiting
        if may_skip and (run := self._in_the_way(lane, ticks[0])):
            note = f"skipped, because run {run} had not ended"
            return Decision(schedule, [LeftOut(ticks[0], SKIPPED, note)])
        both, note = (
            sorted({*waiting, *ticks}),
            f"skipped, because {MOST_TICKS:,} ticks were waiting",
        )
        surplus = [LeftOut(tick, SKIPPED, note) for tick in both[MOST_TICKS:]]
        return Decision(_with_lane(schedule, lane, both[:MOST_TICKS]), surplus)


def _with_lane(schedule: Schedule, lane: str, ticks: Sequence[int]) -> Schedule:
    return replace(schedule, **{"queue" if lane == LIVE else "behind": (*ticks,)})
