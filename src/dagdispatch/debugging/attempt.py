"""The process in which `debug` runs a task. It has the user's terminal."""

import os
import pdb
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import NamedTuple

from dagdispatch.debugging.job import ReplayedJob, Scene
from dagdispatch.errors import DagDispatchError
from dagdispatch.local.home import Home
from dagdispatch.local.on_demand import LocalServer
from dagdispatch.model.references import expand_patterns
from dagdispatch.model.states import FAILED, SKIPPED, SUCCESS, Detail
from dagdispatch.model.task import Task
from dagdispatch.session import Session
from dagdispatch.storage.patterns import Patterns
from dagdispatch.worker import calls, current, site
from dagdispatch.worker.commands import Commands
from dagdispatch.worker.endings import Ending, TaskError, exited, lacks_outputs
from dagdispatch.worker.environment import Environment
from dagdispatch.worker.interpreter import Interpreter
from dagdispatch.worker.usage import Meter


class Orders(NamedTuple):
    url: str
    home: str | None
    """Of the local server, if the run is on that."""
    namespace: str
    scene: Scene
    task: Task
    """With the references in its `env` and `run` filled in."""
    variables: Mapping[str, str]
    pdb: bool
    shell: bool


class _InTheTerminal(Commands):
    """A command stays in the terminal's process group, so it can read keys and gets Ctrl-C."""

    def spawn(self, arguments: Sequence[str], env: Mapping[bytes, bytes]) -> int:
        defaults = signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return os.posix_spawnp(arguments[0], [*arguments], env, setsigdef=defaults)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise TaskError(f"cannot run {arguments[0]!r}: {reason}") from None

    def wait(self, pid: int) -> int:
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(pid, number))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with open(descriptor, "r+b") as file:
        file.seek(0)
        orders: Orders = pickle.load(file)
        file.seek(0)
        file.truncate()
        process = os.getpid()
        try:
            ending = _attempt(orders)
        except DagDispatchError as error:
            ending = FAILED, Detail(error=str(error))
        if os.getpid() == process:  # A task may fork.
            pickle.dump(ending, file)


def _attempt(orders: Orders) -> Ending:
    scene, task = orders.scene, orders.task
    if orders.home:
        session = Session(LocalServer(Home(orders.home), orders.namespace))
    else:
        session = Session.at(orders.url, orders.namespace)
    if scene.own_path:
        os.chdir(scene.own_path[0])
    environment = Environment(site.enter(scene.site, {**orders.variables, "PWD": os.getcwd()}))
    job, env = ReplayedJob(session, scene), environment.checked(task)
    context = current.running = current.Context(job, job.attempts[0], task)
    if task.call and not orders.shell:
        own = scene.own_path or [os.getcwd()]
        path = site.import_path(scene.site, own, keep_workers=False)
        Interpreter(environment, task.scope.get("folder", ""), task.cwd).prepare(env, path, ())
        folder, ending = os.getcwd(), _call(job, task, stop=orders.pdb)
    else:
        environment.declare(env)
        environment.enter(task.cwd)
        commands = _InTheTerminal(
            f"{scene.scratch}/task", os.open(os.devnull, os.O_RDONLY), Meter()
        )
        if orders.shell:
            return commands.run(task.with_keys(run=[os.environ.get("SHELL") or "sh"]), context)
        folder, ending = os.getcwd(), commands.run(task, context)
    if ending[0] == SUCCESS:
        required = expand_patterns(task.all_outputs, job.lookup(task, scene.variables))
        if lacking := Patterns(required).lacking(folder):
            return FAILED, lacks_outputs(lacking)
    return ending


def _call(job: ReplayedJob, task: Task, *, stop: bool) -> Ending:
    try:
        return calls.run_call(job, task)
    except KeyboardInterrupt as error:
        ending, frames = exited(-signal.SIGINT), _of_the_task(error.__traceback__)
    except BaseException as error:
        frames = _of_the_task(error.__traceback__)
        ending = calls.raised(error.with_traceback(frames))
    if stop and frames and ending[0] not in (SUCCESS, SKIPPED):
        print(f"Stopped at {(ending[1] or Detail()).error}", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            pdb.post_mortem(frames)
    return ending


def _of_the_task(frames: TracebackType | None) -> TracebackType | None:
    ours = ("dagdispatch.", "asyncio.", "importlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(ours):
        frames = frames.tb_next
    return frames
