"""The name of every key. `docs/architecture.md` says what each holds."""

import re
from functools import lru_cache
from typing import Final

from dagdispatch.errors import UsageError
from dagdispatch.state.rq import RQ

FORMAT: Final = 2
"""The version of all that is stored. Raise it, with a migration, when any of it changes."""

MIGRATING: Final = b"1 to 2"
OUTDATED: Final = (b"1", MIGRATING)
DEFAULT_NAMESPACE: Final = "default"


class RunKeys:
    __slots__ = (
        "definitions", "disks", "endings", "events", "layers", "logs", "meta", "records",
        "results", "rows",
    )  # fmt: skip

    def __init__(self, base: str) -> None:
        self.meta = base
        self.rows = f"{base}:tasks"
        self.definitions = f"{base}:definitions"
        self.records = f"{base}:states"
        self.results = f"{base}:results"
        self.layers = f"{base}:layers"
        self.disks = f"{base}:disks"
        self.logs = f"{base}:logs"
        self.events = f"{base}:events"
        self.endings = f"{base}:endings"

    def all(self) -> list[str]:
        return [getattr(self, name) for name in self.__slots__]


_run_keys = lru_cache(maxsize=1024)(RunKeys)


class Keys:
    def __init__(self, namespace: str, rq_prefix: str | None = None) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", namespace):
            raise UsageError(f"A namespace is 1 to 64 letters, digits, _ or -, not {namespace!r}.")
        self.namespace = namespace
        self.base = base = f"dagdispatch:{namespace}:"
        self.meta = base + "meta"
        self.leader = base + "leader"
        self.vacancy = base + "vacancy"
        self.inbox = base + "inbox"
        self.runs = base + "runs"
        self.active = base + "active"
        self.expiry = base + "expiry"
        self.deleted = base + "deleted"
        self.run_keys = base + "keys"
        self.jobs = base + "jobs"
        self.stops = base + "stops"
        self.locks = base + "locks"
        self.cooling = base + "cooling"
        self.ceilings = base + "ceilings"
        self.workers = base + "workers"
        self.leases = base + "leases"
        self.lost = base + "lost"
        self.ties = base + "ties"
        self.schedules = base + "schedules"
        self.schedules_due = base + "schedules:due"
        self.tick_endings = base + "schedules:endings"
        self.bell = base + "bell"
        self.deadlines = base + "deadlines"
        self.index = base + "index"
        self.webhooks = base + "webhooks"
        self.totals = base + "totals"
        self.known_queues = base + "queues"
        self.cache_used = base + "cached"
        self.storage = base + "storage"
        self.blobs = base + "blobs"
        self.owners = base + "owners"
        self.unused = base + "unused"
        self.condemned = base + "condemned"
        self.rq = RQ(
            namespace, "" if namespace == DEFAULT_NAMESPACE else f"{namespace}.", rq_prefix
        )

    def run(self, run: str) -> RunKeys:
        return _run_keys(f"{self.base}run:{run}")

    def scheduled_graph(self, id: str) -> str:
        return f"{self.base}schedules:graph:{id}"

    def pins(self, owner: str) -> str:
        """An owner is named by its own key."""
        return f"{self.base}pins:{owner.removeprefix(self.base)}"

    def blob(self, name: str) -> str:
        return f"{self.base}blob:{name}"

    def reply(self, command: str) -> str:
        return f"{self.base}reply:{command}"

    def sent(self, command: str) -> str:
        return f"{self.base}sent:{command}"

    def history(self, graph: str) -> str:
        return f"{self.base}history:{graph}"

    def past(self, name: str) -> str:
        return f"{self.base}past:{name}"

    def ticks(self, schedule: str) -> str:
        return f"{self.base}ticks:{schedule}"

    def cache(self, key: str) -> str:
        return f"{self.base}cache:{key}"

    def resumers(self, run: str) -> str:
        return f"{self.base}resumers:{run}"

    def unfit(self, worker: str) -> str:
        return f"{self.base}unfit:{worker}"

    def held(self, worker: str) -> str:
        return f"{self.base}held:{worker}"

    def nudge(self, worker: str) -> str:
        return f"{self.base}nudge:{worker}"

    def claimable(self, queue: str) -> str:
        """The list of our jobs on a queue. Format 1 gave it its name."""
        return f"{self.base}offers:{queue}"

    def wake(self, queue: str) -> str:
        return f"{self.base}wake:{queue}"

    def lists(self, queue: str) -> tuple[str, str, str]:
        """Our jobs on a queue, RQ's queue itself, and the wake-ups."""
        return self.claimable(queue), self.rq.queue(queue), self.wake(queue)
