"""Which worker a task with requests goes to, and when."""

import random
from itertools import count

import pytest

from dagdispatch import InvalidGraphError, UsageError, machine
from dagdispatch.manifest.prepare import prepare
from dagdispatch.model.offers import Room, size_of
from dagdispatch.planning.plan import make_plan
from dagdispatch.worker.holdings import Holdings
from tests.support.placing import Pool, gpus, share_of_devices_busy


def has_room(pool, demand):
    return all(not pool.held[mutex] for mutex in demand.mutexes) and any(
        pool.held[worker, "slots"] < room.slots
        and all(
            pool.held[worker, n] + a <= size_of(room.offer.get(n, 0)) for n, a in demand.requests
        )
        for worker, room in pool.rooms.items()
    )


@pytest.mark.parametrize("seed", range(30))
def test_nothing_is_overbooked_and_only_a_reservation_keeps_what_fits_waiting(seed):
    chance, names = random.Random(seed), count()

    def room():
        return gpus(chance.choice([1, 2, 4]), chance.randint(1, 5), cpu=chance.choice([2, 8]))

    pool = Pool({f"w{n}": room() for n in range(chance.randint(1, 4))})
    for _ in range(400):
        for _ in range(chance.choice([0, 1, 1, 3]) * (len(pool.waiting()) < 15)):
            requests = {"cpu": chance.choice([0.5, 1, 2, 8]), "gpu": chance.choice([1, 1, 2, 4])}
            requests.pop(chance.choice(["gpu", "cpu", "", ""]), None)
            mutexes = tuple(name for name in "mn" if chance.random() < 0.1)
            pool.add(next(names), chance.random(), chance.randrange(3), mutexes, **requests)
        if chance.random() < 0.05:
            stays = {name: each for name, each in pool.rooms.items() if chance.random() < 0.7}
            pool.set_rooms(stays | {f"new{next(names)}": room()})
        pool.admit()
        if pool.running:
            pool.step()
        has_slots = pool.admission.queue("default").has_room  # Tasks outlast their workers here.
        if has_slots and not any(reserver for *_, reserver in pool.admission.in_force()):
            assert not any(has_room(pool, demand) for demand, *_ in pool.waiting())
    pool.set_rooms(pool.rooms | {"large": gpus(4, cpu=8)})
    pool.admit()
    while pool.running:
        pool.step()
    assert pool.waiting() == []


def test_it_packs_tightly_and_keeps_workers_with_devices_for_those_that_need_them():
    plain = Room(["default"], 8, {"cpu": 8})
    pool = Pool({"a": gpus(4, cpu=4), "b": gpus(4, cpu=4), "c": plain})
    for name in range(3):
        pool.add(name, 1, gpu=1)
    pool.add("whole", 1, gpu=4, cpu=4)
    pool.add("no device", 1, cpu=1)
    pool.admit()
    on = {name: placement.worker for name, (_, placement) in pool.started.items()}
    assert (on[0] == on[1] == on[2] != on["whole"], on["no device"]) == (True, "c")


@pytest.mark.parametrize("workers", [1, 4, 50])
@pytest.mark.parametrize("run", ["stream", "another"])
def test_a_task_that_needs_a_whole_worker_starts_under_a_stream_of_small_ones(workers, run):
    chance, names = random.Random(workers), count()
    pool = Pool({f"w{n}": gpus(4, 8) for n in range(workers)})

    def more():
        pool.add(next(names), chance.uniform(0.5, 1), "stream", gpu=1)

    for _ in range(8 * workers):
        more()
    pool.admit()
    pool.add("whole", 1, run, gpu=4)
    while "whole" not in pool.started and pool.now < 20:
        more()
        pool.step()
    assert pool.started["whole"][0] < 6


@pytest.mark.parametrize(("workers", "runs"), [(1, 1), (2, 1), (4, 1), (4, 5), (20, 1), (20, 5)])
def test_a_saturated_mix_of_sizes_keeps_nine_devices_in_ten_busy(workers, runs):
    assert share_of_devices_busy(random.Random(1), workers, 200 * workers, runs) >= 0.9


def test_a_request_that_no_worker_can_meet_holds_nothing():
    pool = Pool({"w": gpus(2)})
    pool.add("huge", 1, mutexes=("m",), gpu=4)
    for name in range(50):
        pool.add(name, 1, mutexes=("m",), gpu=1)
    pool.admit()
    while pool.running:
        pool.step()
    assert (len(pool.started), pool.now) == (50, 50)


@pytest.mark.parametrize(
    ("requests", "problem"),
    [
        ("[gpu]", "a mapping"),
        ("{memory: 8}", "only 8 bytes"),
        ("{memory: lots}", "no amount of memory"),
        ("{cpu: -1}", "no amount of cpu"),
        ("{cpu: 4Gi}", "no amount of cpu"),
        ("{cpu: }", "no amount of cpu"),
        ("{disk: .inf}", "no amount of disk"),
        ("{tape: 0.0000000001}", "less than the least"),
        ("{gpu: 0.5}", "whole number"),
        ("{gpu: true}", "no amount of gpu"),
        ("{gpus: 1}", "is called gpu"),
        ("{gpu: 1, GPU: 2}", "twice"),
        ("{a b: 1}", "no name for a resource"),
        ("{gpu: '${{ matrix.n }}'}, matrix: {n: [many]}", "no amount of gpu"),
        ("{gpu: '${{ item }}'}, forEach: [1]", "not known before the run"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused_with_its_place(read, requests, problem):
    with pytest.raises(InvalidGraphError, match=rf"graph\.yaml:2: .*{problem}"):
        read(f"tasks:\n  a: {{run: 'true', requests: {requests}}}")


def test_amounts_take_units_parameters_and_matrix_values(read):
    requests = "{cpu: 500m, memory: '${{ params.size }}Gi', gpu: '${{ matrix.n }}'}"
    graph = read(
        f"params: {{size: 1}}\ntasks: {{a: {{run: x, matrix: {{n: [2]}}, requests: {requests}}}}}"
    )
    assert prepare(graph, {"size": "8"})["a[n=2]"].requests == {
        "cpu": 0.5,
        "memory": 8 << 30,
        "gpu": 2,
    }
    with pytest.raises(InvalidGraphError, match=r'task "a\[n=2\]": "-1Gi" is no amount'):
        prepare(graph, {"size": "-1"})


@pytest.mark.parametrize(
    "offer",
    [{"gpu": "0,0"}, {"gpu": "0,,1"}, {"gpu": ""}, {"memory": "1,2"}, {"cpu": "all"}, {"": 1}],
)
def test_an_offer_that_makes_no_sense_is_refused(offer):
    with pytest.raises(UsageError, match=r"The offer .* is wrong"):
        machine.offer_with(offer)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/a/b",
            {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "memory.max": "99999999"},
        ),
        (
            "4:memory:/a\n3:cpu,cpuacct:/a",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "99999999",
            },
        ),
    ],
)
def test_what_is_found_lies_within_the_cgroup_and_the_visible_devices(
    tmp_path, monkeypatch, groups, files
):
    from tests.support.islands import write

    monkeypatch.setattr(machine, "_GROUPS", write(tmp_path, files | {"own": groups}))
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, GPU-ab,-1,3")
    assert machine.offer_with({}) == {"cpu": 0.5, "memory": 99999999, "gpu": ["2", "GPU-ab"]}
    assert [machine.offer_with({"gpu": g}).get("gpu") for g in ("1", "3,", "0")] == [
        ["2"],
        ["3"],
        None,
    ]


def test_a_plan_uses_an_offer(read):
    graph = prepare(read("tasks: {a: {run: x, forEach: [1, 2, 3, 4], requests: {gpu: 2}}}"))
    assert make_plan(graph).makespan_seconds == 1
    plan = make_plan(graph, None, {"gpu": ["0", "1", "2", "3"]})
    assert (plan.makespan_seconds, plan.bottlenecks[0].name, len(plan.waves)) == (
        2,
        "offered gpu",
        2,
    )
    assert make_plan(graph, 2, {"cpu": 1}).deadlock["a[0]"] == "2 of gpu, and the offer is 0"


def test_a_worker_lets_a_task_have_its_whole_offer_and_a_device_once(tmp_path):
    offer, devices = {"disk": 10**12 + 3, "gpu": ["x/" * 200]}, {"gpu": ["x/" * 200]}

    def waiting():
        raise TimeoutError

    with Holdings(offer, tmp_path).held({"disk": 10**12 + 3, "gpu": 1}, devices, waiting):
        other = Holdings(offer, tmp_path)
        with pytest.raises(TimeoutError), other.held({"gpu": 1}, devices, waiting):
            pass
    with other.held({"gpu": 1}, devices, waiting):
        pass
