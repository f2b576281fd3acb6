"""What the engine has decided since its last commit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dagdispatch.readiness.records import Record

if TYPE_CHECKING:
    from dagdispatch.readiness.jobs import Job
    from dagdispatch.readiness.run import Run

RawEvent = tuple[float, str | None, str, int, str | None]
"""The fields of an `Event`. A bare tuple is several times quicker to make."""


class RunChanges:
    __slots__ = ("before", "dropped", "events", "header", "records", "results", "rows")

    def __init__(self) -> None:
        self.before: dict[str, str] = {}
        """The state that the store must have for each task in `records`."""
        self.records: dict[str, Record] = {}
        self.results: dict[str, str | None] = {}
        self.events: list[RawEvent] = []
        self.rows: dict[str, bytes] = {}
        """New members of an expansion."""
        self.dropped: list[str] = []
        self.header = False
        """The run's own state changed."""


@dataclass(slots=True)
class Decisions:
    runs: dict[Run, RunChanges] = field(default_factory=dict)
    opened: dict[str, Job] = field(default_factory=dict)
    amended: dict[str, Job] = field(default_factory=dict)
    """Jobs whose ticket has changed."""
    closed: list[Job] = field(default_factory=list)
    stops: list[Job] = field(default_factory=list)
    cooling: list[tuple[str, str, float]] = field(default_factory=list)
    """The token and category of each start that a rate counts, and until when."""
    moves: int = 0

    def of(self, run: Run) -> RunChanges:
        changes = self.runs.get(run)
        if changes is None:
            changes = self.runs[run] = RunChanges()
        return changes

    def __bool__(self) -> bool:
        return bool(
            self.runs or self.opened or self.amended or self.closed or self.stops or self.cooling
        )
