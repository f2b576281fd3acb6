"""A task module to copy. Start a worker in its folder, and name a function in a graph file:

    tasks:
      - id: count
        call: tasks:count_lines
        args: {path: tasks.py}
      - id: summary
        call: tasks:summarise
        dependsOn: count

A task may run again after its worker is lost, so make it safe to repeat.
"""

import asyncio
from pathlib import Path

from dagdispatch import Fail, Skip, context


def hello(name: str = "world") -> str:
    """What it prints is its log, and what it returns is its result."""
    print(f"attempt {context().attempt} of task {context().task_id}")
    return f"hello, {name}"


def count_lines(path: str) -> int:
    """`Fail` ends the task at once. Any other exception uses up one of its `retries`."""
    if not Path(path).is_file():
        raise Fail(f"{path} is not a file")
    with open(path, "rb") as file:
        return sum(1 for _ in file)


def summarise() -> str:
    """Read the dependencies' results, and leave a file in the run's folder for later tasks."""
    results = {name: given["result"] for name, given in context().inputs.items()}
    if not results:
        raise Skip("there is nothing to summarise")
    summary = context().run_dir / "summary.txt"
    summary.write_text("".join(f"{name}: {result}\n" for name, result in results.items()))
    return str(summary)


async def pause(seconds: float = 1.0) -> None:
    """A coroutine function is awaited."""
    await asyncio.sleep(seconds)
