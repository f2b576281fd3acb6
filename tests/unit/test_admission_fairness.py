"""Who goes first, who cannot be starved, and how the work grows."""

import sys
from collections import Counter, deque
from random import Random

import pytest

from dagdispatch.admission.admission import Admission
from dagdispatch.admission.limits import Limit
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.model.demand import Demand
from dagdispatch.model.graph import Limits
from tests.support.admission_model import Ledger


def starts(ledger, steps):
    """The names that start while the oldest task in flight ends, `steps` times."""
    names = [offer.name for offer in ledger.admit()]
    for _ in range(steps):
        if ledger.flying:
            ledger.release()
        names += [offer.name for offer in ledger.admit()]
    return names


def flood(ledger, name, demand, number=50, share=None, **keys):
    share = share or RunQueues(Limits(budgets={"gb": 8}))
    for _ in range(number):
        ledger.offer(share, demand, name=name, **keys)
    return share


def test_runs_share_slots_equally_whatever_their_size():
    ledger = Ledger(p=6)
    flood(ledger, "big", Demand("p"), 200)
    starts(ledger, 0)
    flood(ledger, "b", Demand("p"))
    flood(ledger, "c", Demand("p"))
    starts(ledger, 6)
    assert Counter(grant.items[0].name for grant in ledger.flying) == {"big": 2, "b": 2, "c": 2}


@pytest.mark.parametrize("queues", ["ppp", "pqp", "pqr", "qqp"])
@pytest.mark.parametrize("own_mutexes", [False, True])
def test_runs_take_turns_on_a_mutex_in_order_of_arrival(queues, own_mutexes):
    ledger = Ledger(p=3, q=3, r=3)
    flood(ledger, "-", Demand("p", ("m",)), 1)
    starts(ledger, 0)
    for name, queue in zip("abc", queues, strict=True):
        share = RunQueues(Limits())
        for at in range(6):
            mutexes = ("m", f"{name}{at}") if own_mutexes else ("m",)
            flood(ledger, name, Demand(queue, mutexes), 1, share)
        starts(ledger, 0)
    assert "".join(starts(ledger, 18)) == "abc" * 6


def test_a_run_keeps_its_turn_when_it_offers_a_better_task():
    ledger, demand = Ledger(p=3), Demand("p", ("m",))
    shares = {}
    for name in "abc":
        shares[name] = flood(ledger, name, demand, 1)
        starts(ledger, 0)
    ledger.release()
    ledger.offer(shares["b"], demand, order=-1, name="better b")
    assert starts(ledger, 2) == ["better b", "c", "b"]


def test_the_heavier_waiter_gets_a_mutex_first():
    ledger = Ledger(p=3)
    for name, weight in (("a", 0), ("b", 0), ("heavy", 5)):
        flood(ledger, name, Demand("p", ("m",)), 1, weight=weight)
        starts(ledger, 0)
    assert starts(ledger, 2) == ["heavy", "b"]


@pytest.mark.parametrize("hopeless_waiter", [False, True])
@pytest.mark.parametrize(
    ("streams", "greedy"),
    [
        ([Demand("p", ("m",)), Demand("p", ("n",))], Demand("p", ("m", "n"))),
        ([Demand("p", resources=(("gb", 1),))], Demand("p", resources=(("gb", 8),))),
    ],
)
def test_a_stream_of_modest_tasks_cannot_starve_a_greedy_one(streams, greedy, hopeless_waiter):
    ledger = Ledger(p=12)
    for demand in streams:
        flood(ledger, "modest", demand, 100)
    starts(ledger, 0)
    if hopeless_waiter:
        flood(ledger, "hopeless", greedy._replace(resources=(("gb", 9),)), 1)
        starts(ledger, 0)
    flood(ledger, "greedy", greedy, 1)
    assert "greedy" in starts(ledger, 25)


def test_a_waiter_on_a_busy_queue_gets_a_mutex_that_another_queue_keeps_taking():
    ledger = Ledger(p=2, q=1)
    flood(ledger, "stream", Demand("p", ("m",)))
    flood(ledger, "filler", Demand("q"))
    starts(ledger, 0)
    flood(ledger, "waiter", Demand("q", ("m",)), 1)
    assert "waiter" in starts(ledger, 20)


def test_a_waiter_whose_queue_has_no_worker_reserves_nothing():
    ledger = Ledger(p=2, q=1)
    flood(ledger, "stream", Demand("p", ("m",)))
    starts(ledger, 0)
    flood(ledger, "waiter", Demand("q", ("m", "n")), 1)
    starts(ledger, 0)
    ledger.set_slots("q", 0)
    assert starts(ledger, 20) == ["stream"] * 20


def test_runs_whose_budgets_keep_each_other_out_both_finish():
    ledger, both = Ledger(p=4), ("x", "y")
    for big, small in (both, both[::-1]):
        demand = Demand("p", resources=tuple(sorted({big: 8, small: 1}.items())))
        flood(ledger, big, demand, 2, RunQueues(Limits(budgets={big: 8, small: 2})))
    assert sorted(starts(ledger, 4)) == ["x", "x", "y", "y"]


def test_a_queue_keeps_its_slots_between_runs():
    ledger = Ledger(p=2)
    ledger.admission.remove(flood(ledger, "gone", Demand("p"), 1))
    assert ledger.admission.queue("p").slots == 2


def calls_to_drain(size, runs, demand_of):
    admission = Admission(16)
    shares = [RunQueues(Limits(caps={"c": 3}, budgets={"gb": 8})) for _ in range(runs)]
    calls, started, flying = Counter(), 0, deque()
    sys.setprofile(lambda _frame, event, _arg: calls.__setitem__(event, calls[event] + 1))
    try:
        for at in range(size):
            admission.add(shares[at % runs], demand_of(at, size), at, at, 0)
        flying.extend(admission.admit())
        while flying:
            started += 1
            admission.release(flying.popleft())
            flying.extend(admission.admit())
        for share in shares:
            admission.remove(share)
    finally:
        sys.setprofile(None)
    assert started == size
    return calls.total()


SHAPES = {
    "one mutex": lambda at, size: Demand(mutexes=("m",)),
    "one cap": lambda at, size: Demand(category="c"),
    "many mutexes": lambda at, size: Demand(mutexes=(f"m{at % (size // 10)}",)),
    "a shared and an own mutex": lambda at, size: Demand(mutexes=("m", f"own{at}")),
    "a cap and an own mutex": lambda at, size: Demand(mutexes=(f"own{at}",), category="c"),
    "a budget": lambda at, size: Demand(resources=(("gb", 1 + at % 8),)),
    "a budget in many amounts": lambda at, size: Demand(
        resources=(("gb", 1 + at * 7919 % 7001 / 1000),)
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_work_per_task_does_not_grow_with_the_tasks(shape):
    small, large = (calls_to_drain(size, 1, SHAPES[shape]) / size for size in (200, 2000))
    assert large < 1.2 * small


def test_work_per_task_does_not_grow_with_the_runs_on_a_mutex():
    few, many = (calls_to_drain(2000, runs, SHAPES["one mutex"]) for runs in (50, 1000))
    assert many < 1.5 * few


def test_a_claimer_gets_one_runs_tasks_in_order_and_within_its_mutexes():
    admission, mine, other = Admission(slots=0), RunQueues(Limits()), RunQueues(Limits())
    admission.add(other, Demand("outside"), "not mine", 0, 0)
    for order, mutexes in enumerate([("m",), ("m",), (), ()]):
        admission.add(mine, Demand("outside", mutexes), order, order, 0)
    grants = list(admission.admit_from(mine, "outside"))
    assert [grant.items for grant in grants] == [[0], [2], [3]]
    admission.release(grants[0])
    assert list(admission.admit()) == []
    assert [grant.items for grant in admission.admit_from(mine, "outside")] == [[1]]


def test_tasks_that_each_need_two_of_three_mutexes_are_not_all_woken_by_each_release(monkeypatch):
    parked, park, random = [], Limit.park, Random(0)
    monkeypatch.setattr(Limit, "park", lambda *given: parked.append(park(*given)))
    ledger, runs = Ledger(default=4), [RunQueues(Limits()), RunQueues(Limits())]
    for at in range(400):
        ledger.offer(runs[at % 2], Demand(mutexes=(*sorted(random.sample("abc", 2)), f"own{at}")))
    while [*ledger.admit()] or ledger.flying:
        ledger.release()
    assert not ledger.waiting
    assert len(parked) < 400 * 15
    for run in runs:
        ledger.admission.remove(run)
    assert not ledger.admission.limits


@pytest.mark.parametrize(("slots", "share"), [(1, 1), (4, 0.5)])
def test_the_runs_of_backfills_count_as_one_and_give_way(slots, share):
    admission = Admission(slots)
    for name, runs in (("backfill", 30), ("live", 1)):
        for _ in range(runs):
            run = RunQueues(Limits(), backfill=name == "backfill")
            for order in range(100):
                admission.add(run, Demand("default"), name, order, 0)
    flying, started = deque(admission.admit()), Counter()
    for _ in range(40):
        admission.release(ended := flying.popleft())
        started.update(ended.items)
        flying += admission.admit()
    assert started["live"] == 40 * share
