"""Waits for external tasks to become ready, for `claim` and `mark`."""

import time
from collections.abc import Iterator
from typing import Final

from dagdispatch.client import commands
from dagdispatch.errors import RefusedError, UsageError, WaitTimeoutError
from dagdispatch.model.records import possible_owners
from dagdispatch.model.states import FINISHED, PENDING
from dagdispatch.phrases import quoted
from dagdispatch.queries.tasks import Tasks
from dagdispatch.queries.views import ClaimedTask
from dagdispatch.queries.why import Explainer
from dagdispatch.session import Session

_FIRST_PAUSE: Final = 0.02
_LONGEST_PAUSE: Final = 1.0


def claim_within(
    session: Session, run: str, n: int, lease: float | None, wait: float
) -> list[ClaimedTask]:
    """Empty if the run ends, or the time runs out, with no task ready."""
    for _ in _turns(wait):
        claimed = commands.claim(session, run, n, lease)
        if claimed or session.runs.summary(run).header.ended is not None:
            return claimed
    return []


def await_ready(session: Session, run: str, task: str, wait: float) -> None:
    for _ in _turns(wait):
        if session.patiently(lambda: _is_ready(session, run, task)):
            return
    raise WaitTimeoutError(
        f"{quoted(task)} is not ready after {wait:g} s, and was not marked. "
        "`dagdispatch why` says what it waits for."
    )


def _turns(seconds: float) -> Iterator[None]:
    """At once, then ever less often, and a last time when `seconds` have passed."""
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise UsageError(f"A wait is a number of seconds, 0 or more, not {seconds!r}.")
    until, pause = time.monotonic() + seconds, _FIRST_PAUSE
    yield
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield


def _is_ready(session: Session, run: str, task: str) -> bool:
    tasks = Tasks(session.runs, run)
    if session.runs.summary(run).header.reset or _may_yet_appear(tasks, task):
        return False
    if not tasks.one(task).task.external:
        raise UsageError(f"Only an external task can be waited for, and {quoted(task)} is not one.")
    why = Explainer(session, run).why(task)
    if why.state in FINISHED:
        raise RefusedError(f"{quoted(task)} has ended, and was not marked. {why.reasons[0].text}")
    return any(reason.kind == "external" for reason in why.reasons)


def _may_yet_appear(tasks: Tasks, task: str) -> bool:
    """It would be a member of a `forEach` or `graph` task that has not expanded."""
    if any(view.group is None for view in tasks.some([task])):
        return False
    owners = tasks.some(possible_owners(task))
    return any(
        owner.state == PENDING and owner.notes.members is None
        for owner in owners
        if owner.task.expands
    )
