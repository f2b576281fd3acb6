"""A job inside a slot's process, and what its tasks may ask of the server."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from time import sleep
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import DecodeError, json

from dagdispatch.clocks import Clocks
from dagdispatch.errors import MissingBlobError, ServerError, StorageError
from dagdispatch.model.expansion import lookup_for
from dagdispatch.model.literals import expand_arguments
from dagdispatch.model.references import OPENING, Lookup, as_text, expand
from dagdispatch.model.results import Packed, read_result
from dagdispatch.model.states import SUCCESS
from dagdispatch.model.task import Task
from dagdispatch.state.codec import decode_task
from dagdispatch.state.inputs import Input, Reader
from dagdispatch.state.messages import Attempt, JobPayload, RunContext, decode_context
from dagdispatch.state.server import Server
from dagdispatch.storage.trees import RUN_DIR
from dagdispatch.worker.endings import Ending, TaskError, succeeded
from dagdispatch.worker.folders import RunFolders, instance_folder
from dagdispatch.worker.holdings import variables
from dagdispatch.worker.items import own_values
from dagdispatch.worker.relay import Requests
from dagdispatch.worker.results import Results

T = TypeVar("T")
_OPENING = OPENING.encode()
_MOST_FETCHED_AHEAD = 100
_PLAIN_INPUT = Input(SUCCESS, None, None)


def _read_small(text: bytes) -> Any:
    try:
        return json.decode(text)  # It takes a tenth of the time.
    except (ValueError, DecodeError):
        return read_result(text)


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
    """Where calls' modules are looked for first. The last is the worker's folder."""
    imports: Sequence[str] = ()
    relay: int = -1
    """The descriptor on which to ask the supervisor for storage."""
    in_a_fleet: bool = False
    """Other workers, which may have other disks, run tasks of the same runs."""


class RunningJob:
    def __init__(
        self,
        payload: JobPayload,
        raw: bytes,
        setup: Setup,
        reader: Reader,
        requests: Requests,
        timing: Timing,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        self.timing = timing
        self.devices = payload.devices
        self.is_tiny = payload.quick
        self.has_references = _OPENING in raw or payload.devices is not None
        """Whether its tasks must be expanded: for references, or for the variables of
        `requests`."""
        self.run = payload.run
        self._token = payload.token
        self.fence = payload.fence
        self.guarded = payload.guarded
        self.attempts = payload.attempts
        self.reader = reader
        self.site = payload.site
        self.fingerprinted = payload.upstream
        self.revision = payload.revision
        self._requests = requests
        self._meanwhile = meanwhile
        self._context = payload.context
        self._setup = setup

    @property
    def context(self) -> RunContext:
        """A fresh copy, so that a task that changes its params does not change its neighbour's."""
        return decode_context(self._context)

    @cached_property
    def results(self) -> Results:
        return Results(self._requests, self.run, self.site)

    def ask(self, question: Callable[..., T], *args: object) -> T:
        """Put a question to the server, waiting out an outage and the recovery after it.

        If the task must stop meanwhile, the supervisor ends the wait.
        """
        self.timing(on=False)
        try:
            while True:
                try:
                    self.reader.confirm(self._token)
                    return question(*args)
                except ServerError:
                    self._meanwhile()
                    sleep(self._setup.clocks.reconnect)
        finally:
            self.timing(on=True)

    def lookup(
        self, task: Task, env: Mapping[str, str] | None = None, *, unpickle: bool = False
    ) -> Lookup:
        load = partial(self.load, unpickle=unpickle, hands_back=True)
        return lookup_for(task, self.context.params, self._result, env, load)

    def expanded(self, task: Task) -> Task:
        """With the references in `env` and `run` given their values. A shell script holds none."""
        if not (task.env or task.requests or isinstance(task.run, list | tuple)):
            return task
        lookup = self.lookup(task, self._setup.variables)
        env = {name: as_text(value) for name, value in expand(task.env, lookup).items()}
        run = task.run if isinstance(task.run, str) else expand(task.run, lookup)
        return task.with_keys(run=run, env=variables(task.requests, self.devices or {}) | env)

    def arguments(self, task: Task) -> Any:
        plain = partial(self.lookup, env=self._setup.variables, unpickle=True)
        where = self.run, self.site and tuple(self.site.paths)
        return expand_arguments(task.args, own_values(task, task.args, plain, where))

    def load(self, packed: Packed, *, unpickle: bool, hands_back: bool = False) -> Any:
        load = partial(self.results.load, packed, unpickle=unpickle, hands_back=hands_back)
        self.timing(on=False)
        try:
            return load()
        except MissingBlobError:
            return self.ask(load)  # A server that has restarted may be yet to take it over.
        finally:
            self.timing(on=True)

    def success(self, value: Any) -> Ending:
        if type(value) is int and value.bit_length() < 64:
            return succeeded(str(value))
        self.timing(on=False)
        try:
            return succeeded(None if value is None else self.results.pack(value))
        except StorageError as error:
            raise TaskError(f"its result could not be stored. {error}") from None
        finally:
            self.timing(on=True)

    def inputs(self, attempt: Attempt, task: Task) -> dict[str, Input]:
        """The task's dependencies, by the ids that its own graph gives them."""
        if attempt.plain_inputs or not task.depends_on:
            found = dict.fromkeys(task.depends_on, _PLAIN_INPUT)
        elif attempt.small_inputs and len(task.depends_on) <= _MOST_FETCHED_AHEAD:
            small = self._small_results
            found = {id: Input(SUCCESS, _read_small(small[id]), None) for id in task.depends_on}
        else:
            self.reader.rewrite = self.results.localized
            found = self.ask(self.reader.inputs, self.run, task.depends_on)
        prefix = task.scope.get("prefix", "")
        return {name.removeprefix(prefix): given for name, given in found.items()}

    @property
    def is_shipped(self) -> bool:
        return bool(self.site and self.site.paths)

    def root_dir(self) -> str:
        if self.site and self.site.paths:
            return f"{self.site.paths[0]}/{RUN_DIR}"
        records = partial(self.ask, self.reader.records, self.run)
        return self._setup.folders.make(self.run, self.context.resumes, records)

    def run_dir(self, task: Task) -> str:
        return instance_folder(self.root_dir(), task.scope.get("instances", ()))

    @cached_property
    def _small_results(self) -> dict[str, bytes]:
        """The results of all its attempts' dependencies that are small, read in one round trip."""
        needs = (decode_task(each.row).depends_on for each in self.attempts if each.small_inputs)
        tasks = [*{id for each in needs if len(each) <= _MOST_FETCHED_AHEAD for id in each}]
        self.reader.rewrite = self.results.localized
        return self.ask(self.reader.texts, self.run, tasks) if tasks else {}

    def _result(self, task_id: str) -> Any:
        if text := self._small_results.get(task_id):
            return _read_small(text)
        self.reader.rewrite = self.results.localized
        return self.ask(self.reader.result, self.run, task_id)
