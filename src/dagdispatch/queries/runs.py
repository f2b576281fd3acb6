"""Lists runs, the newest first, by filters and a page at a time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from heapq import merge
from itertools import groupby, islice
from typing import Any, Final

from dagdispatch.errors import UsageError
from dagdispatch.model.labels import param_text
from dagdispatch.model.states import CANCELLED, FAILED, LATE, PAUSED, RUNNING, SUCCESS
from dagdispatch.phrases import quoted
from dagdispatch.queries.times import When, moment
from dagdispatch.queries.views import Status
from dagdispatch.session import Session
from dagdispatch.state import index
from dagdispatch.state.channel import PAGE

APPROVAL: Final = "approval"
STATES: Final = (RUNNING, PAUSED, SUCCESS, FAILED, CANCELLED, LATE, APPROVAL)
_UNFINISHED: Final = (RUNNING, PAUSED, APPROVAL)


@dataclass(frozen=True)
class RunPage:
    runs: list[Status]
    next: str | None = None
    """Give it as `after` for the older ones. None if there are none."""


def find_runs(
    session: Session,
    name: str | None = None,
    *,
    state: str | None = None,
    since: When | None = None,
    until: When | None = None,
    params: Mapping[str, Any] | None = None,
    limit: int = 20,
    after: str | None = None,
) -> RunPage:
    """`name` is a graph's or a schedule's. `since` and `until` bound when they were submitted."""
    if state is not None and state not in STATES:
        raise UsageError(f"A state is one of {', '.join(STATES)}, not {quoted(state)}.")
    if after is not None and not re.fullmatch(r"[0-9]{16}[0-9a-f]*", after):
        raise UsageError(f"{quoted(after)} is not the `next` of a page of runs.")
    if limit < 1 or session.is_unused():
        return RunPage([])
    now = session.channel.now()
    low = index.place_of(0 if since is None else moment(since, now))
    high = index.place_of(1e10 if until is None else moment(until, now, end=True), "~")
    wanted = {key: param_text(value) for key, value in (params or {}).items()}
    places = _candidates(session, name, state, wanted, low, min(high, after or high))
    found: list[Status] = []
    size = min(limit + 1, PAGE)
    while len(found) <= limit and (page := [*map(index.run_at, islice(places, size))]):
        statuses = map(Status.of, session.runs.summaries(page))
        found += (each for each in statuses if _fits(each, name, state, wanted))
        size = min(4 * size, PAGE)
    if len(found) <= limit:
        return RunPage(found)
    return RunPage(found[:limit], index.place_of(found[limit - 1].created, found[limit - 1].run))


def _candidates(
    session: Session, name: str | None, state: str | None, params: dict[str, str], *bounds: str
) -> Iterator[str]:
    """The index knows how runs ended. Those that have not are few enough to look at."""
    channel, keys, (low, high) = session.channel, session.keys, bounds
    terms = index.terms_for([name] if name else [], params) + ([state] if state else [])
    listed = index.places(channel, keys, terms if session.runs.is_indexed() else (), low, high)
    if state not in (*_UNFINISHED, LATE):
        return listed
    created = session.runs.created(session.runs.active())
    going = (index.place_of(time, run) for run, time in created.items())
    within = sorted((each for each in going if low <= each < high), reverse=True)
    both = merge(within, listed if state == LATE else (), reverse=True)
    return (place for place, _ in groupby(both))


def _fits(status: Status, name: str | None, state: str | None, params: dict[str, str]) -> bool:
    states = (None, status.state, status.late and LATE, status.approvals and APPROVAL)
    return (
        (not name or name in (status.name, status.schedule))
        and state in states
        and all(k in status.params and param_text(status.params[k]) == v for k, v in params.items())
    )
