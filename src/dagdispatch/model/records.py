"""What is kept of runs, tasks and jobs: all that a new dispatcher needs to carry on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

from dagdispatch.model.demand import Demand
from dagdispatch.model.graph import Limits
from dagdispatch.model.offers import Placement, own_queue
from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED, PENDING, RUNNING, SKIPPED, SUCCESS
from dagdispatch.model.task import Task


@dataclass(frozen=True)
class RunSpec:
    """What the engine needs of a run's settings."""

    id: str
    limits: Limits
    fail_fast: bool = False
    filters: tuple[str, ...] = ()
    pool: str | None = None
    sorter: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    shipped: bool = False
    follows_a_tick: bool = False
    """It is a schedule's run with a tick before it, which `inOrder` tasks wait for."""
    backfill: bool = False


class Reset(NamedTuple):
    """A `retry` or `mark` under way. It may span commits, so a new dispatcher can finish it."""

    redo: list[str]
    failures: bool = False
    after: list[str] = []  # noqa: RUF012
    """Tasks that stay as they are while their descendants are reset."""
    stale: list[str] = []  # noqa: RUF012
    """Cached tasks that are redone, and may yet be found in the cache."""


class Header(NamedTuple):
    """A run's own state, as stored."""

    state: str = RUNNING
    stopping: str | None = None
    """Why nothing more starts: CANCELLED or FAILED."""
    forced: bool = False
    """Not even `finally` tasks start."""
    reason: str | None = None
    reset: Reset | None = None
    started: float = 0.0
    """When it was submitted, or last retried."""
    ended: float | None = None
    forgotten: dict[str, int] = {}  # noqa: RUF012
    """Attempts of `onLost: fail` tasks that began, and that the server then forgot."""
    dropped: str = ""
    """A view that is part of every other. It drops the changes of tasks that were reset."""
    resets: int = 0
    """How often it was retried, or a task that had ended was marked."""


class Notes(NamedTuple):
    """The parts of a task's record that most tasks never have."""

    how: Literal["cached", "completed", "marked", "resumed"] | None = None
    """Why it was not executed, if it was not."""
    has_result: bool = False
    fingerprint: str | None = None
    sources: str | None = None
    error: str | None = None
    exit_code: int | None = None
    note: str | None = None
    """A line for people about an ending that is no error."""
    cause: str | None = None
    """The root failure that blocked it first."""
    failures: int = 0
    losses: int = 0
    alone: bool = False
    """It was in a lost batch, so it is never batched again."""
    redo: bool = False
    """It was asked to run, though it is declared `completed` or the cache may have it."""
    ready_at: float | None = None
    """When its rule held, if it is a `finally` task or some dependency had yet to end."""
    filtered: bool = False
    """A filter holds it back."""
    retry_at: float = 0.0
    due: float | None = None
    """When an external task times out."""
    first_started: float | None = None
    ran_before: float = 0.0
    """Seconds spent in earlier attempts."""
    lacked: str | None = None
    """The kind of limit that it waited for."""
    marking: tuple[str, str | None] | None = None
    """The state and result to give it once its attempt has stopped."""
    members: int | tuple[str, ...] | None = None
    """What it has expanded into: so many items, or a child graph with these ids."""
    adopted: int | None = None
    """The server forgot its job, and its worker declared it with this basis."""
    view: str = ""
    """What its attempt sees. Once it has finished, that with its own changes."""
    changes: str | None = None
    turn: int = 0
    """Its place among the holders of its mutexes, if it has a view. Later ones have higher."""
    usage: tuple[int, float | None] | None = None
    """See `Detail`."""
    devices: str | None = None
    """The devices of its latest attempt, for people: `gpu 0,1`."""


NO_NOTES: Final = Notes()
amended: Final = lru_cache(256)(Notes._replace)
"""`Notes._replace`, remembered. Use it for a change that thousands of tasks get alike."""


class Row(NamedTuple):
    """A task with its place in a run."""

    task: Task
    position: int
    """Its place in the file. Members follow, in the order of their expansion."""
    rank: int = 0
    """Its place in the priority order, if it is no member."""
    group: str | None = None
    """The `forEach` or `graph` task that it is a member of."""
    path_ms: int = 0
    """If it is a member: the expected time from its start to the end of its outermost group."""

    @property
    def needs(self) -> Sequence[str]:
        """The dependencies that its rule counts. An item's had ended before the item existed."""
        is_item = self.group is not None and not self.task.id.startswith(f"{self.group}/")
        return () if is_item else self.task.depends_on


def members_note(owner: Task, members: Sequence[str]) -> int | tuple[str, ...]:
    if owner.for_each is not None:
        return len(members)
    return tuple(member.removeprefix(f"{owner.id}/") for member in members)


def member_ids(owner: str, note: int | Sequence[str] | None) -> list[str]:
    if isinstance(note, int):
        return [f"{owner}[{at}]" for at in range(note)]
    return [f"{owner}/{member}" for member in note or ()]


def possible_owners(task: str) -> list[str]:
    """The ids of the tasks that this one may be a member of, the nearest first.

    >>> possible_owners("a[0]/b")
    ['a[0]', 'a']
    """
    return [task[: each.start()] for each in re.finditer(r"/|\[\d+]", task)][::-1]


class Record(NamedTuple):
    state: str = PENDING
    attempts: int = 0
    queued: float | None = None
    started: float | None = None
    ended: float | None = None
    worker: str | None = None
    notes: Notes = NO_NOTES


_BY_STATE: Final = {SUCCESS: 1, FAILED: 2, SKIPPED: 3, BLOCKED: 4, CANCELLED: 5}
STAMPS: Final = 2**61 - 1
"""Sums of stamps are taken modulo this prime."""


def stamp_of(record: Record, task: Task) -> int:
    """Tells this ending of a task from any other. 0 if it only follows from other tasks' endings.

    The sum of the stamps that an attempt's inputs had is its *basis*.
    """
    how, factor = record.notes.how, _BY_STATE.get(record.state, 0)
    # A job has one result. People may give one claim another answer, or answer with no job.
    by_people = how in ("marked", "resumed") or (task.external and record.attempts)
    if time := record.ended if by_people else record.queued:
        return round(1e6 * time) * factor
    return 0 if record.state in (SUCCESS, FAILED) and how != "completed" else factor


class Event(NamedTuple):
    """One transition of a task or, with no `task`, of the run."""

    time: float
    task: str | None
    state: str
    attempt: int = 0
    text: str | None = None


class Job(NamedTuple):
    """One task, or a batch of tiny ones, from getting a slot until its worker has reported."""

    token: str
    run: str
    demand: Demand
    tasks: list[str]
    fence: int
    issued: float
    quick: bool = False
    """It is expected to take no time, so its claim is not announced."""
    period: float = 0.0
    """For how long a rate is to count its start. 0 once that has begun."""
    expires: float | None = None
    """When a claim on an external task lapses."""
    placement: Placement | None = None
    lease: float | None = None
    """For how long such a claim was last given."""

    @property
    def queue(self) -> str:
        """Where it waits to be claimed."""
        return own_queue(self.placement.worker) if self.placement else self.demand.queue


class ForgottenJob(NamedTuple):
    """A job that a worker has declared, and the server does not know."""

    token: str
    run: str
    fence: int
    worker: str
    issued: float
    started: float
    attempts: dict[str, tuple[int, int]]
    """The number and the basis of each task's attempt."""
    once: bool
    """Its task has `onLost: fail`."""
    rate: tuple[str, float] | None
    """The category whose rate counts its start, and for how long."""
    views: dict[str, str] = {}  # noqa: RUF012
    """By task, the view that its attempt got, unless that is empty."""
    devices: dict[str, list[str]] | None = None
    """The devices that it was given. None unless it was placed."""


class Counts(NamedTuple):
    states: dict[str, int]
    cached: int = 0
    unexpanded: int = 0
    """Tasks that may yet add others to the run."""

    @property
    def total(self) -> int:
        return sum(self.states.values())


class Waiting(NamedTuple):
    """Ready tasks that have one demand."""

    demand: Demand
    tasks: int
    first: str


class Failure(NamedTuple):
    task: str
    blocked: int
    some_blocked: list[str]
    error: str | None = None


@dataclass(frozen=True)
class Digest:
    """A bounded summary of what a run waits for, so that `status` never reads a whole run."""

    waiting: Sequence[Waiting] = ()
    backlog: Mapping[str, int] = field(default_factory=dict)
    """Ready tasks by queue."""
    retrying: Sequence[str] = ()
    filtered: Sequence[str] = ()
    failures: Sequence[Failure] = ()


class LimitInForce(NamedTuple):
    kind: str
    name: str
    limit: float
    used: float
    period: float
    reserved_for: tuple[str, str] | None
    """The run and the task that have reserved it."""


@dataclass(frozen=True)
class Claim:
    """An external task, given to whoever asked."""

    task: str
    token: str
    attempt: int
    fence: int
    expires: float | None
