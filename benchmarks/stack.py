"""dagdispatch as a user runs it: Redis with its append-only file on, a dispatcher, a worker."""

import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import work
from benchmarks.shapes import Shape
from benchmarks.timing import Case, Execute, seconds
from dagdispatch import Client, Graph, RunHandle
from tests.support.fleet import Fleet


class Row(NamedTuple):
    """One line of the table."""

    work: str
    ours: str
    beside: str = ""
    figure: str = ""
    target: str = ""
    met: bool | None = None


def rates_row(work: str, case: Case, ours: float, peers: dict[str, float], target: float) -> Row:
    """From each one's seconds. The ratio is to the fastest peer."""
    ratio = min(peers.values()) / ours
    beside = ", ".join(f"{name} {case.n / taken:,.0f}/s" for name, taken in peers.items())
    figure = f"{ratio:.{1 if ratio > 2 else 2}f}x"
    return Row(work, f"{case.n / ours:,.0f}/s", beside, figure, f"{target}x", ratio >= target)


@contextmanager
def running(slots: int = 2, **env: str) -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        fleet = Fleet(Path(folder))
        fleet.env |= env
        try:
            if slots:
                fleet.start(slots).leader()
            yield fleet
        finally:
            with redirect_stdout(io.StringIO()):
                fleet.close()


def graph_of(
    shape: Shape,
    log: Path,
    sleep_ms: float = 0,
    keys: Callable[[int], Any] | None = None,
    **top: Any,
) -> Graph:
    """`keys` gives further keys for the task at each position."""
    graph, path = Graph(**top), str(log)
    for at, (name, parents) in enumerate(shape.items()):
        more = keys(at) if keys else {}
        arguments = [name, path, sleep_ms]
        graph = graph.add_node(name, call=work.task, args=arguments, depends_on=parents, **more)
    return graph


def succeed(run: RunHandle) -> RunHandle:
    if (state := run.wait(900).state) != "success":
        raise SystemExit(f"run {run.id} ended as {state}")
    return run


def through(client: Client) -> Execute:
    return lambda shape, log, sleep_ms: succeed(client.submit(graph_of(shape, log, sleep_ms)))


def command_seconds(fleet: Fleet, *words: object, repeats: int = 7, code: int = 0) -> float:
    """The median time of a whole Python command."""

    def once() -> None:
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, env=fleet.env, cwd=fleet.folder, capture_output=True)
        if done.returncode != code:
            raise SystemExit(f"{command} exited with {done.returncode}: {done.stderr!r}")

    return median(seconds(once) for _ in range(repeats))
