"""The task that every contender runs."""

import os
import time
from pathlib import Path


def task(name: str, log: str, sleep_ms: float, *_upstream: object) -> None:
    if sleep_ms:
        time.sleep(sleep_ms / 1000)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.write(descriptor, f"{name}\n".encode())
    os.close(descriptor)


def stamp(log: str) -> None:
    """Note when this task ran."""
    task(repr(time.time()), log, 0)


def items(count: int) -> list[int]:
    return list(range(count))


def noise(size: int) -> tuple[bytes, float]:
    """With the time at which it was returned."""
    return os.urandom(size), time.time()


def age(given: tuple[bytes, float], size: int) -> float:
    assert len(given[0]) == size
    return time.time() - given[1]


def make_project(folder: Path) -> Path:
    """2,000 files of 10 kB."""
    for number in range(1999):
        (folder / f"d{number % 40}").mkdir(parents=True, exist_ok=True)
        (folder / f"d{number % 40}" / f"f{number}.txt").write_text(os.urandom(5000).hex())
    return folder


def edit_project(folder: Path, number: int) -> None:
    (folder / "edited.py").write_text(f"def value(): return {number}\n".ljust(10_000, "#"))


def sum_of(name: str, log: str, sleep_ms: float, *results: int) -> int:
    task(name, log, sleep_ms)
    return (sum(results) + 1) % 1000


async def awaited(name: str, log: str, sleep_ms: float) -> None:
    task(name, log, sleep_ms)
