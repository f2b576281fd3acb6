"""`debug`: setting the scene for one task, and running it in a process of its own."""

import json
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from dagdispatch.debugging import files
from dagdispatch.debugging.attempt import Orders
from dagdispatch.debugging.files import Say
from dagdispatch.debugging.job import ReplayedJob, Scene
from dagdispatch.disk import remove_tree
from dagdispatch.engine.polls import NOT_YET, says_not_yet
from dagdispatch.errors import RefusedError, UsageError
from dagdispatch.local.session import LocalSession
from dagdispatch.model.references import WORKER_KEYS, task_references
from dagdispatch.model.states import FAILED, FINISHED, PENDING, SKIPPED, Detail
from dagdispatch.model.task import Task
from dagdispatch.phrases import counted, duration, quoted, some, some_quoted
from dagdispatch.queries.tasks import Tasks
from dagdispatch.queries.views import TaskView
from dagdispatch.queries.why import Explainer
from dagdispatch.session import Session
from dagdispatch.state.messages import RunContext
from dagdispatch.state.stored import RunInfo
from dagdispatch.worker.endings import Ending, exited
from dagdispatch.worker.environment import task_environment
from dagdispatch.worker.imports import READ_AT_START

_START: Final = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from dagdispatch.debugging.attempt import main; main(int(sys.argv[2]))"
)


@dataclass(frozen=True)
class Replayed:
    """How a task ended under `debug`. The run knows nothing of it."""

    run: str
    task: str
    state: str
    result: Any
    """In its JSON form."""
    error: str | None
    exit_code: int | None
    note: str | None
    not_held: list[str]
    """The limits that an attempt would have had."""


def replay(
    session: Session,
    run: str,
    id: str,
    *,
    pdb: bool,
    shell: bool,
    code: str | None,
    stdout: int | None,
    say: Say,
) -> Replayed:
    info, view = session.runs.summary(run).info, _replayable(session, run, id)
    task = view.task
    _check_options(task, pdb, shell, code)
    context = RunContext(info.name, info.params, shipment=info.shipment)
    limits = [*_limits(task, info)]
    say(f"Replaying {id} of run {run}: {_action(task)}")
    say("Nothing is recorded." + (f" It runs without {', '.join(limits)}." if limits else ""))
    with ExitStack() as undo:
        scratch = os.path.realpath(tempfile.mkdtemp(prefix="dagdispatch-debug-"))
        undo.callback(remove_tree, scratch)
        record = view.record
        began = record.started and max(record.started, record.queued or 0)
        scene = Scene(context, run, task, max(1, record.attempts), began, dict(os.environ), scratch)
        project = code and os.path.abspath(code)
        try:
            if info.shipment.snapshot:
                scene = files.as_shipped(session, scene, view.notes, project, info.path, undo, say)
            else:
                scene = files.in_place(session, scene, project, info.path, say)
        except OSError as error:
            raise UsageError(f"The task's files could not be prepared: {error}.") from None
        if shell:
            say("This shell has the task's folder and variables. Leave it with `exit`.")
        state, detail = _run(session, scene, pdb, shell, stdout)
    detail = detail or Detail()
    if task.poll and says_not_yet(state, detail, is_call=bool(task.call)) and not shell:
        state, detail = FAILED, Detail(error=NOT_YET, exit_code=detail.exit_code)
    elif state == FAILED and detail.exit_code in task.skip_on_exit and not shell:
        state, detail = SKIPPED, Detail(note=detail.error, exit_code=detail.exit_code)
    result = json.loads(detail.result or "null")
    state = FAILED if state not in FINISHED else state
    return Replayed(run, id, state, result, detail.error, detail.exit_code, detail.note, limits)


def _replayable(session: Session, run: str, id: str) -> TaskView:
    tasks = Tasks(session.runs, run)
    view = tasks.one(id)
    if view.members:
        members = some_quoted(tasks.causes(view) or view.members, most=3)
        count = counted(len(view.members), "task")
        raise UsageError(f"{quoted(id)} stands for {count}. Name one, such as {members}.")
    if not (view.task.run or view.task.call or view.task.expands):
        raise UsageError(f"{quoted(id)} has neither a command nor a call, so nothing can be run.")
    undone = view.state == PENDING and not all(
        record.state in FINISHED for record in tasks.records(view.task.depends_on)
    )
    was_tried = view.record.attempts or view.notes.note == NOT_YET
    if undone or not was_tried or view.task.expands:
        why = Explainer(session, run).why(id).reasons[0].text
        raise RefusedError(f"Run {run} has no attempt at {quoted(id)} to replay. {why}")
    return view


def _check_options(task: Task, pdb: bool, shell: bool, code: str | None) -> None:
    if pdb and shell:
        raise UsageError("Give either --pdb or --shell.")
    if pdb and not task.call:
        raise UsageError(f"--pdb is for a call, and {quoted(task.id)} is a command. Try --shell.")
    if code is not None and not os.path.isdir(code):
        raise UsageError(f"There is no folder {quoted(code)} to take the code from.")
    read = {str(path[0]) for root, path in task_references(task, WORKER_KEYS) if root == "env"}
    if unset := sorted(read - os.environ.keys()):
        raise UsageError(
            f"{quoted(task.id)} reads {some(unset)} from its worker's environment, which is not "
            "recorded. Set that here."
        )


def _action(task: Task) -> str:
    if isinstance(task.run, str):
        return task.run.strip()
    return task.call or shlex.join(task.run or ())


def _limits(task: Task, info: RunInfo) -> Iterator[str]:
    yield from (f"the mutex {name}" for name in task.mutex)
    for kind, stated in (("cap", info.limits.caps), ("rate", info.limits.rates)):
        if task.category in stated:
            yield f"the {kind} {task.category}"
    if task.category and task.category not in {*info.limits.caps, *info.limits.rates}:
        yield f"any cap on {task.category}"
    yield from (f"the budget {name}" for name in task.resources)
    yield from (f"the requested {name}" for name in task.requests)
    if task.timeout:
        yield f"the timeout of {duration(task.timeout)}"


def _run(session: Session, scene: Scene, pdb: bool, shell: bool, stdout: int | None) -> Ending:
    """Run the task in a child. The orders, and then its answer, go through one unnamed file."""
    job, server = ReplayedJob(session, scene), session.server
    home = str(session.server.home.root) if isinstance(session, LocalSession) else None
    task, base = job.expanded(job.task), task_environment(os.environ, server)
    at_start = {name: text for name, text in task.env.items() if READ_AT_START.fullmatch(name)}
    orders = Orders(server.url, home, server.namespace, scene, task, base, pdb, shell)
    package = str(Path(__file__).parents[2])
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(pickle.dumps(orders))
        process = subprocess.Popen(
            [sys.executable, "-P", "-B", "-c", _START, package, str(file.fileno())],
            env=base | at_start,
            pass_fds=[file.fileno()],
            stdout=stdout,
        )
        try:
            while process.returncode is None:
                with suppress(KeyboardInterrupt):  # That is for the task, or for pdb.
                    process.wait()
        finally:
            process.terminate()
        file.seek(0)
        answer: Ending | Orders | None = pickle.loads(text) if (text := file.read()) else None
    return exited(process.returncode) if not answer or isinstance(answer, Orders) else answer
