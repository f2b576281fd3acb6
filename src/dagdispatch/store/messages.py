"""What dispatcher, workers and clients say to each other. All of it travels as JSON."""

from typing import Any

from msgspec import Raw, Struct, json

from dagdispatch.graph.task import Task
from dagdispatch.readiness.states import Outcome

encode = json.Encoder().encode


class Row(Struct, array_like=True, gc=False):
    """A stored task."""

    position: int
    """Its place in the file."""
    rank: int
    """Its place in the run's priority order."""
    keys: dict[str, Any]

    @property
    def task(self) -> Task:
        return Task.of(self.keys)


class RunContext(Struct, omit_defaults=True):
    """What every task of a run needs to know."""

    name: str
    params: dict[str, Any] = {}
    no_cache: bool = False


class Step(Struct, array_like=True, gc=False):
    """One task of a job."""

    task: str
    attempt: int
    timeout: float | None
    plain_inputs: bool
    """Every dependency succeeded with no result and no cache key, so nothing need be fetched."""
    row: Raw


class Assignment(Struct, array_like=True, gc=False):
    """A job as a worker gets it: one task, or a batch of tiny ones to run in order."""

    token: str
    run: str
    quick: bool
    """Expected to take no time, so its claim was not announced."""
    guarded: bool
    """It holds a mutex, cap or budget, so it must not outlive the worker's lease."""
    fence: int
    context: Raw
    steps: list[Step]


class Report(Struct, array_like=True, tag="report", gc=False):
    """A worker's word on a job. Tasks that are neither in `outcomes` nor `running` go back."""

    run: str
    token: str
    worker: str
    outcomes: list[Outcome]
    running: str | None = None
    """The task that still runs. Without one, the job is over."""


decode_row = json.Decoder(Row).decode
decode_context = json.Decoder(RunContext).decode
decode_assignment = json.Decoder(Assignment).decode
