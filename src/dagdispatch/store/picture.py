"""A whole run as it is stored, and what its records say about each task's trigger rule."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from dagdispatch.graph.task import Task
from dagdispatch.readiness.records import Record
from dagdispatch.readiness.rules import RULES, TALLY_COLUMN, Tally, decide
from dagdispatch.readiness.states import FAILED, FINISHED
from dagdispatch.store.messages import Row
from dagdispatch.store.runs import Runs

_UNTOUCHED = Record()


class Picture:
    """Read a page at a time, so of a moving run it is not of one moment."""

    def __init__(self, runs: Runs, run: str) -> None:
        self._runs = runs
        self.run = run
        self.rows = runs.all_rows(run)
        self.records: dict[str, Record] = {}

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
        return "members" in (self.record(task).notes or ())

    def ordinary(self, group: str | None) -> list[str]:
        """The tasks of a group that its `finally` tasks wait for."""
        return [task for task in self.groups[group] if not self.rows[task].task.finally_]

    def dependencies(self, row: Row) -> Sequence[str]:
        """Those that its rule counts. An item's had ended before the item existed."""
        names: Sequence[str] = row.keys.get("depends_on", ())
        return names if row.group is None else [n for n in names if n.startswith(f"{row.group}/")]

    def finished(self, tasks: Iterable[str]) -> bool:
        return all(self.record(task).state in FINISHED for task in tasks)

    def verdict(self, row: Row, by: float | None = None) -> str | None:
        """What a task's rule says, given the dependencies that had ended `by` that time.

        A registered rule is known only to the dispatcher, so here it just waits for them all.
        """
        tally, unfinished = [0, 0, 0, 0], 0
        for name in self.dependencies(row):
            record = self.records.get(name, _UNTOUCHED)
            place = TALLY_COLUMN.get(record.state)
            if place is None or (by and record.ended and record.ended > by):
                unfinished += 1
            elif record.state == FAILED and name in self.rows:
                tally[0 if self.rows[name].task.allow_failure else place] += 1
            else:
                tally[place] += 1
        trigger = row.keys.get("trigger", Task.trigger)
        return decide(trigger, RULES.get(trigger, RULES["all_done"]), Tally(*tally), unfinished)
