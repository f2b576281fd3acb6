"""Ray, Dask and make on the same graphs. `uv` gives Ray and Dask environments of their own."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.timing import Case

RAY = "ray==2.61.0"
DASK = "dask[distributed]==2026.11.0"
_ROOT = Path(__file__).parents[2]


def _ask(requirement: str, module: str, cases: list[Case], *words: object) -> list[float]:
    python = ["--python", sys.executable, "--with", requirement, "python"]
    command = [sys.executable, "-m", "uv", "run", "-q", "--no-project", "--isolated", *python]
    command += ["-m", f"benchmarks.peers.{module}", json.dumps(cases), *map(str, words)]
    done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{requirement} failed:\n{done.stderr}")
    times: list[float] = json.loads(done.stdout.splitlines()[-1])
    return times


def ray(cases: list[Case], slots: int) -> list[float]:
    return _ask(RAY, "on_ray", cases, slots)


def dask(cases: list[Case], slots: int) -> list[float]:
    """For each case, the better of Dask with and without queuing in its scheduler."""
    variants = [_ask(DASK, "on_dask", cases, slots, saturation) for saturation in ("1.1", "inf")]
    return [min(times) for times in zip(*variants, strict=True)]


def ray_working_dir(repeats: int) -> float:
    """The median time from an edit of the project until a task has run with it."""
    return median(_ask(RAY, "on_ray", [Case("working_dir", repeats)], 2))
