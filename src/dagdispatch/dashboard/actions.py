"""What the page's buttons do. Each answers with a sentence."""

from collections.abc import Callable
from typing import Final

from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard.run_page import awaits_approval
from dagdispatch.errors import RefusedError
from dagdispatch.model.states import FAILED, SUCCESS
from dagdispatch.phrases import counted, quoted


def _told(applied: bool, done: str) -> str:
    return done if applied else "Recorded. No dispatcher is running; the next one applies it."


def _retry(run: RunHandle, task: str) -> str:
    return f"{counted(run.retry(task or ()), 'task')} will run again."


def _decide(run: RunHandle, task: str, state: str, done: str) -> str:
    if not awaits_approval(run.task(task), run.why(task)):
        raise RefusedError(f"Task {quoted(task)} is not waiting for approval.")
    run.mark(task, state)
    return done


ACTIONS: Final[dict[str, Callable[[RunHandle, str], str]]] = {
    "retry": _retry,
    "cancel": lambda run, _: _told(run.cancel(), "Cancelled."),
    "pause": lambda run, _: _told(run.pause(), "Paused. Running tasks go on."),
    "resume": lambda run, _: _told(run.resume(), "Resumed."),
    "approve": lambda run, task: _decide(run, task, SUCCESS, "Approved."),
    "reject": lambda run, task: _decide(run, task, FAILED, "Rejected."),
}
