"""How quickly the dashboard answers about a log of 100 MB, and a run of 100,000 tasks."""

from collections.abc import Iterator
from functools import partial

from benchmarks.stack import Row, running, succeed
from benchmarks.timing import seconds
from dagdispatch import Graph
from tests.support.web import fetch, start_dashboard

LINES = 1_000_000
TASKS = 100_000


def _asked(port: int, work: str, path: str, expected: str) -> Row:
    def ask() -> None:
        assert expected in fetch(port, path).text, work

    return Row(f"the dashboard: {work}", f"{seconds(ask):.2f} s")


def dashboard() -> Iterator[Row]:
    with running(0) as fleet:
        fleet.dispatcher("--storage", fleet.folder / "storage")
        fleet.worker()
        asked = partial(_asked, start_dashboard(fleet))
        run = fleet.client.submit(Graph().add_node("a", run=f"seq -f %099.0f {LINES}"))
        succeed(run)
        lines = f"/runs/{run.id}/lines?task=a"
        yield asked("the end of a 100 MB log, at first", lines, f'data-number="{LINES}"')
        yield asked("the same again", lines, f'data-number="{LINES}"')
        yield asked("a link into its middle", f"{lines}&at=50000000", 'data-number="500001"')
        yield asked("a search to its end", f"{lines}&q=0999999", 'data-number="999999"')

        graph = Graph.from_mapping({f"part-{n}": ["bad"] for n in range(TASKS)})
        run = fleet.client.submit(graph.add_node("bad", run="false"))
        run.wait(120)
        page = f"/runs/{run.id}"
        yield asked("a run of 100,000 blocked tasks, at first", page, "99,995 more")
        yield asked("its graph", page, "2 groups")
        yield asked("a neighbourhood", f"{page}?task=bad", "The neighbourhood")
        yield asked("a filtered list", f"{page}?view=tasks&q=part-99", "1,111 tasks")
        yield asked("its timeline", f"{page}?view=timeline", "critical path")
