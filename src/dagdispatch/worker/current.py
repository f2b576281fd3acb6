"""What a task's own code can use: `context()`, `Skip` and `Fail`."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dagdispatch.errors import DagDispatchError, UsageError

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from dagdispatch.model.task import Task
    from dagdispatch.state.messages import Attempt
    from dagdispatch.worker.job import RunningJob


class Skip(DagDispatchError):
    """Raise it in a task to end as skipped. Its text is shown as the reason."""


class Fail(DagDispatchError):
    """Raise it in a task to fail without a retry."""


class Context:
    """One attempt, as its code sees it."""

    def __init__(self, job: RunningJob, attempt: Attempt, task: Task) -> None:
        self.job = job
        self._attempt = attempt
        self._task = task

    @property
    def run_id(self) -> str:
        return self.job.run

    @property
    def task_id(self) -> str:
        return self._attempt.task

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return self._attempt.number

    @property
    def fence(self) -> int:
        """Rises with each job that holds a mutex."""
        return self.job.fence

    @cached_property
    def params(self) -> Mapping[str, Any]:
        return self.job.lookup(self._task).params

    @property
    def matrix(self) -> Mapping[str, Any]:
        return self._task.matrix

    @property
    def item(self) -> Any:
        """The task's item of a `forEach`, or None."""
        return self._task.scope.get("item")

    @cached_property
    def inputs(self) -> dict[str, dict[str, Any]]:
        """The `state`, `result` and `error` of each dependency, by id."""
        return {
            name: given.as_json()
            for name, given in self.job.inputs(self._attempt, self._task).items()
        }

    @property
    def run_dir(self) -> Path:
        """A folder for the run's files. Each item or instance of a child graph has its own."""
        return Path(self.job.run_dir(self._task))

    @property
    def root_dir(self) -> Path:
        """The top graph's `run_dir`."""
        return Path(self.job.root_dir())


running: Context | None = None
"""A slot runs one task at a time, so the task's threads and coroutines all find it here."""
on_use: Callable[[], None] | None = None


def context() -> Context:
    """The attempt that is running."""
    if running is None:
        raise UsageError("dagdispatch.context() works only inside a task that a worker runs")
    if on_use:
        on_use()
    return running
