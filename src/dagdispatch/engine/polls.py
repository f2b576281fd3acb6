"""Tasks with `poll`: what counts as "not yet", and when to ask again."""

from math import ceil
from typing import Final

from dagdispatch.engine.changes import RawEvent
from dagdispatch.engine.nodes import Node
from dagdispatch.model.records import Notes
from dagdispatch.model.results import PACKED, read_result
from dagdispatch.model.states import FAILED, IN_FLIGHT, NOT_YET_EXIT_CODE, PENDING, SUCCESS, Detail

NOT_YET: Final = "not yet"
_COARSEST: Final = 2.0
"""Seconds by which asking may be put off, so that many polls wake the dispatcher together."""


def says_not_yet(ending: str, detail: Detail, *, is_call: bool) -> bool:
    if ending == FAILED:
        return detail.exit_code == NOT_YET_EXIT_CODE
    if ending != SUCCESS or not (is_call and (result := detail.result)):
        return False
    return (read_result(result).json if result.startswith(PACKED) else result) == "false"


def is_overdue(node: Node, now: float) -> bool:
    return node.notes.due is not None and node.notes.due <= now


def waiting(node: Node, asked: float, now: float) -> Notes:
    """Its notes after a "not yet". The timeout counts from the first time that it was asked."""
    task, notes = node.policy.task, node.notes
    due, period = notes.due or asked + (task.timeout or 0), task.poll or 0
    grain = min(period / 20, _COARSEST)
    again = min(ceil((now + period) / grain) * grain, due)
    first = notes.first_started or asked
    return notes._replace(
        due=due, retry_at=again, first_started=first, note=NOT_YET, error=None, exit_code=None
    )


def without_repeats(events: list[RawEvent], polling: set[str]) -> list[RawEvent]:
    """A task that has said "not yet" has no further event until it says something else."""
    return [each for each in events if each[1] not in polling or _is_news(each[2], each[4])]


def _is_news(state: str, text: str | None) -> bool:
    return state not in IN_FLIGHT and (state != PENDING or text is not None)
