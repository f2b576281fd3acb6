"""A folder with a graph, which is built again and again: locally, or shipped to workers."""

import os
import textwrap

from dagdispatch import load
from dagdispatch.caching.digests import is_settled
from tests.support.islands import write
from tests.support.waiting import wait_until


class Project:
    def __init__(self, client, folder, *, ships):
        self.client, self.folder, self.ships = client, folder, ships
        self.run = None

    def write(self, graph=None, **files):
        write(self.folder, files | ({"graph.yaml": textwrap.dedent(graph)} if graph else {}))

    def edit(self, name, text):
        """It keeps the file's time, as `cp -p` or a quick second save would."""
        before = (self.folder / name).stat()
        (self.folder / name).write_text(text)
        os.utime(self.folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))

    def build(self, state="success", **options):
        """The tasks that a worker ran. A call that imports what was just written stores nothing."""
        wait_until(lambda: all(is_settled(each.lstat()) for each in self.folder.glob("*.py")))
        self.run = self.client.submit(load(self.folder / "graph.yaml"), ship=self.ships, **options)
        return self.ran(state)

    def again(self, state="success"):
        """A shipped run's retry keeps its snapshot, so that is resumed."""
        if self.ships:
            return self.build(state, resume=self.run.id)
        self.run.retry()
        return self.ran(state)

    def ran(self, state="success"):
        assert self.run.wait(60).state == state, self.run.overview().failures
        return sorted(
            id
            for id, task in self.run.tasks().items()
            if task.attempts and task.record.notes.how != "cached" and not task.task.expands
        )

    def made(self):
        """The folder that has what the last run made."""
        if not self.ships:
            return self.folder
        self.run.pull(to=(folder := self.folder.with_name(f"pulled-{self.run.id}")))
        return folder

    def read(self, name):
        return (self.made() / name).read_text()

    def why(self, task):
        return self.run.task(task).record.notes.note.removeprefix("cache miss: ")

    def forecast(self):
        graph = load(self.folder / "graph.yaml")
        found = self.client.plan_cached(graph, ship=self.ships)
        return {id: (each.outcome, each.reason) for id, each in found.items()}
