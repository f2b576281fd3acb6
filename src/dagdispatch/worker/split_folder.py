"""Keeps a task from reading a run's folder that lacks what its ancestors left on another disk.

Without `ship` and a shared disk, each machine has a folder of its own for the run. A task that
joins the files in it would succeed with some of them.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Final

from dagdispatch.caching.digests import Digests
from dagdispatch.caching.disks import Files
from dagdispatch.caching.scripts import started_by
from dagdispatch.model.references import as_text
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted
from dagdispatch.state.disks import left_elsewhere, note_files
from dagdispatch.state.runs import Runs
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.folders import instance_path
from dagdispatch.worker.job import RunningJob, Setup

_VARIABLES: Final = frozenset({"DAGDISPATCH_RUN_DIR", "DAGDISPATCH_ROOT_DIR"})


class SplitFolder:
    """A call uses the folder by asking for it, and a command by naming its variable."""

    def __init__(self, setup: Setup) -> None:
        self._server = setup.server
        self._folders = setup.folders
        self._digests = Digests()
        self._elsewhere: tuple[RunningJob | None, set[str]] = None, set()

    def check(self, job: RunningJob, task: Task) -> None:
        """Before a command, or as a call asks for the folder."""
        if job.is_shipped or not (task.depends_on or task.finally_ or "prefix" in task.scope):
            return
        if self._elsewhere[0] is not job:  # Its tasks' ancestors had all ended when it was made.
            where = job.reader.channel, self._server.keys, (job.run, *job.context.resumes)
            self._elsewhere = job, job.ask(left_elsewhere, *where, self._disk)
        writers = self._elsewhere[1] - {task.id}
        if writers and self._uses_it(task) and (one := job.ask(self._above, job, task, writers)):
            raise TaskError(
                f"{quoted(one)} left files in DAGDISPATCH_RUN_DIR on a disk that this worker does "
                "not have. Add `ship: true`, or give all workers one --shared-dir"
            )

    def note(self, job: RunningJob, task: Task) -> None:
        """After a command, or a call that asked for the folder."""
        if job.is_shipped:
            return
        folder = instance_path(self._folders.path(job.run), task.scope.get("instances", ()))
        if _holds_anything(folder) and self._uses_it(task):
            job.ask(note_files, job.reader.channel, self._server.keys, job.run, self._disk, task.id)

    @property
    def _disk(self) -> str:
        """Read each time, since a cleaner of temporary files may have the mark made anew."""
        return self._folders.identity() or "unmarked"

    def _uses_it(self, task: Task) -> bool:
        if not task.run:
            return bool(task.call)
        command = task.run if isinstance(task.run, str) else [*map(as_text, task.run)]
        with suppress(OSError):
            files = Files(".", self._digests)
            named = started_by(command, files, task.env.get("PYTHONPATH", ""))[1]
            return not _VARIABLES.isdisjoint(named)
        return False

    def _above(self, job: RunningJob, task: Task, writers: Collection[str]) -> str | None:
        """One of `writers` that the task comes after, or that is a member of such a task."""
        within = {
            name[: end.start()]: name for name in writers for end in re.finditer(r"[\[/]|$", name)
        }
        runs, level, seen = Runs(self._server, job.reader.channel), [task.id], {task.id}
        own = {task.id}  # With the tasks that it is a member of.
        while level:
            found = set[str]()
            for name, row in runs.rows(job.run, level).items():
                if name in own and row.task.finally_:
                    prefix = f"{row.group}/" if row.group else ""
                    if beside := [each for each in writers if each.startswith(prefix)]:
                        return min(beside)
                if written := within.keys() & row.task.depends_on:
                    return within[min(written)]
                found.update(row.task.depends_on)
                if name in own and row.group:
                    own.add(row.group)
                    found.add(row.group)
            level = [*(found - seen)]
            seen |= found
        return None


def _holds_anything(folder: str) -> bool:
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False
