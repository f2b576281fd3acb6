"""One command for each line of a file, with all that it prints, beside `xargs -P`."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.stack import Row
from benchmarks.timing import REPEATS, seconds
from tests.support.laptop import Laptop

LINES, SLOTS = 20_000, 2
GRAPH = 'tasks: {each: {forEach: {lines: lines.txt}, run: [echo, "${{ item }}"]}}'


def output(repeats: int = REPEATS) -> Iterator[Row]:
    """A local run, with the start of its server."""
    lines = [f"line-{number}" for number in range(LINES)]
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        laptop = Laptop(Path(folder))
        laptop.write("graph.yaml", GRAPH)
        laptop.write("lines.txt", "\n".join(lines))

        def run(*command: str) -> None:
            done = subprocess.run(command, cwd=folder, env=laptop.env, capture_output=True)
            printed = [
                line for line in done.stdout.decode().split("\n") if line.startswith("line-")
            ]
            if done.returncode or sorted(printed) != sorted(lines):
                raise SystemExit(f"{command} printed {len(printed)} lines: {done.stderr!r}")

        submit = "-m", "dagdispatch", "submit", "graph.yaml", f"-j{SLOTS}", "--output", "grouped"
        commands = (sys.executable, *submit), ("xargs", "-alines.txt", f"-P{SLOTS}", "-n1", "echo")
        try:
            turns = [[seconds(lambda: run(*each)) for each in commands] for _ in range(repeats)]  # noqa: B023
        finally:
            laptop.close()
    ours, theirs = map(median, zip(*turns, strict=True))
    yield Row(
        f"`submit --output grouped`, a command for each of {LINES:,} lines",
        f"{ours:.1f} s",
        f"`xargs -P`: {theirs:.1f} s",
        f"{ours / theirs:.2f}x",
        "at most 2x",
        ours <= 2 * theirs,
    )
