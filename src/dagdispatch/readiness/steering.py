"""What operators and outside executors ask of a run."""

from collections.abc import Iterator
from itertools import islice

from dagdispatch.errors import NotFoundError, RefusedError
from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.header import Reset
from dagdispatch.readiness.jobs import Job, marked
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.records import Notes, Record
from dagdispatch.readiness.run import Chore, Run, pages
from dagdispatch.readiness.states import (
    BLOCKED,
    CANCELLED,
    FAILED,
    FINISHED,
    IN_FLIGHT,
    PAUSED,
    PENDING,
    RUNNING,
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
    affected = _check_reset(run, reset)
    if affected:
        state = PAUSED if run.paused else RUNNING
        run.set_header(type(header)(state, reset=reset, started=run.engine.now))
    return affected


def mark(run: Run, task: str, state: str, result: str | None, token: str | None) -> None:
    """Put a task into a finished state. If that begins a reset, `finish_reset` must follow."""
    node, engine = _find(run, task), run.engine
    job = next((job for job in engine.jobs_of(run) if task in job.tasks), None)
    if token and (job is None or job.ticket.token != token):
        raise RefusedError(f'That claim on "{task}" has ended; the task is {node.state}.')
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
    elif node.state != state or result is not None:
        _mark_finished(run, node, state, result)


def claim(run: Run, most: int, claimer: str, lease: float | None) -> list[Job]:
    """Grant the next ready external tasks of a run to someone outside."""
    engine = run.engine
    engine.catch_up()
    grants = islice(engine.admission.admit_from(run.share, EXTERNAL), most * engine.admitting)
    jobs = [engine.open(grant, engine.now + lease if lease else None) for grant in grants]
    for job in jobs:
        engine.claimed(job.ticket.token, claimer, engine.now)
    return jobs


def finish_reset(run: Run) -> Chore:
    """Put the tasks of `run.header.reset` back to pending. It can be cut off and begun again."""
    if reset := run.header.reset:
        # The tasks that the others are found from go last.
        for page in pages(reversed(affected := _affected(run, reset))):
            for node in page:
                _reset_one(run, node, node.id in reset.redo, undo_expansion=affected[node])
            yield
        run.set_header(run.header._replace(reset=None))
    yield from run.survey()


def _find(run: Run, task: str) -> Node:
    if task not in run.nodes:
        raise NotFoundError(f'Run {run.id} has no task "{task}".')
    return run.nodes[task]


def _require_unfinished(run: Run) -> None:
    if run.header.ended is not None:
        raise RefusedError(f"Run {run.id} has already ended: {run.header.state}.")


def _mark_pending(run: Run, node: Node, state: str, result: str | None) -> None:
    if node.members is not None:
        raise RefusedError(f'"{node.id}" ends when its members do. Mark those instead.')
    if (
        node.policy.task.external
        and state == SUCCESS
        and (not node.decided or node in run.questions)
    ):
        raise RefusedError(
            f'"{node.id}" is not ready, so marking it would let its consumers start too soon. '
            f"`dagdispatch why` says what it waits for."
        )
    if lane := run.share.lanes.get(node.policy.demand):
        run.engine.admission.withdraw(lane, lambda other: other is not node)
    node.notes = {}
    run.settle(node, state, marked(run, node, state, result))
    run.engine.attend(run)


def _mark_finished(run: Run, node: Node, state: str, result: str | None) -> None:
    reset = Reset([], after=[node.id])
    _check_reset(run, reset)
    notes = marked(run, node, state, result)
    run.move(node, Record(state, node.attempts, ended=run.engine.now, notes=notes), "marked")
    header = run.header._replace(reset=reset, ended=None)
    if run.header.ended is not None:
        header = header._replace(state=RUNNING, started=run.engine.now)
    run.set_header(header)


def _check_reset(run: Run, reset: Reset) -> int:
    affected = _affected(run, reset)
    for job in run.engine.jobs_of(run):
        for node in job.nodes():
            if node in affected or any(affected.get(owner) for owner in node.lineage()):
                raise RefusedError(
                    f'"{node.id}" is {node.state}, and rests on what would be replaced. '
                    "Wait for it, or cancel the run first."
                )
    return len(affected)


def _affected(run: Run, reset: Reset) -> dict[Node, bool]:
    """The tasks to reset, the starting points first; true if their own inputs are replaced.

    Whatever is downstream of a task that runs again is reset too, so that no result rests on a
    replaced one. Only a success that rests on nothing, marked or completed, ends the walk.
    """
    affected = dict.fromkeys(_failures(run) if reset.failures else (), False)
    affected.update((run.nodes[task], True) for task in reset.redo)
    walk = [*affected, *(run.nodes[task] for task in reset.after)]
    groups = set()
    for node in walk:
        followers = [(consumer, True) for consumer in node.dependents]
        if (group := node.group) not in groups:
            groups.add(group)
            if group.owner:
                followers.append((group.owner, False))
        if not node.policy.task.finally_ and (reset.failures or not run.header.stopping):
            followers += [(final, True) for final in group.finals]
        for follower, replaced in followers:
            if follower.notes.get("how") in ("marked", "completed"):
                continue
            if follower not in affected:
                walk.append(follower)
            affected[follower] = affected.get(follower, False) or replaced
    return affected


def _failures(run: Run) -> Iterator[Node]:
    """What failed or was cancelled. A tolerated failure stays: its consumers have used it."""
    for node in run.nodes.values():
        if node.state in (FAILED, CANCELLED, BLOCKED) and not any(
            each.state == FAILED and each.policy.task.allow_failure for each in node.lineage()
        ):
            yield node


def _reset_one(run: Run, node: Node, asked: bool, *, undo_expansion: bool) -> None:
    notes: Notes = {"note": "asked to run again"} if asked else {}
    if "members" in node.notes and not undo_expansion:
        notes["members"] = node.notes["members"]
    if node.notes.get("has_result"):
        run.engine.decisions.of(run).results[node.id] = None
    if node.state not in IN_FLIGHT and (node.state != PENDING or node.notes != notes):
        run.move(node, Record(PENDING, node.attempts, notes=notes or None), "reset")
