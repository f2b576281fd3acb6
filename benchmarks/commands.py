"""Each command and library call, on a small and a large graph of a kind that no target names."""

import graphlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from urllib.request import urlopen

import yaml

from benchmarks.shapes import Shape
from benchmarks.stack import Row, command_seconds, running, succeed
from benchmarks.timing import seconds
from dagdispatch import Graph, Traversal, get_ready
from tests.support.fleet import ROOT, Fleet
from tests.support.redis_server import free_port
from tests.support.waiting import wait_until

SIZES = SMALL, _, LARGE = 100, 10_000, 100_000
Times = dict[str, float]


def tangle(n: int) -> Shape:
    """Each task after up to four of the thousand before it."""
    rng = random.Random(1)
    earlier = (range(max(0, i - 1000), i) for i in range(n))
    return {
        f"step-{i}": [f"step-{j}" for j in rng.sample(among, min(len(among), rng.randint(0, 4)))]
        for i, among in enumerate(earlier)
    }


def side_by_side(measure: Callable[[int], Times], sizes: Sequence[int]) -> Iterator[Row]:
    """Each thing's time at each number of tasks."""
    columns, heads = [*map(measure, sizes)], "; ".join(f"{size:,}" for size in sizes)
    for name in columns[0]:
        times = (1000 * column[name] for column in columns)
        cells = (f"{each:,.{1 if each < 100 else 0}f} ms" for each in times)
        yield Row(f"{name} ({heads} tasks)", "; ".join(cells))


def _write(fleet: Fleet, n: int) -> str:
    """A task half-way fails, and blocks what follows it. Returns that task."""
    shape, lines = tangle(n), ["tasks:"]
    failing = next(parents[0] for parents in list(shape.values())[n // 2 :] if parents)
    for name, parents in shape.items():
        action = "run: echo oops; exit 1" if name == failing else "call: 'os:getpid'"
        lines.append(f"  - {{id: {name}, dependsOn: {json.dumps(parents)}, {action}}}")
    (fleet.folder / "graph.yaml").write_text("\n".join(lines))
    return failing


def _commands(fleet: Fleet, n: int) -> Times:
    failing = _write(fleet, n)
    repeats, times = 5 if n == SMALL else 1, Times()

    def time(*words: str, code: int = 0, name: str = "", once: bool = False) -> None:
        taken = command_seconds(
            fleet, "-m", "dagdispatch", *words, repeats=1 if once else repeats, code=code
        )
        times[f"`{name or words[0]}`"] = taken

    for command in "validate", "plan", "graph":
        time(command, "graph.yaml")
    time("plan", "graph.yaml", "--workers", "16", name="plan --workers 16")
    time("submit", "graph.yaml", code=1, name="submit, to the end")
    run = fleet.client.run()
    last_blocked = [task for task, view in run.tasks().items() if view.state == "blocked"][-1]
    time("status")
    time("status", "--tasks", name="status --tasks")
    time("status", "--tasks", "--json", name="status --tasks --json")
    time("why", last_blocked)
    time("logs", failing)
    for command in "events", "report", "doctor":
        time(command)
    time("retry", "--run", run.id, code=1, name="retry, to the end")

    port = free_port()
    page = fleet.spawn("dagdispatch", "dashboard", "--port", port)
    wait_until(lambda: str(port) in page.log.read_text())
    for name in "first", "next":
        address = f"http://127.0.0.1:{port}/runs/{run.id}"
        times[f"the run's page, {name} view"] = seconds(lambda: urlopen(address).read())  # noqa: B023
    page.terminate()

    waiting = Graph()
    for name, parents in tangle(n).items():
        waiting = waiting.add_node(name, run="true", queue="unserved", depends_on=parents)
    run = fleet.client.submit(waiting)
    run.resume()  # Its answer shows that the run is loaded.
    times["`cancel` from Python, to the end"] = seconds(lambda: (run.cancel(), run.wait()))
    if run.status().counts["cancelled"] != n:
        raise SystemExit("not every task was cancelled")
    return times


def commands() -> Iterator[Row]:
    with running() as fleet:
        times = {n: _commands(fleet, n) for n in SIZES}
        text = (fleet.folder / "graph.yaml").read_bytes()
    ours, theirs = times[LARGE]["`validate`"], seconds(lambda: yaml.load(text, yaml.CSafeLoader))
    beside, ratio = f"CSafeLoader {theirs:.1f} s", ours / theirs
    yield Row(
        "`validate`, 100,000 tasks",
        f"{ours:.1f} s",
        beside,
        f"{ratio:.2f}x",
        "at most 1/3",
        ratio <= 1 / 3,
    )
    yield from side_by_side(times.__getitem__, SIZES)


def _library(n: int) -> Times:
    shape, last = tangle(n), f"step-{n - 1}"

    def walk(sorter: Traversal | graphlib.TopologicalSorter[str]) -> None:
        sorter.prepare()
        left = n
        while sorter.is_active():
            ready = sorter.get_ready()
            sorter.done(*ready)
            left -= len(ready)
        if left:
            raise SystemExit(f"{left} tasks were never ready")

    graph = Graph.from_mapping(shape)
    half = dict.fromkeys(list(shape)[: n // 2], "success")
    return {
        "`Graph.from_mapping` and `topo_sort`": seconds(
            lambda: Graph.from_mapping(shape).topo_sort()
        ),
        "`ancestors`, on a new graph": seconds(lambda: graph.ancestors(last)),
        "`get_ready`, half done": seconds(lambda: get_ready(graph, half, limit=16)),
        "`Traversal`, from a mapping to the end": seconds(
            lambda: walk(Traversal(Graph.from_mapping(shape)))
        ),
        "`graphlib`, the same": seconds(lambda: walk(graphlib.TopologicalSorter(shape))),
    }


def library() -> Iterator[Row]:
    _library(SMALL)
    return side_by_side(_library, SIZES)


def local_start() -> Iterator[Row]:
    """Each submit has a new home, so nothing is running and nothing is stored."""
    with running(0) as fleet:
        del fleet.env["DAGDISPATCH_REDIS_URL"]
        floor, times = command_seconds(fleet, "-c", "import rq"), []
        for home in range(7):
            fleet.env["DAGDISPATCH_HOME"] = str(fleet.folder / str(home))
            submit = "-m", "dagdispatch", "submit", ROOT / "examples/hello.yaml"
            times.append(command_seconds(fleet, *submit, repeats=1))
    ours = sorted(times)[3]
    beside, ratio = f"`import rq` {floor * 1000:.0f} ms", ours / floor
    work = "local `submit` of four tasks, from nothing running"
    yield Row(work, f"{ours * 1000:.0f} ms", beside, f"{ratio:.1f}x", "at most 5x", ratio <= 5)


def forecast() -> Iterator[Row]:
    """A real run of sleeping tasks with mutexes, against its plan."""
    rng, tasks = random.Random(2), []
    for name, parents in tangle(120).items():
        sleep, mutex = rng.randint(10, 60) / 100, rng.sample("abcdef", rng.randint(0, 1))
        keys = {"call": "time:sleep", "args": [sleep], "estimate": sleep, "mutex": mutex}
        tasks.append({"id": name, "dependsOn": parents, **keys})
    with running(4) as fleet:
        (fleet.folder / "graph.json").write_text(json.dumps({"tasks": tasks}))
        plan = fleet.cli("plan", "graph.json", "--workers", 4, "--json", check=True)
        planned = json.loads(plan.stdout)["makespan_seconds"]
        run = fleet.cli("submit", "graph.json", "--detach", check=True).stdout.strip()
        status = succeed(fleet.client.run(run)).status()
    real = status.ended - status.created
    off = real / planned - 1
    work = "120 sleeping tasks with mutexes, four slots, against their plan"
    yield Row(
        work,
        f"{real:.2f} s",
        f"planned {planned:.2f} s",
        f"{off:+.1%}",
        "within 5%",
        abs(off) <= 0.05,
    )
