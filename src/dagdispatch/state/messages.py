"""What dispatcher, workers and clients say to each other. All of it travels as JSON."""

import secrets
from typing import Any, Literal, Self

from msgspec import Raw, Struct, json

from dagdispatch.model.records import Claim, ForgottenJob
from dagdispatch.model.states import Outcome

InPlace = tuple[str, bool | tuple[str, ...]]


class Shipment(Struct, omit_defaults=True, frozen=True):
    """What a run brings to its workers."""

    snapshot: str | None = None
    """The tree of its folder, in storage."""
    import_path: tuple[str, ...] = ()
    """Folders in the snapshot where its submitter looked for modules."""
    requirements: tuple[str, ...] = ()
    builds: str | None = None
    """If requirements name files of the folder: an id for this state of the folder."""
    in_place: InPlace | None = None
    """A local run's folder and `ship`, if a cached task rests on all that a fleet would be sent."""


class RunContext(Struct, omit_defaults=True):
    """What every task of a run needs to know."""

    name: str
    params: dict[str, Any] = {}
    no_cache: bool = False
    resumes: tuple[str, ...] = ()
    shipment: Shipment = Shipment()
    project: str = ""


class Site(Struct, omit_defaults=True, frozen=True):
    """Where and with what a slot's process works. One process serves only one site."""

    paths: tuple[str, ...] = ()
    """At which it sees its slot's folder. It works in the first."""
    folder: str | None = None
    mounted: bool = False
    """The process has to mount `folder` at those paths."""
    snapshot: str | None = None
    import_path: tuple[str, ...] = ()
    packages: str | None = None
    """A virtual environment with the run's requirements."""


class Attempt(Struct, array_like=True, gc=False):
    """One task of a job."""

    task: str
    number: int
    timeout: float | None
    plain_inputs: bool
    """Every dependency succeeded with no result, so nothing need be fetched."""
    row: Raw
    basis: int = 0
    """See `stamp_of`."""
    small_inputs: bool = False
    """Every dependency succeeded with a small result or none, so a batch fetches them at once."""
    inputs_ended: bool = False
    """Every dependency has ended, so two attempts with one `basis` have the same inputs."""
    place: int = 0
    """Its position in its job. Its fence is the job's plus this."""


class JobPayload(Struct, array_like=True, gc=False):
    """A job as a worker gets it: one task, or a batch of tiny ones to run in order."""

    token: str
    run: str
    quick: bool
    """Expected to take no time, so its claim was not announced."""
    guarded: bool
    """It holds a mutex, cap or budget, so it must not outlive the worker's lease."""
    fence: int
    context: Raw
    attempts: list[Attempt]
    issued: float = 0.0
    rate: tuple[str, float] | None = None
    """The category whose rate counts its start, and for how long."""
    views: dict[str, str] = {}
    cleans_up: bool = False
    upstream: dict[str, str] = {}
    fresh: list[str] = []
    """`NewJob` describes these four fields, and `seconds`."""
    devices: dict[str, list[str]] | None = None
    """The devices that it was given. None unless it has `requests`."""
    seconds: float = 0.0
    has_shipment: bool = False
    """Its run brings a snapshot or requirements. A slot can tell without decoding `context`."""
    site: Site | None = None
    """A slot sets this and `revision` before it passes the job to one of its processes."""
    revision: int = 0
    """Rises when the slot replaces files in its folder."""


class Report(Struct, array_like=True, tag="report", gc=False):
    """How a job has gone. Tasks that are neither in `outcomes` nor `running` go back."""

    run: str
    token: str
    worker: str
    outcomes: list[Outcome]
    running: str | None = None
    """The task that still runs. Without one, the job is over."""


class Claimed(Struct, array_like=True, tag="claimed", gc=False):
    token: str
    worker: str


class Returned(Struct, array_like=True, tag="returned", gc=False):
    """A job that no report will come for."""

    token: str
    lost: bool = False


class Submitted(Struct, array_like=True, tag="submitted"):
    run: str


class FleetChanged(Struct, array_like=True, tag="fleet"):
    """A worker came or went, or the operator changed a cap."""


class DeclaredJob(Struct, array_like=True):
    """A job that a worker holds or lately held, as it tells a server that may have forgotten."""

    job: ForgottenJob
    guarded: bool
    reports: list[Report]


class Declared(Struct, array_like=True, tag="declaration"):
    worker: str
    server_id: str
    jobs: list[DeclaredJob]
    more: bool = False
    """Further pages follow."""


Action = Literal["cancel", "pause", "resume", "retry", "mark", "claim", "renew"]


class Command(Struct, tag="command", array_like=True):
    """A request about one run, which the dispatcher answers with a `Reply`."""

    id: str
    run: str
    action: Action
    tasks: list[str] = []
    force: bool = False
    state: str = ""
    result: str | None = None
    token: str | None = None
    most: int = 1
    claimer: str = ""
    lease: float | None = None
    stale: list[str] = []
    seen: str | None = None
    """It is refused if the run, or the first of `tasks`, is no longer as this says."""

    @classmethod
    def new(cls, run: str, action: Action, **details: Any) -> Self:
        """With an id of its own, so it counts once however often it is sent."""
        return cls(secrets.token_hex(8), run, action, **details)


class Reply(Struct, omit_defaults=True):
    refusal: str | None = None
    reset: int = 0
    claims: list[Claim] = []


Message = Report | Claimed | Returned | Submitted | FleetChanged | Declared | Command

decode_message = json.Decoder(Message).decode
decode_context = json.Decoder(RunContext).decode
decode_payload = json.Decoder(JobPayload).decode
