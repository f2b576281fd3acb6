"""One attempt at a task, inside a slot's process."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from dagdispatch.graph.references import as_text, expand
from dagdispatch.graph.task import Task
from dagdispatch.store.messages import Step, decode_row
from dagdispatch.worker import cache, current, leftovers
from dagdispatch.worker.calls import load, raised, run_call
from dagdispatch.worker.commands import Commands
from dagdispatch.worker.current import Context
from dagdispatch.worker.endings import PLAIN_SUCCESS, Ending
from dagdispatch.worker.environment import Environment, task_environment
from dagdispatch.worker.imports import READ_AT_START
from dagdispatch.worker.interpreter import Interpreter
from dagdispatch.worker.job import Job, Setup


class Attempts:
    """Runs attempts in one process: either commands, or calls that can share an interpreter."""

    def __init__(self, setup: Setup, prefix: str, lifeline: int) -> None:
        """Its files' paths start with `prefix`."""
        self.spent = False
        """The process must end."""
        self.interpreter: Interpreter | None = None
        self._setup = setup
        self._files = prefix, lifeline
        self._base = task_environment(setup.variables, setup.server)
        self._environment = Environment(self._base)
        self._failure: Ending | None = None

    def needs_new_python(self, job: Job) -> Mapping[str, str] | None:
        """The environment to start one with, if the job's first task is a call that needs it."""
        try:
            task = decode_row(job.steps[0].row).task
            env = self._declared(job, task) if task.call else {}
        except Exception:  # The attempt itself will fail with it.
            return None
        changes = self._environment.changes(env)
        return {**self._base, **env} if any(map(READ_AT_START.fullmatch, changes)) else None

    def prepare(self, job: Job) -> None:
        """Become the kind of process that the job's first task needs; with none, one for calls."""
        task = decode_row(job.steps[0].row).task if job.steps else None
        if task and not task.call:
            return
        folder, cwd = (task.scope.get("folder", ""), task.cwd) if task else ("", None)
        self.interpreter = Interpreter(self._environment, folder, cwd)
        try:
            env = self._declared(job, task) if task else {}
            self.interpreter.prepare(env, self._setup.import_path, self._setup.imports)
        except BaseException as error:
            self.refuse(error)

    def refuse(self, error: BaseException) -> None:
        """The process could not be prepared, so the task that it was for fails."""
        self._failure, self.spent = raised(error), True

    def is_stale(self) -> bool:
        return self.spent or bool(self.interpreter and self.interpreter.is_stale())

    def run(self, job: Job, step: Step) -> Ending | None:
        """None if the task needs another process."""
        if self._failure:
            return self._failure
        task, interpreter = decode_row(step.row).task, self.interpreter
        if (task.call is None) != (interpreter is None):
            return None
        context = current.running = Context(job, step, task)
        try:
            env = self._declared(job, task) if task.env or task.cwd else task.env
            action = task.args if task.call else task.run
            if job.has_references and not isinstance(action, str):
                action = expand(action, job.lookup(task, self._setup.variables))
            if interpreter and task.call:
                if not interpreter.serves(task.call, task.scope.get("folder", ""), task.cwd, env):
                    return None
                work = partial(run_call, task.call, action)
            else:
                self._environment.declare(env)
                self._environment.enter(task.cwd)
                work = partial(self._command, task, action, context)
            if task.cache is not None:
                work = partial(_cached, job, step, task, action, env, work)
            ending = interpreter.run(task.call, work) if interpreter and task.call else work()
        except Exception as error:
            ending = raised(error)
        current.running = None
        self.spent = interpreter.spent if interpreter else leftovers.has_children()
        return ending

    def _declared(self, job: Job, task: Task) -> Mapping[str, str]:
        env = task.env
        if job.has_references:
            lookup = job.lookup(task, self._setup.variables)
            env = {name: as_text(expand(value, lookup)) for name, value in env.items()}
        return self._environment.checked(env, task.cwd)

    @cached_property
    def _commands(self) -> Commands:
        return Commands(*self._files)

    def _command(self, task: Task, action: Any, context: Context) -> Ending:
        return self._commands.run(task, action, context) if action else PLAIN_SUCCESS


def _cached(
    job: Job,
    step: Step,
    task: Task,
    action: Any,
    env: Mapping[str, str],
    work: Callable[[], Ending],
) -> Ending:
    assert task.cache is not None
    lookup = job.lookup(task)
    definition = {
        "call": task.call,
        "args" if task.call else "run": action,
        "shell": task.shell,
        "cwd": task.cwd,
        "cache": task.cache,
        "item": task.scope.get("item"),
    }
    dependencies = {
        name: [given.state, given.result, given.cache_key]
        for name, given in job.inputs(step, task).items()
    }
    parts = {
        **cache.named("key", definition),
        **cache.named("the module of", {task.call: load(task.call).code} if task.call else {}),
        **cache.named("variable", {name: env[name] for name in task.env}),
        **cache.named("parameter", lookup.params),
        **cache.named("matrix value", lookup.matrix),
        **cache.named("dependency", dependencies),
    }
    return cache.CachedTask(job, task.id, task.cache, parts).reuse_or(work)
