"""When tasks waited and ran, with the path that bounded the run."""

from heapq import nlargest
from typing import Final, NamedTuple

from dagdispatch.client.report import Report
from dagdispatch.dashboard.mirror import Mirror
from dagdispatch.dashboard.selection import Selection
from dagdispatch.readiness.states import FAILED, RUNNING

MOST_BARS: Final = 150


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
    report: Report
    bars: list[Bar]
    left_out: int


def chart(mirror: Mirror, selection: Selection, report: Report, created: float) -> Timeline:
    """Of too many tasks it keeps the critical path, then failed and running ones, the longest."""
    records, end = mirror.records, created + report.seconds
    path = {step.task: step for step in report.path}
    tasks = [task for task in selection.matches(mirror) if records[task].started or task in path]

    def interest(task: str) -> tuple[bool, bool, float]:
        state, _, _, started, ended, _, _ = records[task]
        return task in path, state in (FAILED, RUNNING), (ended or end) - (started or end)

    def bar(task: str) -> Bar:
        record = records[task]
        notes, ended = record.notes or {}, record.ended or end
        started = record.started or ended
        ends = (records[need].ended or 0.0 for need in mirror.shape.needs[task])
        ready = max((time for time in ends if time <= started), default=created)
        times = (max(0.0, time - created) for time in (ready, started, ended))
        lacked = "retry" if record.attempts > 1 else notes.get("lacked")
        return Bar(next(times), next(times), next(times), task, record.state, task in path, lacked)

    bars = sorted(map(bar, nlargest(MOST_BARS, tasks, key=interest)), key=lambda bar: bar.started)
    return Timeline(report, bars, len(tasks) - len(bars))
