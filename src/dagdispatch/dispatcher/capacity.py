"""Tells the engine how many slots each queue has, and what limits the operator has set."""

from collections import Counter

from dagdispatch.readiness.engine import Engine
from dagdispatch.store.fleet import Fleet
from dagdispatch.store.stored import WorkerInfo


class Capacity:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._slots: Counter[str] = Counter()
        self._uneven: dict[str, WorkerInfo] = {}
        """Workers whose slots are not simply theirs: they drain, or serve several queues."""
        self._ceilings: dict[tuple[str, str], float] = {}

    def update(self, fleet: Fleet) -> bool:
        """Returns whether the operator's limits changed."""
        admission = self._engine.admission
        if changed := fleet.ceilings != self._ceilings:
            self._ceilings = fleet.ceilings
            admission.set_ceilings(fleet.ceilings)
        self._slots = fleet.slots()
        self._uneven = {
            name: worker
            for name, worker in fleet.workers.items()
            if len(worker.queues) > 1 or (worker.queues and not worker.slots)
        }
        for name in admission.queues.keys() - self._slots.keys():
            admission.queues[name].slots = 0
            if not admission.queues[name].runs:
                del admission.queues[name]
        self._apply(self._slots)
        return changed

    def adjust(self) -> None:
        """Follow what the uneven workers are running just now."""
        if not self._uneven:
            return
        slots = self._slots.copy()
        for job in self._engine.jobs.values():
            if worker := self._uneven.get(job.worker or ""):
                own = job.ticket.demand.queue
                if worker.slots:
                    slots.subtract(queue for queue in worker.queues if queue != own)
                elif self._slots[own]:
                    slots[own] += 1
        self._apply(slots)

    def _apply(self, slots: Counter[str]) -> None:
        for name, count in slots.items():
            self._engine.admission.queue(name).slots = max(count, 0)
