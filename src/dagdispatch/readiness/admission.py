"""Decides which ready tasks start now. The dispatcher, the planner and `get_ready` all ask it.

It knows nothing of dependencies or time: callers offer tasks that are ready, take the grants that
`admit` makes, and release each when its task has ended.
"""

from collections.abc import Callable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from math import ceil, inf
from typing import Final, Generic

from dagdispatch.readiness.demand import BUDGET, MUTEX, PARALLEL, RATE, Demand, Obstacle
from dagdispatch.readiness.lanes import Backlog, Lane, Queue, Share, T, first
from dagdispatch.readiness.reservations import Reservations
from dagdispatch.readiness.resource import UNIT, Resource, declared_limit
from dagdispatch.readiness.standoff import kept_out

BATCH_TASKS: Final = 64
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
        self._budgets: dict[Resource[T], None] = {}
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
        if lane.declares and not (items or lane.in_flight):
            self._declare(lane, +1)
        heappush(items, (order, weight, item))
        if items[0][0] == order:
            if lane.stamp and (line := lane.baton or lane.line):
                line.join(lane, dict(lane.needs)[line.resource])
            else:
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
        lane.pass_baton()
        if lane.items:
            lane.activate()
        elif not lane.in_flight:
            self._declare(lane, -1)

    def admit(self, only: str | None = None) -> Iterator[Grant[T]]:
        """Grant what can start now, best first, on all queues or `only` one. Stop at any time."""
        reservations = self._reservations
        reservations.round += 1
        while True:
            if reservations.lanes:
                reservations.review()
            lane = self._best(only)
            if lane is None:
                lane = kept_out(self._budgets, only) if self._budgets else None
                if lane is None:
                    return
            elif lane.needs or lane.share.paused:
                lane = lane if only else self._give_way(lane)
                if not self._can_start(lane):
                    continue
            yield self._grant(lane)

    def admit_from(self, share: Share[T], queue: str) -> Iterator[Grant[T]]:
        """Grant one run's tasks on a queue that has no slots, to a claimer that brings its own."""
        lanes = [lane for lane in share.lanes.values() if lane.items and lane.demand.queue == queue]
        heap = sorted((lane.order, lane) for lane in lanes)
        while heap and not share.paused:
            lane = heappop(heap)[1]
            if lane.items and lane.fits():
                grant = self._grant(lane)
                first(lane.backlog.lanes)  # Nothing else drops this queue's stale entries.
                if lane.items:
                    heappush(heap, (lane.order, lane))
                yield grant

    def hold(self, share: Share[T], demand: Demand) -> Grant[T]:
        """Count a task that is in flight already, whether or not it fits."""
        lane = share.lanes.get(demand) or self._open_lane(share, demand)
        if not (lane.items or lane.in_flight):
            self._declare(lane, +1)
        grant = Grant(lane, [], quick=False)
        self._take(grant, rates=False)
        return grant

    def reserve(self, share: Share[T], demand: Demand, kind: str, name: str) -> None:
        """Note a reservation that was made elsewhere, so that `obstacles` tells of it."""
        lane = share.lanes.get(demand) or self._open_lane(share, demand)
        resource = self.resources[kind, name]
        resource.reserver = lane, dict(lane.needs)[resource]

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
        if lane.declares and not (lane.items or lane.in_flight):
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
        needed = [resource for lane in share.lanes.values() for resource, _ in lane.needs]
        for resource in needed:
            resource.lanes -= 1
        for resource in dict.fromkeys(needed):
            resource.forget(share)
            self._discard_if_unused(resource)
        for backlog in share.backlogs.values():
            queue = backlog.queue
            queue.backlogs.pop(backlog, None)
            backlog.lanes.clear()
            queue.runs -= 1
            if not queue.runs:
                queue.urgent.clear()
                if queue.slots == self._default_slots:
                    del self.queues[queue.name]
        share.held.clear()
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
            if not (queue.backlogs or queue.urgent):
                continue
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

    def _give_way(self, lane: Lane[T]) -> Lane[T]:
        """`lane`, or a waiter that has a slot and whose turn on something it needs comes first."""
        for resource, _ in lane.needs:
            if resource.lines and not resource.reserver:
                for senior in resource.seniors(lane):
                    if senior.backlog.queue.has_room:
                        return senior
                    if not senior.greedy:
                        self._reservations.watch(senior, lacks_slot=True)
        return lane

    def _can_start(self, lane: Lane[T]) -> bool:
        """If it cannot, park it on the first thing that it lacks."""
        if lane.share.paused:
            lane.stamp = 0
            lane.share.held.append(lane)
            lane.pass_baton()
            return False
        for resource, amount in lane.needs:
            if not resource.fits(lane, amount):
                resource.park(lane, amount)
                if not lane.greedy and (len(lane.needs) > 1 or resource.kind == BUDGET):
                    self._reservations.watch(lane)
                lane.pass_baton()
                return False
        return True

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
            # An even share for each slot, but not so few that the job costs more than its tasks.
            share = max(ceil((len(items) + 1) / backlog.queue.slots), most // 12)
            for _ in range(min(most, BATCH_TASKS, share, len(items) + 1) - 1):
                if items[0][1] != weight or not batch(items[0][2]):
                    break
                grant.items.append(heappop(items)[2])
        lane.stamp = 0
        self._take(grant, rates=True)
        for resource, _ in lane.needs:
            if resource.turns:
                resource.served(lane.share)
        if lane.greedy:
            self._reservations.forget(lane, wake=False)
        for resource, _ in lane.needs:
            if resource.greedy:
                self._reservations.overtook(lane, order, weight, resource)
        if lane.baton:
            lane.pass_baton()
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
    def _declare(lane: Lane[T], change: int) -> None:
        for resource, limit in lane.declares:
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
        if demand.queue not in share.backlogs:
            share.backlogs[demand.queue] = Backlog(self.queue(demand.queue))
            self.queues[demand.queue].runs += 1
        lane = share.lanes[demand] = Lane(share, demand, share.backlogs[demand.queue], needs)
        for resource, _ in needs:
            resource.lanes += 1
            if limit := declared_limit(share.limits, resource.kind, resource.name):
                lane.declares.append((resource, limit))
        return lane

    def _resource(self, kind: str, name: str) -> Resource[T]:
        if (kind, name) not in self.resources:
            ceiling = UNIT if kind == MUTEX else self._ceilings.get((kind, name), inf)
            self.resources[kind, name] = Resource(kind, name, ceiling)
            if kind == BUDGET:
                self._budgets[self.resources[kind, name]] = None
        return self.resources[kind, name]

    def _discard_if_unused(self, resource: Resource[T]) -> None:
        if not (resource.lanes or resource.used):
            self.resources.pop((resource.kind, resource.name), None)
            self._budgets.pop(resource, None)
