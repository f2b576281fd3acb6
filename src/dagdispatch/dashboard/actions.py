"""What a run's buttons do. Each answers with a sentence."""

from collections.abc import Callable
from typing import Final

from dagdispatch.client.handle import RunHandle
from dagdispatch.errors import RefusedError, UsageError
from dagdispatch.model.seen import require_seen
from dagdispatch.model.states import FAILED, SUCCESS
from dagdispatch.phrases import counted, quoted
from dagdispatch.queries.steering import awaits_approval
from dagdispatch.session import Session


def _told(applied: bool, done: str) -> str:
    return done if applied else "Recorded. No dispatcher is running; the next one applies it."


def _retry(run: RunHandle, task: str) -> str:
    return f"{counted(run.retry(task or (), detach=True), 'task')} will run again."


def _decide(run: RunHandle, task: str, state: str, done: str) -> str:
    if not awaits_approval(run.task(task), run.why(task)):
        raise RefusedError(f"Task {quoted(task)} is not waiting for approval.")
    run.mark(task, state)
    return f"{done} {quoted(task)}."


ACTIONS: Final[dict[str, Callable[[RunHandle, str], str]]] = {
    "retry": _retry,
    "cancel": lambda run, _: _told(run.cancel(), "Cancelled."),
    "force": lambda run, _: _told(run.cancel(force=True), "Cancelled, with its finally tasks."),
    "pause": lambda run, _: _told(run.pause(), "Paused. Running tasks go on."),
    "resume": lambda run, _: _told(run.resume(), "Resumed."),
    "approve": lambda run, task: _decide(run, task, SUCCESS, "Approved"),
    "reject": lambda run, task: _decide(run, task, FAILED, "Rejected"),
}


def carry_out(session: Session, id: str, action: str, task: str, seen: str | None) -> str:
    """The dispatcher checks `seen` again, as it applies the command."""
    if not seen:
        raise UsageError("An action carries `seen`, the state that its page showed.")
    run = RunHandle(session, id, seen=seen)
    require_seen(seen, session.runs.summary(id).header, run.task(task).state if task else "")
    return f"Run {id}: {ACTIONS[action](run, task)}"
