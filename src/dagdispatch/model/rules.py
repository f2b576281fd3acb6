"""Trigger rules: what the endings of a task's dependencies mean for the task."""

from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED, SKIPPED, SUCCESS

RUN: Final = "run"


class Tally(NamedTuple):
    """How many dependencies ended in each way. A cancelled one counts as failed."""

    success: int = 0
    failed: int = 0
    skipped: int = 0
    blocked: int = 0

    @property
    def failures(self) -> int:
        return self.failed + self.blocked


TALLY_COLUMN: Final = {SUCCESS: 0, FAILED: 1, CANCELLED: 1, SKIPPED: 2, BLOCKED: 3}
"""Where each ending counts in a `Tally`."""

Rule = Callable[[Tally], str]
"""Given all dependencies finished, answers "run", "skipped" or "blocked"."""


def _none_failed(otherwise: Callable[[Tally], bool]) -> Rule:
    return lambda tally: BLOCKED if tally.failures else RUN if otherwise(tally) else SKIPPED


def _or_skip(holds: Callable[[Tally], object]) -> Rule:
    return lambda tally: RUN if holds(tally) else SKIPPED


def _one_success(tally: Tally) -> str:
    return RUN if tally.success else BLOCKED if tally.failures else SKIPPED


RULES: Final[dict[str, Rule]] = {
    "all_success": _none_failed(lambda tally: not tally.skipped),
    "none_failed": _none_failed(lambda _: True),
    "none_failed_min_one_success": _none_failed(lambda tally: tally.success > 0),
    "all_done": lambda _: RUN,
    "always": lambda _: RUN,
    "all_failed": _or_skip(lambda tally: not (tally.success or tally.skipped)),
    "all_skipped": _or_skip(lambda tally: not (tally.success or tally.failures)),
    "none_skipped": _or_skip(lambda tally: not tally.skipped),
    "one_success": _one_success,
    "one_failed": _or_skip(lambda tally: tally.failures),
    "one_done": _or_skip(lambda tally: tally.success or tally.failed),
}

START_EARLY: Final = frozenset({"one_success", "one_failed", "one_done"})
_BLOCKED_BY_ANY: Final = frozenset({"all_success", "none_failed", "none_failed_min_one_success"})


def counts_as(state: str, allow_failure: bool) -> str:
    """What a finished task is to its consumers' rules."""
    if state == FAILED and allow_failure:
        return SUCCESS
    return FAILED if state == CANCELLED else state


def needs_patience(trigger: str) -> bool:
    """Whether a task with this rule takes the ending of a blocked dependency for a sign that all
    before it have ended. In a graph that has one, no task is blocked until that is true.
    """
    return trigger not in START_EARLY and trigger not in _BLOCKED_BY_ANY


def decide(
    trigger: str, rule: Rule, tally: Tally, unfinished: int, *, patient: bool = False
) -> str | None:
    """The verdict on a task, or None while it waits for its `unfinished` dependencies.

    A task with no dependencies always runs. See `needs_patience` for `patient`.
    """
    if not unfinished:
        return rule(tally) if any(tally) else RUN
    if trigger in START_EARLY:
        return RUN if rule(tally) == RUN else None
    return BLOCKED if tally.failures and trigger in _BLOCKED_BY_ANY and not patient else None


def stays_on_retry(
    state: str, allow_failure: bool, owners: Iterable[tuple[str, str | None, bool]]
) -> bool:
    """Whether `retry` leaves a task that failed, was blocked or was cancelled as it is.

    A tolerated failure stays, since its consumers have used it. So does all of a marked group.
    `owners` gives the state, `how` and `allowFailure` of each task that it is a member of.
    """
    return (state == FAILED and allow_failure) or any(
        (how == "marked" and its_state != FAILED) or (tolerates and state != CANCELLED)
        for its_state, how, tolerates in owners
    )
