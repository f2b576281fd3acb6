"""Keeps runs going, plays the outside executor, and notes how each run ends."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from dagdispatch.errors import DagDispatchError, StorageAwayError, StorageError
from tests.chaos import files, graphs
from tests.chaos.tasks import FIRST_DAY

AT_ONCE = 5
"""Runs, the two that linger among them."""
ORDERED = "filled", "follower"


class Traffic:
    def __init__(self, fleet, random, clocks):
        self._fleet, self._random, self._clocks = fleet, random, clocks
        self.needs = {}
        self.succeeded = set()
        self.complaints = []
        self._given_up = set()
        self._round = []
        self._shipped = set()
        self.open = {}
        """Each run that has not succeeded, with the command that it waits for an answer to."""
        self._asker = ThreadPoolExecutor(4 * AT_ONCE)
        self._calm = Path(f"{fleet.marks.path}.calm")
        self._scheduled, self._scheduled_needs = graphs.scheduled(fleet.folder)
        self._days = 0
        self.unpublished = 0
        """In a calm: the days of the backfill and its follower that have yet to succeed."""

    def _backfill(self, days):
        client, (leader, follower) = self._fleet.client, ORDERED
        if not self._days:
            client.schedules.add(graphs.ordered(self._fleet.folder, leader), "@daily")
            client.schedules.pause(leader)
            client.schedules.add(graphs.ordered(self._fleet.folder, follower), after=leader)
        self._days += days
        last = FIRST_DAY + timedelta(self._days - 1)
        client.backfill(leader, str(FIRST_DAY), str(last), max_runs=2)

    def _follow_the_backfill(self):
        succeeded = 0
        for name in ORDERED:
            for status in self._fleet.client.find_runs(name, limit=self._days).runs:
                succeeded += status.run in self.succeeded
                self._follow(status.run, {"a": [], "publish": ["a"]})
        self.unpublished = len(ORDERED) * self._days - succeeded

    def _follow(self, run, needs):
        if run not in self.needs:
            self.needs[run] = needs
            self.open[self._fleet.client.run(run)] = None

    def begin_round(self, faults):
        self._calm.unlink(missing_ok=True)
        for graph, needs in graphs.lingering():
            self._submit(graph, needs)
        self._fleet.client.schedules.add(self._scheduled, "*/4 * * * * *")
        self._backfill(days=1 + faults // 2)

    def end_round(self):
        """Only now are the scheduled runs followed: until now, the server may forget one."""
        self._calm.touch()
        client = self._fleet.client
        client.schedules.remove(graphs.SCHEDULED)
        # A success that was seen may have been forgotten since.
        self.open = dict.fromkeys(self._round) | self.open
        self._round = []
        for status in client.find_runs(graphs.SCHEDULED, limit=200).runs:
            self._follow(status.run, self._scheduled_needs)
        self._follow_the_backfill()

    def top_up(self):
        """Called between faults, so that no submit is among the writes that the server forgets."""
        while sum("gate" not in self.needs[run.id] for run in self.open) < AT_ONCE + len(
            self._shipped.intersection(run.id for run in self.open)
        ):
            self._submit(*graphs.make(self._random, self._fleet.folder))
        with suppress(StorageError, StorageAwayError):
            while len(self._shipped.intersection(run.id for run in self.open)) < 2:
                self._shipped.add(
                    self._submit(files.graph(self._random, self._fleet.folder), {}).id
                )

    def judge_files(self):
        """In a calm. Most shipped runs are then deleted, and collected amid the next faults."""
        for run in map(self._fleet.client.run, sorted(self._shipped & self.succeeded)):
            self.complaints += files.faults_of(run)
            if self._random.random() < 0.7:
                self._shipped.remove(run.id)
                run.delete()

    def _submit(self, graph, needs):
        run = self._fleet.client.submit(graph)
        self.needs[run.id], self.open[run] = needs, None
        self._round.append(run)
        return run

    def begin_story(self):
        """Submit it, and wait a while for its first half."""
        run = self._submit(*graphs.story(self._fleet.folder, f"rate{len(self.needs)}"))
        self._await(lambda: run.status().counts["success"] == 2 and run.status().counts["running"])
        return run

    def go_on_with(self, run):
        """Replace its source or not, and wait a while for its second half."""
        replace = self._random.choice(
            (lambda: run.retry("source"), lambda: run.mark("source", "success", [1, 2]), None)
        )
        if replace and run.task("source").state == "success":
            self._await(self._asker.submit(self._ask, run, replace).done)
        self._fleet.marks.open(run.id)
        self._await(lambda: run.status().counts["pending"] <= 2)

    def _await(self, condition):
        give_up = time.monotonic() + 1.5 * self._clocks.lease
        while time.monotonic() < give_up and not condition():
            time.sleep(0.03)

    def _ask(self, run, command):
        """For one that may rightly have a task run again."""
        self._mark(f"asked {run.id}")
        command()
        self._mark(f"answered {run.id}")

    def _mark(self, line):
        with self._fleet.marks.path.open("a") as marks:
            marks.write(f"{line}\n")

    def tend(self):
        if self.unpublished:
            self._follow_the_backfill()
        for run, asked in tuple(self.open.items()):
            if asked and not asked.done():
                continue
            if asked and not isinstance(asked.exception(), DagDispatchError | None):
                raise asked.exception()
            state = run.status().state
            if run.id in self._given_up:
                del self.open[run]
            elif state == "success":
                del self.open[run]
                self.succeeded.add(run.id)
                views = run.tasks()
                for copy in graphs.COPIES.keys() & views.keys():
                    source = views.get(graphs.COPIES[copy])
                    done = source and views[copy].state == source.state == "success"
                    if done and views[copy].result != source.result:
                        self.complaints.append(f"wrong input: {run.id} {copy}")
                if "list" in self.needs[run.id] and run.result("each") != graphs.ITEMS:
                    self.complaints.append(f"wrong result: {run.id} has {run.result('each')}")
            else:
                step = self._retry if state == "failed" else self._serve_external
                self.open[run] = self._asker.submit(step, run)

    def _retry(self, run):
        """Faults may rightly fail a task only by taking its worker, the record of its start, or its room."""
        rightly = (
            "lost 4 times",
            " failed",
            "a higher --storage-limit.",
            "a folder or an object store.",
        )
        once = (*rightly, "worker lost", "onLost is fail", "was shut down")
        for name, task in run.tasks().items():
            error = task.record.notes.error
            if task.state == "failed" and not error.endswith(
                once if task.task.on_lost == "fail" else rightly
            ):
                self.complaints.append(f"wrong failure: {run.id} {name}: {error}")
                self._given_up.add(run.id)
        self._ask(run, run.retry)

    def _serve_external(self, run):
        time.sleep(self._clocks.heartbeat)
        for claim in run.claim(lease=self._clocks.lease):
            self._mark(f"start {run.id} {claim.task}\nend {run.id} {claim.task}")
            run.mark(claim.task, "success", token=claim.token)

    def close(self):
        self._asker.shutdown(wait=False, cancel_futures=True)
