"""Decides which ready tasks start now. The engine, the planner and `get_ready` all ask it.

It knows nothing of dependencies or time. Callers add tasks that are ready, take the allocations
that `admit` makes, and release each when its tasks have ended.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from math import ceil, inf
from typing import Final, Generic

from dagdispatch.admission.limits import UNIT, Limit, Pair, declared_size, where_to_wait
from dagdispatch.admission.placement import Fit, Hosts
from dagdispatch.admission.ready_queues import Backlog, Queue, ReadyQueue, RunQueues, T, first
from dagdispatch.admission.reservations import DIVISIBLE, Reservations
from dagdispatch.model.demand import BUDGET, MUTEX, PARALLEL, RATE, REQUESTS, Demand, Obstacle
from dagdispatch.model.offers import Placement
from dagdispatch.model.records import Job

BATCH_TASKS: Final = 64
_SHARE_OF_A_RATE: Final = 8
"""A batch takes at most one in so many of the starts that are left."""
AHEAD: Final = 2
"""Jobs in flight for each slot while tasks are tiny, so that no slot waits for the dispatcher."""


class Allocation(Generic[T]):
    """A slot and all else that a demand needs, for one task or for a batch of tiny ones."""

    __slots__ = ("guarded", "items", "lacked", "period", "placement", "quick", "ready")

    def __init__(self, ready: ReadyQueue[T], items: list[T], quick: bool) -> None:
        self.ready = ready
        self.items = items
        self.quick = quick
        self.lacked = ready.lacked
        """The kind of limit that it last waited for."""
        self.guarded = False
        """It holds a mutex, or part of a cap or budget."""
        self.period = 0.0
        """If it used starts of a rate: how long after them to call `cool` for each."""
        self.placement: Placement | None = None

    @property
    def demand(self) -> Demand:
        return self.ready.demand


class Admission(Generic[T]):
    def __init__(
        self,
        slots: float = inf,
        batch: Callable[[T, float], int] | None = None,
        *,
        places: bool = False,
    ) -> None:
        """Each queue begins with `slots`. `batch` says how many of a tiny task fit in one job
        while so many run at once, and 0 for any other task. Unless it `places`, requests count
        for nothing."""
        self._places = places
        self.hosts: Hosts[T] = Hosts()
        self._default_slots = slots
        self._batch = batch
        self._ceilings: dict[tuple[str, str], float] = {}
        self._reservations: Reservations[T] = Reservations()
        self._budgets: dict[Limit[T], None] = {}
        self.queues: dict[str, Queue[T]] = {}
        self.limits: dict[tuple[str, str], Limit[T]] = {}

    def set_ceilings(self, ceilings: Mapping[tuple[str, str], float]) -> None:
        """Replace the operator's limits, given by kind and name."""
        changed = self._ceilings.keys() | ceilings.keys()
        self._ceilings = {key: round(amount * UNIT) for key, amount in ceilings.items()}
        for key in changed & self.limits.keys():
            self.limits[key].ceiling = self._ceilings.get(key, inf)
            self.limits[key].update_size()

    def add(self, run: RunQueues[T], demand: Demand, item: T, order: int, weight: float) -> None:
        """Add a ready task. Lower `order` goes first; it is unique within the run."""
        ready = run.ready_queues.get(demand) or self._open_ready_queue(run, demand)
        items = ready.items
        if ready.declared_sizes and not (items or ready.in_flight):
            self._declare(ready, +1)
        heappush(items, (order, weight, item))
        if items[0][0] == order:
            if ready.version and (wait_list := ready.woken_by or ready.wait_list):
                wait_list.join(ready, dict(ready.needs).get(wait_list.limit, UNIT))
            else:
                ready.activate()

    def withdraw(
        self,
        run: RunQueues[T],
        demand: Demand | None = None,
        keep: Callable[[T], bool] | None = None,
    ) -> None:
        """Take back a run's tasks with this demand, or with any, apart from those to `keep`."""
        for each in run.ready_queues if demand is None else run.ready_queues.keys() & {demand}:
            self._withdraw(run.ready_queues[each], keep)

    def _withdraw(self, ready: ReadyQueue[T], keep: Callable[[T], bool] | None) -> None:
        if not ready.items:
            return
        ready.version = 0
        if ready.at_risk:
            self._reservations.forget(ready, wake=False)
        ready.items = [entry for entry in ready.items if keep(entry[2])] if keep else []
        heapify(ready.items)
        ready.wake_next()
        if ready.items:
            ready.activate()
        elif not ready.in_flight:
            self._declare(ready, -1)

    def admit(self, only: str | None = None) -> Iterator[Allocation[T]]:
        """Admit what can start now, best first, on all queues or `only` one. Stop at any time."""
        reservations = self._reservations
        reservations.round += 1
        while True:
            if reservations.ready_queues:
                reservations.review()
            ready = self._best(only)
            if ready is None:
                ready = _kept_out(self._budgets, only) if self._budgets else None
                if ready is None:
                    return
            elif ready.needs or ready.run.paused:
                ready = ready if only else self._give_way(ready)
                if not self._can_start(ready):
                    continue
            yield self._allocate(ready)

    def admit_from(self, run: RunQueues[T], queue: str) -> Iterator[Allocation[T]]:
        """Admit one run's tasks from a queue that has no slots: a claimer brings its own."""
        ready_queues = [
            ready
            for ready in run.ready_queues.values()
            if ready.items and ready.demand.queue == queue
        ]
        heap = sorted((ready.order, ready) for ready in ready_queues)
        while heap and not run.paused:
            ready = heappop(heap)[1]
            if ready.items and ready.fits():
                allocation = self._allocate(ready)
                first(ready.backlog.ready_queues)  # Nothing else drops this queue's stale entries.
                if ready.items:
                    heappush(heap, (ready.order, ready))
                yield allocation

    def hold(
        self, run: RunQueues[T], demand: Demand, placement: Placement | None = None
    ) -> Allocation[T]:
        """Count a task that is in flight already, whether or not it fits."""
        ready = run.ready_queues.get(demand) or self._open_ready_queue(run, demand)
        if not (ready.items or ready.in_flight):
            self._declare(ready, +1)
        allocation = Allocation(ready, [], quick=False)
        allocation.placement = placement
        self._take(allocation, rates=False)
        return allocation

    def restore(self, run: RunQueues[T], job: Job) -> Allocation[T]:
        """Count a stored job, with the starts that it owes a rate."""
        for _ in job.tasks if job.period else ():
            self.warm(job.demand.category or "")
        return self.hold(run, job.demand, job.placement)

    def reserve(self, run: RunQueues[T], demand: Demand, kind: str, name: str) -> None:
        """Note a reservation that was made elsewhere, so that `obstacles` tells of it."""
        ready = run.ready_queues.get(demand) or self._open_ready_queue(run, demand)
        limit = self.limits[kind, name]
        limit.reserver = ready, dict(ready.needs)[limit]

    def claimed(self, allocation: Allocation[T], worker: str) -> None:
        """A job that was not placed turns out to have a slot of this worker."""
        if not allocation.placement:
            allocation.placement = Placement(worker, {})
            self.hosts.count(allocation.placement, {}, +1)

    def is_stranded(self, allocation: Allocation[T]) -> bool:
        """Whether it was placed on a worker that now has no slot for it."""
        fit, placement = _fit_of(allocation.ready), allocation.placement
        return bool(fit and placement and not self.hosts.can_take(fit, placement.worker))

    def release(self, allocation: Allocation[T]) -> None:
        ready = allocation.ready
        if allocation.placement:
            self.hosts.count(allocation.placement, _amounts(ready), -1)
        ready.in_flight -= 1
        ready.run.in_flight -= 1
        ready.backlog.share.held -= 1
        ready.backlog.queue.used -= 1
        for limit, amount in ready.needs:
            if limit.kind != RATE:
                limit.used -= amount
                if limit.wait_lists or limit.pairs:
                    limit.wake()
        if ready.declared_sizes and not (ready.items or ready.in_flight):
            self._declare(ready, -1)

    def warm(self, category: str) -> None:
        """Count a start that is still within its rate's period."""
        self._limit(RATE, category).used += UNIT

    def cool(self, category: str) -> None:
        """One start has left its rate's period."""
        limit = self.limits[RATE, category]
        limit.used -= UNIT
        limit.wake()
        self._discard_if_unused(limit)

    def resume(self, run: RunQueues[T]) -> None:
        """Undo `run.paused = True`."""
        run.paused = False
        for ready in run.held:
            if ready.items and not ready.version:
                ready.activate()
        run.held.clear()

    def remove(self, run: RunQueues[T]) -> None:
        """Forget a run that has nothing in flight."""
        self.withdraw(run)
        needed = [limit for ready in run.ready_queues.values() for limit, _ in ready.needs]
        for limit in needed:
            limit.ready_queues -= 1
        for limit in dict.fromkeys(needed):
            limit.forget(run)
            self._discard_if_unused(limit)
        for backlog in run.backlogs.values():
            queue = backlog.queue
            queue.backlogs.pop(backlog, None)
            backlog.ready_queues.clear()
            queue.runs -= 1
            if not queue.runs:
                queue.urgent.clear()
                if queue.slots == self._default_slots:
                    del self.queues[queue.name]
        run.held.clear()
        run.ready_queues.clear()
        run.backlogs.clear()

    def obstacles(self, run: RunQueues[T], demand: Demand) -> list[Obstacle]:
        """Everything but a slot that a task with this demand lacks now."""
        ready = run.ready_queues.get(demand) or self._open_ready_queue(run, demand)
        return [
            limit.obstacle(amount) for limit, amount in ready.needs if not limit.fits(ready, amount)
        ]

    def waiting(self, run: RunQueues[T]) -> list[tuple[Demand, int, T]]:
        """Each demand of a run's ready tasks, how many have it, and the first of them."""
        queues = run.ready_queues.values()
        return [(each.demand, len(each.items), each.items[0][2]) for each in queues if each.items]

    def in_force(self) -> Iterator[tuple[Obstacle, float, T | None]]:
        """Each limit that binds, its period, and the task that has reserved it. Of mutexes and
        workers, only the reserved ones."""
        for worker, ready in self.hosts.reservations():
            yield Obstacle(REQUESTS, worker, 0, 0), 0, ready.items[0][2]
        for limit in self.limits.values():
            if (
                limit.size < inf
                and limit.kind != REQUESTS
                and (limit.reserver or limit.kind != MUTEX)
            ):
                reserver = limit.reserver[0].items[0][2] if limit.reserver else None
                yield limit.obstacle(0), limit.period, reserver

    def set_slots(self, slots: Mapping[str, float]) -> None:
        """A queue that is not named has none."""
        for name in self.queues.keys() - slots.keys():
            self.queues[name].slots = 0
            if not self.queues[name].runs:
                del self.queues[name]
        for name, count in slots.items():
            self.queue(name).slots = max(count, 0)

    def excess(self, queue: str) -> float:
        """By how many a queue's jobs outnumber its slots."""
        return self.queues[queue].used - self.queues[queue].slots

    def queue(self, name: str) -> Queue[T]:
        """The queue of this name."""
        if name not in self.queues:
            self.queues[name] = Queue(name, self._default_slots)
        return self.queues[name]

    def _best(self, only: str | None) -> ReadyQueue[T] | None:
        best = None
        for queue in (self.queue(only),) if only else self.queues.values():
            if not (queue.backlogs or queue.urgent):
                continue
            if queue.used < queue.slots:
                ready = queue.best()
            elif self._batch and queue.used < queue.slots * AHEAD:
                ready = queue.best()
                # A job that waits for a slot must not keep a limit from tasks that have one.
                if ready and not (self._batch_size(ready) and _is_uncontended(ready)):
                    continue
            else:
                continue
            if ready and (best is None or ready.order < best.order):
                best = ready
        return best

    def _give_way(self, ready: ReadyQueue[T]) -> ReadyQueue[T]:
        """Give `ready`, or a waiter with a free slot that has an earlier turn on a shared limit."""
        for limit, _ in ready.needs:
            if limit.wait_lists and not limit.reserver:
                for rival in limit.rivals(ready):
                    if rival.backlog.queue.has_room:
                        return rival
                    if not rival.at_risk:
                        self._reservations.watch(rival, lacks_slot=True)
        return ready

    def _can_start(self, ready: ReadyQueue[T]) -> bool:
        """If it cannot, park it on the first thing that it lacks."""
        if ready.run.paused:
            ready.version = 0
            ready.run.held.append(ready)
            ready.wake_next()
            return False
        for limit, amount in ready.needs:
            if not limit.fits(ready, amount):
                where_to_wait(ready, limit).park(ready, amount)
                if not ready.at_risk and (len(ready.needs) > 1 or limit.kind in DIVISIBLE):
                    self._reservations.watch(ready)
                ready.wake_next()
                return False
        return True

    def _batch_size(self, ready: ReadyQueue[T], at_once: float = 1) -> int:
        """A batch holds its limits once, since its tasks run in turn. A rate counts each start."""
        most = self._batch(ready.items[0][2], at_once) if self._batch else 0
        for limit, _ in ready.needs if most else ():
            if limit.size < inf and limit.kind == RATE:
                most = min(most, int(limit.free / UNIT / _SHARE_OF_A_RATE))
            elif limit.kind == REQUESTS:
                return 0
        return max(most, 0)

    def _allocate(self, ready: ReadyQueue[T]) -> Allocation[T]:
        items, batch, backlog = ready.items, self._batch, ready.backlog
        at_once = _most_at_once(ready) if batch and len(items) > 1 else 1
        # How many run at once matters only while more tasks wait than can run.
        crowd = at_once if len(items) > at_once else 1
        most = self._batch_size(ready, crowd) if batch else 0
        order, weight, item = heappop(items)
        allocation = Allocation(ready, [item], most > 0)
        if batch and most > 1 and items:
            # An even share for each slot, but not so few that the job costs more than its tasks.
            even = max(ceil((len(items) + 1) / at_once), most // 12)
            for _ in range(min(most, BATCH_TASKS, even, len(items) + 1) - 1):
                if items[0][1] != weight or not batch(items[0][2], crowd):
                    break
                allocation.items.append(heappop(items)[2])
        ready.version = ready.bounces = 0
        if ready.demand.requests and (fit := _fit_of(ready)):
            allocation.placement = self.hosts.place(fit, ready)
        self._take(allocation, rates=True)
        for limit, _ in ready.needs:
            if limit.turns:
                limit.served(ready.run)
        if ready.at_risk:
            self._reservations.forget(ready, wake=False)
        for limit, _ in ready.needs:
            if limit.at_risk:
                self._reservations.overtook(ready, order, weight, limit)
        if allocation.placement:
            for fit in self.hosts.overtaken_at(allocation.placement.worker):
                self._reservations.overtook(ready, order, weight, fit)
        if ready.woken_by:
            if isinstance(pair := ready.woken_by.limit, Pair):
                pair.served(ready.run)
            ready.wake_next()
        if items:
            ready.activate()
        else:
            ready.lacked = None
        if backlog in backlog.queue.backlogs:
            backlog.queue.backlogs.move_to_end(backlog)
        return allocation

    def _take(self, allocation: Allocation[T], *, rates: bool) -> None:
        ready = allocation.ready
        ready.in_flight += 1
        ready.run.in_flight += 1
        ready.backlog.share.held += 1
        ready.backlog.queue.used += 1
        if allocation.placement:
            self.hosts.count(allocation.placement, _amounts(ready), +1)
        for limit, amount in ready.needs:
            if limit.kind != RATE:
                limit.used += amount
                if limit.size < inf and limit.kind not in (PARALLEL, REQUESTS):
                    allocation.guarded = True
            elif rates and limit.size < inf:
                limit.used += amount * len(allocation.items)
                allocation.period = limit.period

    @staticmethod
    def _declare(ready: ReadyQueue[T], change: int) -> None:
        for limit, size in ready.declared_sizes:
            limit.declare(size, change)

    def _open_ready_queue(self, run: RunQueues[T], demand: Demand) -> ReadyQueue[T]:
        needs = [(self._limit(kind, name), round(n * UNIT)) for kind, name, n in demand.amounts()]
        if run.settings.max_parallel is not None:
            run.parallel = run.parallel or Limit(PARALLEL, "", run.settings.max_parallel * UNIT)
            needs.insert(0, (run.parallel, UNIT))
        fit = self._fit(demand, run.shipped) if demand.requests and self._places else None
        needs += [(fit, UNIT)] if fit else []
        if demand.queue not in run.backlogs:
            run.backlogs[demand.queue] = Backlog(self.queue(demand.queue), backfill=run.backfill)
            self.queues[demand.queue].runs += 1
        ready = run.ready_queues[demand] = ReadyQueue(
            run, demand, run.backlogs[demand.queue], needs
        )
        for limit, _ in needs:
            limit.ready_queues += 1
            if size := declared_size(run.settings, limit.kind, limit.name):
                ready.declared_sizes.append((limit, size))
        return ready

    def _limit(self, kind: str, name: str) -> Limit[T]:
        if (kind, name) not in self.limits:
            ceiling = UNIT if kind == MUTEX else self._ceilings.get((kind, name), inf)
            self.limits[kind, name] = Limit(kind, name, ceiling)
            if kind == BUDGET:
                self._budgets[self.limits[kind, name]] = None
        return self.limits[kind, name]

    def _fit(self, demand: Demand, shipped: bool) -> Fit[T]:
        name = f"{demand.queue},{[(n, float(each)) for n, each in demand.requests]},{shipped}"
        if not isinstance(fit := self.limits.get((REQUESTS, name)), Fit):
            fit = Fit(self.hosts, name, demand.queue, demand.requests, shipped)
            self.limits[REQUESTS, name] = fit
        return fit

    def _discard_if_unused(self, limit: Limit[T]) -> None:
        if not (limit.ready_queues or limit.used):
            self.limits.pop((limit.kind, limit.name), None)
            self._budgets.pop(limit, None)
            if isinstance(limit, Fit):
                self.hosts.drop(limit)


def _most_at_once(ready: ReadyQueue[T]) -> float:
    most = ready.backlog.queue.slots
    for limit, amount in ready.needs:
        if amount and limit.size < most * amount:
            most = limit.size / amount
    return max(1, most)


def _is_uncontended(ready: ReadyQueue[T]) -> bool:
    """Whether it fits, and no other demand or run needs any of its limits.

    A rate always counts as needed, since a job that is recalled has still used a start.
    """
    return all(
        limit.size == inf
        or (limit.kind != RATE and limit.ready_queues == 1 and limit.fits(ready, amount))
        for limit, amount in ready.needs
    )


def _fit_of(ready: ReadyQueue[T]) -> Fit[T] | None:
    """The limit that stands for its `requests`, if it has any."""
    return last if ready.needs and isinstance(last := ready.needs[-1][0], Fit) else None


def _amounts(ready: ReadyQueue[T]) -> Mapping[str, int]:
    return fit.amounts if (fit := _fit_of(ready)) else {}


def _kept_out(budgets: Iterable[Limit[T]], only: str | None) -> ReadyQueue[T] | None:
    """A task that another run's smaller budget keeps out, though nothing uses that budget.

    Ask when nothing else can start, so that the run with the smaller budget cannot use it either.
    The task then runs alone, on its own run's terms.
    """
    for budget in budgets:
        if budget.used or not budget.declared:
            continue
        for wait_list in budget.wait_lists.values():
            if wait_list.queue.has_room and only in (None, wait_list.queue.name):
                for run, waiters in wait_list.runs.items():
                    if not run.paused and (ready := next(filter(_fits_alone, waiters), None)):
                        return ready
    return None


def _fits_alone(ready: ReadyQueue[T]) -> bool:
    own = {limit: size.starts for limit, size in ready.declared_sizes}
    return all(
        limit.fits(ready, amount)
        or (
            limit.kind == BUDGET
            and not (limit.used or limit.reserver)
            and amount <= min(limit.ceiling, own.get(limit, amount))
        )
        for limit, amount in ready.needs
    )
