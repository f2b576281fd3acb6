"""Throughput, latency and efficiency, beside the peers in the same run."""

from collections.abc import Iterator
from statistics import median

from benchmarks import peers
from benchmarks.peers.on_make import make
from benchmarks.shapes import SHAPES, build
from benchmarks.stack import Row, running, succeed, through
from benchmarks.timing import REPEATS, Case, seconds, time_cases
from dagdispatch import Graph

CASES = [Case(shape, 1000 if shape == "chain" else 5000) for shape in SHAPES]
rates: dict[str, dict[str, float]] = {}
"""Tasks a second by shape and contender, for the chart."""


def shapes() -> Iterator[Row]:
    ray, dask = peers.ray(CASES, 2), peers.dask(CASES, 2)
    with running() as fleet:
        ours = time_cases(through(fleet.client), CASES, fleet.folder, 2)
    for case, *times in zip(CASES, ours, ray, dask, strict=True):
        mine, of_ray, of_dask = (case.n / taken for taken in times)
        rates[case.shape] = {"dagdispatch": mine, "Ray": of_ray, "Dask": of_dask}
        ratio, target = mine / max(of_ray, of_dask), 3 if case.shape == "chain" else 10
        yield Row(
            f"{case.shape}, {case.n:,} calls, two slots",
            f"{mine:,.0f}/s",
            f"Ray {of_ray:,.0f}/s, Dask {of_dask:,.0f}/s",
            f"{ratio:.1f}x",
            f"{target}x",
            ratio >= target,
        )


def efficiency() -> Iterator[Row]:
    case, slots = Case("layered", 2000, 10), 16
    ideal = case.n / slots * case.sleep_ms / 1000
    of_make, (of_dask,) = make(case, slots), peers.dask([case], slots)
    with running(slots) as fleet:
        (ours,) = time_cases(through(fleet.client), [case], fleet.folder, slots)
    beside = f"make {ideal / of_make:.2f}, Dask {ideal / of_dask:.2f}"
    work = "efficiency: 10 ms tasks, 16 slots, layered 2,000"
    yield Row(work, f"{ours:.3f} s", beside, f"{ideal / ours:.3f}", "0.90", ideal / ours >= 0.9)


def processes() -> Iterator[Row]:
    case = Case("layered", 5000)
    shape, of_make = build(case.shape, case.n), make(case, 2)
    with running() as fleet:

        def once() -> None:
            graph = Graph()
            for name, parents in shape.items():
                graph = graph.add_node(name, run=["true"], depends_on=parents)
            if succeed(fleet.client.submit(graph)).status().counts["success"] != case.n:
                raise SystemExit("not every command ran")

        ours = median(seconds(once) for _ in range(REPEATS))
    yield Row(
        "one process a task, layered 5,000",
        f"{case.n / ours:,.0f}/s",
        f"make -j2 {case.n / of_make:,.0f}/s",
        f"{of_make / ours:.2f}x",
        "0.6x",
        of_make / ours >= 0.6,
    )
