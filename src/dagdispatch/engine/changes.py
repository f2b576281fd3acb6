"""What comes out of the engine: all that it has decided since the last step, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dagdispatch.model.records import Counts, Digest, Header, Job, Record
from dagdispatch.model.views import Layer

RawEvent = tuple[float, str | None, str, int, str | None]
"""The fields of an `Event`. A bare tuple is several times quicker to make."""
RawAttempt = tuple[str, int, float | None, bool, Any, int, bool, bool]
"""A task, the attempt's number and timeout, if its inputs are plain, its stored row, its basis,
if its inputs are small, and if they have all ended."""


class RunChanges:
    __slots__ = (
        "before", "counts", "dropped", "events", "header", "layers", "records", "results", "rows",
    )  # fmt: skip

    counts: Counts

    def __init__(self) -> None:
        self.before: dict[str, str] = {}
        """The state that must be stored for each task in `records`."""
        self.records: dict[str, Record] = {}
        self.results: dict[str, str | None] = {}
        self.events: list[RawEvent] = []
        self.rows: dict[str, Any] = {}
        """New members of an expansion, in their stored form."""
        self.layers: dict[str, Layer] = {}
        self.dropped: list[str] = []
        self.header: Header | None = None
        """Set if the run's own state changed."""


class NewJob(NamedTuple):
    job: Job
    attempts: list[RawAttempt]
    """Empty if someone has it already, so that it is not to be queued."""
    guarded: bool
    """It holds a mutex, or part of a cap or budget."""
    cleans_up: bool
    """It starts even after a cancel."""
    views: dict[str, str]
    """By task, the view that its attempt gets, unless that is empty."""
    upstream: dict[str, str]
    """For each of its tasks that needs a fingerprint: a digest of those of its dependencies."""
    fresh: list[str]
    """Its tasks that must run even if the cache has them."""
    seconds: float = 0.0
    """How long a batch is expected to take."""


class Outline(NamedTuple):
    """What is worth remembering of a run that has ended. It is bounded."""

    tasks: list[str]
    """Its failures, its first tasks, and a few of each matrix and expansion."""
    passed: list[str]
    """If it did not succeed: its `inOrder` tasks whose next tick's task may go ahead."""


@dataclass(slots=True)
class Changes:
    runs: dict[str, RunChanges] = field(default_factory=dict)
    opened: list[NewJob] = field(default_factory=list)
    amended: dict[str, Job] = field(default_factory=dict)
    closed: list[Job] = field(default_factory=list)
    stops: dict[str, str | None] = field(default_factory=dict)
    """The token of each job to stop, with the worker to tell."""
    stopped: list[str] = field(default_factory=list)
    """Closed jobs that may have been asked to stop."""
    recalled: list[Job] = field(default_factory=list)
    """Jobs to take off their queues, unless they have been claimed."""
    cooling: list[tuple[str, str, float]] = field(default_factory=list)
    """The token and category of each start that a rate counts, and until when."""
    ended: dict[str, Digest] = field(default_factory=dict)
    """The runs that the engine has let go of."""
    outlines: dict[str, Outline] = field(default_factory=dict)
    """An outline of each run in `ended`."""
    order_moved: bool = False
    """An `inOrder` task has begun to wait, or may no longer have to."""
    waited: list[float] = field(default_factory=list)
    ran: list[float] = field(default_factory=list)
    """The seconds of each task that finished on a worker, for the metrics."""
    moves: int = 0
