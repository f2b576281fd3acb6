"""Sends the dispatcher a command about a run, and never waits for ever if there is none."""

import secrets
import time
from typing import Any, Final

from msgspec import ValidationError
from msgspec.json import encode

from dagdispatch.client.session import Session
from dagdispatch.client.suggesting import command
from dagdispatch.errors import NoDispatcherError, RefusedError, UsageError
from dagdispatch.store.messages import Action, Command, Reply, decode_message

PATIENCE: Final = 10.0
"""How long to wait for a dispatcher that may be starting, or taking over."""
_POLL: Final = 0.5


def tell(session: Session, run: str, action: Action, **details: Any) -> bool:
    """For a command that needs no answer. False if it is only recorded, for the next dispatcher."""
    header = session.runs.summary(run).header
    if header.ended is not None:
        raise RefusedError(f"Run {run} has already ended: {header.state}.")
    session.summon_dispatcher()
    request = Command(secrets.token_hex(8), run, action, **details)
    return _exchange(session, request, PATIENCE if session.local else 0) is not None


def ask(session: Session, run: str, action: Action, **details: Any) -> Reply:
    """For a command that may be refused. It is sent only when a dispatcher is there to answer."""
    session.summon_dispatcher()
    give_up = time.monotonic() + PATIENCE
    while not session.fleet().leader:
        if time.monotonic() > give_up:
            raise _no_dispatcher(session, "Nothing was changed")
        time.sleep(_POLL / 50)
    reply = _exchange(session, Command(secrets.token_hex(8), run, action, **details), PATIENCE)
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
    start = command(session, "dispatcher")
    return NoDispatcherError(
        f"No dispatcher is running on {session.server}. {outcome}. Start one with: {start}"
    )
