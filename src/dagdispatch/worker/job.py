"""A job inside a slot's process, and what its tasks may ask of the server."""

from collections.abc import Callable, Mapping, Sequence
from time import sleep
from typing import Any, NamedTuple, Protocol, TypeVar

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError
from dagdispatch.model.expansion import lookup_for
from dagdispatch.model.references import OPENING, WORKER_KEYS, Lookup, as_text, expand
from dagdispatch.model.states import SUCCESS
from dagdispatch.model.task import Task
from dagdispatch.state.cache import Cache
from dagdispatch.state.inputs import Input, Reader
from dagdispatch.state.messages import Attempt, JobPayload, RunContext, decode_context
from dagdispatch.state.server import Server
from dagdispatch.worker.folders import RunFolders, instance_folder

T = TypeVar("T")
_OPENING = OPENING.encode()
_PLAIN_INPUT = Input(SUCCESS, None, None, None)


class Timing(Protocol):
    def __call__(self, *, on: bool) -> None:
        """Start or stop counting time toward the task's timeout."""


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


class RunningJob:
    def __init__(
        self,
        payload: JobPayload,
        raw: bytes,
        setup: Setup,
        reader: Reader,
        cache: Cache,
        timing: Timing,
    ) -> None:
        self.timing = timing
        self.has_references = _OPENING in raw
        self.run = payload.run
        self._token = payload.token
        self.fence = payload.fence
        self.guarded = payload.guarded
        self.attempts = payload.attempts
        self.reader = reader
        self.cache = cache
        self._context = payload.context
        self._setup = setup

    @property
    def context(self) -> RunContext:
        """A fresh copy, so that a task that changes its params does not change its neighbour's."""
        return decode_context(self._context)

    def ask(self, question: Callable[..., T], *args: object) -> T:
        """Wait out an outage and a recovery. The supervisor ends the wait if the task must stop."""
        self.timing(on=False)
        try:
            while True:
                try:
                    self.reader.confirm(self._token)
                    return question(*args)
                except ServerError:
                    sleep(self._setup.clocks.reconnect)
        finally:
            self.timing(on=True)

    def lookup(self, task: Task, env: Mapping[str, str] | None = None) -> Lookup:
        return lookup_for(task, self.context.params, self._result, env)

    def expanded(self, task: Task) -> Task:
        """With its references given their values. A shell script holds none."""
        lookup = self.lookup(task, self._setup.variables)
        given = vars(task).keys() & WORKER_KEYS - ({"run"} if isinstance(task.run, str) else set())
        keys = {name: expand(getattr(task, name), lookup) for name in given}
        env = {name: as_text(value) for name, value in keys.pop("env", {}).items()}
        return task.with_keys(**keys, env=env)

    def inputs(self, attempt: Attempt, task: Task) -> dict[str, Input]:
        """The task's dependencies, by the ids that its own graph gives them."""
        if attempt.plain_inputs or not task.depends_on:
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
