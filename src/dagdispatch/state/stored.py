"""What is stored about runs and workers besides their tasks, and how it is read back."""

from hashlib import sha256
from typing import Any, Final

from msgspec import Struct, convert, json

from dagdispatch.model.graph import Limits
from dagdispatch.model.labels import run_label
from dagdispatch.model.records import (
    Counts,
    Digest,
    Event,
    Header,
    Job,
    LimitInForce,
    RunSpec,
)
from dagdispatch.model.states import USUAL_EVENTS
from dagdispatch.state.messages import Shipment

GATE_CLOSED: Final = "closed"
GATE_STOPPING: Final = "stopping"


def graph_identity(name: str, path: str | None) -> str:
    return sha256(json.encode([name, path and path.encode(errors="replace")])).hexdigest()[:24]


def stream_position(entry: bytes) -> tuple[int, ...]:
    """The id of an event or an inbox message, in a form that compares."""
    return tuple(map(int, entry.split(b"-")))


class Origin(Struct, omit_defaults=True, frozen=True):
    """The tick that a run is for."""

    schedule: str
    tick: int
    text: str
    take: int = 1
    """Rises each time that the tick gets a new run."""
    previous: int | None = None
    """The schedule's tick before it."""
    backfill: bool = False
    zone: str = "UTC"
    basis: str = ""
    """For a follower: a digest of the leaders' successes that this run follows."""
    told_late: bool = False
    """Its webhooks were told that the tick is late before it had this run."""


class Hook(Struct, omit_defaults=True, frozen=True):
    """A webhook, with its URL or else the name under which a dispatcher has that."""

    on: tuple[str, ...]
    url: str = ""
    name: str = ""


def hooks_of(webhook: object) -> tuple[Hook, ...]:
    """From a checked graph's setting, or a run's."""
    if isinstance(webhook, str):
        return (Hook(USUAL_EVENTS, webhook),)
    return convert(webhook or (), tuple[Hook, ...])


class RunInfo(Struct, omit_defaults=True, frozen=True):
    """What was settled when a run was submitted."""

    id: str
    name: str
    created: float
    limits: Limits
    params: dict[str, Any] = {}
    path: str | None = None
    key: str | None = None
    fail_fast: bool = False
    no_cache: bool = False
    sorter: str | None = None
    filters: tuple[str, ...] = ()
    webhook: str | tuple[Hook, ...] | None = None
    pool: str | None = None
    """The one queue of a local run. The run is cancelled when that has no worker."""
    plugins: tuple[str, ...] = ()
    """Files that a local dispatcher loads for this run. A shared one never does."""
    expected_seconds: float | None = None
    resumes: tuple[str, ...] = ()
    """The run that it took successes and files from, then the one that that resumed, and so on."""
    shipment: Shipment = Shipment()
    project: str = ""
    """Whose cache entries it uses."""
    origin: Origin | None = None
    due: float | None = None
    """After this it is late."""

    @property
    def names(self) -> set[str]:
        """Its graph's, and its schedule's."""
        return {self.name, self.origin.schedule} if self.origin else {self.name}

    @property
    def label(self) -> str:
        if origin := self.origin:
            return run_label(origin.schedule, origin.text, {})
        return run_label(self.name, None, self.params)

    def is_late(self, header: Header, now: float) -> bool:
        return self.due is not None and (now if header.ended is None else header.ended) > self.due

    @property
    def spec(self) -> RunSpec:
        order = self.filters, self.pool, self.sorter, self.params
        origin = self.origin or Origin("", 0, "")
        kinds = bool(self.shipment.snapshot), bool(origin.previous), origin.backfill
        return RunSpec(self.id, self.limits, self.fail_fast, *order, *kinds)


class WorkerInfo(Struct, omit_defaults=True):
    host: str
    pid: int
    queues: list[str]
    slots: int
    """0 while it drains, or stands aside."""
    stock: bool = False
    """A bare `rq worker`."""
    lease: float = 0.0
    trouble: str | None = None
    """Why it cannot run jobs."""
    no_storage: str | None = None
    """Why it cannot reach storage, and so takes no job of a shipped run."""
    shared_folder: str | None = None
    """The marker in its `--shared-dir`."""
    offer: dict[str, float | list[str]] = {}


class LeaderInfo(Struct):
    host: str
    pid: int
    nonce: str


decode_info = json.Decoder(RunInfo).decode
decode_header = json.Decoder(Header).decode
decode_counts = json.Decoder(Counts).decode
decode_digest = json.Decoder(Digest).decode
decode_job = json.Decoder(Job).decode
decode_events = json.Decoder(list[Event]).decode
decode_worker = json.Decoder(WorkerInfo).decode
decode_leader = json.Decoder(LeaderInfo).decode
decode_limits = json.Decoder(list[LimitInForce]).decode
