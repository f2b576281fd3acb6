"""Gathers what `status` shows. A large run costs no more than a small one."""

import re
from collections.abc import Iterator
from typing import Final

from dagdispatch.model.states import BLOCKED, FAILED, PENDING, RUNNING
from dagdispatch.phrases import NAMED
from dagdispatch.queries.views import Failure, Overview, Reason, Running, Status, TaskView, Waiting
from dagdispatch.queries.why import Explainer
from dagdispatch.session import Session

SMALL: Final = 200
"""A run of at most this many tasks is read whole."""
LISTED: Final = 20
LAST_LINES: Final = 15
_LONGEST_LINE: Final = 300
_COLOUR: Final = re.compile(r"\x1b\[[0-9;]*[mK]")
_WORKER_FRAMES: Final = re.compile(
    rb'\n  File "[^"\n]*/dagdispatch/worker/\w+\.py", line \d+ in .*(?:\n  File .*)*'
)
"""The worker's own frames in a crash's stack. They come last, and would hide the task's."""


def overview(session: Session, run: str) -> Overview:
    explainer = Explainer(session, run)
    status = Status.of(explainer.summary)
    counts = status.counts
    unsettled = counts[PENDING] or counts[BLOCKED]
    whole = explainer.tasks.all() if unsettled and counts["total"] <= SMALL else None
    failures = list(_failures(explainer, whole))
    deadlock = _deadlock(explainer, whole, failures)
    debug = _debug_command(explainer, failures)
    if status.ended is not None:
        seconds = status.ended - status.started
        return Overview(status, seconds, failures=failures, deadlock=deadlock, debug=debug)
    seconds = explainer.contention.fleet.now - status.started
    lost = explainer.contention.lost_holders()
    missing = _missing(explainer, lost)
    return Overview(
        status,
        seconds,
        eta_seconds=None if missing else _eta(explainer, status, seconds),
        running=_running(explainer),
        failures=failures,
        waiting=_waiting(explainer, whole),
        missing=missing,
        lost=len(lost),
        deadlock=deadlock,
        debug=debug,
    )


def _debug_command(explainer: Explainer, failures: list[Failure]) -> str | None:
    views = explainer.tasks.some([each.task for each in failures if not each.allowed])
    for view in views:
        if (view.task.run or view.task.call) and not view.task.expands:
            return explainer.session.command("debug", view.id, "--run", explainer.run)
    return None


def _eta(explainer: Explainer, status: Status, seconds: float) -> float | None:
    """The seconds that are left by the plan. That holds only until a run is paused or retried."""
    expected = explainer.summary.info.expected_seconds
    undisturbed = status.state == RUNNING and not status.reason and status.started == status.created
    return expected - seconds if expected and undisturbed and expected > seconds else None


def _missing(explainer: Explainer, lost: list[str]) -> list[Reason]:
    contention, summary = explainer.contention, explainer.summary
    queues = {*summary.digest.backlog, *(job.demand.queue for job in contention.jobs)}
    if not (queues or contention.fleet.leader or contention.fleet.workers):
        queues = {summary.info.pool or "default"}
    reasons = [contention.no_dispatcher(), *map(contention.no_worker, sorted(queues)[:LISTED])]
    reasons += map(contention.lost, [*dict.fromkeys(lost)][:LISTED])
    reasons += (contention.no_offer(each.demand) for each in summary.digest.waiting[:LISTED])
    return list(dict.fromkeys(filter(None, reasons)))


def _running(explainer: Explainer) -> list[Running]:
    contention, now = explainer.contention, explainer.contention.fleet.now
    ids = [task for job in contention.jobs[: 5 * LISTED] for task in job.tasks[:1]]
    records = explainer.tasks.records(ids)
    return [
        Running(task, each.attempts, max(0, now - each.started), contention.host(each.worker))
        for task, each in zip(ids, records, strict=True)
        if each.state == RUNNING and each.started and not contention.lost(each.worker)
    ][:LISTED]


def _failures(explainer: Explainer, whole: dict[str, TaskView] | None) -> Iterator[Failure]:
    listed = {failure.task: failure for failure in explainer.summary.digest.failures}
    views = whole.values() if whole else explainer.tasks.some(list(listed))
    for view in [v for v in views if v.state == FAILED and not v.notes.cause][:LISTED]:
        if whole:
            blocked = [v.id for v in whole.values() if v.state == BLOCKED and view.id in v.causes]
            count = len(blocked)
        else:
            blocked, count = listed[view.id].some_blocked, listed[view.id].blocked
        output = explainer.session.runs.output(explainer.run, view.id, view.attempts).end
        yield Failure(
            task=view.id,
            error=view.error,
            exit_code=view.notes.exit_code,
            attempts=view.attempts,
            allowed=view.task.allow_failure,
            last_lines=last_lines(_WORKER_FRAMES.sub(b"", output)),
            blocked=blocked[:NAMED],
            blocked_count=count,
            hint=explainer.hint(view, output),
        )


def last_lines(output: bytes, most: int = LAST_LINES) -> list[str]:
    """As a terminal would have left them, without colours."""
    lines = output.rstrip().rsplit(b"\n", most)[-most:] if output.strip() else []
    texts = [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines]
    plain = [_COLOUR.sub("", text).expandtabs() for text in texts]
    return [line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in plain]


def _waiting(explainer: Explainer, whole: dict[str, TaskView] | None) -> list[Waiting]:
    """Tasks that wait alike are one entry. Those that only wait for other tasks come last."""
    digest = explainer.summary.digest
    views = whole.values() if whole else explainer.tasks.some([*digest.retrying, *digest.filtered])
    entries = [(view.id, 1, explainer.waits(view)) for view in views if view.state == PENDING]
    if not whole:
        entries += [
            (each.first, each.tasks, explainer.lacks(each.demand, each.first))
            for each in digest.waiting[:LISTED]
        ]
    alike: dict[tuple[Reason, ...], list[tuple[str, int]]] = {}
    for task, count, reasons in entries:
        alike.setdefault(tuple(reasons), []).append((task, count))
    waiting = [
        Waiting([task for task, _ in tasks[:NAMED]], sum(n for _, n in tasks), list(reasons))
        for reasons, tasks in alike.items()
    ]
    waiting.sort(key=lambda each: each.for_other_tasks)
    return waiting[:LISTED]


def _deadlock(
    explainer: Explainer, whole: dict[str, TaskView] | None, failures: list[Failure]
) -> list[str]:
    if not (explainer.ran_aground or explainer.starved):
        return []
    ids = [task for failure in failures for task in failure.blocked]
    ids += [each.first for each in explainer.summary.digest.waiting]
    views = whole.values() if whole else explainer.tasks.some(ids[:NAMED])
    return list(filter(None, map(explainer.needs, views)))[:NAMED]
