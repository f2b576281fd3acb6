"""Decides which ready tasks start now. The dispatcher, the planner and `get_ready` all ask it.

It knows nothing of dependencies or time: callers offer tasks that are ready, take the grants that
`admit` makes, and release each when its task has ended.
"""

from collections.abc import Callable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from math import ceil, inf
from typing import Final, Generic

from dagdispatch.readiness.demand import BUDGET, MUTEX, PARALLEL, RATE, Demand, Obstacle
from dagdispatch.readiness.lanes import Backlog, Lane, Queue, Share, T
from dagdispatch.readiness.reservations import Reservations
from dagdispatch.readiness.resource import UNIT, Resource, declared_limit

AHEAD: Final = 2
"""Jobs in flight for each slot while tasks are tiny, so that no slot waits for the dispatcher."""


class Grant(Generic[T]):
    """A slot and all else that a demand needs, for one task or for a batch of tiny ones."""

    __slots__ = ("guarded", "items", "lane", "period", "quick")

    def __init__(self, lane: Lane[T], items: list[T], quick: bool) -> None:
        self.lane = lane
        self.items = items
        self.quick = quick
        self.guarded = False
        """It holds a mutex, or part of a cap or budget."""
        self.period = 0.0
        """If it used one start of a rate: how long after the start to call `cool`."""


class Admission(Generic[T]):
    def __init__(self, slots: float = inf, batch: Callable[[T], int] | None = None) -> None:
        """Each queue begins with `slots`. `batch` says how many of a tiny task fit in one job,
        and 0 for any other task."""
        self._default_slots = slots
        self._batch = batch
        self._ceilings: dict[tuple[str, str], float] = {}
        self._reservations: Reservations[T] = Reservations()
        self._oversize: dict[Lane[T], Resource[T]] = {}
        self.queues: dict[str, Queue[T]] = {}
        self.resources: dict[tuple[str, str], Resource[T]] = {}

    def set_ceilings(self, ceilings: Mapping[tuple[str, str], float]) -> None:
        """Replace the operator's limits, given by kind and name."""
        changed = self._ceilings.keys() | ceilings.keys()
        self._ceilings = {key: round(amount * UNIT) for key, amount in ceilings.items()}
        for key in changed & self.resources.keys():
            self.resources[key].ceiling = self._ceilings.get(key, inf)
            self.resources[key].update_limit()

    def offer(self, share: Share[T], demand: Demand, item: T, order: int, weight: float) -> None:
        """Add a ready task. Lower `order` goes first; it is unique within the run."""
        lane = share.lanes.get(demand) or self._open_lane(share, demand)
        items = lane.items
        if not items and lane.needs and not lane.in_flight:
            self._declare(lane, +1)
        heappush(items, (order, weight, item))
        if items[0][0] == order:
            if lane.baton:
                self._pass_baton(lane)
            lane.activate()

    def withdraw(self, lane: Lane[T], keep: Callable[[T], bool] | None = None) -> None:
        """Take back a lane's offers, apart from those to `keep`."""
        if not lane.items:
            return
        lane.stamp = 0
        if lane.greedy:
            self._reservations.forget(lane, wake=False)
        lane.items = [entry for entry in lane.items if keep(entry[2])] if keep else []
        heapify(lane.items)
        self._pass_baton(lane)
        if lane.items:
            lane.activate()
        elif not lane.in_flight:
            self._declare(lane, -1)

    def admit(self, only: str | None = None) -> Iterator[Grant[T]]:
        """Grant what can start now, best first, on all queues or `only` one. Stop at any time."""
        while True:
            if self._reservations.lanes:
                self._reservations.review()
            lane = self._best(only)
            if lane is None:
                lane = self._stuck_lane(only) if self._oversize else None
                if lane is None:
                    return
                yield self._grant(lane)
                continue
            for resource, _ in lane.needs:
                if resource.lines and not only and (senior := resource.senior(lane)):
                    lane = senior
                    break
            if self._can_start(lane):
                yield self._grant(lane)

    def hold(self, share: Share[T], demand: Demand) -> Grant[T]:
        """Count a task that is in flight already, whether or not it fits."""
        lane = share.lanes.get(demand) or self._open_lane(share, demand)
        if not (lane.items or lane.in_flight):
            self._declare(lane, +1)
        grant = Grant(lane, [], quick=False)
        self._take(grant, rates=False)
        return grant

    def release(self, grant: Grant[T]) -> None:
        lane = grant.lane
        lane.in_flight -= 1
        lane.share.in_flight -= 1
        lane.backlog.in_flight -= 1
        lane.backlog.queue.used -= 1
        for resource, amount in lane.needs:
            if resource.kind != RATE:
                resource.used -= amount
                if resource.lines:
                    resource.wake()
        if lane.needs and not (lane.items or lane.in_flight):
            self._declare(lane, -1)

    def warm(self, category: str) -> None:
        """Count a start that is still within its rate's period."""
        self._resource(RATE, category).used += UNIT

    def cool(self, category: str) -> None:
        """One start has left its rate's period."""
        resource = self.resources[RATE, category]
        resource.used -= UNIT
        resource.wake()
        self._discard_if_unused(resource)

    def resume(self, share: Share[T]) -> None:
        """Undo `share.paused = True`."""
        share.paused = False
        for lane in share.held:
            if lane.items and not lane.stamp:
                lane.activate()
        share.held.clear()

    def remove(self, share: Share[T]) -> None:
        """Forget a run that has nothing in flight."""
        for lane in share.lanes.values():
            self.withdraw(lane)
            self._oversize.pop(lane, None)
            for resource, _ in lane.needs:
                resource.lanes -= 1
                resource.turns.pop(share, None)
                self._discard_if_unused(resource)
        for backlog in share.backlogs.values():
            queue = backlog.queue
            queue.backlogs.pop(backlog, None)
            backlog.lanes.clear()
            queue.runs -= 1
            if not queue.runs:
                del self.queues[queue.name]
        share.lanes.clear()
        share.backlogs.clear()

    def obstacles(self, share: Share[T], demand: Demand) -> list[Obstacle]:
        """Everything but a slot that a task with this demand lacks now."""
        lane = share.lanes.get(demand) or self._open_lane(share, demand)
        return [
            resource.obstacle(amount)
            for resource, amount in lane.needs
            if not resource.fits(lane, amount)
        ]

    def queue(self, name: str) -> Queue[T]:
        """The queue of this name. Set its `slots` as workers come and go."""
        if name not in self.queues:
            self.queues[name] = Queue(name, self._default_slots)
        return self.queues[name]

    def _best(self, only: str | None) -> Lane[T] | None:
        best = None
        for queue in (self.queue(only),) if only else self.queues.values():
            if queue.used < queue.slots:
                lane = queue.best()
            elif self._batch and queue.used < queue.slots * AHEAD:
                lane = queue.best()
                if lane and not self._batch_size(lane):
                    continue
            else:
                continue
            if lane and (best is None or lane.order < best.order):
                best = lane
        return best

    def _can_start(self, lane: Lane[T]) -> bool:
        """If it cannot, park it on the first thing that it lacks."""
        if lane.share.paused:
            lane.stamp = 0
            lane.share.held.append(lane)
            self._pass_baton(lane)
            return False
        for resource, amount in lane.needs:
            if not resource.fits(lane, amount):
                resource.park(lane, amount)
                if resource.kind == BUDGET and resource.limit < amount <= resource.ceiling:
                    self._oversize[lane] = resource
                if not lane.greedy and (len(lane.needs) > 1 or resource.kind == BUDGET):
                    self._reservations.watch(lane)
                self._pass_baton(lane)
                return False
        return True

    def _stuck_lane(self, only: str | None) -> Lane[T] | None:
        """A task that another run's smaller budget keeps out, though nothing uses that budget.

        Nothing else can start, so the run with the smaller budget cannot use it either. Two runs
        could wait like that for ever; the task runs alone on its own run's terms instead.
        """
        for lane in tuple(self._oversize):
            if not lane.items:
                del self._oversize[lane]
            elif (
                (queue := lane.backlog.queue).used < queue.slots
                and only in (None, queue.name)
                and not lane.share.paused
                and all(
                    resource.fits(lane, amount)
                    or (
                        resource.kind == BUDGET and not resource.used and amount <= resource.ceiling
                    )
                    for resource, amount in lane.needs
                )
            ):
                return lane
        return None

    def _batch_size(self, lane: Lane[T]) -> int:
        for resource, _ in lane.needs:
            if resource.limit < inf:
                return 0
        return self._batch(lane.items[0][2]) if self._batch else 0

    def _grant(self, lane: Lane[T]) -> Grant[T]:
        items, batch, backlog = lane.items, self._batch, lane.backlog
        most = self._batch_size(lane) if batch else 0
        order, weight, item = heappop(items)
        grant = Grant(lane, [item], most > 0)
        if batch and most > 1 and items:
            for _ in range(min(most, ceil((len(items) + 1) / backlog.queue.slots)) - 1):
                if items[0][1] != weight or not batch(items[0][2]):
                    break
                grant.items.append(heappop(items)[2])
        lane.stamp = 0
        self._take(grant, rates=True)
        if lane.greedy:
            self._reservations.forget(lane, wake=False)
        for resource, _ in lane.needs:
            if resource.turns:
                resource.served(lane.share)
            if resource.greedy:
                self._reservations.overtook(lane, order, weight, resource)
        if lane.baton:
            self._pass_baton(lane)
        if items:
            lane.activate()
        if backlog in backlog.queue.backlogs:
            backlog.queue.backlogs.move_to_end(backlog)
        return grant

    def _take(self, grant: Grant[T], *, rates: bool) -> None:
        lane = grant.lane
        lane.in_flight += 1
        lane.share.in_flight += 1
        lane.backlog.in_flight += 1
        lane.backlog.queue.used += 1
        for resource, amount in lane.needs:
            if resource.kind != RATE:
                resource.used += amount
                if resource.limit < inf and resource.kind != PARALLEL:
                    grant.guarded = True
            elif rates and resource.limit < inf:
                resource.used += amount
                grant.period = resource.period

    @staticmethod
    def _pass_baton(lane: Lane[T]) -> None:
        if line := lane.baton:
            lane.baton = line.woken = None
            if line.resource.fits(None, line.amount):
                line.wake()

    @staticmethod
    def _declare(lane: Lane[T], change: int) -> None:
        for resource, _ in lane.needs:
            if resource.kind != MUTEX and (
                limit := declared_limit(lane.share.limits, resource.kind, resource.name)
            ):
                resource.declare(limit, change)

    def _open_lane(self, share: Share[T], demand: Demand) -> Lane[T]:
        needs = [
            (self._resource(kind, name), round(n * UNIT)) for kind, name, n in demand.amounts()
        ]
        if share.limits.max_parallel is not None:
            share.parallel = share.parallel or Resource(
                PARALLEL, "", share.limits.max_parallel * UNIT
            )
            needs.insert(0, (share.parallel, UNIT))
        for resource, _ in needs:
            resource.lanes += 1
        if demand.queue not in share.backlogs:
            share.backlogs[demand.queue] = Backlog(self.queue(demand.queue))
            self.queues[demand.queue].runs += 1
        lane = share.lanes[demand] = Lane(share, demand, share.backlogs[demand.queue], needs)
        return lane

    def _resource(self, kind: str, name: str) -> Resource[T]:
        if (kind, name) not in self.resources:
            ceiling = UNIT if kind == MUTEX else self._ceilings.get((kind, name), inf)
            self.resources[kind, name] = Resource(kind, name, ceiling)
        return self.resources[kind, name]

    def _discard_if_unused(self, resource: Resource[T]) -> None:
        if not (resource.lanes or resource.used):
            self.resources.pop((resource.kind, resource.name), None)
