"""Keeps runs going, plays the outside executor, and notes how each run ends."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dagdispatch.errors import DagDispatchError
from tests.chaos import graphs

AT_ONCE = 5
"""Runs, the two that linger among them."""


class Traffic:
    def __init__(self, fleet, random, clocks):
        self._fleet, self._random, self._clocks = fleet, random, clocks
        self.needs = {}
        self.succeeded = []
        self.complaints = []
        self.open = {}
        """Each run that has not succeeded, with the command that it waits for an answer to."""
        self._asker = ThreadPoolExecutor(AT_ONCE)
        self._calm = Path(f"{fleet.marks.path}.calm")
        self._scheduled, self._scheduled_needs = graphs.scheduled(fleet.folder)

    def begin_round(self):
        self._calm.unlink(missing_ok=True)
        for graph, needs in graphs.lingering():
            self._submit(graph, needs)
        self._fleet.client.schedules.add(self._scheduled, "*/4 * * * * *")

    def end_round(self):
        """Only now are the scheduled runs followed: until now, the server may forget one."""
        self._calm.touch()
        client = self._fleet.client
        client.schedules.remove(graphs.SCHEDULED)
        for status in client.runs(200):
            if status.run not in self.needs:
                self.needs[status.run] = self._scheduled_needs
                self.open[client.run(status.run)] = None

    def top_up(self):
        """Called between faults, so that no submit is among the writes that the server forgets."""
        while len(self.open) < AT_ONCE:
            self._submit(*graphs.make(self._random, self._fleet.folder))

    def _submit(self, graph, needs):
        run = self._fleet.client.submit(graph)
        self.needs[run.id], self.open[run] = needs, None

    def tend(self):
        for run, asked in tuple(self.open.items()):
            if asked and not asked.done():
                continue
            if asked and not isinstance(asked.exception(), DagDispatchError | None):
                raise asked.exception()
            state = run.status().state
            if state == "success":
                del self.open[run]
                self.succeeded.append(run.id)
                if "list" in self.needs[run.id] and run.result("each") != graphs.ITEMS:
                    self.complaints.append(f"wrong result: {run.id} has {run.result('each')}")
            else:
                step = self._retry if state == "failed" else self._serve_external
                self.open[run] = self._asker.submit(step, run)

    def _retry(self, run):
        """Faults may rightly fail a task in just one way: by taking its worker four times."""
        for name, task in run.tasks().items():
            error = task.record.notes.error
            if task.state == "failed" and not error.endswith(("lost 4 times", " failed")):
                self.complaints.append(f"wrong failure: {run.id} {name}: {error}")
        run.retry()

    def _serve_external(self, run):
        time.sleep(self._clocks.heartbeat)
        for claim in run.claim(lease=self._clocks.lease):
            with self._fleet.marks.path.open("a") as marks:
                marks.write(f"start {run.id} {claim.task}\nend {run.id} {claim.task}\n")
            run.mark(claim.task, "success", token=claim.token)

    def close(self):
        self._asker.shutdown(wait=False, cancel_futures=True)
