"""A million tasks: rate, memory, `status`, and what a small run beside them feels."""

import multiprocessing
import time
from collections.abc import Iterator
from itertools import pairwise
from multiprocessing.synchronize import Event
from pathlib import Path
from statistics import quantiles

import psutil

from benchmarks import work
from benchmarks.shapes import build, verify
from benchmarks.stack import Row, command_seconds, graph_of, running, succeed, through
from benchmarks.timing import Case, seconds, time_case, time_cases
from dagdispatch import Client, Graph
from tests.support.fleet import Fleet
from tests.support.waiting import wait_until

MILLION = 1_000_000


def _peak_kib(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def _status(fleet: Fleet, size: str) -> Row:
    floor = command_seconds(fleet, "-c", "import redis, click", repeats=11)
    ours = command_seconds(fleet, "-m", "dagdispatch", "status", repeats=11)
    beside, ratio = f"`import redis, click` {floor * 1000:.0f} ms", ours / floor
    return Row(
        f"`status`, {size}",
        f"{ours * 1000:.0f} ms",
        beside,
        f"{ratio:.2f}x",
        "at most 1.5x",
        ratio <= 1.5,
    )


def sizes() -> Iterator[Row]:
    with running() as fleet:
        execute, redis, leader = through(fleet.client), fleet.redis.client(), fleet.leader().pid
        (small,) = time_cases(execute, [Case("layered", 5000)], fleet.folder, 2)
        yield _status(fleet, "5,000 tasks")
        resident = psutil.Process(leader).memory_info().rss
        for n, repeats in (50_000, 3), (MILLION, 1):
            stored = redis.info()["used_memory"]
            rate = n / time_case(execute, Case("layered", n), fleet.folder, repeats)
            ratio, beside = rate * small / 5000, f"at 5,000: {5000 / small:,.0f}/s"
            yield Row(
                f"layered {n:,}", f"{rate:,.0f}/s", beside, f"{ratio:.2f}", "0.7", ratio >= 0.7
            )
        used = {
            "the dispatcher, at its peak": _peak_kib(leader) * 1024 - resident,
            "Redis, with results and events": redis.info()["used_memory"] - stored,
        }
        for where, size in used.items():
            each = size / MILLION
            yield Row(
                f"memory a task in {where}", f"{each:.0f} B", "", "", "at most 1 KiB", each <= 1024
            )
        yield _status(fleet, "1,000,000 tasks")
        run = fleet.client.submit(graph_of(build("layered", MILLION), fleet.folder / "log", 60_000))
        wait_until(lambda: run.status().counts["running"], 120)
        yield _status(fleet, "1,000,000 tasks, with some running and the rest waiting")


def _million_comes_and_goes(url: str, folder: Path, built: Event) -> None:
    client, graph = Client(url), graph_of(build("layered", MILLION), folder / "million")
    built.set()
    run = client.submit(graph)
    wait_until(lambda: run.status().counts["success"] > MILLION // 3, 600)
    run.cancel()
    if run.wait(600).state != "cancelled":
        raise SystemExit("the large run was not cancelled")
    wait_until(lambda: client.session.runs.reader.was_deleted(run.id), 60)
    time.sleep(3)  # Redis and the dispatcher are still freeing it.


def neighbour() -> Iterator[Row]:
    with running(DAGDISPATCH_RETENTION="2") as fleet:
        redis, keys, stamps = (
            fleet.redis.client(),
            fleet.client.session.keys,
            fleet.folder / "stamps",
        )
        redis.config_set("slowlog-log-slower-than", 2000)
        redis.config_set("slowlog-max-len", 100_000)
        chain = Graph()
        for name, parents in build("chain", 20).items():
            chain = chain.add_node(name, call=work.stamp, args=[str(stamps)], depends_on=parents)
        succeed(fleet.client.submit(Graph().add_node("warm", call=work.items, args=[0])))
        spawn = multiprocessing.get_context("spawn")
        built = spawn.Event()
        large = spawn.Process(target=_million_comes_and_goes, args=(fleet.url, fleet.folder, built))
        large.start()
        built.wait(120)
        hops = []
        while large.is_alive():
            submitted = time.time()
            succeed(fleet.client.submit(chain))
            times = [submitted, *map(float, stamps.read_text().split())]
            hops += [after - before for before, after in pairwise(times)]
            stamps.unlink()
            large.join(0.1)
        if large.exitcode:
            raise SystemExit("the large run failed")
        slowest = max((entry["duration"] for entry in redis.slowlog_get(-1)), default=0) / 1000
        epochs, lost = (int(n or 0) for n in redis.hmget(keys.meta, "epochs", "lost_workers"))
    p99, work_ = (
        quantiles(hops, n=100)[-1] * 1000,
        "beside a million being loaded, run, cancelled, deleted",
    )
    beside = f"{len(hops):,} hops, the longest {max(hops) * 1000:.0f} ms"
    yield Row(
        f"{work_}: a small run's 99th-percentile hop",
        f"{p99:.0f} ms",
        beside,
        "",
        "under 250 ms",
        p99 < 250,
    )
    yield Row(
        f"{work_}: longest Redis command",
        f"{slowest:.0f} ms",
        "",
        "",
        "at most 50 ms",
        slowest <= 50,
    )
    losses = epochs - 1 + lost
    yield Row(f"{work_}: leases and leads lost", str(losses), "", "", "0", losses == 0)


def growth() -> Iterator[Row]:
    """Ten times the work, as a multiple of the time. Linear is 10; quadratic would be 100."""
    with running() as fleet:
        client, log = fleet.client, fleet.folder / "log"

        def tasks(n: int, keys: object, **top: object) -> float:
            shape = build("wide", n)
            taken = seconds(lambda: succeed(client.submit(graph_of(shape, log, 0, keys, **top))))
            verify(shape, log)
            return taken

        def runs(n: int) -> float:
            shapes = [{f"r{run}t{at}": [] for at in range(10)} for run in range(n // 50)]

            def go() -> None:
                # Held back until all are in, so that they are in the dispatcher at once.
                client.set_cap("held", 0)
                keys = lambda _: {"category": "held"}  # noqa: E731
                handles = [client.submit(graph_of(shape, log, 0, keys)) for shape in shapes]
                client.set_cap("held", None)
                for handle in handles:
                    succeed(handle)

            taken = seconds(go)
            verify({task: [] for shape in shapes for task in shape}, log)
            return taken

        for name, measure in {
            "50,000 tasks on one mutex": lambda n: tasks(n, lambda _: {"mutex": "m"}),
            "50,000 tasks under one cap": lambda n: tasks(
                n, lambda _: {"category": "c"}, caps={"c": 1}
            ),
            "50,000 tasks on 5,000 mutexes": lambda n: tasks(
                n, lambda at: {"mutex": f"m{at % (n // 10)}"}
            ),
            "5,000 tasks on two of three mutexes and their own": lambda n: tasks(
                n // 10, lambda at: {"mutex": [f"m{at % 3}", f"m{(at + 1) % 3}", f"own{at}"]}
            ),
            "1,000 runs of ten tasks at once": runs,
        }.items():
            measure(500)
            tenth, whole = measure(5000), measure(50_000)
            ratio = whole / tenth
            yield Row(
                name,
                f"{whole:.1f} s",
                f"a tenth of it {tenth:.2f} s",
                f"{ratio:.1f}x",
                "linear: under 15x",
                ratio < 15,
            )
