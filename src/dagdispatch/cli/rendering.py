"""Runs and tasks as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from dagdispatch.model.states import (
    BLOCKED,
    CANCELLED,
    FAILED,
    FINISHED,
    PENDING,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUCCESS,
)
from dagdispatch.phrases import counted, duration, elapsed, no_progress, some
from dagdispatch.queries.views import Failure, Overview, Status, TaskView, Waiting

_ORDER: Final = (SUCCESS, FAILED, BLOCKED, SKIPPED, CANCELLED, RUNNING, QUEUED, PENDING)
_IN_DETAIL: Final = 5
_BAR: Final = 24


def state_of(status: Status) -> str:
    state = "stopping" if status.reason and status.ended is None else status.state
    return f"{state}, late" if status.late else state


def done(status: Status) -> int:
    return sum(status.counts[state] for state in FINISHED)


def fraction(status: Status) -> str:
    return f"{done(status):,}/{status.counts['total']:,}{'' if status.total_is_final else '+'}"


def tally(status: Status, lost: int = 0) -> str:
    counts = status.counts
    notes = {
        SUCCESS: f" ({counts['cached']:,} cached)" if counts["cached"] else "",
        RUNNING: f" ({lost:,} lost)" if lost else "",
    }
    return ", ".join(f"{counts[s]:,} {s}{notes.get(s, '')}" for s in _ORDER if counts[s])


def headline(overview: Overview) -> str:
    status = overview.status
    final = "" if status.total_is_final or status.ended else " (total not final)"
    tasks = counted(status.counts["total"], "task") + final
    reason = f" ({status.reason})" if status.reason and status.state not in status.reason else ""
    return (
        f"Run {status.run} ({status.label}): {state_of(status)}{reason}, {_times(overview)}. "
        + ": ".join(filter(None, [tasks, tally(status, overview.lost)]))
    )


def bar(overview: Overview) -> str:
    status = overview.status
    filled = _BAR * done(status) // max(1, status.counts["total"])
    final = "" if status.total_is_final else " (total not final)"
    return (
        f"[{'#' * filled}{'-' * (_BAR - filled)}] {fraction(status)}{final} "
        f"{state_of(status)}, {_times(overview)}"
    )


def _times(overview: Overview) -> str:
    eta = (
        f", about {duration(round(overview.eta_seconds) or 1)} left" if overview.eta_seconds else ""
    )
    return elapsed(overview.seconds) + eta


def whole(overview: Overview) -> Iterator[str]:
    yield headline(overview)
    yield from (reason.text for reason in overview.missing)
    yield from sections(*(part(overview) for part in (running, failures, waiting, deadlock)))


def sections(*parts: Iterator[str]) -> Iterator[str]:
    for section in parts:
        if lines := list(section):
            yield from ("", *lines)


def running(overview: Overview, most: int | None = None) -> Iterator[str]:
    shown = overview.running[:most]
    if shown:
        yield "Running:"
    for each in shown:
        attempt = f", attempt {each.attempt}" if each.attempt > 1 else ""
        yield f"  {each.task} ({elapsed(each.seconds)} on {each.host}{attempt})"
    if shown:
        yield from _more(overview.status.counts[RUNNING] - overview.lost - len(shown))


def waiting(overview: Overview, most: int | None = None) -> Iterator[str]:
    shown = overview.waiting[:most]
    if shown:
        yield "Waiting:"
        yield from (f"  {line}" for each in shown for line in waits(each))
        yield from _more(overview.status.counts[PENDING] - sum(each.count for each in shown))


def waits(entry: Waiting) -> list[str]:
    return [f"{some(entry.tasks, entry.count, 3)}: {reason.text}" for reason in entry.reasons]


def failures(overview: Overview) -> Iterator[str]:
    shown = overview.failures
    if shown:
        yield "Failed:"
    for at, failure in enumerate(shown):
        yield f"  {failure_line(failure)}"
        if at < _IN_DETAIL:
            yield from (f"    | {line}" for line in failure.last_lines)
        if failure.hint and not any(each.hint for each in shown[:at]):
            yield f"    {failure.hint}"
        if failure.blocked_count:
            yield f"    It blocked: {some(failure.blocked, failure.blocked_count)}"
    if len(shown) > _IN_DETAIL:
        yield from _more(overview.status.counts[FAILED] - len(shown))
    if overview.debug:
        yield f"  To try it in this terminal: {overview.debug}"


def failure_line(failure: Failure) -> str:
    tries = f", after {failure.attempts} attempts" if failure.attempts > 1 else ""
    return f"{failure.task}: {failure.error}{tries}{' (allowed)' if failure.allowed else ''}"


def deadlock(overview: Overview) -> Iterator[str]:
    if overview.deadlock and overview.status.ended is None:
        yield no_progress(failed=False)
        yield from (f"  {need}" for need in overview.deadlock)


def _more(count: int) -> list[str]:
    return [f"  ... and {count:,} more"] if count > 0 else []


def task_rows(views: Mapping[str, TaskView]) -> list[Sequence[object]]:
    return [
        (
            task,
            view.state,
            view.attempts,
            "" if view.seconds is None else elapsed(view.seconds),
            _detail(view),
        )
        for task, view in views.items()
    ]


def _detail(view: TaskView) -> str:
    if view.state == BLOCKED:
        return f"by {some(view.causes)}"
    return view.notes.how or view.error or view.notes.note or ""
