"""Trigger rules: what the endings of a task's dependencies mean for the task."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import product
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
"""The built-in rules. Each asks only whether a count is zero, which `_foregone` relies on."""

START_EARLY: Final = frozenset({"one_success", "one_failed", "one_done"})


def counts_as(state: str, allow_failure: bool) -> str:
    """What a finished task is to its consumers' rules."""
    if state == FAILED and allow_failure:
        return SUCCESS
    return FAILED if state == CANCELLED else state


def decide(trigger: str, rule: Rule, tally: Tally, unfinished: int) -> str | None:
    """The verdict on a task, or None while its `unfinished` dependencies could still change it.

    A task with no dependencies always runs. A registered rule waits for all of them.
    """
    if not unfinished:
        return rule(tally) if any(tally) else RUN
    if trigger not in RULES:
        return None
    return _foregone(trigger, tuple(map(bool, tally)), min(unfinished, len(tally)))


@cache
def _foregone(trigger: str, seen: tuple[bool, ...], unfinished: int) -> str | None:
    """The verdict that every way for the unfinished dependencies to end leads to, if any."""
    verdicts = {
        RULES[trigger](Tally(*(old + new for old, new in zip(seen, more, strict=True))))
        for more in product((0, 1), repeat=len(seen))
        if 0 < sum(more) <= unfinished
    }
    if len(verdicts) > 1 or (RUN in verdicts and trigger not in START_EARLY):
        return None
    return verdicts.pop()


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
