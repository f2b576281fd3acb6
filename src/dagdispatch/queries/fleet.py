"""What an operator asks about the whole fleet: workers, locks, caps and queues."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, isfinite
from typing import Final

from dagdispatch.audit.risks import risks
from dagdispatch.errors import UsageError
from dagdispatch.model.demand import BUDGET, CAP, EXTERNAL, MUTEX, RATE, REQUESTS
from dagdispatch.model.offers import Offer
from dagdispatch.model.records import Job
from dagdispatch.model.states import RUNNING
from dagdispatch.phrases import quoted, some
from dagdispatch.queries.offers import held_by, placed
from dagdispatch.session import Session
from dagdispatch.state.fleet import (
    InFlight,
    amounts_held,
    read_in_flight,
    read_lost,
    read_memory,
    set_ceiling,
)
from dagdispatch.state.runs import Summary

MOST: Final = 10**12
"""The largest cap or budget."""


@dataclass(frozen=True)
class Holder:
    """A task in flight."""

    run: str
    task: str
    state: str
    since: float
    worker: str | None
    host: str | None
    requests: dict[str, float]
    devices: dict[str, list[str]]


@dataclass(frozen=True)
class Waiter:
    """Ready tasks of one run: the first of them, and how many there are."""

    run: str
    task: str
    count: int


@dataclass(frozen=True)
class WorkerView:
    name: str
    host: str
    pid: int
    queues: list[str]
    slots: int
    state: str
    """`idle`, `busy`, `draining`, `suspended`, `unfit`, or `lost` past its lease."""
    stock: bool
    running: list[Holder]
    trouble: str | None
    """Why it is unfit."""
    no_storage: str | None
    """Why it takes no jobs of shipped runs."""
    offer: Offer
    held: dict[str, float]
    """How much of its offer its jobs hold."""
    holders: list[Holder]
    """The jobs that hold it, started or not."""
    lost: float | None
    """When its lease ran out. It stays listed for an hour."""


@dataclass(frozen=True)
class LockView:
    mutex: str
    holder: Holder | None
    waiters: list[Waiter]
    reserved_for: tuple[str, str] | None


@dataclass(frozen=True)
class CapView:
    kind: str
    """`cap`, `budget` or `rate`."""
    name: str
    limit: float
    """In force now: the smallest of the operator's and those of the runs concerned."""
    used: float
    waiting: int
    """Ready tasks that need it."""
    operator: float | None
    period: float | None
    """Of a rate, in seconds."""
    holders: list[Holder]
    waiters: list[Waiter]


@dataclass(frozen=True)
class QueueView:
    name: str
    workers: int
    slots: int
    in_flight: int
    backlog: int
    """Ready tasks of runs that are not paused, whether they wait for a slot or for a limit."""


@dataclass(frozen=True)
class StorageView:
    """In bytes. A limit of 0 is none."""

    location: str
    used: int
    limit: int
    blobs: int
    server_used: int
    """The memory of Redis, for all its users."""
    server_limit: int


@dataclass(frozen=True)
class Checkup:
    violations: list[str]
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return not self.violations


class Operations:
    """The part of `Client` for operators. All but `doctor` read only bounded summaries."""

    session: Session

    def workers(self) -> list[WorkerView]:
        """Those that are up, then those that were lately lost."""
        session, running = self.session, defaultdict(list)
        fleet, jobs = session.fleet(), [*self._in_flight().jobs.values()]
        on_each, holders = placed(jobs), self._holders(jobs)
        lost = read_lost(session.channel, session.keys, fleet)
        up = {name: (worker, None) for name, worker in fleet.workers.items()}
        for holder in holders.values():
            if holder.state == RUNNING:
                running[holder.worker].append(holder)
        views = []
        for name, (worker, since) in (*sorted(up.items()), *sorted(lost.items())):
            if not worker.queues:
                continue  # The lease of one job of a bare worker, which is listed itself.
            own = running[name]
            if worker.stock:
                own = [h for by in running if by and by.startswith(f"{name}-") for h in running[by]]
            if since:
                state = "lost"
            elif worker.trouble:
                state = "unfit"
            elif not worker.slots:
                state = "draining"
            else:
                state = "busy" if own else "suspended" if fleet.suspended else "idle"
            there = on_each.get(name, [])
            views.append(
                WorkerView(
                    *(name, worker.host, worker.pid, worker.queues, worker.slots, state),
                    *(worker.stock, own, worker.trouble, worker.no_storage, worker.offer),
                    held=dict[str, float](held_by(there)),
                    holders=_among(holders, there),
                    lost=since,
                )
            )
        return views

    def locks(self) -> list[LockView]:
        """Every mutex that is held or waited for."""
        in_flight = self._in_flight()
        jobs = [job for job in in_flight.jobs.values() if job.demand.mutexes]
        holders = self._holders(jobs)
        held = {m: holders.get(job.token) for job in jobs for m in job.demand.mutexes}
        waiters = {
            name: each for (kind, name), each in self._waiters(in_flight).items() if kind == MUTEX
        }
        reserved = {each.name: each.reserved_for for each in in_flight.limits if each.kind == MUTEX}
        return [
            LockView(mutex, held.get(mutex), waiters.get(mutex, []), reserved.get(mutex))
            for mutex in sorted(held.keys() | waiters.keys())
        ]

    def caps(self) -> list[CapView]:
        """The caps, budgets and rates in force, and the operator's whether in use or not."""
        in_flight, ceilings = self._in_flight(), self.session.fleet().ceilings
        published = {(each.kind, each.name): each for each in in_flight.limits}
        used = amounts_held(in_flight.jobs.values())
        waiters, views = self._waiters(in_flight), []
        holders = self._holders([job for job in in_flight.jobs.values() if job.demand.amounts()])
        for key in sorted(
            {key for key in published if key[0] not in (MUTEX, REQUESTS)} | ceilings.keys()
        ):
            each, operator = published.get(key), ceilings.get(key)
            limit = min(each.limit if each else inf, ceilings.get(key, inf))
            waiting = sum(waiter.count for waiter in waiters.get(key, ()))
            rate = each if key[0] == RATE else None
            taken = rate.used if rate else round(used[key], 6)
            period, held = (rate.period, []) if rate else (None, in_flight.holding(*key))
            who = _among(holders, held), waiters.get(key, [])
            views.append(CapView(*key, limit, taken, waiting, operator, period, *who))
        return views

    def set_cap(self, name: str, limit: float | None, *, budget: bool = False) -> None:
        """Limit a category, or a budget, across all runs and from now on. None lifts the limit.

        Nothing in flight is stopped. At 0 nothing more starts.
        """
        if not name:
            raise UsageError("A cap needs the name of a category or budget.")
        if limit is not None and not (
            isfinite(limit) and 0 <= limit <= MOST and (budget or limit == int(limit))
        ):
            what = "A budget is a number" if budget else "A cap is a whole number"
            raise UsageError(f"{what} from 0 to {MOST:,}, not {quoted(limit)}.")
        session = self.session
        session.prepare_to_write()
        set_ceiling(session.channel, session.keys, BUDGET if budget else CAP, name, limit)

    def queues(self) -> list[QueueView]:
        """Every queue that has a worker, a task in flight or a ready task."""
        fleet = self.session.fleet()
        slots = fleet.slots()
        workers = Counter(queue for worker in fleet.workers.values() for queue in worker.queues)
        in_flight = self._in_flight().tasks_by_queue()
        backlog: Counter[str] = Counter()
        for summary in self._unfinished():
            if summary.header.state == RUNNING:
                backlog.update(summary.digest.backlog)
        return [
            QueueView(name, workers[name], slots[name], in_flight[name], backlog[name])
            for name in sorted({*slots, *in_flight, *backlog} - {EXTERNAL})
        ]

    def storage(self) -> StorageView:
        """Where bytes are kept, and how many."""
        storage = self.session.storage
        account = storage.ledger.account()
        location = self.session.server.storage_folder or account.url or "Redis"
        use = account.used, storage.budget(account), storage.ledger.count()
        return StorageView(location, *use, *read_memory(self.session.channel))

    def doctor(self, *, finished: int | None = None) -> Checkup:
        """Audit the stored state, and look for settings and absences that endanger runs."""
        from dagdispatch.audit.audit import audit  # It loads admission, which nothing else needs.
        from dagdispatch.storage import settings

        session = self.session
        warnings = [*risks(session.channel), *settings.warnings(session.storage), *self._absences()]
        return Checkup(audit(session.server, finished=finished), warnings)

    def _absences(self) -> Iterator[str]:
        yield from (f"{trouble}." for trouble in self.session.fleet().troubles())
        for name, worker in sorted(self.session.fleet().workers.items()):
            if worker.no_storage:
                yield f"The worker {name} takes no jobs of shipped runs. {worker.no_storage}"
        hosts = {w.shared_folder: w.host for w in self.session.fleet().workers.values()}
        if len(apart := [host for marker, host in hosts.items() if marker]) > 1:
            yield (
                f"Workers on {some(apart)} each see another --shared-dir, so runs that are not "
                "shipped cannot pass files between them. Mount one folder on all, or use `ship`."
            )
        if self.session.on_demand:
            return  # Its dispatcher and workers start when a run needs them.
        if not self.session.fleet().leader and self.session.runs.active():
            yield "No dispatcher leads, so no run moves. Start `dagdispatch dispatcher`."
        for queue in self.queues():
            if queue.backlog and not queue.slots:
                yield (
                    f"No worker takes jobs from queue {quoted(queue.name)}, where "
                    f"{queue.backlog:,} tasks are ready. Start `dagdispatch worker -q QUEUE`."
                )

    def _in_flight(self) -> InFlight:
        return read_in_flight(self.session.channel, self.session.keys)

    def _unfinished(self) -> list[Summary]:
        runs = self.session.runs
        return sorted(runs.summaries(runs.active()), key=lambda summary: summary.info.created)

    def _waiters(self, in_flight: InFlight) -> dict[tuple[str, str], list[Waiter]]:
        granted = {(each.run, task) for each in in_flight.jobs.values() for task in each.tasks}
        waiters = defaultdict(list)
        for summary in self._unfinished():
            for waiting in summary.digest.waiting:
                if waiting.tasks == 1 and (summary.info.id, waiting.first) in granted:
                    continue  # A digest is a moment older than the jobs.
                for kind, name, _ in waiting.demand.amounts():
                    waiters[kind, name].append(
                        Waiter(summary.info.id, waiting.first, waiting.tasks)
                    )
        return waiters

    def _holders(self, jobs: list[Job]) -> dict[str, Holder]:
        """The first task of each job, by its token."""
        by_run = defaultdict(list)
        for job in jobs:
            if job.tasks:
                by_run[job.run].append(job)
        fleet, holders = self.session.fleet(), {}
        workers = {**fleet.workers, **fleet.lapsed}
        for run, own in by_run.items():
            records = self.session.runs.reader.records(run, [t.tasks[0] for t in own])
            for job, record in zip(own, records, strict=True):
                worker = workers.get(record.worker or "")
                since, host = record.started or job.issued, worker.host if worker else None
                share = dict(job.demand.requests), job.placement.devices if job.placement else {}
                holders[job.token] = Holder(
                    run, job.tasks[0], record.state, since, record.worker, host, *share
                )
        return holders


def _among(holders: dict[str, Holder], jobs: list[Job]) -> list[Holder]:
    return [holders[job.token] for job in jobs if job.token in holders]
