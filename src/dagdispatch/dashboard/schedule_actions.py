"""What a schedule's buttons do. Each carries the version of the schedule that its page showed."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any, Final, NamedTuple

from dagdispatch.client.client import Client
from dagdispatch.dashboard.selection import number
from dagdispatch.errors import RefusedError, UsageError
from dagdispatch.model.seen import stale
from dagdispatch.phrases import counted
from dagdispatch.schedules.backfills import Backfill

Query = Mapping[str, str]


class Plan(NamedTuple):
    """A backfill that has not been started."""

    backfill: Backfill
    digest: str
    """A digest of its ticks, so that it is refused if it would now run others."""


def plan(client: Client, name: str, query: Query) -> Plan:
    backfill = _backfill(client, name, query, dry_run=True)
    return Plan(backfill, sha256(" ".join(backfill.planned).encode()).hexdigest()[:12])


def carry_out(client: Client, name: str, action: str, query: Query) -> str:
    if not query.get("seen"):
        raise UsageError("An action carries `seen`, the version that its page showed.")
    return f"Schedule {name}: {ACTIONS[action](client, name, query)}"


def _backfill(client: Client, name: str, query: Query, *, dry_run: bool) -> Backfill:
    first = query.get("from", "")
    redo: Any = query.get("redo") or None
    most, seen = number(query, "max_runs") or 1, query.get("seen")
    return client.backfill(
        name, first, query.get("to") or first, max_runs=most, redo=redo, dry_run=dry_run, seen=seen
    )


def _start_backfill(client: Client, name: str, query: Query) -> str:
    if plan(client, name, query).digest != query.get("plan"):
        raise stale("The plan")
    planned = _backfill(client, name, query, dry_run=False).planned
    when = ", while `dagdispatch schedule run` is going" if client.session.on_demand else ""
    return f"{counted(len(planned), 'tick')} will run{when}."


def _cancel_backfills(client: Client, name: str, query: Query) -> str:
    return f"Dropped {counted(client.cancel_backfills(name, seen=query['seen']), 'tick')}."


def _pause(client: Client, name: str, query: Query) -> str:
    client.schedules.pause(name, seen=query["seen"])
    return "Paused. Its runs and backfills go on."


def _resume(client: Client, name: str, query: Query) -> str:
    client.schedules.resume(name, seen=query["seen"])
    return "Resumed."


def _trigger(client: Client, name: str, query: Query) -> str:
    fired = client.schedules.trigger(name, seen=query["seen"])
    if not fired.run:
        raise RefusedError(str(fired))
    return f"Started run {fired.run}."


ACTIONS: Final[dict[str, Callable[[Client, str, Query], str]]] = {
    "pause": _pause,
    "resume": _resume,
    "trigger": _trigger,
    "backfill": _start_backfill,
    "cancel": _cancel_backfills,
}
