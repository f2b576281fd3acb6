"""Works out from the stored records what each task's inputs are, as a basis: see `stamp_of`."""

from functools import cache

from dagdispatch.model.records import STAMPS, stamp_of
from dagdispatch.model.states import FINISHED
from dagdispatch.state.snapshot import RunSnapshot


class _UnknownError(Exception):
    """A rule may have held before all dependencies had ended."""


class Bases:
    def __init__(self, snapshot: RunSnapshot) -> None:
        self._snapshot = snapshot
        self._basis = cache(self._find_basis)
        self._stamp = cache(self._find_stamp)

    def differs(self, task: str, declared: int) -> bool:
        """False also where that cannot be told."""
        lineage = [task]
        while group := self._snapshot.rows[lineage[-1]].group:
            lineage.append(group)
        try:
            return sum(map(self._basis, lineage)) % STAMPS != declared
        except (_UnknownError, RecursionError):
            return False

    def _find_basis(self, task: str) -> int:
        row = self._snapshot.rows[task]
        if row.task.trigger not in ("all_success", "all_done") and len(row.needs) > 1:
            raise _UnknownError
        return sum(map(self._stamp, row.needs))

    def _find_stamp(self, task: str) -> int:
        record = self._snapshot.record(task)
        if record.state not in FINISHED:
            raise _UnknownError
        members = self._snapshot.groups.get(task, ())
        return (
            stamp_of(record, self._snapshot.rows[task].task)
            or (self._basis(task) + sum(map(self._stamp, members))) % STAMPS
        )
