"""Which worker a task with `requests` goes to, and which of its devices it gets.

An event costs a step for each distinct request that is in use, however many workers there are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import count
from math import ceil
from typing import Final, Generic

from dagdispatch.admission.limits import UNIT, Limit
from dagdispatch.admission.ready_queues import ReadyQueue, T
from dagdispatch.model.demand import REQUESTS
from dagdispatch.model.offers import Placement, Requests, Room, size_of

_GONE: Final = Room((), 0, {})
_TURNS: Final = 8
_versions = count(1)


class Host(Generic[T]):
    """One worker. It outlives its offer for as long as jobs are counted on it."""

    __slots__ = ("jobs", "name", "reserver", "room", "taken", "total", "used", "version")

    def __init__(self, name: str) -> None:
        self.name = name
        self.room = _GONE
        self.total: dict[str, int] = {}
        self.used: dict[str, int] = {}
        self.taken: Counter[tuple[str, str]] = Counter()
        """How many jobs hold each device. During a recovery that may be two."""
        self.jobs = 0
        """The jobs that were placed here, and others that it is known to have claimed."""
        self.reserver: Fit[T] | None = None
        self.version = 0

    def amount(self, name: str, requested: int) -> int:
        """How much a request takes here. Devices are given whole."""
        whole = isinstance(self.room.offer.get(name), list)
        return ceil(requested / UNIT) * UNIT if whole else requested


class Fit(Limit[T]):
    """Room for one kind of request on some worker of a queue. Its waiters wait as for any limit."""

    __slots__ = ("_heap", "_hosts", "amounts", "asked", "capable", "host", "needs_storage", "queue")

    def __init__(
        self, hosts: Hosts[T], name: str, queue: str, requests: Requests, needs_storage: bool
    ) -> None:
        super().__init__(REQUESTS, name, UNIT)
        self.queue = queue
        self.amounts = {each: round(amount * UNIT) for each, amount in requests if amount}
        self.needs_storage = needs_storage
        self.capable: set[Host[T]] = set()
        self.host: Host[T] | None = None
        """The worker that is reserved for its reserver."""
        self.asked = 0
        self._hosts = hosts
        self._heap: list[tuple[tuple[bool, float], int, Host[T]]] = []
        """The workers with room, the tightest first. An entry counts while its version is its
        host's."""

    @property
    def free(self) -> float:
        return UNIT if self.best() else 0

    @property
    def patience(self) -> int:
        """Longer than other limits': emptying a worker for one task leaves its slots idle."""
        return super().patience + _TURNS * len(self.capable)

    def fits(self, ready: ReadyQueue[T], amount: int) -> bool:
        return self.host_for(ready) is not None

    def could_serve(self, amount: int) -> bool:
        self._hosts.follow(self)
        return self.host in self.capable if self.reserver else bool(self.capable)

    def can_reserve(self) -> bool:
        return not self.reserver and any(not host.reserver for host in self.capable)

    def reserve(self, ready: ReadyQueue[T], amount: int) -> None:
        super().reserve(ready, amount)
        free = (host for host in self.capable if not host.reserver)
        self.host = host = min(free, key=lambda each: (self._shortage(each), each.name))
        host.reserver = self
        self._hosts.changed(host)

    def unreserve(self) -> None:
        if host := self.host:
            self.host = host.reserver = None
        super().unreserve()
        if host:
            self._hosts.changed(host)

    def host_for(self, ready: ReadyQueue[T]) -> Host[T] | None:
        own = self.host if self.reserver and self.reserver[0] is ready else None
        return own if own and own in self.capable and self._left(own, None) else self.best()

    def best(self) -> Host[T] | None:
        self._hosts.follow(self)
        heap = self._heap
        while heap and heap[0][1] != heap[0][2].version:
            heappop(heap)
        return heap[0][2] if heap else None

    def forget_hosts(self) -> None:
        self.capable, self._heap = set(), []

    def judge(self, host: Host[T]) -> None:
        """Work out whether a worker is large enough. Call it when its offer has changed."""
        room = host.room
        serves = room.slots and self.queue in room.queues
        large = all(amount <= host.total.get(name, 0) for name, amount in self.amounts.items())
        if serves and large and (room.sees_storage or not self.needs_storage):
            self.capable.add(host)
        else:
            self.capable.discard(host)

    def note(self, host: Host[T]) -> bool:
        """Work out whether a worker has room now, and tell. Call it after any change to it."""
        if host not in self.capable or not (left := self._left(host, host.reserver)):
            return False
        if len(self._heap) > 4 * len(self.capable) + 16:
            self._heap = [each for each in self._heap if each[1] == each[2].version]
            heapify(self._heap)
        heappush(self._heap, (left, host.version, host))
        return True

    def _left(self, host: Host[T], reserver: Fit[T] | None) -> tuple[bool, float] | None:
        """None if the worker has no room. Otherwise a key by which the best worker sorts first.

        That is whether it has devices which this request does not need, and then the share left.
        """
        if host.jobs + bool(reserver) >= host.room.slots:
            return None
        kept, share = reserver.amounts if reserver else {}, 0.0
        for name, amount in self.amounts.items():
            left = host.total[name] - host.used.get(name, 0) - host.amount(name, amount)
            if left < host.amount(name, kept.get(name, 0)):
                return None
            share += left / (left + amount)
        offer = host.room.offer
        return any(type(offer[n]) is list and n not in self.amounts for n in offer), share

    def _shortage(self, host: Host[T]) -> float:
        return sum(
            max(0, amount + host.used.get(name, 0) - host.total[name]) / amount
            for name, amount in self.amounts.items()
        )


class Hosts(Generic[T]):
    def __init__(self) -> None:
        self._hosts: dict[str, Host[T]] = {}
        self._followed: dict[Fit[T], None] = {}
        """The fits that are told of each change. Any other reads all hosts when it is next
        asked."""
        self._changes = 0

    def set_rooms(self, rooms: Mapping[str, Room]) -> None:
        for name in [*self._hosts, *(name for name in rooms if name not in self._hosts)]:
            if (host := self._host(name)).room != (room := rooms.get(name, _GONE)):
                host.room = room
                host.total = {n: round(size_of(each) * UNIT) for n, each in room.offer.items()}
                for fit in self._followed:
                    fit.judge(host)
                self.changed(host)
            if room is _GONE and not host.jobs:
                del self._hosts[name]

    def follow(self, fit: Fit[T]) -> None:
        fit.asked = self._changes
        if fit not in self._followed:
            self._followed[fit] = None
            for host in self._hosts.values():
                fit.judge(host)
                fit.note(host)

    def drop(self, fit: Fit[T]) -> None:
        self._followed.pop(fit, None)
        fit.forget_hosts()

    def changed(self, host: Host[T]) -> None:
        host.version = next(_versions)
        if not self._followed:
            return
        self._changes += 1
        long_ago, roomy = self._changes - len(self._hosts) - 16, []
        for fit in [*self._followed]:
            if fit.asked < long_ago and not (fit.wait_lists or fit.reserver):
                self.drop(fit)
            elif fit.note(host) and fit.wait_lists:
                roomy.append(fit)
        for fit in roomy:
            fit.wake()

    def place(self, fit: Fit[T], ready: ReadyQueue[T]) -> Placement:
        host = fit.host_for(ready)
        assert host
        devices = {}
        for name, amount in fit.amounts.items():
            if isinstance(ids := host.room.offer[name], list):
                free = [id for id in ids if not host.taken[name, id]]
                devices[name] = free[: ceil(amount / UNIT)]
        return Placement(host.name, devices)

    def count(self, placement: Placement, amounts: Mapping[str, int], change: int) -> None:
        """Count a job in, or with -1 out."""
        host, devices = self._host(placement.worker), placement.devices
        host.jobs += change
        for name, amount in amounts.items():
            amount = len(devices[name]) * UNIT if name in devices else amount
            host.used[name] = host.used.get(name, 0) + change * amount
        for name, ids in devices.items():
            for id in ids:
                host.taken[name, id] += change
        self.changed(host)

    def overtaken_at(self, worker: str) -> list[Fit[T]]:
        """The fits that this worker could serve, and that have waiters at risk of starving."""
        host = self._hosts[worker]
        return [fit for fit in self._followed if fit.at_risk and host in fit.capable]

    def can_take(self, fit: Fit[T], worker: str) -> bool:
        """Whether a job that was placed there has a slot to be claimed by."""
        self.follow(fit)
        return (host := self._host(worker)) in fit.capable and host.jobs <= host.room.slots

    def reservations(self) -> Iterator[tuple[str, ReadyQueue[T]]]:
        return ((f.host.name, f.reserver[0]) for f in self._followed if f.host and f.reserver)

    def _host(self, name: str) -> Host[T]:
        if name not in self._hosts:
            self._hosts[name] = Host(name)
        return self._hosts[name]
