"""A whole run as it is stored."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from math import inf

from dagdispatch.collector import collector_paused
from dagdispatch.model.records import Record
from dagdispatch.model.states import FINISHED, PENDING
from dagdispatch.state.runs import Runs

_UNTOUCHED = Record()


class RunSnapshot:
    """Read a page at a time, so of a moving run it is not of one moment."""

    @collector_paused()
    def __init__(self, runs: Runs, run: str) -> None:
        self._runs = runs
        self.run = run
        self.rows = runs.all_rows(run)
        self.records: dict[str, Record] = {}

    @collector_paused()
    def read_records(self) -> None:
        self.records = self._runs.all_records(self.run)

    def record(self, task: str) -> Record:
        return self.records.get(task, _UNTOUCHED)

    @cached_property
    def groups(self) -> dict[str | None, list[str]]:
        """The members of each expanded task; under None, the graph's own tasks."""
        groups = defaultdict(list)
        for task, row in self.rows.items():
            groups[row.group].append(task)
        return dict(groups)

    def expanded(self, task: str) -> bool:
        return self.record(task).notes.members is not None

    def ordinary(self, group: str | None) -> list[str]:
        """The tasks of a group that its `finally` tasks wait for."""
        return [task for task in self.groups[group] if not self.rows[task].task.finally_]

    def finished(self, tasks: Iterable[str]) -> bool:
        return all(self.record(task).state in FINISHED for task in tasks)

    def is_released(self, task: str) -> bool:
        """Whether it waits for no other task, by what the engine has recorded."""
        row, record = self.rows[task], self.record(task)
        if record.state != PENDING or record.notes.ready_at is not None:
            return True
        return not row.task.finally_ and self.finished(row.needs)

    def released_by(self, task: str) -> str | None:
        """The task whose end let this one, or else its group, go ahead."""
        while task in self.rows:
            row, record = self.rows[task], self.record(task)
            awaited = [*row.needs, *(self.ordinary(row.group) if row.task.finally_ else ())]
            decided = record.notes.ready_at or record.queued or record.ended or inf
            ends = ((self.record(each).ended or inf, each) for each in awaited)
            last = max(
                (pair for pair in ends if pair[0] <= decided and pair[0] < inf), default=None
            )
            if last and record.notes.how != "completed":
                return last[1]
            if row.group is None:
                break
            task = row.group
        return None
