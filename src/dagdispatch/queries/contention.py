"""Says what a ready task lacks, by rebuilding the dispatcher's admission from Redis."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, cached_property

from dagdispatch.admission.admission import Admission
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.model.demand import BUDGET, CAP, EXTERNAL, MUTEX, RATE, Demand, Obstacle
from dagdispatch.model.graph import Limits
from dagdispatch.model.records import Job
from dagdispatch.phrases import counted, duration, elapsed, some
from dagdispatch.queries.offers import Offers, named, tasks_of
from dagdispatch.queries.views import Reason
from dagdispatch.session import Session
from dagdispatch.state.fleet import read_in_flight, read_memory
from dagdispatch.state.stored import RunInfo


class Contention:
    """The namespace's workers and jobs at one moment, as one run meets them."""

    def __init__(self, session: Session, info: RunInfo) -> None:
        self._session = session
        self._info = info
        self.fleet = session.fleet()
        self._in_flight = read_in_flight(session.channel, session.keys)
        self._limits = {(limit.kind, limit.name): limit for limit in self._in_flight.limits}
        self._queues: defaultdict[str, RunQueues[None]] = defaultdict(lambda: RunQueues(Limits()))
        self._queues[info.id] = RunQueues(info.limits)
        self._slots = self.fleet.slots()
        self._obstacles: dict[Demand, list[Obstacle]] = {}

    @property
    def jobs(self) -> list[Job]:
        """This run's jobs in flight, the oldest first."""
        own = (each for each in self._in_flight.jobs.values() if each.run == self._info.id)
        return sorted(own, key=lambda job: job.issued)

    def host(self, worker: str | None) -> str | None:
        known = self.fleet.workers.get(worker or "") or self.fleet.lapsed.get(worker or "")
        return known.host if known else worker

    def lost(self, worker: str | None) -> Reason | None:
        """Say so if the worker's lease has run out, and no dispatcher has taken its tasks back."""
        if worker is None or worker not in self.fleet.lapsed:
            return None
        since, host = elapsed(self.fleet.now - self.fleet.leases[worker]), self.host(worker)
        text = f"Worker lost: the lease of {worker} on {host} ran out {since} ago"
        return Reason("lost", f"{text}. A dispatcher will take its tasks back", host=host)

    def lost_holders(self) -> list[str]:
        """For each task of this run that a lost worker holds, that worker."""
        tasks = [task for job in self.jobs for task in job.tasks[:1]] if self.fleet.lapsed else []
        records = self._session.runs.reader.records(self._info.id, tasks)
        return sorted(r.worker for r in records if r.worker and r.worker in self.fleet.lapsed)

    def lacks(self, demand: Demand, task: str) -> list[Reason]:
        """The limits in a ready task's way."""
        reasons = [self._explain(obstacle) for obstacle in self._obstacles_of(demand)]
        if demand.requests:
            reasons += filter(None, [self.no_offer(demand)])
            reasons += self._offers.shortages(demand, self._info.id, task)
        return reasons

    def no_offer(self, demand: Demand) -> Reason | None:
        if not (demand.requests and self._slots[demand.queue]):
            return None
        where = "" if demand.queue == self._info.pool else f" on queue {demand.queue}"
        return self._offers.unmet(demand, where)

    @cached_property
    def _offers(self) -> Offers:
        return Offers(self.fleet, self._in_flight, cache(self._unplaced))

    def _unplaced(self) -> Counter[str]:
        tasks, records = defaultdict[str, list[str]](list), self._session.runs.reader.records
        for job in self._in_flight.jobs.values():
            tasks[job.run] += [] if job.placement else job.tasks[:1]
        return Counter(each.worker or "" for run in tasks for each in records(run, tasks[run]))

    def beyond_reach(self, demand: Demand) -> list[str]:
        """The operator's limits that a task exceeds all by itself."""
        ceilings = self.fleet.ceilings
        return [
            f"{amount:g} of {kind} {name} (limit {ceilings[kind, name]:g})"
            for kind, name, amount in demand.amounts()
            if amount > ceilings.get((kind, name), amount)
        ]

    def no_dispatcher(self) -> Reason | None:
        if self.fleet.leader:
            return None
        if self._session.on_demand:
            resume = self._session.command("retry", "--run", self._info.id)
            return Reason("dispatcher", f"No dispatcher is running. To carry on: {resume}")
        start = self._session.command("dispatcher")
        return Reason("dispatcher", f"No dispatcher is running. Start one with: {start}")

    def no_worker(self, queue: str) -> Reason | None:
        if queue == EXTERNAL:
            return None
        fit = (each for each in self.fleet.workers.values() if each.slots and not each.trouble)
        troubles = self.fleet.troubles(queue)
        if troubles and not any(queue in each.queues for each in fit):
            return Reason("worker", some(troubles, most=2), name=queue)
        if self._info.shipment.snapshot and (
            text := self.fleet.queues_without_storage().get(queue)
        ):
            return Reason("worker", text.rstrip("."), name=queue)
        if self._slots[queue]:
            return None
        if self.fleet.suspended:
            text = "No worker takes jobs while RQ is suspended. Undo that with: rq resume"
        elif queue == self._info.pool:
            text = "No worker: this run's local pool is starting, or has stopped"
        else:
            start = self._session.command("worker", *(("-q", queue) if queue != "default" else ()))
            text = f"No worker listens on queue {queue}. Start one with: {start}"
        return Reason("worker", text, name=queue)

    @cached_property
    def no_memory(self) -> Reason | None:
        text = "The server is out of memory, so nothing starts. Raise maxmemory, or delete runs"
        return Reason("memory", text) if read_memory(self._session.channel).full else None

    def slot(self, queue: str) -> Reason:
        """Why a ready task waits that lacks nothing but a slot."""
        slots = self._slots[queue]
        jobs = [job for job in self._in_flight.jobs.values() if job.demand.queue == queue]
        if len(jobs) < slots:
            return Reason("ready", "Ready: waiting for its turn to start", name=queue)
        where = "" if queue == self._info.pool else f" on queue {queue}"
        text = f"All slots busy: {counted(slots, 'slot')}{where}"
        text += f" (held by {named(jobs, self._info.id)})" if jobs else ""
        return Reason("slots", text, name=queue, holders=tasks_of(jobs))

    @cached_property
    def _admission(self) -> Admission[None]:
        admission: Admission[None] = Admission()
        ceilings = {key: limit.limit for key, limit in self._limits.items()}
        for key, ceiling in self.fleet.ceilings.items():
            ceilings[key] = min(ceiling, ceilings.get(key, ceiling))
        admission.set_ceilings(ceilings)
        for job in self._in_flight.jobs.values():
            admission.restore(self._queues[job.run], job)
        for category, _ in self._cooling():
            admission.warm(category)
        return admission

    def _cooling(self) -> Iterator[tuple[str, float]]:
        now = self.fleet.now
        return ((name, until - now) for _, name, until in self._in_flight.cooling if until > now)

    def _obstacles_of(self, demand: Demand) -> list[Obstacle]:
        if demand not in self._obstacles:
            queues = self._queues[self._info.id]
            # Adding it brings this run's own limits into force.
            self._admission.add(queues, demand, None, len(self._obstacles), 0)
            for kind, name, _ in demand.amounts():
                self._restore_reservation(kind, name)
            self._obstacles[demand] = self._admission.obstacles(queues, demand)
        return self._obstacles[demand]

    def _restore_reservation(self, kind: str, name: str) -> None:
        if not (reserver := self._reserver(kind, name)):
            return
        run, task = reserver
        for row in self._session.runs.rows(run, [task]).values():
            demand = Demand.of(row.task, self._info.pool if run == self._info.id else None)
            self._admission.reserve(self._queues[run], demand, kind, name)

    def _reserver(self, kind: str, name: str) -> tuple[str, str] | None:
        limit = self._limits.get((kind, name))
        return limit.reserved_for if limit else None

    def _explain(self, obstacle: Obstacle) -> Reason:
        kind, name = obstacle.kind, obstacle.name
        if obstacle.reserved and (reserver := self._reserver(kind, name)):
            run, task = reserver
            text = f"Reserved: {kind} {name} is kept for {task} (run {run}), which waited longer"
            return Reason("reservation", text, (task,), name, run)
        if kind == RATE:
            return self._rate(obstacle)
        holders = self._holders(kind, name)
        if kind == MUTEX:
            return self._mutex(name, holders[0])
        what = {CAP: f"Cap full: {name}", BUDGET: f"Budget short: {name}"}.get(
            kind, "maxParallel reached"
        )
        by = f", by {named(holders, self._info.id)}" if holders else ""
        text = f"{what} ({obstacle.used:g} of {obstacle.limit:g} in use{by})"
        if self.fleet.ceilings.get((kind, name)) == obstacle.limit:
            text += ". An operator set that limit, with `dagdispatch cap`"
        return Reason(kind, text, name=name or None, holders=tasks_of(holders))

    def _holders(self, kind: str, name: str) -> list[Job]:
        if not name:
            return self.jobs
        return self._in_flight.holding(kind, name)

    def _mutex(self, name: str, holder: Job) -> Reason:
        tasks = holder.tasks[:1]
        records = self._session.runs.reader.records(holder.run, tasks)
        host = self.host(records[0].worker) if records else None
        where = f"in run {holder.run}" + (f" on {host}" if host else "")
        text = f"Mutex locked: {name} (held by {some(tasks)}) {where}"
        return Reason(MUTEX, text, tuple(tasks), name, holder.run, host, tasks_of([holder]))

    def _rate(self, obstacle: Obstacle) -> Reason:
        name = obstacle.name
        limit, own = self._limits.get((RATE, name)), self._info.limits.rates.get(name)
        period = limit.period if limit else own.seconds if own else 0
        text = f"Rate limit: {name} ({obstacle.limit:g} in {duration(period)})"
        if waits := [left for category, left in self._cooling() if category == name]:
            text += f"; the next start is in {elapsed(min(waits))}"
        return Reason(RATE, text, name=name)
