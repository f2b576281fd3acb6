"""Ticks that pass their deadline with no run: queued ones, and a follower's."""

from contextlib import suppress
from math import inf

from dagdispatch.errors import UsageError
from dagdispatch.model.states import LATE, RUNNING, SUCCESS, phrase_for
from dagdispatch.schedules.ticks import followed, ticks_of
from dagdispatch.schedules.turns import PAUSED
from dagdispatch.state.schedules import LIVE, MOST_TICKS, Schedule, Schedules
from dagdispatch.state.webhooks import wanted


def is_watched(schedule: Schedule) -> bool:
    return bool(schedule.deadline and wanted(schedule.hooks, LATE))


def next_alarm(store: Schedules, schedule: Schedule) -> float:
    """When the next such tick may be, for a schedule whose webhooks want to hear of it."""
    if schedule.paused or not (schedule.deadline and is_watched(schedule)):
        return inf
    since = schedule.watched[1]
    first = next((tick for tick in schedule.queue if tick > since), inf)
    if schedule.after:
        with suppress(UsageError):  # Those that it follows may no longer have a tick in common.
            first = min(first, ticks_of(store, schedule).after(since))
    return first + schedule.deadline


def late_ticks(store: Schedules, schedule: Schedule, since: float, now: float) -> list[int]:
    """Of those after `since`, the oldest first. A tick that a pause has skipped is not late."""
    if not schedule.deadline:
        return []
    since, until = max(since, schedule.added if schedule.after else 0), now - schedule.deadline
    ticks = {*schedule.queue}
    if schedule.after and since < until:
        ticks.update(ticks_of(store, schedule).last(MOST_TICKS, int(since) + 1, until))
        for name in followed(store, schedule.after):
            records = store.log(name).between(since, until)
            ticks -= {tick for tick, each in records.items() if each.note == PAUSED}
    known = store.log(schedule.name).between(max(since, min(ticks)), until) if ticks else {}
    return sorted(tick for tick in ticks if since < tick <= until and tick not in known)


def why_no_run(store: Schedules, schedule: Schedule, tick: int) -> str:
    for leader in schedule.after:
        record = store.log(leader).get(tick)
        if record is None or not record.run:
            return f"it follows {leader}, which has no run" + (f": {record.note}" if record else "")
        if record.state != SUCCESS:
            return f"it follows {leader}, whose run {record.run} {phrase_for(record.state)}"
    if schedule.paused:
        return "the schedule is paused"
    live = (store.log(schedule.name).get(e.tick) for e in schedule.going if e.lane == LIVE)
    ahead = next((each.run for each in live if each and each.state == RUNNING), None)
    return f"it is queued behind run {ahead}" if ahead else "it has yet to start"
