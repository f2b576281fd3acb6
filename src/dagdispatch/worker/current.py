"""What a task's own code can use: `context()`, `Skip` and `Fail`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dagdispatch.errors import DagDispatchError, UsageError
from dagdispatch.model.results import Load, loaded, needs_storage

if TYPE_CHECKING:
    from dagdispatch.model.task import Task
    from dagdispatch.state.inputs import Input
    from dagdispatch.state.messages import Attempt
    from dagdispatch.worker.job import RunningJob
    from dagdispatch.worker.split_folder import SplitFolder


class Skip(DagDispatchError):
    """Raise it in a task to end as skipped. Its text is shown as the reason."""


class Fail(DagDispatchError):
    """Raise it in a task to fail without a retry."""


class _LazyInput(Mapping[str, Any]):
    """An entry of `inputs` whose result is in storage, and is loaded when first read."""

    def __init__(self, given: Input, load: Load) -> None:
        self._given = given
        self._loaded = cache(partial(loaded, given.result, load))

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._loaded() if key == "result" else getattr(self._given, key)

    def __contains__(self, key: object) -> bool:
        return key in ("state", "result", "error")

    def __iter__(self) -> Iterator[str]:
        return iter(("state", "result", "error"))

    def __len__(self) -> int:
        return 3


class Context:
    """One attempt, as its code sees it."""

    def __init__(
        self, job: RunningJob, attempt: Attempt, task: Task, split: SplitFolder | None = None
    ) -> None:
        self.job = job
        self._split = split
        self._attempt = attempt
        self.task = task
        self.used: set[str] = set()
        """Which of `run_id`, `task_id`, `inputs` and `run_dir` the task has read."""

    @property
    def run_id(self) -> str:
        self.used.add("run_id")
        return self.job.run

    @property
    def task_id(self) -> str:
        if self.task.scope:  # Only an item's id says more than its key does.
            self.used.add("task_id")
        return self._attempt.task

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return self._attempt.number

    @property
    def fence(self) -> int:
        """Rises with each attempt that holds a mutex."""
        return self.job.fence + self._attempt.place

    @property
    def basis(self) -> int | None:
        """The same for attempts that have the same inputs. None if those may yet change."""
        return self._attempt.basis if self._attempt.inputs_ended else None

    @cached_property
    def params(self) -> Mapping[str, Any]:
        params: Mapping[str, Any] = self.task.scope.get("params", self.job.context.params)
        return params

    @property
    def matrix(self) -> Mapping[str, Any]:
        return self.task.matrix

    @property
    def item(self) -> Any:
        """The task's item of a `forEach`, or None."""
        return self.task.scope.get("item")

    @cached_property
    def inputs(self) -> dict[str, Mapping[str, Any]]:
        """The `state`, `result` and `error` of each dependency, by id."""
        self.used.add("inputs")
        load = partial(self.job.load, unpickle=True)
        return {
            name: _LazyInput(given, load) if needs_storage(given.result) else given.as_json(load)
            for name, given in self.given.items()
        }

    @cached_property
    def given(self) -> dict[str, Input]:
        """`inputs`, with results that have yet to be loaded."""
        return self.job.inputs(self._attempt, self.task)

    @property
    def run_dir(self) -> Path:
        """A folder for the run's files. Each item or instance of a child graph has its own."""
        self._use_run_dir()
        return Path(self.job.run_dir(self.task))

    @property
    def root_dir(self) -> Path:
        """The top graph's `run_dir`."""
        self._use_run_dir()
        return Path(self.job.root_dir())

    def _use_run_dir(self) -> None:
        if self._split and "run_dir" not in self.used:
            self._split.check(self.job, self.task)
        self.used.add("run_dir")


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
