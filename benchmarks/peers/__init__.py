"""Other tools, and the release, on the same graphs. `uv` gives Ray and Dask environments."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.timing import Case, Timer
from tests.support.released import unpack_released

RAY = "ray==2.61.0"
DASK = "dask[distributed]==2026.11.0"
_ROOT = Path(__file__).parents[2]


@contextmanager
def _serving(
    requirement: str | None, module: str, *words: object, env: Mapping[str, str] = {}
) -> Iterator[Timer]:
    """The peer stays warm, and idle while another contender has its turn."""
    command = [sys.executable]
    if requirement:
        command += ["-m", "uv", "run", "-q", "--no-project", "--isolated"]
        command += ["--python", sys.executable, "--with", requirement, "python"]
    command += ["-m", f"benchmarks.peers.{module}", *map(str, words)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=_ROOT, env=os.environ | env, **pipes) as process:

        def answer() -> float:
            for line in process.stdout:
                if line.startswith("answer "):
                    return float(line.split()[1])
            raise SystemExit(f"the peer {module} failed")

        def time_one(case: Case) -> float:
            print(json.dumps(case), file=process.stdin, flush=True)
            return answer()

        answer()
        yield time_one
        process.communicate()


def ray(slots: int) -> AbstractContextManager[Timer]:
    """The case `working_dir` is the time from an edit of a project until a task has run with it."""
    return _serving(RAY, "on_ray", slots)


@contextmanager
def dask(slots: int) -> Iterator[Timer]:
    """The better of Dask with and without queuing in its scheduler."""
    with _serving(DASK, "on_dask", slots, "1.1") as a, _serving(DASK, "on_dask", slots, "inf") as b:
        yield lambda case: min(a(case), b(case))


@contextmanager
def source_of(released: bool) -> Iterator[dict[str, str]]:
    """The variables with which Python imports the released dagdispatch, or this one."""
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        if released:
            unpack_released(folder)
            subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        yield {"PYTHONPATH": f"{folder}/src{os.pathsep}{_ROOT}"}


@contextmanager
def capped_fleet(slots: int, *, released: bool) -> Iterator[Timer]:
    with source_of(released) as env, _serving(None, "on_dagdispatch", slots, env=env) as time_one:
        yield time_one
