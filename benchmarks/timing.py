"""How every contender is timed."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.shapes import Shape, build, verify

REPEATS = 3

Execute = Callable[[Shape, Path, float], object]
"""Builds a contender's own tasks, runs them, and returns when the last has ended."""


class Case(NamedTuple):
    shape: str
    n: int
    sleep_ms: float = 0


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


def time_cases(execute: Execute, cases: list[Case], folder: Path, slots: int) -> list[float]:
    time_case(execute, Case("wide", 100 * slots, 1), folder, repeats=1)  # Warms every slot.
    return [time_case(execute, case, folder) for case in cases]
