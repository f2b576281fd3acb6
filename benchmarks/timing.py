"""How every contender is timed."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.shapes import Shape, build, verify

REPEATS = 3
ROUNDS = 5

Execute = Callable[[Shape, Path, float], object]
"""Builds a contender's own tasks, runs them, and returns when the last has ended."""


class Case(NamedTuple):
    shape: str
    n: int
    sleep_ms: float = 0


Timer = Callable[[Case], float]
"""Runs a case once, checks that it did its work, and gives its seconds."""


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_case(execute: Execute, case: Case, folder: Path, repeats: int = REPEATS) -> float:
    """The median time of runs that are each checked to have done their work."""
    shape, times = build(case.shape, case.n), []
    for _ in range(repeats):
        log = folder / f"log{time.monotonic_ns()}"
        times.append(seconds(lambda: execute(shape, log, case.sleep_ms)))  # noqa: B023
        verify(shape, log)
    return median(times)


def timer(execute: Execute, folder: Path, slots: int) -> Timer:
    time_case(execute, Case("wide", 100 * slots, 1), folder, repeats=1)  # Warms every slot.
    return partial(time_case, execute, folder=folder, repeats=1)


def serve(time_one: Timer) -> None:
    """Be a peer in a process of its own: see `benchmarks.peers`."""
    print("answer 0", flush=True)
    for line in sys.stdin:
        print("answer", time_one(Case(*json.loads(line))), flush=True)


def in_turn(case: Case, *timers: Timer, rounds: int = ROUNDS) -> list[float]:
    """Each contender's median time. They take turns, so that a machine that drifts favours none."""
    times = [[_at_rest(each, case) for each in timers] for _ in range(rounds)]
    return [*map(median, zip(*times, strict=True))]


def _at_rest(time_one: Timer, case: Case) -> float:
    """The last contender may still be tidying up."""
    import psutil  # Not every peer's environment has it.

    for _ in range(20):
        if psutil.cpu_percent(0.15) < 15:
            break
    return time_one(case)


def time_cases(execute: Execute, cases: list[Case], folder: Path, slots: int) -> list[float]:
    timer(execute, folder, slots)
    return [time_case(execute, case, folder) for case in cases]
