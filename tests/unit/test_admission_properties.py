"""Random use of admission, judged by a naive recount."""

import gc
import random
import weakref
from itertools import islice

import pytest

from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.model.demand import BUDGET, CAP, Demand
from dagdispatch.model.graph import Limits, Rate
from tests.support.admission_model import Ledger

QUEUES = ("p", "q")


def some(rng, names, value):
    return {name: value() for name in names if rng.random() < 0.6}


def random_share(rng):
    return RunQueues(
        Limits(
            some(rng, "cd", lambda: rng.randint(1, 3)),
            some(rng, "xy", lambda: rng.choice((2, 4, 8))),
            some(rng, "d", lambda: Rate(rng.randint(1, 3), 1)),
            rng.choice((None, None, 1, 3)),
        )
    )


def random_demand(rng, share):
    budgets = share.settings.budgets
    return Demand(
        rng.choice(QUEUES),
        tuple(sorted(rng.sample("lmn", rng.choice((0, 0, 1, 1, 2))))),
        rng.choice((None, None, "c", "d")),
        tuple(
            (name, rng.randint(1, 2 * budgets.get(name, 8)) / 2)
            for name in "xy"
            if rng.random() < 0.25
        ),
    )


class Walk:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.ledger = Ledger(rng.random() < 0.3, p=rng.randint(1, 6), q=rng.randint(1, 3))
        self.admission = self.ledger.admission
        self.shares = [random_share(rng) for _ in range(rng.randint(1, 4))]

    def offer(self, share):
        rng, weight = self.rng, self.rng.choice((0, 0, 0, 1))
        mine = [offer.demand for offer in self.ledger.waiting if offer.share is share]
        demand = rng.choice(mine) if mine and rng.random() < 0.4 else random_demand(rng, share)
        order = rng.getrandbits(40) - (weight << 40)
        self.ledger.offer(share, demand, order, weight=weight, tiny=rng.random() < 0.6)

    def release(self, _):
        if self.ledger.flying:
            self.ledger.release(self.rng.randrange(len(self.ledger.flying)))

    def cool(self, _):
        if self.ledger.warm:
            self.ledger.cool()

    def admit(self, _):
        list(self.ledger.admit())
        assert self.ledger.left_behind() == []

    def admit_some(self, _):
        list(islice(self.ledger.admit(self.rng.choice((None, *QUEUES))), self.rng.randint(1, 2)))

    def pause_or_resume(self, share):
        if share.paused:
            self.admission.resume(share)
        else:
            share.paused = self.rng.random() < 0.5

    def withdraw(self, share):
        if share.ready_queues:
            lane = self.rng.choice(list(share.ready_queues.values()))
            self.admission.withdraw(share, lane.demand, lambda offer: offer.order % 2)
            self.ledger.waiting = [
                offer
                for offer in self.ledger.waiting
                if offer[:2] != (share, lane.demand) or offer.order % 2
            ]

    def hold(self, share):
        self.ledger.flying.append(self.admission.hold(share, random_demand(self.rng, share)))

    def set_ceilings(self, _):
        keys = [(CAP, "c"), (BUDGET, "x")]
        self.ledger.ceilings = some(self.rng, keys, lambda: self.rng.randint(0, 5))
        self.admission.set_ceilings(self.ledger.ceilings)

    def set_slots(self, _):
        self.ledger.set_slots(self.rng.choice(QUEUES), self.rng.randint(0, 6))

    def replace(self, share):
        if not share.in_flight:
            self.admission.remove(share)
            self.ledger.waiting = [o for o in self.ledger.waiting if o.share is not share]
            self.shares[self.shares.index(share)] = random_share(self.rng)

    def wander(self, steps):
        moves = [self.offer] * 9 + [self.release] * 7 + [self.admit] * 8 + [self.cool] * 2
        moves += [self.admit_some, self.pause_or_resume, self.withdraw, self.hold]
        moves += [self.set_ceilings, self.set_slots, self.replace]
        for _ in range(steps):
            self.rng.choice(moves)(self.rng.choice(self.shares))

    def drain(self):
        ledger = self.ledger
        ledger.ceilings = {}
        self.admission.set_ceilings({})
        for queue in QUEUES:
            ledger.set_slots(queue, self.rng.randint(1, 4))
        for share in self.shares:
            self.admission.resume(share)
        self.admit(None)
        while ledger.flying or ledger.warm:
            self.rng.choice((self.release, self.cool))(None)
            self.admit(None)


@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in range(0, 100, 25)])
def test_limits_hold_and_every_task_starts_and_nothing_is_left(seeds, monkeypatch):
    if seeds.start >= 50:  # Waiters then reach the lists for two mutexes in so short a walk.
        monkeypatch.setattr("dagdispatch.admission.limits._MOST_BOUNCES", 1)
    for seed in seeds:
        walk = Walk(seed)
        walk.wander(250)
        walk.drain()
        assert walk.ledger.waiting == [], f"seed {seed} ends in a deadlock"
        for queue in QUEUES:
            walk.ledger.set_slots(queue, 0)
        for share in walk.shares:
            walk.admission.remove(share)
        assert walk.admission.limits == {}
        assert not any(q.runs or q.backlogs or q.urgent for q in walk.admission.queues.values())


def test_one_run_starts_the_first_task_in_order_that_fits():
    for seed in range(60):
        walk = Walk(seed)
        walk.ledger = ledger = Ledger(p=walk.rng.randint(1, 4), q=2)
        share = walk.shares[0]
        for _ in range(150):
            walk.rng.choice((walk.offer, walk.offer, walk.release, walk.release, walk.cool))(share)
            grants = ledger.admit()
            while walk.rng.random() < 0.7:
                reserved = any(r.reserver for r in ledger.admission.limits.values())
                best = min(ledger.left_behind(), key=lambda offer: offer.order, default=None)
                assert next(grants, None) == best or reserved, f"seed {seed}"


def test_a_removed_run_is_freed_while_another_still_holds_what_it_waited_for():
    ledger, demand = Ledger(p=4), Demand("p", ("m", "n"))
    holder, leaver = RunQueues(Limits()), RunQueues(Limits())
    for share in (holder, leaver, holder):
        ledger.offer(share, demand)
        list(ledger.admit())
    limits = weakref.ref(leaver.settings)
    ledger.admission.remove(leaver)
    ledger.waiting.clear()
    del leaver
    gc.collect()
    assert limits() is None
