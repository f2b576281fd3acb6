"""A local build with nothing to do, beside make."""

import ctypes
import json
import os
import select
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.stack import Row, command_seconds, running
from benchmarks.timing import seconds
from tests.support.fleet import Fleet
from tests.support.islands import write
from tests.support.laptop import Laptop

SOURCES, HEADERS, REPEATS = 5000, 20, 7
MAKEFILE = """
HEADERS := $(wildcard *.h)
all: $(patsubst %.c,%.o,$(wildcard *.c))
%.o: %.c $(HEADERS)
\tcp $< $@
"""
SUBMIT = "-m", "dagdispatch", "submit", "graph.yaml"


def _hits(fleet: Fleet) -> int:
    return int(json.loads(fleet.cli("submit", "graph.yaml", "--json").stdout)["counts"]["cached"])


def _after_a_pause(fleet: Fleet) -> float:
    Laptop(fleet.folder).await_quiet()
    return command_seconds(fleet, *SUBMIT, repeats=1)


def nothing_to_do() -> Iterator[Row]:
    files = {f"s{n}.c": f"int f{n};\n" * 200 for n in range(SOURCES)}
    files |= {f"h{n}.h": f"extern int f{n};\n" * 200 for n in range(HEADERS)}
    tasks = (
        f"  s{n}: {{run: cp s{n}.c s{n}.o, "
        f"cache: {{inputs: [s{n}.c, '*.h'], outputs: [s{n}.o]}}}}\n"
        for n in range(SOURCES)
    )
    with running(0) as fleet:
        del fleet.env["DAGDISPATCH_REDIS_URL"]
        write(
            fleet.folder, files | {"Makefile": MAKEFILE, "graph.yaml": f"tasks:\n{''.join(tasks)}"}
        )
        first = command_seconds(fleet, *SUBMIT, repeats=1)

        def make() -> None:
            subprocess.run(["make", "-q"], cwd=fleet.folder, check=True)

        pairs = [
            (command_seconds(fleet, *SUBMIT, repeats=1), seconds(make)) for _ in range(REPEATS)
        ]
        cold = [_after_a_pause(fleet) for _ in range(5)]
        if _hits(fleet) != SOURCES:
            raise SystemExit("some tasks ran again")
    ours, theirs = map(median, zip(*pairs, strict=True))
    name = "local `submit` of 5,000 cached tasks, with nothing to do"
    own, ratio = f"{ours:.2f} s; the first build {first:.1f} s", ours / theirs
    yield Row(name, own, f"make {theirs:.2f} s", f"{ratio:.1f}x", "at most 5x", ratio <= 5)
    name, ratio = "the same, once the local server has left", median(cold) / theirs
    own = f"{median(cold):.2f} s"
    yield Row(name, own, f"make {theirs:.2f} s", f"{ratio:.1f}x", "at most 5x", ratio <= 5)
    name, own = "the same, the first time after a full build", f"{pairs[0][0]:.2f} s"
    yield Row(name, own, f"make {theirs:.2f} s", f"{pairs[0][0] / theirs:.1f}x")


def large_input() -> Iterator[Row]:
    with running(0) as fleet:
        del fleet.env["DAGDISPATCH_REDIS_URL"]
        write(fleet.folder, {"graph.yaml": "tasks: {a: {run: 'true', cache: {inputs: [big]}}}"})
        subprocess.run("head -c 1G /dev/urandom > big", shell=True, cwd=fleet.folder, check=True)
        watch = Reads(fleet.folder / "big")
        first, read_first = command_seconds(fleet, *SUBMIT, repeats=1), watch.happened()
        again, read_again = command_seconds(fleet, *SUBMIT), watch.happened()
        if not read_first or _hits(fleet) != 1:
            raise SystemExit("the first run did not read the input, or the last one ran the task")
    own = f"{again:.2f} s, {'read' if read_again else 'not read'}"
    name, beside = "local `submit` with an unchanged 1 GiB input", f"the first time {first:.2f} s"
    yield Row(name, own, beside, "", "not read", not read_again)


class Reads:
    """Whether any process has read a file, by inotify."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(None)
        self._descriptor = library.inotify_init1(0)
        library.inotify_add_watch(self._descriptor, bytes(path), 1)

    def happened(self) -> bool:
        ready = select.select([self._descriptor], [], [], 0)[0]
        return bool(ready and os.read(self._descriptor, 1 << 20))


def cache() -> Iterator[Row]:
    yield from nothing_to_do()
    yield from large_input()
