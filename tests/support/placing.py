"""Admission with workers that have offers, on a made-up clock, held to a ledger of its own."""

from collections import Counter
from heapq import heappop, heappush
from itertools import count

from dagdispatch.admission.admission import Admission
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.model.demand import Demand
from dagdispatch.model.graph import Limits
from dagdispatch.model.offers import Room, size_of


def gpus(number, slots=None, **more):
    return Room(["default"], slots or number, {"gpu": [*map(str, range(number))], **more})


class Pool:
    def __init__(self, rooms, *, checks=True):
        self.admission = Admission(0, places=True)
        self.now, self.running, self.started, self.held = 0.0, [], {}, Counter()
        self._runs, self._order, self._checks = {}, count(), checks
        self.set_rooms(rooms)

    def set_rooms(self, rooms):
        self.rooms = rooms
        self.admission.set_slots({"default": sum(room.slots for room in rooms.values())})
        self.admission.hosts.set_rooms(rooms)

    def add(self, name, seconds, run="run", mutexes=(), **requests):
        queues = self._runs.setdefault(run, RunQueues(Limits()))
        demand = Demand(mutexes=mutexes, requests=tuple(sorted(requests.items())))
        self.admission.add(queues, demand, (name, seconds), next(self._order), 0)

    def admit(self):
        for allocation in self.admission.admit():
            name, seconds = allocation.items[0]
            self.started[name] = self.now, allocation.placement
            heappush(self.running, (self.now + seconds, next(self._order), allocation))
            self._count(allocation, 1)

    def step(self):
        """Let one task end, and start what can. Give its name."""
        self.now, _, allocation = heappop(self.running)
        self._count(allocation, -1)
        self.admission.release(allocation)
        self.admit()
        return allocation.items[0][0]

    def waiting(self):
        return [each for run in self._runs.values() for each in self.admission.waiting(run)]

    def _count(self, allocation, change):
        if not self._checks:
            return
        worker, devices = allocation.placement
        room = self.rooms.get(worker)
        taken = [((worker, "slots"), 1, room and room.slots)]
        taken += [(mutex, 1, 1) for mutex in allocation.demand.mutexes]
        for name, amount in allocation.demand.requests:
            offered = room and room.offer.get(name, 0)
            taken.append(((worker, name), amount, room and size_of(offered)))
            taken += [((worker, name, id), 1, 1) for id in devices.get(name, ())]
            if change > 0 and isinstance(offered, list):
                assert len({*devices[name]} & {*offered}) == amount
        for key, amount, most in taken:
            self.held[key] += change * amount
            assert change < 0 or self.held[key] <= most, key


def share_of_devices_busy(chance, workers, tasks, runs=1):
    """While tasks of one to eight GPUs wait, on workers that have eight."""
    pool = Pool({f"w{n}": gpus(8) for n in range(workers)})
    for n in range(tasks):
        size = chance.choice([1, 1, 2, 2, 4, 8])
        pool.add(n, chance.uniform(1, 10), run=n % runs, gpu=size)
    pool.admit()
    busy = 0.0
    while len(pool.started) < 0.9 * tasks:
        before, used = pool.now, sum(pool.held[name, "gpu"] for name in pool.rooms)
        pool.step()
        busy += used * (pool.now - before)
    return busy / (8 * workers * pool.now)
