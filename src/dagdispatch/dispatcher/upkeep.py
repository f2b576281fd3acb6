"""What the leader sees to twice a heartbeat: slots, leases, unclaimed jobs and orphaned runs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.engine import commands
from dagdispatch.engine.engine import Engine, JobStatus
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.offers import lacking, refusal
from dagdispatch.model.records import Job
from dagdispatch.state.commit import Commit
from dagdispatch.state.fleet import Fleet
from dagdispatch.state.leadership import Leadership
from dagdispatch.state.stored import RunInfo, WorkerInfo

log = logging.getLogger("dagdispatch.dispatcher")

_FORGOTTEN_TIE: Final = 86400
GRACE_BEATS: Final = 3
STRAY_BEATS: Final = 10
"""After this long, a job that is neither on its queue nor claimed was popped by a dead worker."""


class Capacity:
    """How many slots each queue has."""

    def __init__(self) -> None:
        self._slots: Counter[str] = Counter()
        self._uneven: dict[str, WorkerInfo] = {}

    @property
    def is_uneven(self) -> bool:
        """Some worker drains or serves several queues, so its slots depend on what it runs."""
        return bool(self._uneven)

    def update(self, fleet: Fleet) -> Counter[str]:
        self._slots = fleet.slots()
        self._uneven = {
            name: worker
            for name, worker in fleet.workers.items()
            if len(worker.queues) > 1 or (worker.queues and not worker.slots)
        }
        return self._slots

    def slots(self, jobs: Iterable[JobStatus]) -> Counter[str]:
        slots = self._slots.copy()
        for job, name, _ in jobs:
            if worker := self._uneven.get(name or ""):
                own = job.demand.queue
                if worker.slots:
                    slots.subtract(queue for queue in worker.queues if queue != own)
                elif self._slots[own]:
                    slots[own] += 1
        return slots


class Leases:
    """Finds lost workers and submitters.

    After an outage every lease looks lapsed, so they first get the time to renew.
    """

    def __init__(self, clocks: Clocks, server_time: float, now: float) -> None:
        self._clocks = clocks
        self._in_contact_since = now
        self._last_check = server_time
        self.next_confirmation = 0.0

    def lost_contact(self, now: float) -> None:
        self._in_contact_since = now

    def check(
        self, fleet: Fleet, jobs: Callable[[], list[JobStatus]], now: float, commit: Commit
    ) -> None:
        """Dismiss silent workers. Once a lease, end the jobs that their workers no longer hold."""
        grace = GRACE_BEATS * self._clocks.heartbeat
        if fleet.now - self._last_check > grace:
            # This process or the whole machine slept, or the server's clock jumped.
            self.lost_contact(now)
        self._last_check = fleet.now
        for worker, ends in fleet.leases.items() if now - self._in_contact_since >= grace else ():
            info = fleet.workers.get(worker)
            queues, lease = (info.queues, info.lease) if info else ((), 0)
            if ends <= fleet.now:
                log.warning("Worker %s is lost: its lease has run out.", worker)
            if ends <= fleet.now or 0 < lease < ends - fleet.now - self._clocks.heartbeat:
                commit.dismiss(worker, queues, lease)
        if now >= self.next_confirmation:
            self.next_confirmation = now + self._clocks.lease
            claims: defaultdict[str, list[str]] = defaultdict(list)
            for job, holder, _ in jobs():
                if holder and job.demand.queue != EXTERNAL:
                    claims[holder].append(job.token)
            for worker, tokens in claims.items():
                commit.confirm(worker, tokens)

    def check_ties(self, engine: Engine, fleet: Fleet, now: float, commit: Commit) -> None:
        """Cancel each run that ends with its submitter, once that has been silent for a lease."""
        lease = self._clocks.lease
        for run, heard in fleet.ties.items() if now - self._in_contact_since >= lease else ():
            if fleet.now - heard < lease or engine.is_busy(run):
                continue
            header = engine.header(run)  # Without one it has ended, or has yet to be loaded.
            if header and not (header.stopping or header.ended or header.started > heard):
                engine.obey(run, commands.cancel, reason="its submitter is gone")
            if header or fleet.now - heard > _FORGOTTEN_TIE:
                commit.untie(run)


class Holds:
    """A shipped run waits while it has jobs for a queue on which no worker can reach storage.

    Left on that queue, they would hold their limits, and slots that other runs can use.
    """

    def __init__(self) -> None:
        self._held: dict[str, str] = {}

    def update(self, engine: Engine, runs: Mapping[str, RunInfo], fleet: Fleet) -> None:
        queues, before = fleet.queues_without_storage(), self._held
        self._held = {
            run: queue for run, queue in before.items() if queue in queues and run in runs
        }
        for job, holder, _ in engine.jobs() if queues else ():
            if not holder and job.demand.queue in queues and runs[job.run].shipment.snapshot:
                self._held[job.run] = job.demand.queue
        for run in before.keys() | self._held.keys():
            engine.hold(run, held=run in self._held)


class Expiry:
    """Deletes the runs whose time is up. A new retention is first applied to the older ones."""

    def __init__(self, store: Leadership, retention: float) -> None:
        self._store = store
        self._retention = retention
        self._to_redate = store.endings() if store.retention() != retention else None

    def attend(self, loaded: Container[str], now: float, commit: Commit) -> None:
        if self._to_redate is not None:
            if (page := next(self._to_redate, None)) is not None:
                commit.note_retention(0)
                for run, ended in page:
                    commit.set_expiry(run, ended + self._retention)
                return
            commit.note_retention(self._retention)
            self._to_redate = None
        for run in self._store.expired(now):
            if run not in loaded:  # One that is loaded is about to be retried.
                commit.delete_run(run)


def recall_stale(
    unclaimed: Iterable[tuple[Job, bool]], now: float, clocks: Clocks, commit: Commit
) -> None:
    """Take back queued jobs that nobody should, or can, claim, so that they hold nothing."""
    for job, unwanted in unclaimed:
        if unwanted:
            commit.withdraw(job)
        elif now - job.issued > STRAY_BEATS * clocks.heartbeat:
            commit.withdraw(job, "stray")


def recall_failed(engine: Engine, store: Leadership, fleet: Fleet, commit: Commit) -> None:
    """Take back the jobs that bare workers could not start, and note which workers are unfit."""
    queues = {queue for each in fleet.workers.values() if each.stock for queue in each.queues}
    failures = [each for queue in sorted(queues) for each in store.rq_failures(queue, fleet.now)]
    jobs = {job.token: job for job, _, _ in engine.jobs()} if failures else {}
    for failure in failures:
        if failure.token in jobs:
            commit.withdraw(jobs[failure.token], "stray")
        worker = fleet.workers.get(failure.worker)
        commit.note_failure(failure, worker.pid if worker else None, fleet.now)
        if worker and failure.cause:
            if not worker.trouble:
                log.warning("The rq worker %s cannot run jobs: %s.", failure.worker, failure.cause)
            worker.trouble, worker.slots = failure.cause, 0


def cancel_orphans(engine: Engine, runs: Iterable[RunInfo], fleet: Fleet, clocks: Clocks) -> None:
    """A local run has a pool of its own, and cannot outlive it."""
    served = fleet.slots()
    for run in runs:
        if run.pool and run.pool not in served and not engine.is_busy(run.id):
            header = engine.header(run.id)
            if (
                header
                and not (header.forced or header.ended)
                and engine.now - header.started > clocks.lease
            ):
                engine.obey(
                    run.id, commands.cancel, force=True, reason="its local workers are gone"
                )


def refuse_unplaceable(engine: Engine, runs: Iterable[RunInfo], fleet: Fleet) -> None:
    """No other worker can join a local run, so a request that its pool cannot meet ends it."""
    for run in runs:
        offers = (
            [w.offer for w in fleet.workers.values() if run.pool in w.queues] if run.pool else []
        )
        header = engine.header(run.id)
        if offers and header and not (header.forced or engine.is_busy(run.id)):
            for demand, _, task in engine.digest(run.id).waiting:
                if lacking(offers[0], demand.requests):
                    engine.give_up(run.id, refusal(task, demand.requests, offers[0]))
                    break
