"""A real keeper and one real slot, handed jobs directly instead of through a server."""

import json
import os
from concurrent.futures import Future
from pathlib import Path
from time import monotonic

import psutil
from msgspec import Raw

from dagdispatch.clocks import Clocks
from dagdispatch.store.messages import Assignment, Row, RunContext, Step, encode
from dagdispatch.store.server import Server
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.folders import RunFolders
from dagdispatch.worker.job import Setup
from dagdispatch.worker.keeper import Keeper
from dagdispatch.worker.process import SlotProcess
from dagdispatch.worker.runner import Runner
from dagdispatch.worker.watch import Watch
from tests.support.waiting import wait_until


def call(name, *args, **keys):
    return {"call": f"tests.support.slot_tasks:{name}", "args": args, **keys}


def assignment(token, tasks, guarded=False, **context):
    """A job of tasks named t0, t1, ..."""
    rows = [Row(0, 0, {"id": f"t{at}", **keys}) for at, keys in enumerate(tasks)]
    steps = [Step(row.task.id, 1, row.task.timeout, True, Raw(encode(row))) for row in rows]
    run = Raw(encode(RunContext("test", **context)))
    return Assignment(token, "run", len(steps) > 1, guarded, 7, run, steps)


def pids_in(path):
    """Wait until a task has written a line of process ids."""
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(word) for word in path.read_text().split()]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)))


class OneSlot:
    def __init__(self, folder: Path):
        clocks = Clocks(heartbeat=0.1)
        server = Server(f"unix://{folder}/no-server")
        setup = Setup(server, clocks, RunFolders(folder / "runs", "test"), f"{folder}/scratch")
        self.deadlines = Deadlines(1)

        def main(index, ends):
            os.chdir(folder)
            Runner(setup, self.deadlines, index, ends).serve()

        self.keeper = Keeper(main, self.deadlines, clocks, setup.scratch)
        self.process = SlotProcess(self.keeper, 0)
        self.posts = []

    def post(self, report, outputs):
        self.posts.append((report, outputs))
        future = Future()
        future.set_result(None)
        return future

    def begin(self, *tasks, **options):
        """Start a job and give its Watch."""
        if self.process.verdict:
            self.process.close()
            self.process = SlotProcess(self.keeper, 0)
        job = assignment("token", tasks, **options)
        self.process.begin(encode(job), len(tasks), 0)
        return Watch(self.process, job, "worker", 0, self.post)

    def run(self, task, **options):
        """The outcome and the whole output of one task."""
        report, outputs = self.begin(task, **options).finish()
        (outcome,) = report.outcomes
        return outcome, b"".join(output.head + output.tail for _, _, output in outputs)

    def result(self, task, **options):
        outcome, output = self.run(task, **options)
        assert outcome.ending == "success", (outcome, output)
        return json.loads(outcome.detail.result)

    def lease_for(self, seconds):
        self.deadlines.renew(monotonic() + seconds, set())
        self.deadlines.reset(0)

    def close(self):
        self.keeper.close()
        self.process.close()
