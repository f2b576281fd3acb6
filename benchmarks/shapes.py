"""Seeded graphs, as task id -> the ids that it depends on, and the check that one has run."""

import random
from pathlib import Path

Shape = dict[str, list[str]]

SHAPES = ("wide", "layered", "tree", "fanin", "chain")
WIDTH = 100


def build(name: str, n: int) -> Shape:
    """`wide` has no edges. `layered` has rows of 100, each task after three of the row before.
    `tree` is a binary reduction, `fanin` is one task, then all but two, then one."""
    rng = random.Random(0)

    def parents(i: int) -> list[int]:
        if name == "wide" or i == 0:
            return []
        if name == "chain":
            return [i - 1]
        if name == "tree":
            return [parent for parent in (2 * i - n - 1, 2 * i - n) if parent >= 0]
        if name == "fanin":
            return [0] if i < n - 1 else list(range(1, n - 1))
        row = (i // WIDTH - 1) * WIDTH
        return sorted(rng.sample(range(row, row + WIDTH), 3)) if row >= 0 else []

    return {f"t{i}": [f"t{parent}" for parent in parents(i)] for i in range(n)}


def sinks(shape: Shape) -> list[str]:
    needed = {parent for parents in shape.values() for parent in parents}
    return [task for task in shape if task not in needed]


def verify(shape: Shape, log: Path) -> None:
    """Fail unless the log names each task once, and after all that it depends on."""
    ran = log.read_text().split()
    log.unlink()
    at = {task: position for position, task in enumerate(ran)}
    if len(ran) != len(shape) or at.keys() != shape.keys():
        raise SystemExit(f"{len(ran)} runs of {len(at)} tasks, where {len(shape)} were expected")
    for task, parents in shape.items():
        if any(at[parent] > at[task] for parent in parents):
            raise SystemExit(f"{task} ran before a task that it depends on")
