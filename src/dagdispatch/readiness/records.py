"""What is kept of a task and of a job: all that a new dispatcher needs to carry on."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

from dagdispatch.graph.task import Task
from dagdispatch.readiness.demand import Demand
from dagdispatch.readiness.states import PENDING


class Notes(TypedDict, total=False):
    """The parts of a task's record that most tasks never have."""

    how: Literal["cached", "completed", "marked", "resumed"]
    """It was not executed."""
    has_result: bool
    cache_key: str
    error: str
    exit_code: int
    note: str
    """Why it was skipped or cancelled, or what changed on a cache miss."""
    cause: str
    """The root failure that blocked it first."""
    failures: int
    losses: int
    alone: bool
    """It was in a lost batch, so it is never batched again."""
    redo: bool
    """It is declared `completed`, but was asked to run."""
    retry_at: float
    due: float
    """When an external task times out."""
    first_started: float
    ran_before: float
    """Seconds spent in earlier attempts."""
    lacked: str
    """The kind of limit that it waited for."""
    marking: tuple[str, str | None]
    """The state and result to give it once its attempt has stopped."""
    members: int | list[str]
    """It has expanded: into so many items, or into a child graph with these ids."""


def members_note(owner: Task, members: Sequence[Task]) -> int | list[str]:
    if owner.for_each is not None:
        return len(members)
    return [member.id.removeprefix(f"{owner.id}/") for member in members]


def member_ids(owner: str, note: int | list[str]) -> list[str]:
    if isinstance(note, int):
        return [f"{owner}[{at}]" for at in range(note)]
    return [f"{owner}/{member}" for member in note]


class Record(NamedTuple):
    state: str = PENDING
    attempts: int = 0
    queued: float | None = None
    started: float | None = None
    ended: float | None = None
    worker: str | None = None
    notes: Notes | None = None


class Event(NamedTuple):
    """One transition of a task or, with no `task`, of the run."""

    time: float
    task: str | None
    state: str
    attempt: int = 0
    text: str | None = None


class Ticket(NamedTuple):
    """A job, from its grant until its worker has reported."""

    token: str
    run: str
    demand: Demand
    tasks: list[str]
    fence: int
    issued: float
    quick: bool = False
    period: float = 0.0
    expires: float | None = None
    """When a claim on an external task lapses."""


class Counts(NamedTuple):
    states: dict[str, int]
    cached: int = 0
    unexpanded: int = 0
    """Tasks that may yet add others to the run."""

    @property
    def total(self) -> int:
        return sum(self.states.values())
