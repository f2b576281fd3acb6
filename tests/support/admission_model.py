"""A naive ledger of what admission was offered and has granted, to judge it by."""

from collections import Counter
from itertools import count
from math import inf
from typing import NamedTuple

from dagdispatch.admission.admission import AHEAD, Admission
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.model.demand import BUDGET, CAP, MUTEX, RATE, Demand
from dagdispatch.model.graph import Limits


class Offer(NamedTuple):
    share: RunQueues
    demand: Demand
    order: int
    weight: float = 0
    tiny: bool = False
    name: str = ""


class Ledger:
    """Passes each call on to an `Admission`, and recounts everything to check each grant."""

    def __init__(self, batches=False, **slots):
        self.admission = Admission(0, (lambda offer, _: 4 * offer.tiny) if batches else None)
        self.slots = {}
        for queue, number in slots.items():
            self.set_slots(queue, number)
        self.waiting = []
        self.flying = []
        self.warm = []
        self.ceilings = {}
        self._orders = count()

    def set_slots(self, queue, number):
        self.slots[queue] = self.admission.queue(queue).slots = number

    def offer(self, share, demand, order=None, **keys):
        offer = Offer(share, demand, next(self._orders) if order is None else order, **keys)
        self.waiting.append(offer)
        self.admission.add(share, demand, offer, offer.order, offer.weight)

    def admit(self, only=None):
        """Yield the first offer of each grant."""
        for grant in self.admission.admit(only):
            offer = grant.items[0]
            assert only in (None, offer.demand.queue)
            assert not offer.share.paused
            assert self.free_slots(offer.demand.queue, AHEAD if grant.quick else 1) > 0
            assert self.fits(offer) or self._runs_alone(offer)
            if grant.quick or len(grant.items) > 1:
                assert all(item.tiny for item in grant.items)
                assert all(item.demand == offer.demand for item in grant.items)
            rated = self.limit(RATE, offer.demand.category) < inf
            assert bool(grant.period) == rated
            if rated:
                self.warm += [offer.demand.category] * len(grant.items)
                assert self.warm.count(offer.demand.category) <= self.limit(
                    RATE, offer.demand.category
                )
            for item in grant.items:
                self.waiting.remove(item)
            self.flying.append(grant)
            yield offer

    def release(self, at=0):
        self.admission.release(self.flying.pop(at))

    def cool(self):
        self.admission.cool(self.warm.pop(0))

    def free_slots(self, queue, factor=1):
        used = sum(grant.ready.demand.queue == queue for grant in self.flying)
        return self.slots[queue] * factor - used

    def limit(self, kind, name):
        if kind == MUTEX:
            return 1
        users = [*self.waiting, *(grant.ready for grant in self.flying)]
        declared = [
            _declared((user.share if isinstance(user, Offer) else user.run).settings, kind, name)
            for user in users
            if any(need[:2] == (kind, name) for need in user.demand.amounts())
        ]
        return min([self.ceilings.get((kind, name), inf), *declared])

    def fits(self, offer):
        return not self._lacks(offer)

    def left_behind(self):
        """The offers that could start now, apart from those that a reservation holds back."""
        resources = self.admission.limits
        return [
            offer
            for offer in self.waiting
            if not offer.share.paused
            and self.free_slots(offer.demand.queue) > 0
            and self.fits(offer)
            and not any(
                (reserver := resources[need[:2]].reserver)
                and reserver[0] is not offer.share.ready_queues[offer.demand]
                for need in offer.demand.amounts()
            )
        ]

    def _used(self):
        used = Counter((RATE, category) for category in self.warm)
        for grant in self.flying:
            for kind, name, amount in grant.ready.demand.amounts():
                used[kind, name] += amount * (kind != RATE)
        return used

    def _lacks(self, offer):
        used = self._used()
        lacks = [n for n in offer.demand.amounts() if used[n[:2]] + n[2] > self.limit(*n[:2])]
        flying = sum(grant.ready.run is offer.share for grant in self.flying)
        if flying >= (offer.share.settings.max_parallel or inf):
            lacks.append(("maxParallel", "", 1))
        return lacks

    def _runs_alone(self, offer):
        return all(
            kind == BUDGET
            and not self._used()[kind, name]
            and amount <= _declared(offer.share.settings, kind, name)
            and amount <= self.ceilings.get((kind, name), inf)
            for kind, name, amount in self._lacks(offer)
        )


def _declared(limits: Limits, kind, name):
    if kind == RATE:
        return limits.rates[name].starts if name in limits.rates else inf
    return (limits.caps if kind == CAP else limits.budgets).get(name, inf)
