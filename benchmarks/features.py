"""The pipeline features, each from `submit` to the run's end, small and large."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import work
from benchmarks.commands import Times, side_by_side
from benchmarks.shapes import build, verify
from benchmarks.stack import Row, graph_of, running, succeed
from benchmarks.timing import seconds
from dagdispatch import Graph, RunHandle
from tests.support.fleet import Fleet

SIZES = 10, 1000, 10_000
NOTHING = "time:sleep"


def _many(n: int, graph: Graph | None = None, **keys: object) -> Graph:
    graph = Graph() if graph is None else graph
    for at in range(n):
        graph = graph.add_node(f"t{at}", **keys)
    return graph


def _claim_all(run: RunHandle, n: int) -> None:
    while n:
        for claimed in run.claim(100):
            run.mark(claimed.task, "success", token=claimed.token)
            n -= 1


def _features(fleet: Fleet, n: int) -> Times:
    client, listed = fleet.client, fleet.folder / "lines"
    listed.write_text("".join(f"line {at}\n" for at in range(n)))
    source = Graph().add_node("source", call=work.items, args=[n])
    flag = Graph().add_node("source", call=work.items, args=[1])
    after, call = {"depends_on": "source"}, {"call": NOTHING, "args": [0]}
    child = Graph().add_node("one", **call).add_node("two", depends_on="one", **call)
    cached = _many(n, env={"SIZE": n}, cache={"inputs": [], "outputs": []}, **call)

    def time(
        graph: Graph,
        tasks: int,
        meanwhile: Callable[[RunHandle, int], None] | None = None,
        hits: int = 0,
    ) -> float:
        def go() -> None:
            run = client.submit(graph)
            if meanwhile:
                meanwhile(run, n)
            counts = succeed(run).status().counts
            if (counts["success"], counts["cached"]) != (tasks, hits):
                raise SystemExit(f"expected {tasks} successes, {hits} of them cached: {counts}")

        return seconds(go)

    reads = {"call": NOTHING, "args": ["${{ results.source[0] }}"]}
    return {
        "plain calls": time(_many(n, **call), n),
        "calls that read a result": time(_many(n, flag, **after, **reads), n + 1),
        "`when`": time(_many(n, flag, when="${{ results.source }}", **after, **call), n + 1),
        "`matrix`": time(Graph().add_node("m", matrix={"i": list(range(n))}, **call), n),
        "`forEach`": time(source.add_node("f", for_each="source", **after, **call), n + 2),
        "`forEach` over lines": time(
            Graph().add_node("f", for_each={"lines": listed}, **call), n + 2
        ),
        "`forEach` of a command": time(
            source.add_node("f", for_each="source", run=["true"], **after), n + 2
        ),
        "`delay` of 1 ms": time(_many(n, delay=0.001, **call), n),
        "`poll` that is answered at once": time(_many(n, poll=60, timeout=600, **call), n),
        "`forEach` of a two-task `graph`": time(
            source.add_node("f", for_each="source", graph=child, **after), 3 * n + 2
        ),
        "`cache`, all misses": time(cached, n),
        "`cache`, all hits": time(cached, n, hits=n),
        "under a rate that does not bind": time(
            _many(n, Graph(rates={"r": "100000/s"}), category="r", **call), n
        ),
        "`external`, claimed and marked": time(_many(n, external=True), n, _claim_all),
    }


def features() -> Iterator[Row]:
    with running() as fleet:
        _features(fleet, 11)
        yield from side_by_side(partial(_features, fleet), SIZES)


def hidden() -> Iterator[Row]:
    """Long calls that nothing tells from the tiny ones around them, side by side in one batch."""
    shape, long = build("wide", 5000), {f"t{at}" for at in range(2500, 2504)}
    with running(8) as fleet:
        log, graph = fleet.folder / "log", Graph()
        succeed(fleet.client.submit(graph_of(build("wide", 800), fleet.folder / "warm", 1)))
        for name in shape:
            graph = graph.add_node(
                name, call=work.task, args=[name, str(log), 3000 * (name in long)]
            )
        taken = seconds(lambda: succeed(fleet.client.submit(graph)))
        verify(shape, log)
    name = "four adjacent 3 s calls hidden among 5,000 tiny ones, eight slots"
    yield Row(name, f"{taken:.2f} s", "12 s if their batch ran whole")
