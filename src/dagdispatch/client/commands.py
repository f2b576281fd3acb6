"""Sends the dispatcher commands about a run, and never waits for ever if there is none."""

import os
import socket
import time
from functools import partial
from typing import Any, Final

from msgspec import ValidationError
from msgspec.json import encode

from dagdispatch.errors import NoDispatcherError, RefusedError, UsageError
from dagdispatch.model.records import Claim
from dagdispatch.model.results import MAX_INLINE
from dagdispatch.model.states import MARKS, SUCCESS
from dagdispatch.phrases import quoted
from dagdispatch.queries.results import json_or_null
from dagdispatch.queries.tasks import Tasks
from dagdispatch.queries.views import ClaimedTask
from dagdispatch.session import Session
from dagdispatch.state.messages import Action, Command, Reply, decode_message

PATIENCE: Final = 10.0
"""How long to wait for a dispatcher that may be starting, or taking over."""
_POLL: Final = 0.5
MOST_CLAIMED: Final = 1000
LONGEST_LEASE: Final = 3650 * 86400


def tell(session: Session, run: str, action: Action, **details: Any) -> bool:
    """For a command that needs no answer. False if it is only recorded, for the next dispatcher."""
    header = session.runs.summary(run).header
    if header.ended is not None:
        raise RefusedError(f"Run {run} has already ended: {header.state}.")
    session.summon_dispatcher()
    request = Command.new(run, action, **details)
    return _exchange(session, request, PATIENCE if session.on_demand else 0) is not None


def ask(session: Session, run: str, action: Action, **details: Any) -> Reply:
    """For a command that may be refused. It is sent only when a dispatcher is there to answer."""
    session.summon_dispatcher()
    give_up = time.monotonic() + PATIENCE
    while not session.fleet().leader:
        if time.monotonic() > give_up:
            raise _no_dispatcher(session, "Nothing was changed")
        time.sleep(_POLL / 50)
    reply = _exchange(session, Command.new(run, action, **details), PATIENCE)
    if reply is None:
        raise _no_dispatcher(session, f"The {action} is recorded for the next one")
    return reply


def _exchange(session: Session, request: Command, patience: float) -> Reply | None:
    """None once there has been no dispatcher for `patience` seconds."""
    try:
        decode_message(encode(request))
    except (ValidationError, TypeError) as error:  # A dispatcher would skip it, and never answer.
        raise UsageError(f"An argument of {request.action} has the wrong type: {error}.") from None

    def send() -> tuple[Reply | None, bool]:
        # Sent each time: it counts once, and a server that forgot it hears it again.
        session.runs.send(request)
        reply = session.runs.reply(request, _POLL)
        return reply, reply is None and session.fleet().leader is None

    unled = 0.0
    reply, vacant = send()
    while reply is None:
        unled = unled + _POLL if vacant else 0.0
        if unled > patience:
            return None
        reply, vacant = session.patiently(send)
    if reply.refusal:
        raise RefusedError(reply.refusal)
    return reply


def _no_dispatcher(session: Session, outcome: str) -> NoDispatcherError:
    start = session.command("dispatcher")
    return NoDispatcherError(
        f"No dispatcher is running on {session.server}. {outcome}. Start one with: {start}"
    )


def checked_mark(state: str, result: Any) -> str | None:
    """The result as it is stored."""
    from dagdispatch.worker.results import as_json  # Only a mark needs the worker.

    if state not in MARKS:
        raise UsageError(f"A task can be marked success, failed or skipped, not {quoted(state)}.")
    if result is not None and state != SUCCESS:
        raise UsageError(f"Only a success has a result. Leave it out to mark the task {state}.")
    try:
        text = as_json(result)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The task was not marked: its result is not JSON: {error}.") from None
    if len(text) > MAX_INLINE:
        raise UsageError("The task was not marked: a mark's result is 1 MiB at most.")
    return None if result is None else text.decode()


def claim(session: Session, run: str, n: int, lease: float | None) -> list[ClaimedTask]:
    if not isinstance(n, int) or not 1 <= n <= MOST_CLAIMED:
        raise UsageError(f"A claim takes 1 to {MOST_CLAIMED:,} tasks, not {n!r}.")
    _check_lease(lease)
    summary = session.runs.summary(run)
    if summary.header.ended is not None:
        return []
    claimer = f"{socket.gethostname()}:{os.getpid()}"
    claims = ask(session, run, "claim", most=n, lease=lease, claimer=claimer).claims
    return [_describe(session, run, each, summary.info.params) for each in claims]


def renew(session: Session, run: str, token: str, lease: float | None) -> ClaimedTask:
    _check_lease(lease)
    if not (isinstance(token, str) and token):
        raise UsageError(f"A claim is renewed by the token that `claim` gave, not by {token!r}.")
    summary = session.runs.summary(run)
    if summary.header.ended is not None:
        raise RefusedError(f"Run {run} has ended, and so have its claims.")
    (renewed,) = ask(session, run, "renew", token=token, lease=lease).claims
    return _describe(session, run, renewed, summary.info.params)


def _check_lease(lease: float | None) -> None:
    if lease is not None and not (isinstance(lease, int | float) and 0 < lease <= LONGEST_LEASE):
        raise UsageError(f"A lease is a number of seconds above 0, up to 10 years, not {lease!r}.")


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
        inputs={
            name: each.as_json(partial(json_or_null, session.storage))
            for name, each in inputs.items()
        },
        params=task.scope.get("params", params),
        matrix=dict(task.matrix),
        item=task.scope.get("item"),
    )
