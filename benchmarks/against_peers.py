"""Throughput, latency and efficiency, beside the peers in the same run."""

from collections.abc import Iterator
from functools import partial

from benchmarks import peers
from benchmarks.peers.on_make import make
from benchmarks.shapes import SHAPES, build
from benchmarks.stack import Row, rates_row, running, succeed, through
from benchmarks.timing import REPEATS, Case, in_turn, seconds, timer
from dagdispatch import Graph

CASES = [Case(shape, 1000 if shape == "chain" else 5000) for shape in SHAPES]
TARGETS = {"wide": 12, "chain": 4}
rates: dict[str, dict[str, float]] = {}
"""Tasks a second by shape and contender, for the chart."""


def shapes() -> Iterator[Row]:
    with peers.ray(2) as ray, peers.dask(2) as dask, running() as fleet:
        ours = timer(through(fleet.client), fleet.folder, 2)
        for case in CASES:
            mine, of_ray, of_dask = in_turn(case, ours, ray, dask, rounds=REPEATS)
            others = {"Ray": of_ray, "Dask": of_dask}
            rates[case.shape] = {n: case.n / t for n, t in {"dagdispatch": mine, **others}.items()}
            work = f"{case.shape}, {case.n:,} calls, two slots"
            yield rates_row(work, case, mine, others, TARGETS.get(case.shape, 10))


def efficiency() -> Iterator[Row]:
    case, slots = Case("layered", 2000, 10), 16
    ideal = case.n / slots * case.sleep_ms / 1000
    with peers.dask(slots) as dask:  # By itself: so many idle workers would take a core.
        (of_dask,) = in_turn(case, dask, rounds=1)
    with running(slots) as fleet:
        timers = timer(through(fleet.client), fleet.folder, slots), partial(make, slots=slots)
        ours, of_make = in_turn(case, *timers, rounds=REPEATS)
    beside = f"make {ideal / of_make:.2f}, Dask {ideal / of_dask:.2f}"
    work = "efficiency: 10 ms tasks, 16 slots, layered 2,000"
    yield Row(work, f"{ours:.3f} s", beside, f"{ideal / ours:.3f}", "0.90", ideal / ours >= 0.9)


def processes() -> Iterator[Row]:
    case = Case("layered", 5000)
    shape = build(case.shape, case.n)
    with running() as fleet:

        def once() -> None:
            graph = Graph()
            for name, parents in shape.items():
                graph = graph.add_node(name, run=["true"], depends_on=parents)
            if succeed(fleet.client.submit(graph)).status().counts["success"] != case.n:
                raise SystemExit("not every command ran")

        ours, of_make = in_turn(case, lambda _: seconds(once), partial(make, slots=2))
    yield rates_row("one process a task, layered 5,000", case, ours, {"make -j2": of_make}, 0.6)
