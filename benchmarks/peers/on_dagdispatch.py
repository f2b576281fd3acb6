"""Whichever dagdispatch is on the path, through its documented names alone, under a cap."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import work
from benchmarks.shapes import Shape
from benchmarks.timing import Case, serve, time_case
from dagdispatch import Client, Graph
from tests.support.redis_server import RedisServer

SLOTS_A_WORKER = 50


def main(slots: int, folder: Path, stack: ExitStack) -> None:
    redis = RedisServer(folder / "redis")
    stack.callback(redis.kill)
    workers = [("worker", "-j", str(SLOTS_A_WORKER))] * (slots // SLOTS_A_WORKER)
    for words in (("dispatcher",), *workers):
        command = [sys.executable, "-m", "dagdispatch", *words, "--redis-url", redis.url]
        process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
        stack.enter_context(process)
        stack.callback(process.kill)
    client = Client(redis.url)
    while redis.client().info()["blocked_clients"] < slots + len(workers):
        if process.poll() is not None:
            raise SystemExit("a worker has exited")
        time.sleep(0.1)

    def execute(shape: Shape, log: Path, sleep_ms: float) -> None:
        graph = Graph(caps={"capped": slots})
        for name, parents in shape.items():
            keys = {"args": [name, str(log), sleep_ms], "depends_on": parents, "category": "capped"}
            graph = graph.add_node(name, call=work.task, **keys)
        client.submit(graph).wait(300)

    time_case(execute, Case("wide", 4 * slots, 500), folder, repeats=1)  # Warms every slot.
    serve(lambda case: time_case(execute, case, folder, repeats=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bench") as scratch, ExitStack() as cleanup:
        main(int(sys.argv[1]), Path(scratch), cleanup)
