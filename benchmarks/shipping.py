"""Shipping code, and passing values and files, with storage in a folder."""

import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks import peers, work
from benchmarks.shapes import build, verify
from benchmarks.stack import Row, graph_of, running, succeed
from benchmarks.timing import Case, seconds
from benchmarks.work import edit_project, make_project
from dagdispatch import Graph
from tests.support.fleet import Fleet

REPEATS = 5
VALUE = 100 << 20


@contextmanager
def _fleet() -> Iterator[Fleet]:
    with (
        tempfile.TemporaryDirectory(prefix="bench") as storage,
        running(DAGDISPATCH_STORAGE=storage, TMPDIR=storage) as fleet,
    ):
        yield fleet


def code() -> Iterator[Row]:
    with _fleet() as fleet, chdir(make_project(fleet.folder / "project")):
        graph, times = Graph(ship=True).add_node("a", call="edited:value"), []
        for number in range(1 + REPEATS):
            edit_project(Path(), number)
            began = time.perf_counter()
            if succeed(fleet.client.submit(graph)).result("a") != number:
                raise SystemExit("the run did not have the edit")
            times.append(time.perf_counter() - began)
        shape, rates = build("layered", 5000), {False: [], True: []}
        for at, ship in enumerate([False, True] * (1 + REPEATS)):
            tiny = graph_of(shape, log := fleet.folder / f"log{at}", ship=ship)
            rates[ship].append(5000 / seconds(lambda: succeed(fleet.client.submit(tiny))))  # noqa: B023
            verify(shape, log)
    with peers.ray(2) as ray:
        of_ray = [ray(Case("working_dir", number)) for number in range(1 + REPEATS)]
    ours, theirs = median(times[1:]), median(of_ray[1:])
    name = "ship 2,000 files of 10 kB, one changed, until the first result"
    cold = f"{ours:.2f} s; the first time {times[0]:.2f} s"
    yield Row(
        name, cold, f"Ray {theirs:.2f} s", f"{ours / theirs:.2f}", "≤ 0.25", ours <= theirs / 4
    )
    plain, shipped = (median(rates[ship][1:]) for ship in (False, True))
    name, ratio = "5,000 tiny calls, layered, shipped with those files", shipped / plain
    yield Row(
        name,
        f"{shipped:,.0f}/s",
        f"not shipped {plain:,.0f}/s",
        f"{ratio:.2f}",
        "≥ 0.7",
        ratio >= 0.7,
    )


def _by_hand(folder: Path) -> float:
    """Hash the value, write and sync it, and read it."""
    value, path = os.urandom(VALUE), folder / f"value{time.monotonic_ns()}"
    began = time.perf_counter()
    hashlib.sha256(value).digest()
    with path.open("wb") as file:
        file.write(value)
        file.flush()
        os.fsync(file.fileno())
    path.read_bytes()
    return time.perf_counter() - began


def value() -> Iterator[Row]:
    graph = Graph().add_node("a", call=work.noise, args=[VALUE])
    graph = graph.add_node("b", call=work.age, args=["${{ results.a }}", VALUE], depends_on="a")
    with _fleet() as fleet:
        pairs = [
            (succeed(fleet.client.submit(graph)).result("b"), _by_hand(fleet.folder))
            for _ in range(1 + REPEATS)
        ]
    ours, floor = (median(times[1:]) for times in zip(*pairs, strict=True))
    name, beside = "100 MiB, from a call's return to the next call", "hash, write, sync and read"
    yield Row(
        name,
        f"{ours:.2f} s",
        f"{beside} {floor:.2f} s",
        f"{ours / floor:.2f}",
        "≤ 1.5",
        ours <= 1.5 * floor,
    )


def large_file() -> Iterator[Row]:
    make = "head -c 2G /dev/urandom | tee big | cksum > sum"
    graph = Graph(ship=True).add_node("a", run=make, queue="first")
    graph = graph.add_node("b", run="cksum < big | cmp - sum", depends_on="a")
    with _fleet() as fleet, tempfile.TemporaryDirectory() as empty:
        fleet.worker(1, "-q", "first")
        peak, done = [0], threading.Event()

        def watch() -> None:
            while not done.wait(0.1):
                for process in psutil.Process().children(recursive=True):
                    with suppress(OSError, IndexError):
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        peak.append(1024 * int(status.split("VmHWM:")[1].split()[0]))

        threading.Thread(target=watch, daemon=True).start()
        with chdir(empty):
            taken = seconds(lambda: succeed(fleet.client.submit(graph)))
        done.set()
    name = "a 2 GiB file, from one worker to another: the largest process"
    yield Row(
        name, f"{max(peak) / 1e6:.0f} MB, in {taken:.0f} s", "", "", "≤ 300 MB", max(peak) <= 300e6
    )


def shipping() -> Iterator[Row]:
    for part in (code, value, large_file):
        yield from part()
