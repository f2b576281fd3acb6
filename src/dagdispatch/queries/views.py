"""What a client is told about runs and tasks. Times are seconds on the server's clock."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.labels import run_label
from dagdispatch.model.records import Notes, Record, member_ids
from dagdispatch.model.rules import counts_as
from dagdispatch.model.task import Task
from dagdispatch.state.runs import Summary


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
    started: float
    """When it was submitted, or last retried."""
    params: dict[str, Any] = field(default_factory=dict, hash=False)
    key: str | None = None
    schedule: str | None = None
    tick: str | None = None
    backfill: bool = False
    due: float | None = None
    """Its deadline."""
    late: bool = False
    approvals: int = 0
    """External tasks that are ready, and that nobody has claimed."""

    @property
    def label(self) -> str:
        """Its name, with its tick or its parameters."""
        return run_label(self.schedule or self.name, self.tick, self.params)

    @classmethod
    def of(cls, summary: Summary) -> Self:
        info, header, counts = summary.info, summary.header, summary.counts
        return cls(
            run=info.id,
            name=info.name,
            state=header.state,
            counts={"total": counts.total, **counts.states, "cached": counts.cached},
            total_is_final=not counts.unexpanded,
            created=info.created,
            ended=header.ended,
            reason=header.reason,
            started=header.started,
            params=info.params,
            key=info.key,
            schedule=info.origin.schedule if info.origin else None,
            tick=info.origin.text if info.origin else None,
            backfill=bool(info.origin and info.origin.backfill),
            due=info.due,
            late=summary.late,
            approvals=0 if header.ended else summary.digest.backlog.get(EXTERNAL, 0),
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class TaskView:
    task: Task
    record: Record
    result: Any = None
    causes: tuple[str, ...] = ()
    """The root failures that blocked it, or that its members ended in."""
    group: str | None = None
    """The `forEach` or `graph` task that it is a member of."""

    @property
    def id(self) -> str:
        return self.task.id

    @property
    def state(self) -> str:
        return self.record.state

    @property
    def attempts(self) -> int:
        """How often it was tried. Finding it in the cache is not an attempt."""
        return max(0, self.record.attempts - self.cached)

    @property
    def notes(self) -> Notes:
        return self.record.notes

    @property
    def cached(self) -> bool:
        return self.notes.how == "cached"

    @property
    def error(self) -> str | None:
        return self.notes.error

    @property
    def seconds(self) -> float | None:
        """How long its last attempt took."""
        started, ended = self.record.started, self.record.ended
        return max(0.0, ended - started) if started and ended else None

    @property
    def peak_memory(self) -> int | None:
        """Of its last attempt, in bytes."""
        return self.notes.usage[0] if self.notes.usage else None

    @property
    def cpu_seconds(self) -> float | None:
        return self.notes.usage[1] if self.notes.usage else None

    @property
    def counts_as(self) -> str:
        return counts_as(self.state, self.task.allow_failure)

    @property
    def members(self) -> list[str]:
        """The ids of the tasks that it has expanded into."""
        return member_ids(self.id, self.notes.members)

    def as_json(self) -> dict[str, Any]:
        record, notes = self.record, self.notes
        return {
            "state": record.state,
            "attempts": self.attempts,
            "cached": self.cached,
            "result": self.result,
            "causes": list(self.causes),
            "title": self.task.title,
            "how": notes.how,
            "error": notes.error,
            "exit_code": notes.exit_code,
            "note": notes.note,
            "started": record.started,
            "ended": record.ended,
            "worker": record.worker,
            "peak_memory": self.peak_memory,
            "cpu_seconds": self.cpu_seconds,
            "devices": notes.devices,
        }


@dataclass(frozen=True)
class Reason:
    """One reason why a task waits, or ended as it did. docs/command-line.md has the kinds."""

    kind: str
    text: str
    tasks: tuple[str, ...] = ()
    """The tasks that `text` names."""
    name: str | None = None
    """The mutex, cap, budget, rate or queue."""
    run: str | None = None
    """The run of `tasks`, where that can be another."""
    host: str | None = None
    holders: tuple[tuple[str, str], ...] = ()
    """The run and id of some of the tasks that hold what it lacks."""


@dataclass(frozen=True)
class Why:
    run: str
    task: str
    state: str
    reasons: list[Reason]

    def __str__(self) -> str:
        return "\n".join(reason.text for reason in self.reasons)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Running:
    task: str
    attempt: int
    seconds: float
    host: str | None


@dataclass(frozen=True)
class Failure:
    task: str
    error: str | None
    exit_code: int | None
    attempts: int
    allowed: bool
    last_lines: list[str]
    blocked: list[str]
    """Some of the tasks that it blocked."""
    blocked_count: int
    hint: str | None = None


@dataclass(frozen=True)
class Waiting:
    """`count` tasks that wait for the same reasons. `tasks` names some of them."""

    tasks: list[str]
    count: int
    reasons: list[Reason]

    @property
    def for_other_tasks(self) -> bool:
        return self.reasons[-1].kind in ("dependencies", "members", "finally")


@dataclass(frozen=True)
class Overview:
    """What a person asks about a run. Every list is bounded, whatever the size of the run."""

    status: Status
    seconds: float
    """Since it was submitted or last retried, up to its end."""
    eta_seconds: float | None = None
    running: list[Running] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    waiting: list[Waiting] = field(default_factory=list)
    missing: list[Reason] = field(default_factory=list)
    """A dispatcher or workers that someone has to start."""
    deadlock: list[str] = field(default_factory=list)
    """When no progress is possible: what the remaining tasks need."""
    debug: str | None = None
    """A command that runs the first failed task again, in a terminal."""
    lost: int = 0
    """How many of the tasks that count as running are on lost workers."""

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return {**fields.pop("status"), **fields}


@dataclass(frozen=True)
class ClaimedTask:
    """An external task that is now the claimer's. Report it with `mark`, giving `token`."""

    task: str
    token: str
    attempt: int
    fence: int
    expires: float | None
    title: str | None
    attributes: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    """Each dependency's `state`, `result` and `error`."""
    params: dict[str, Any]
    matrix: dict[str, Any]
    item: Any

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))
