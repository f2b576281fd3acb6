"""Placing tasks with requests: what it costs on many workers, and how busy it keeps devices."""

import random
import time
from collections.abc import Iterator

from benchmarks.stack import Row, running, succeed
from dagdispatch import Graph
from tests.support.placing import Pool, gpus

TASKS = 60_000
SIZES = [1, 1, 2, 2, 4, 8]


def _seconds_a_task(workers: int) -> float:
    """Admission alone, once the workers are full. No two have the same memory."""
    chance = random.Random(1)
    rooms = {f"w{n}": gpus(8, cpu=64, memory=400 + chance.random() * 100) for n in range(workers)}
    pool = Pool(rooms, checks=False)
    for n in range(TASKS):
        size = chance.choice(SIZES)
        requests = {"gpu": size, "cpu": 4 * size, "memory": chance.choice([16, 48]) * size}
        pool.add(n, chance.uniform(1, 10), n % 4, **requests)
    pool.admit()
    began, first = time.process_time(), len(pool.started)
    while len(pool.started) < 0.9 * TASKS:
        pool.step()
    return (time.process_time() - began) / (len(pool.started) - first)


def _share_busy() -> float:
    """Of real workers' devices, by the tasks' own clocks, until nine tasks in ten have started."""
    chance, graph = random.Random(1), Graph()
    for n in range(240):
        stamp = "echo $EPOCHREALTIME"
        run = f"{stamp}; sleep {chance.uniform(0.5, 1.5):.2f}; {stamp}"
        graph = graph.add_node(f"t{n:03}", run=run, requests={"gpu": chance.choice(SIZES)})
    with running(0) as fleet:
        fleet.dispatcher()
        for _ in range(4):
            fleet.worker(8, "--offer", "gpu=0,1,2,3,4,5,6,7")
        done = succeed(fleet.client.submit(graph))
        spans = [(*map(float, done.logs(id).split()), graph[id].requests["gpu"]) for id in graph]
    starts = sorted(start for start, _, _ in spans)
    until = starts[int(0.9 * len(starts))]
    busy = sum(max(0, min(end, until) - start) * size for start, end, size in spans)
    return float(busy / (32 * (until - starts[0])))


def placement() -> Iterator[Row]:
    few, many = _seconds_a_task(10), _seconds_a_task(1000)
    name, ratio = "placing a task among 1,000 workers", many / few
    own, beside = f"{many * 1e6:.0f} µs", f"among 10: {few * 1e6:.0f} µs"
    yield Row(name, own, beside, f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5)
    name, share = "devices busy: tasks of 1 to 8 GPUs on four workers of 8", _share_busy()
    yield Row(name, f"{share:.1%}", "", "", "90%", share >= 0.9)
