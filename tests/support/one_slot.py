"""A real fork server and one real slot, handed jobs directly instead of through a server."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import monotonic

import psutil
from msgspec import Raw

from dagdispatch.clocks import Clocks
from dagdispatch.model.records import Row
from dagdispatch.model.results import inline_json, loaded, read_result
from dagdispatch.model.task import Task
from dagdispatch.state.codec import encode, encode_row
from dagdispatch.state.messages import Attempt, JobPayload, RunContext
from dagdispatch.state.server import Server
from dagdispatch.worker import runner
from dagdispatch.worker.capture import Capture
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.folders import RunFolders
from dagdispatch.worker.fork_server import ForkServer
from dagdispatch.worker.job import Setup
from dagdispatch.worker.masking import Secrets
from dagdispatch.worker.monitor import JobMonitor
from dagdispatch.worker.processes import SlotProcesses
from dagdispatch.worker.relay import Relay
from tests.support.waiting import wait_until


def call(name, *args, **keys):
    return {"call": f"tests.support.slot_tasks:{name}", "args": args, **keys}


def payload(token, tasks, guarded=False, **context):
    """A job of tasks named t0, t1, ..."""
    rows = [Row(Task(f"t{at}", **keys), 0) for at, keys in enumerate(tasks)]
    attempts = [
        Attempt(row.task.id, 1, row.task.timeout, True, Raw(encode_row(row))) for row in rows
    ]
    run = Raw(encode(RunContext("test", **context)))
    return JobPayload(token, "run", len(attempts) > 1, guarded, 7, run, attempts)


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


def result_of(outcome):
    return loaded(read_result((outcome.detail and outcome.detail.result) or "null"), inline_json)


class OneSlot:
    def __init__(self, folder: Path, imports=()):
        clocks = Clocks(heartbeat=0.2)
        server = Server(f"unix://:hunter2hunter2@{folder}/no-server")
        folders, scratch = RunFolders(folder / "runs", "test"), f"{folder}/scratch"
        self._relay, self._folder, path = Relay(), folder, [str(folder)]
        relay = self._relay.descriptor
        setup = Setup(server, clocks, folders, scratch, dict(os.environ), path, imports, relay)
        self.deadlines = Deadlines(1)

        def main(index, ends):
            os.chdir(folder)
            logging.root.handlers.clear()  # pytest's
            runner.start(setup, self.deadlines, index, ends)

        self.fork_server = ForkServer(main, self.deadlines, clocks, setup.scratch)
        self.secrets = Secrets(setup.variables, server.passwords)
        self.processes = SlotProcesses(self.fork_server, 0, self.deadlines, self.secrets, 30, 5)
        self.posts = []
        self._thread = ThreadPoolExecutor(1)

    def post(self, report, outputs):
        self.posts.append((report, outputs()))
        future = Future()
        future.set_result(None)
        return future

    def capture(self, run):
        return Capture(self.secrets, self._folder)

    def store(self, run, capture, *, last):
        if capture.has_unstored:
            capture.cut("there is no storage")

    def begin(self, *tasks, **options):
        """Start a job, and give the future of its report and outputs."""
        job = payload("token", tasks, **options)
        self.watch = JobMonitor(self.processes, job, "worker", 0, self, self.secrets)
        return self._thread.submit(self.watch.run, encode(job))

    def run_all(self, *tasks, **options):
        """The outcome and the whole output of each task, run in as few batches as may be."""
        ended = []
        while len(ended) < len(tasks):
            self.posts.clear()
            report, outputs = self.begin(*tasks[len(ended) :], **options).result()
            assert report.outcomes
            posted = [each for _, earlier in self.posts for each in earlier]
            written = {task: output.head + output.tail for task, _, output in [*posted, *outputs]}
            ended += [(each, written.get(each.task, b"")) for each in report.outcomes]
        return ended

    def run(self, task, **options):
        return self.run_all(task, **options)[0]

    def result(self, task, **options):
        outcome, output = self.run(task, **options)
        assert outcome.ending == "success", (outcome, output)
        return result_of(outcome)

    def lease_for(self, seconds):
        self.deadlines.renew(monotonic() + seconds, set())
        self.deadlines.reset(0)

    def close(self):
        self.fork_server.close()
        self._thread.shutdown()
        self._relay.close()
        for process in self.processes.kept:
            process.close()
        os.close(self.deadlines.descriptor)
