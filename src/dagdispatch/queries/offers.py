"""What workers offer and their jobs hold, and why a task's `requests` are not met."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final

from dagdispatch.model.demand import REQUESTS, Demand
from dagdispatch.model.offers import Offer, lacking, shown, size_of, told
from dagdispatch.model.records import Job
from dagdispatch.phrases import NAMED, counted, some
from dagdispatch.queries.views import Reason
from dagdispatch.state.fleet import Fleet, InFlight

_NAMED: Final = 3


def placed(jobs: Iterable[Job]) -> Mapping[str, list[Job]]:
    """The jobs that were placed, by worker."""
    found = defaultdict(list)
    for job in jobs:
        if job.placement:
            found[job.placement.worker].append(job)
    return found


def held_by(jobs: Iterable[Job]) -> Counter[str]:
    held: Counter[str] = Counter()
    for job in jobs:
        devices = job.placement.devices if job.placement else {}
        held.update({n: len(devices.get(n, ())) or amount for n, amount in job.demand.requests})
    return held


class Offers:
    """The workers' offers, and what is held of them, at one moment."""

    def __init__(self, fleet: Fleet, in_flight: InFlight, busy: Callable[[], Counter[str]]) -> None:
        """`busy` counts each worker's jobs that were not placed."""
        self._rooms = fleet.rooms()
        self._jobs = placed(in_flight.jobs.values())
        self._busy = busy
        self._reserved = {e.name: e.reserved_for for e in in_flight.limits if e.kind == REQUESTS}

    def of_queue(self, queue: str) -> dict[str, Offer]:
        rooms = sorted(self._rooms.items())
        return {name: room.offer for name, room in rooms if room.slots and queue in room.queues}

    def can_meet(self, demand: Demand) -> bool:
        offers = self.of_queue(demand.queue).values()
        return any(not lacking(offer, demand.requests) for offer in offers)

    def unmet(self, demand: Demand, where: str) -> Reason | None:
        """The reason, if no worker is large enough for these requests."""
        if not demand.requests or self.can_meet(demand):
            return None
        offers = self.of_queue(demand.queue).values()
        most = [
            (name, max((size_of(offer.get(name, 0)) for offer in offers), default=0))
            for name, _ in demand.requests
        ]
        has = f"The most on any is {told(most)}" if offers else "A bare `rq worker` offers nothing"
        text = f"No worker{where} offers {told(demand.requests)}. {has}. See --offer"
        rooms = ((name, room) for name, room in self._rooms.items() if demand.queue in room.queues)
        if large := [name for name, room in rooms if not lacking(room.offer, demand.requests)]:
            text = f"Only workers that take no jobs now are large enough: {some(large)}"
        return Reason("offer", text, name=demand.queue)

    def shortages(self, demand: Demand, run: str, task: str) -> list[Reason]:
        """What is short on each worker that is large enough. Those that lack least come first."""
        found = [
            ([*self._short(name, offer, demand, run, task)], name)
            for name, offer in self.of_queue(demand.queue).items()
            if not lacking(offer, demand.requests)
        ]
        if not found or not all(short for short, _ in found):
            return []
        found.sort(key=lambda each: len(each[0]))
        reasons = [reason for short, _ in found[:_NAMED] for reason in short]
        if more := len(found[_NAMED:]):
            reasons.append(
                Reason(REQUESTS, f"Nor is there room on {counted(more, 'other worker')}")
            )
        return reasons

    def _short(
        self, worker: str, offer: Offer, demand: Demand, run: str, task: str
    ) -> Iterator[Reason]:
        jobs, short = self._jobs.get(worker, []), False
        held = held_by(jobs)
        for name, amount in demand.requests:
            if amount > (free := size_of(offer.get(name, 0)) - held[name]) + 1e-9:
                holders = [job for job in jobs if dict(job.demand.requests).get(name)]
                amounts = f"{shown(name, amount)} needed, {shown(name, max(free, 0))} free"
                text = f"Short of {name} on {worker}: {amounts} (held by {named(holders, run)})"
                short = True
                yield Reason(REQUESTS, text, name=name, host=worker, holders=tasks_of(holders))
        if not short and len(jobs) + self._busy()[worker] >= self._rooms[worker].slots:
            yield Reason(
                "slots", f"All slots busy on {worker}, which has what it requests", host=worker
            )
        elif (
            (reserver := self._reserved.get(worker))
            and tuple(reserver) != (run, task)
            and not short
        ):
            text = f"Reserved: {worker} is kept for {reserver[1]} (run {reserver[0]})"
            yield Reason("reservation", text, (reserver[1],), worker, reserver[0])


def tasks_of(jobs: Sequence[Job]) -> tuple[tuple[str, str], ...]:
    """The run and first task of the first few."""
    return tuple((job.run, task) for job in jobs[:NAMED] for task in job.tasks[:1])


def named(jobs: Sequence[Job], own: str) -> str:
    """List the jobs' tasks. Each that is not of the run `own` is given with its run."""
    return some([t if run == own else f"{t} of run {run}" for run, t in tasks_of(jobs)], len(jobs))
