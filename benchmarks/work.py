"""The task that every contender runs."""

import os
import time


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
