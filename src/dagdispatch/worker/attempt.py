"""One attempt at a task, inside a slot's process."""

import os
from collections.abc import Mapping
from typing import Any

from dagdispatch.graph.references import as_text, expand
from dagdispatch.graph.task import Task
from dagdispatch.readiness.states import SUCCESS, Detail
from dagdispatch.store.messages import Step, decode_row
from dagdispatch.worker import cache, current
from dagdispatch.worker.calls import load, raised, run_call
from dagdispatch.worker.commands import Commands
from dagdispatch.worker.current import Context
from dagdispatch.worker.endings import PLAIN_SUCCESS, Ending
from dagdispatch.worker.job import Job
from dagdispatch.worker.surroundings import Surroundings


class Attempts:
    """Runs one slot's attempts. Its files' paths start with `prefix`."""

    def __init__(self, prefix: str, lifeline: int) -> None:
        self._pid = os.getpid()
        self._surroundings = Surroundings()
        self._commands = Commands(prefix, lifeline)

    def run(self, job: Job, step: Step) -> Ending:
        task = decode_row(step.row).task
        context = current.running = Context(job, step, task)
        try:
            ending = self._run(job, step, task, context)
        except BaseException as error:
            ending = raised(error)
        current.running = None
        self._surroundings.leave()
        if os.getpid() != self._pid:  # The task forked, and its child came back here too.
            os._exit(_exit_code(*ending))
        return ending

    def _run(self, job: Job, step: Step, task: Task, context: Context) -> Ending:
        action = task.args if task.call else task.run
        env = task.env
        if job.has_references:
            lookup = job.lookup(task, self._surroundings.worker_env)
            action = action if isinstance(action, str) else expand(action, lookup)
            env = {name: as_text(expand(value, lookup)) for name, value in task.env.items()}
        if env or task.cwd:
            self._surroundings.enter(env, task.cwd)
        if task.cache is None:
            return self._execute(job, task, action, context)
        cached = cache.CachedTask(
            job, task.id, task.cache, _key_parts(job, step, task, action, env)
        )
        return cached.reuse_or(lambda: self._execute(job, task, action, context))

    def _execute(self, job: Job, task: Task, action: Any, context: Context) -> Ending:
        if task.call:
            return run_call(task.call, action)
        if not action:
            return PLAIN_SUCCESS
        env = self._surroundings.encoded_env
        return self._commands.run(task, action, context, job.run_dir(), env)


def _exit_code(ending: str, detail: Detail | None) -> int:
    return 0 if ending == SUCCESS else (detail and detail.exit_code) or 1


def _key_parts(
    job: Job, step: Step, task: Task, action: Any, env: Mapping[str, str]
) -> dict[str, str]:
    """All that a cache key covers but the input files."""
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
    return {
        **cache.named("key", definition),
        **cache.named("the module of", {task.call: load(task.call).code} if task.call else {}),
        **cache.named("variable", env),
        **cache.named("parameter", lookup.params),
        **cache.named("matrix value", lookup.matrix),
        **cache.named("dependency", dependencies),
    }
