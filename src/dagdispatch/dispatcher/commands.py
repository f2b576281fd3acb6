"""Carries out a client's command about a run, once, and replies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dagdispatch.errors import DagDispatchError
from dagdispatch.readiness import steering
from dagdispatch.readiness.resets import finish_reset
from dagdispatch.readiness.run import Run
from dagdispatch.store.messages import Claim, Command, Reply
from dagdispatch.store.stored import stream_position

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term


def obey(term: Term, run: Run | None, command: Command, letter: bytes) -> bool:
    """False if the command has to wait for its run to be loaded."""
    if run is None:
        return _for_ended_run(term, command)
    cursors = term.loader.command_cursors
    if stream_position(letter) <= stream_position(cursors[run.id]):
        return True
    cursors[run.id] = letter
    try:
        reply = _apply(run, command)
    except DagDispatchError as error:
        reply = Reply(refusal=str(error))
    if run.header.reset:
        term.chores.start(run, finish_reset(run))
    term.commit.add_command_cursor(run, letter)
    term.commit.add_reply(command.id, reply)
    return True


def _apply(run: Run, command: Command) -> Reply:
    match command.action:
        case "cancel":
            steering.cancel(run, force=command.force)
        case "pause":
            steering.pause(run)
        case "resume":
            steering.resume(run)
        case "retry":
            return Reply(reset=steering.retry(run, command.tasks))
        case "mark":
            steering.mark(
                run,
                command.tasks[0],
                command.state,
                command.result,
                command.token,
                force=command.force,
            )
        case "claim":
            jobs = steering.claim(run, command.most, command.claimer, command.lease)
            return Reply(
                claims=[
                    Claim(
                        node.id,
                        job.ticket.token,
                        node.attempts,
                        job.ticket.fence,
                        job.ticket.expires,
                    )
                    for job in jobs
                    for node in job.nodes()
                ]
            )
    return Reply()


def _for_ended_run(term: Term, command: Command) -> bool:
    if any(run.id == command.run for run in term.engine.ended):
        return False  # The store has yet to hear that it ended.
    found = term.runs.summaries([command.run])
    if not found:
        reply = Reply(refusal=f"Run {command.run} has expired.")
    elif command.action in ("retry", "mark"):
        term.loader.load(found[0])
        return False
    elif command.action == "claim":
        reply = Reply()
    else:
        reply = Reply(refusal=f"Run {command.run} has already ended: {found[0].header.state}.")
    term.commit.add_reply(command.id, reply)
    return True
