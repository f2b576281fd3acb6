"""Checks what people and outside executors say about tasks, and describes what they claim."""

import os
import socket
from typing import Any, Final

from dagdispatch.client.asking import ask
from dagdispatch.client.reading import Tasks
from dagdispatch.client.session import Session
from dagdispatch.client.views import ClaimedTask
from dagdispatch.errors import UsageError
from dagdispatch.graph.errors import quoted
from dagdispatch.readiness.states import MARKS, SUCCESS
from dagdispatch.store.messages import Claim

MOST_CLAIMED: Final = 1000
LONGEST_LEASE: Final = 3650 * 86400


def checked_mark(state: str, result: Any) -> str | None:
    """The result as it is stored, under the rules for any task's result."""
    from dagdispatch.worker.endings import TaskError, returned  # Only a mark needs the worker.

    if state not in MARKS:
        raise UsageError(f"A task can be marked success, failed or skipped, not {quoted(state)}.")
    if result is not None and state != SUCCESS:
        raise UsageError(f"Only a success has a result. Leave it out to mark the task {state}.")
    try:
        detail = returned(result)[1]
    except TaskError as error:
        raise UsageError(f"The task was not marked: {error}.") from None
    return detail.result if detail else None


def claim(session: Session, run: str, n: int, lease: float | None) -> list[ClaimedTask]:
    if not isinstance(n, int) or not 1 <= n <= MOST_CLAIMED:
        raise UsageError(f"A claim takes 1 to {MOST_CLAIMED:,} tasks, not {n!r}.")
    if lease is not None and not (isinstance(lease, int | float) and 0 < lease <= LONGEST_LEASE):
        raise UsageError(f"A lease is a number of seconds above 0, up to 10 years, not {lease!r}.")
    summary = session.runs.summary(run)
    if summary.header.ended is not None:
        return []
    claimer = f"{socket.gethostname()}:{os.getpid()}"
    claims = ask(session, run, "claim", most=n, lease=lease, claimer=claimer).claims
    return [_describe(session, run, each, summary.info.params) for each in claims]


def _describe(session: Session, run: str, claim: Claim, params: dict[str, Any]) -> ClaimedTask:
    task = Tasks(session.runs, run).one(claim.task).task
    inputs = session.runs.reader.inputs(run, task.depends_on)
    return ClaimedTask(
        task=claim.task,
        token=claim.token,
        attempt=claim.attempt,
        fence=claim.fence,
        expires=claim.expires,
        title=task.title,
        attributes=dict(task.attrs),
        inputs={name: each.as_json() for name, each in inputs.items()},
        params=task.scope.get("params", params),
        matrix=dict(task.matrix),
        item=task.scope.get("item"),
    )
