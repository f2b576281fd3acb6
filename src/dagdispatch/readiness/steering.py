"""What operators and outside executors ask of a run."""

from itertools import islice

from dagdispatch.errors import NotFoundError, RefusedError
from dagdispatch.graph.errors import quoted
from dagdispatch.readiness.deciding import verdict_on
from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.header import Header, Reset
from dagdispatch.readiness.jobs import Job, marked
from dagdispatch.readiness.nodes import NO_NOTES, Node
from dagdispatch.readiness.records import Notes, Record
from dagdispatch.readiness.resets import check_reset
from dagdispatch.readiness.rules import RUN
from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import (
    BLOCKED,
    CANCELLED,
    FAILED,
    FINISHED,
    MARKS,
    PAUSED,
    RUNNING,
    SKIPPED,
    SUCCESS,
    Detail,
    Outcome,
)


def cancel(run: Run, *, force: bool = False) -> None:
    _require_unfinished(run)
    run.engine.stop(run, CANCELLED, "the run was cancelled", force=force)


def pause(run: Run) -> None:
    _require_unfinished(run)
    if run.header.stopping:
        raise RefusedError(f"Run {run.id} is stopping, so it cannot be paused.")
    run.set_header(run.header._replace(state=PAUSED))


def resume(run: Run) -> None:
    _require_unfinished(run)
    run.set_header(run.header._replace(state=RUNNING))


def retry(run: Run, redo: list[str]) -> int:
    """Begin to reset what failed, and the tasks in `redo`; `finish_reset` does the rest.

    Returns how many tasks that is.
    """
    header = run.header
    if header.stopping and header.ended is None:
        raise RefusedError(f"Run {run.id} is still stopping. Retry it once it has ended.")
    reset = Reset([_find(run, task).id for task in redo], failures=True)
    affected = check_reset(run, reset)
    if affected or header.stopping:
        state = PAUSED if run.paused else RUNNING
        run.set_header(Header(state, reset=reset, started=run.engine.now))
    return affected


def mark(
    run: Run, task: str, state: str, result: str | None, token: str | None, *, force: bool = False
) -> None:
    """Put a task into a finished state. If that begins a reset, `finish_reset` must follow."""
    if state not in MARKS:
        raise RefusedError(f"A task is marked success, failed or skipped, not {quoted(state)}.")
    node, engine = _find(run, task), run.engine
    job = next((job for job in engine.jobs_of(run) if task in job.tasks), None)
    if token and (job is None or job.ticket.token != token):
        raise RefusedError(f"That claim on {quoted(task)} has ended; the task is {node.state}.")
    if node.policy.task.external and not (token or force):
        _refuse_overruling(node, job, state, result)
    if job and node.policy.task.external:
        detail = Detail(result, "reported as failed" if state == FAILED else None)
        outcome = Outcome(task, state, job.started or engine.now, engine.now, detail)
        engine.report(job.ticket.token, job.worker or "", [outcome])
    elif job:
        notes: Notes = node.notes | {"marking": (state, result)}
        record = Record(node.state, node.attempts, job.ticket.issued, job.started, None, job.worker)
        run.move(node, record._replace(notes=notes), f"stopping, to be marked {state}")
        engine.stop_job(job)
    elif node.state not in FINISHED:
        _mark_pending(run, node, state, result)
    elif state == SUCCESS and node.policy.task.external and _was_ruled_out(node):
        raise RefusedError(
            f"{quoted(task)} is {node.state}, so marking it would start consumers that were ruled "
            "out. `dagdispatch why` gives the cause."
        )
    elif node.state != state or result is not None:
        _mark_finished(run, node, state, result)


def _refuse_overruling(node: Node, job: Job | None, state: str, result: str | None) -> None:
    """Of two people who answer for one external task, the first stands."""
    if job:
        raise RefusedError(
            f"{quoted(node.id)} is claimed by {job.worker}. Give that claim's --token, or "
            "overrule it with --force."
        )
    decided = node.state in (SUCCESS, FAILED) or node.notes.get("how") == "marked" or node.attempts
    if node.state in MARKS and decided and (node.state != state or result is not None):
        raise RefusedError(
            f"{quoted(node.id)} has already ended: {node.state}. To overrule that, use --force."
        )


def claim(run: Run, most: int, claimer: str, lease: float | None) -> list[Job]:
    """Grant the next ready external tasks of a run to someone outside."""
    engine = run.engine
    engine.catch_up()
    room = max(0, min(most, len(run.nodes))) if engine.admitting else 0
    grants = islice(engine.admission.admit_from(run.share, EXTERNAL), room)
    jobs = [engine.open(grant, engine.now + lease if lease else None) for grant in grants]
    for job in jobs:
        engine.claimed(job.ticket.token, claimer, engine.now)
    return jobs


def _find(run: Run, task: str) -> Node:
    if task not in run.nodes:
        raise NotFoundError(f"Run {run.id} has no task {quoted(task)}.")
    return run.nodes[task]


def _require_unfinished(run: Run) -> None:
    if run.header.ended is not None:
        raise RefusedError(f"Run {run.id} has already ended: {run.header.state}.")


def _mark_pending(run: Run, node: Node, state: str, result: str | None) -> None:
    if node.members is not None:
        raise RefusedError(f"{quoted(node.id)} ends when its members do. Mark those instead.")
    if node.policy.task.external and state == SUCCESS and not _is_ready(run, node):
        raise RefusedError(
            f"{quoted(node.id)} is not ready, so marking it would let its consumers start too "
            "soon. `dagdispatch why` says what it waits for."
        )
    run.engine.withdraw(node)
    run.engine.timers.cancel((node, "due"))
    node.notes = NO_NOTES
    run.settle(node, state, marked(run, node, state, result))
    run.engine.attend(run)


def _is_ready(run: Run, node: Node) -> bool:
    if node.policy.task.when is None:
        return verdict_on(node) == RUN
    return node.decided and node not in run.questions


def _was_ruled_out(node: Node) -> bool:
    return node.state == BLOCKED or (node.state == SKIPPED and node.policy.task.when is not None)


def _mark_finished(run: Run, node: Node, state: str, result: str | None) -> None:
    """A cancel stands until `retry`, but a failure that was put right stops the run no longer."""
    before, now = run.header, run.engine.now
    header = before._replace(reset=Reset([], after=[node.id]), ended=None)
    if before.ended is None:
        check_reset(run, Reset([], after=[node.id]))
    elif before.stopping == FAILED and node.state == FAILED != state:
        header = Header(reset=header.reset, started=now)
    else:
        header = header._replace(state=RUNNING, started=now)
    notes = marked(run, node, state, result)
    run.move(node, Record(state, node.attempts, ended=now, notes=notes), "marked")
    run.set_header(header)
    if state == FAILED:
        run.fail_fast(node)
