"""Speed with the features that people use, beside a peer that takes turns with it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import peers, work
from benchmarks.peers.on_ninja import ninja
from benchmarks.shapes import Shape, build
from benchmarks.stack import Row, rates_row, running, succeed
from benchmarks.timing import Case, Timer, in_turn, seconds, timer
from dagdispatch import Graph
from tests.support.fleet import Fleet
from tests.support.released import RELEASED

LAYERED = Case("layered", 5000)
Keys = Callable[[int, list[str], list[Any]], dict[str, Any]]
"""A task's further keys, from its position, its dependencies and its usual arguments."""


def _reading(_: int, parents: list[str], arguments: list[Any]) -> dict[str, Any]:
    references = [f"${{{{ results.{parent} }}}}" for parent in parents]
    return {"call": work.sum_of, "args": arguments + references}


USES: dict[str, tuple[Keys, dict[str, Any], float]] = {
    "under a cap of 2": (lambda *_: {"category": "c"}, {"caps": {"c": 2}}, 10),
    "under a budget for 2": (lambda *_: {"resources": {"b": 2}}, {"budgets": {"b": 4}}, 10),
    "under `maxParallel: 2`": (lambda *_: {}, {"max_parallel": 2}, 10),
    "that each read three results": (_reading, {}, 8),
    "spread over ten mutexes": (lambda at, *_: {"mutex": f"m{at % 10}"}, {}, 4),
}


def ours(fleet: Fleet, keys: Keys = lambda *_: {}, **top: Any) -> Timer:
    def execute(shape: Shape, log: Path, sleep_ms: float) -> None:
        graph, path = Graph(**top), str(log)
        for at, (name, parents) in enumerate(shape.items()):
            usual = {"call": work.task, "args": [name, path, sleep_ms], "depends_on": parents}
            graph = graph.add_node(name, **usual | keys(at, parents, usual["args"]))
        succeed(fleet.client.submit(graph))

    return timer(execute, fleet.folder, 2)


def uses() -> Iterator[Row]:
    with peers.ray(2) as ray, running() as fleet:
        timers = [ours(fleet, keys, **top) for keys, top, _ in USES.values()]
        awaiting = ours(fleet, lambda *_: {"call": work.awaited})
        of_ray, plain, of_async, *times = in_turn(LAYERED, ray, ours(fleet), awaiting, *timers)
    for (name, (_, _, target)), taken in zip(USES.items(), times, strict=True):
        yield rates_row(f"layered, 5,000 calls {name}", LAYERED, taken, {"Ray": of_ray}, target)
    yield rates_row("layered, 5,000 `async` calls", LAYERED, of_async, {"plain calls": plain}, 0.8)


def scripts() -> Iterator[Row]:
    with running() as fleet:
        shutil.copy(shutil.which("true"), fleet.folder / "tool")

        def once(case: Case) -> float:
            def submit() -> None:
                graph = Graph()
                for name, parents in shape.items():
                    graph = graph.add_node(name, run=f"./tool {name}", depends_on=parents)
                if succeed(fleet.client.submit(graph)).status().counts["success"] != case.n:
                    raise SystemExit("not every command ran")

            shape = build(case.shape, case.n)
            return seconds(submit)

        taken, of_ninja = in_turn(LAYERED, once, partial(ninja, slots=2, folder=fleet.folder))
    yield rates_row("layered, 5,000 of `run: ./tool arg`", LAYERED, taken, {"ninja": of_ninja}, 0.8)


def large_fleet() -> Iterator[Row]:
    case, fleet = Case("wide", 10_000, 50), partial(peers.capped_fleet, 500)
    with fleet(released=False) as now, fleet(released=True) as released:
        taken, before = in_turn(case, now, released, rounds=3)
    name = "10,000 capped calls of 50 ms, on ten workers of 50 slots"
    yield rates_row(name, case, taken, {RELEASED: before}, 2)


def write_file(path: Path, tasks: int) -> Path:
    with path.open("w") as file:
        file.write("tasks:\n")
        for name, parents in build("layered", tasks).items():
            file.write(f"  - id: {name}\n    run: ./tool {name}\n")
            file.write(f"    dependsOn: [{', '.join(parents)}]\n" if parents else "")
    return path


def _submit(path: Path, released: bool) -> tuple[float, int]:
    """Its seconds, and its peak of memory in bytes."""
    with running(0) as fleet, peers.source_of(released) as env:
        command = [sys.executable, "-m", "dagdispatch", "submit", path, "--detach"]
        quiet, ended = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, []
        with subprocess.Popen(command, env=fleet.env | env, **quiet) as process:
            taken = seconds(lambda: ended.extend(os.wait4(process.pid, 0)))
        if ended[1]:
            raise SystemExit("the large file was not submitted")
        return taken, ended[2].ru_maxrss * 1024


def large_file() -> Iterator[Row]:
    with running(0) as fleet:
        path = write_file(fleet.folder / "large.yaml", 1_000_000)
        rounds = [(*_submit(path, False), *_submit(path, True)) for _ in range(3)]
    taken, peak, before, peak_before = map(median, zip(*rounds, strict=True))
    for what, mine, theirs, form in (
        ("until it is stored", taken, before, "{:.1f} s"),
        ("its peak of memory", peak / 1e9, peak_before / 1e9, "{:.2f} GB"),
    ):
        name, ratio = f"`submit` of a million-task file: {what}", mine / theirs
        beside = f"{RELEASED} {form.format(theirs)}"
        yield Row(name, form.format(mine), beside, f"{ratio:.2f}", "at most 0.5", ratio <= 0.5)
