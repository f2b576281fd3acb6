"""When tasks waited and ran, with the path that bounded the run."""

from heapq import nlargest
from typing import Final, NamedTuple

from dagdispatch.dashboard.selection import Selection
from dagdispatch.model.states import FAILED, RUNNING
from dagdispatch.queries.mirror import Mirror
from dagdispatch.queries.report import TimeReport
from dagdispatch.queries.views import Overview

MOST_BARS: Final = 100
"""Of the critical path, and again of the other tasks."""


class Bar(NamedTuple):
    """Times are seconds since the run was submitted."""

    ready: float
    started: float
    ended: float
    task: str
    state: str
    critical: bool
    lacked: str | None


class Timeline(NamedTuple):
    report: TimeReport
    bars: list[Bar]
    left_out: int


def chart(mirror: Mirror, selection: Selection, report: TimeReport, overview: Overview) -> Timeline:
    """Of too many tasks it keeps failed, running and waiting ones, and then the longest."""
    records, created = mirror.records, overview.status.created
    end = created + report.seconds
    path = {step.task for step in report.path}
    held = _held_back(overview)

    def interest(task: str) -> tuple[bool, float]:
        state, _, _, started, ended, _, _ = records[task]
        return state in (FAILED, RUNNING) or task in held, (ended or end) - (started or end)

    def bar(task: str) -> Bar:
        record = records[task]
        ended = record.ended or end
        started = record.started or ended
        before = mirror.released_by(task)
        ready = min((before and records[before].ended) or created, started)
        started = ready if mirror.expanded(task) else started  # Its members' time is no wait.
        ready, started, ended = (max(0.0, time - created) for time in (ready, started, ended))
        lacked = "retry" if record.attempts > 1 else record.notes.lacked
        return Bar(ready, started, ended, task, record.state, task in path, held.get(task, lacked))

    tasks = selection.matches(mirror)
    critical = [task for task in tasks if task in path]
    others = [
        task for task in tasks if (records[task].started or task in held) and task not in path
    ]
    shown = [
        task for part in (critical, others) for task in nlargest(MOST_BARS, part, key=interest)
    ]
    bars = sorted(map(bar, shown), key=lambda bar: (bar.ready, bar.started))
    return Timeline(report, bars, len(critical) + len(others) - len(bars))


def _held_back(overview: Overview) -> dict[str, str]:
    """Tasks that wait for something besides other tasks, with the kind of thing."""
    held = (each for each in overview.waiting if not each.for_other_tasks)
    return {task: each.reasons[-1].kind for each in held for task in each.tasks}
