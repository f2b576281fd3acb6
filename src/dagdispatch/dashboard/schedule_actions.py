"""What a schedule's buttons do, and what each must find unchanged."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any, Final, NamedTuple

from dagdispatch.client.client import Client
from dagdispatch.dashboard.selection import number
from dagdispatch.errors import RefusedError
from dagdispatch.phrases import counted
from dagdispatch.schedules.backfills import Backfill
from dagdispatch.schedules.schedules import ScheduleView

Query = Mapping[str, str]


class Plan(NamedTuple):
    """A backfill that has not been started."""

    backfill: Backfill
    seen: str


def offered(schedule: ScheduleView) -> dict[str, str]:
    """Each action but a backfill, with what its request must carry as seen."""
    found = {
        "resume" if schedule.paused else "pause": _seen(schedule),
        "trigger": _seen(schedule, schedule.last),
    }
    ranges = [(each.first, each.last) for each in schedule.backfills]
    return found | ({"cancel": _seen(schedule, ranges)} if ranges else {})


def plan(client: Client, schedule: ScheduleView, query: Query) -> Plan:
    backfill = _backfill(client, schedule.name, query, dry_run=True)
    return Plan(backfill, _seen(schedule, backfill.planned))


def carry_out(client: Client, name: str, action: str, query: Query) -> str:
    schedule = client.schedules.get(name)
    now = (
        plan(client, schedule, query).seen
        if action == "backfill"
        else offered(schedule).get(action)
    )
    if query.get("seen", "") != now:
        raise RefusedError(
            "The schedule has changed since you saw it. Nothing was done. Look again."
        )
    return f"Schedule {name}: {ACTIONS[action](client, name, query)}"


def _seen(schedule: ScheduleView, *more: object) -> str:
    facts = schedule.cron, schedule.timezone, schedule.after, schedule.params, schedule.paused
    return sha256(ascii((facts, more)).encode()).hexdigest()[:12]


def _backfill(client: Client, name: str, query: Query, *, dry_run: bool) -> Backfill:
    first = query.get("from", "")
    redo: Any = query.get("redo") or None
    most = number(query, "max_runs") or 1
    return client.backfill(
        name, first, query.get("to") or first, max_runs=most, redo=redo, dry_run=dry_run
    )


def _start_backfill(client: Client, name: str, query: Query) -> str:
    planned = _backfill(client, name, query, dry_run=False).planned
    when = ", while `dagdispatch schedule run` is going" if client.session.on_demand else ""
    return f"{counted(len(planned), 'tick')} will run{when}."


def _pause(client: Client, name: str, _: Query) -> str:
    client.schedules.pause(name)
    return "Paused. Its runs and backfills go on."


def _resume(client: Client, name: str, _: Query) -> str:
    client.schedules.resume(name)
    return "Resumed."


def _trigger(client: Client, name: str, _: Query) -> str:
    fired = client.schedules.trigger(name)
    if not fired.run:
        raise RefusedError(str(fired))
    return f"Started run {fired.run}."


ACTIONS: Final[dict[str, Callable[[Client, str, Query], str]]] = {
    "pause": _pause,
    "resume": _resume,
    "trigger": _trigger,
    "backfill": _start_backfill,
    "cancel": lambda client, name, _: f"Dropped {counted(client.cancel_backfills(name), 'tick')}.",
}
