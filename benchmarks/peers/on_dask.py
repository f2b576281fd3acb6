"""Dask distributed: a raw task graph given to `Client.get`, which fuses no tasks."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from dask.task_spec import Task, TaskRef
from distributed import Client

from benchmarks import work
from benchmarks.shapes import Shape, sinks
from benchmarks.timing import serve, timer


def main(slots: int, folder: Path, stack: ExitStack) -> None:
    meeting = str(folder / "scheduler.json")

    def start(*words: str) -> None:
        loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        command = [sys.executable, "-m", "dask", *words, "--scheduler-file", meeting, *loopback]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)

    start("scheduler", "--port", "0")
    for _ in range(slots):
        options = "--nthreads", "1", "--no-nanny", "--memory-limit", "0"
        start("worker", *options, "--local-directory", str(folder))
    client = stack.enter_context(Client(scheduler_file=meeting))
    client.wait_for_workers(slots, timeout=120)

    def execute(shape: Shape, log: Path, sleep_ms: float) -> None:
        # Keys share a prefix, as in Dask's own collections, so that they form one task group.
        key = {name: ("task", log.name, at) for at, name in enumerate(shape)}
        tasks = {}
        for name, parents in shape.items():
            upstream = (TaskRef(key[parent]) for parent in parents)
            tasks[key[name]] = Task(key[name], work.task, name, str(log), sleep_ms, *upstream)
        client.get(tasks, [key[name] for name in sinks(shape)])

    serve(timer(execute, folder, slots))


if __name__ == "__main__":
    os.environ["DASK_LOGGING__DISTRIBUTED"] = "error"
    os.environ["DASK_DISTRIBUTED__SCHEDULER__WORKER_SATURATION"] = sys.argv[2]
    with tempfile.TemporaryDirectory(prefix="bench") as scratch, ExitStack() as cleanup:
        main(int(sys.argv[1]), Path(scratch), cleanup)
