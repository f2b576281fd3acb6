"""What a client is told about runs and tasks."""

from dataclasses import dataclass
from typing import Any, Self

from dagdispatch.graph.task import Task
from dagdispatch.readiness.records import Record
from dagdispatch.store.runs import Summary


@dataclass(frozen=True)
class Status:
    run: str
    name: str
    state: str
    counts: dict[str, int]
    """`total`, and the tasks in each state. `cached` says how many successes were cached."""
    total_is_final: bool
    created: float
    ended: float | None
    reason: str | None
    """Why it is stopping, or was stopped."""

    @classmethod
    def of(cls, summary: Summary) -> Self:
        info, header, counts = summary.info, summary.header, summary.counts
        tally = {"total": sum(counts.states.values()), **counts.states, "cached": counts.cached}
        final = not counts.unexpanded
        return cls(
            info.id,
            info.name,
            header.state,
            tally,
            final,
            info.created,
            header.ended,
            header.reason,
        )


@dataclass(frozen=True, slots=True)
class TaskView:
    task: Task
    record: Record
    result: Any = None

    @property
    def state(self) -> str:
        return self.record.state

    @property
    def attempts(self) -> int:
        return self.record.attempts
