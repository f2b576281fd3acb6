"""A job inside a slot's process, and what its tasks may ask of the server."""

from collections.abc import Callable, Mapping, Sequence
from time import sleep
from typing import Any, NamedTuple, TypeVar

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.graph.expansion import lookup_for
from dagdispatch.graph.references import OPENING, Lookup
from dagdispatch.graph.task import Task
from dagdispatch.readiness.states import SUCCESS
from dagdispatch.store.cache import Cache
from dagdispatch.store.inputs import Input, Reader
from dagdispatch.store.messages import Assignment, RunContext, Step, decode_context
from dagdispatch.store.server import Server
from dagdispatch.worker.folders import RunFolders, instance_folder

T = TypeVar("T")
_OPENING = OPENING.encode()
_PLAIN_INPUT = Input(SUCCESS, None, None, None)


class Setup(NamedTuple):
    """What every slot's process inherits."""

    server: Server
    clocks: Clocks
    folders: RunFolders
    scratch: str
    variables: Mapping[str, str]
    """The worker's environment, which `${{ env.NAME }}` reads."""
    import_path: Sequence[str]
    """Where calls' modules are looked for first."""
    imports: Sequence[str] = ()


class Job:
    def __init__(
        self, assignment: Assignment, raw: bytes, setup: Setup, reader: Reader, cache: Cache
    ) -> None:
        self.has_references = _OPENING in raw
        self.run = assignment.run
        self.fence = assignment.fence
        self.guarded = assignment.guarded
        self.steps = assignment.steps
        self.reader = reader
        self.cache = cache
        self._context = assignment.context
        self._setup = setup

    @property
    def context(self) -> RunContext:
        """A fresh copy, so that a task that changes its params does not change its neighbour's."""
        return decode_context(self._context)

    def ask(self, question: Callable[..., T], *args: object) -> T:
        """Wait out an outage. The supervisor ends the wait if the task must stop."""
        while True:
            try:
                return question(*args)
            except ServerError:
                sleep(self._setup.clocks.reconnect)

    def lookup(self, task: Task, env: Mapping[str, str] | None = None) -> Lookup:
        return lookup_for(task, self.context.params, self._result, env)

    def inputs(self, step: Step, task: Task) -> dict[str, Input]:
        """The task's dependencies, by the ids that its own graph gives them."""
        if step.plain_inputs or not task.depends_on:
            found = dict.fromkeys(task.depends_on, _PLAIN_INPUT)
        else:
            found = self.ask(self.reader.inputs, self.run, task.depends_on)
        prefix = task.scope.get("prefix", "")
        return {name.removeprefix(prefix): given for name, given in found.items()}

    def root_dir(self) -> str:
        return self._setup.folders.make(self.run, self.context.resumes)

    def run_dir(self, task: Task) -> str:
        return instance_folder(self.root_dir(), task.scope.get("instances", ()))

    def _result(self, task_id: str) -> Any:
        return self.ask(self.reader.result, self.run, task_id)
