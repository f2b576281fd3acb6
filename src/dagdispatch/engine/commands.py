"""What operators and outside executors ask of a run, and the resets that follow from it."""

from collections.abc import Generator, Sequence
from itertools import islice

from dagdispatch.engine import jobs
from dagdispatch.engine.context import LiveJob
from dagdispatch.engine.deciding import verdict_on
from dagdispatch.engine.nodes import Node
from dagdispatch.engine.run import PAGE, Run, Slices, pages
from dagdispatch.errors import NotFoundError, RefusedError
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.records import NO_NOTES, Claim, Header, Notes, Record, Reset, stamp_of
from dagdispatch.model.rules import RUN, stays_on_retry
from dagdispatch.model.seen import require_seen
from dagdispatch.model.states import (
    BLOCKED,
    CANCELLED,
    FAILED,
    FINISHED,
    MARKS,
    PAUSED,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCESS,
    Detail,
)
from dagdispatch.phrases import quoted


def check_seen(run: Run, seen: str, tasks: Sequence[str]) -> None:
    require_seen(seen, run.header, _find(run, tasks[0]).state if tasks else "")


def cancel(run: Run, *, force: bool = False, reason: str = "the run was cancelled") -> None:
    _require_unfinished(run)
    run.stop(CANCELLED, reason, force=force)


def pause(run: Run) -> None:
    _require_unfinished(run)
    if run.header.stopping:
        raise RefusedError(f"Run {run.id} is stopping, so it cannot be paused.")
    run.set_header(run.header._replace(state=PAUSED))


def resume(run: Run) -> None:
    _require_unfinished(run)
    run.set_header(run.header._replace(state=RUNNING))


def retry(run: Run, redo: list[str], stale: Sequence[str] = ()) -> int:
    """Begin to reset what failed, and the tasks in `redo`. Returns how many tasks that is."""
    header = run.header
    _require_sound(run)
    if header.stopping and header.ended is None:
        raise RefusedError(f"Run {run.id} is still stopping. Retry it once it has ended.")
    reset = Reset([_find(run, task).id for task in redo], True, [], [*filter(run.nodes.get, stale)])
    affected = _check_reset(run, reset)
    if affected or header.stopping:
        state = PAUSED if run.paused else RUNNING
        run.set_header(_begun_again(run, reset)._replace(state=state))
    return affected


def claim(run: Run, most: int, claimer: str, lease: float | None) -> list[Claim]:
    """Give the next ready external tasks of a run to someone outside."""
    context, claims = run.context, []
    admitted = context.admission.admit_from(run.queues, EXTERNAL)
    for allocation in islice(admitted, max(0, min(most, len(run.nodes)))):
        live = jobs.open_job(run, allocation, lease)
        jobs.claim_job(run, live, claimer, context.now)
        job, node = live.job, allocation.items[0]
        claims.append(Claim(node.id, job.token, node.attempts, job.fence, job.expires))
    return claims


def renew(run: Run, token: str, lease: float | None) -> Claim:
    """Let a claim last for `lease` from now, or else for as long as it was first given."""
    context = run.context
    live = context.jobs.get(token)
    if not (live and live.job.run == run.id and live.job.demand.queue == EXTERNAL and live.tasks):
        raise RefusedError(f"Run {run.id} has no such claim: it has ended, or it lapsed.")
    node = run.nodes_of(live)[0]
    if live.stopping:
        raise RefusedError(f"That claim on {quoted(node.id)} has ended; the task is being stopped.")
    if lease := lease or live.job.lease:
        jobs.amend(run, live, live.job._replace(expires=context.now + lease, lease=lease))
        context.timers.set(("lapse", token), context.now + lease)
    return Claim(node.id, token, node.attempts, live.job.fence, live.job.expires)


def mark(
    run: Run, task: str, state: str, result: str | None, token: str | None, *, force: bool = False
) -> None:
    """Put a task into a finished state. That may begin a reset."""
    if state not in MARKS:
        raise RefusedError(f"A task is marked success, failed or skipped, not {quoted(state)}.")
    _require_sound(run)
    node = _find(run, task)
    live, external = run.job_of(node), node.policy.task.external
    if token and (live is None or live.job.token != token):
        raise RefusedError(f"That claim on {quoted(task)} has ended; the task is {node.state}.")
    if external and not (token or force):
        _refuse_overruling(node, live, state, result)
    if live and external:
        detail = Detail(result, "reported as failed" if state == FAILED else None)
        jobs.report_external(run, live, node, state, detail)
    elif live:
        notes = node.notes._replace(marking=(state, result))
        facts = node.attempts, live.job.issued, live.started, None, live.worker
        run.move(node, Record(node.state, *facts, notes), f"stopping, to be marked {state}")
        run.stop_if_unwanted(live)
        if not live.worker:
            run.context.changes.recalled.append(live.job)
    elif node.state not in FINISHED:
        _mark_pending(run, node, state, result)
    elif state == SUCCESS and external and _was_ruled_out(node):
        raise RefusedError(
            f"{quoted(task)} is {node.state}, so marking it would start consumers that were ruled "
            "out. `dagdispatch why` gives the cause."
        )
    elif node.state != state or result is not None:
        _mark_finished(run, node, state, result)


def _find(run: Run, task: str) -> Node:
    if task not in run.nodes:
        raise NotFoundError(f"Run {run.id} has no task {quoted(task)}.")
    return run.nodes[task]


def _begun_again(run: Run, reset: Reset) -> Header:
    old = run.header
    fresh = Header(reset=reset, started=run.context.now, resets=old.resets + 1)
    return fresh._replace(forgotten=old.forgotten, dropped=old.dropped)


def _require_sound(run: Run) -> None:
    if run.policies.problem:
        raise RefusedError(f"Run {run.id} cannot go on: {run.policies.problem}")


def _require_unfinished(run: Run) -> None:
    if run.header.ended is not None:
        raise RefusedError(f"Run {run.id} has already ended: {run.header.state}.")


def _refuse_overruling(node: Node, live: LiveJob | None, state: str, result: str | None) -> None:
    """Refuse a second answer for an external task that is claimed or decided."""
    if live:
        raise RefusedError(
            f"{quoted(node.id)} is claimed by {live.worker}. Give that claim's --token, or "
            "overrule it with --force."
        )
    decided = node.state in (SUCCESS, FAILED) or node.notes.how == "marked" or node.attempts
    if node.state in MARKS and decided and (node.state != state or result is not None):
        raise RefusedError(
            f"{quoted(node.id)} has already ended: {node.state}. To overrule that, use --force."
        )


def _mark_pending(run: Run, node: Node, state: str, result: str | None) -> None:
    if node.members is not None:
        raise RefusedError(f"{quoted(node.id)} ends when its members do. Mark those instead.")
    if node.policy.task.external and state == SUCCESS and not _is_ready(run, node):
        raise RefusedError(
            f"{quoted(node.id)} is not ready, so marking it would let its consumers start too "
            "soon. `dagdispatch why` says what it waits for."
        )
    run.withdraw(node)
    run.settle(node, state, jobs.marked(run, node, state, result))
    run.stir()


def _is_ready(run: Run, node: Node) -> bool:
    if node in run.behind or (
        node.policy.task.delay and node in run.retrying and not node.attempts
    ):
        return False
    if not node.policy.resolved:
        return verdict_on(run, node) == RUN
    return node.decided and node not in run.unresolved


def _was_ruled_out(node: Node) -> bool:
    return node.state == BLOCKED or (node.state == SKIPPED and node.policy.task.when is not None)


def _mark_finished(run: Run, node: Node, state: str, result: str | None) -> None:
    """Overrule a task that has ended, and begin to reset what follows it.

    A cancelled run stays so until `retry`. A run that this task's failure stopped goes on.
    """
    before, now, reset = run.header, run.context.now, Reset([], after=[node.id])
    header = before._replace(reset=reset, ended=None, resets=before.resets + 1)
    if before.ended is None:
        _check_reset(run, reset)
    elif before.stopping == FAILED and node.state == FAILED != state:
        header = _begun_again(run, reset)
    else:
        header = header._replace(state=RUNNING, started=now)
    notes, old = jobs.marked(run, node, state, result), node.notes
    if old.changes or old.turn:
        notes = notes._replace(view=old.view, changes=old.changes, turn=old.turn)
    elif run.views.used:
        notes = run.views.without_attempt(node, notes)
    record = Record(state, node.attempts, ended=now, notes=notes)
    if node.policy.fingerprinted:
        record = record._replace(notes=run.with_fingerprint(node, record))
    run.move(node, record, "marked")
    node.stamp = stamp_of(record, node.policy.task)
    run.set_header(header)
    if state == FAILED:
        run.fail_fast(node)


def finish_reset(run: Run) -> Slices:
    """Put the tasks of `run.header.reset` back to pending. It can be cut off and begun again."""
    if reset := run.header.reset:
        affected, asked = (yield from _affected(run, reset)), set(reset.redo)
        # The failures go last: if this is cut off, the others are found from them again.
        last = [node for node, replaced in affected.items() if not replaced]
        for page in pages([*filter(affected.get, affected), *reversed(last)]):
            for node in page:
                _reset_one(run, node, asked=node.id in asked, replaced=affected[node])
            run.drop_changes()
            yield
        run.set_header(run.header._replace(reset=None))
    yield from run.survey()


def _check_reset(run: Run, reset: Reset) -> int:
    """How many tasks it reaches. Refuses if one of them is in flight."""
    affected = run.now_or_later(Reset, _affected(run, reset))
    for node in (node for live in run.jobs() for node in run.nodes_of(live)):
        if node in affected or any(affected.get(owner) for owner in node.lineage()):
            raise RefusedError(
                f"{quoted(node.id)} is {node.state}, and rests on what would be replaced. "
                "Wait for it, or cancel the run first."
            )
    return len(affected)


def _affected(run: Run, reset: Reset) -> Generator[None, None, dict[Node, bool]]:
    """The tasks to reset, the starting points first; true if their own inputs are replaced.

    Whatever is downstream of a task that runs again is reset too, so that no result rests on a
    replaced one. The walk ends at a completed task. It ends at a marked one too, unless that is an
    approval of what is being replaced, a group, or downstream of a task that was named.
    """
    affected: dict[Node, bool] = {}
    for page in pages(run.nodes.values() if reset.failures else ()):
        affected |= dict.fromkeys(filter(_is_to_be_retried, page), False)
        if len(page) == PAGE:
            yield
    named = [run.nodes[task] for task in (*reset.redo, *reset.stale)]
    others = [*affected, *(run.nodes[task] for task in reset.after)]
    affected.update(dict.fromkeys(named, True))
    # A run that stays stopped has been cleaned up after, and nothing else of it will run.
    cleans_up_again, cleaned = not run.header.stopping or reset.failures, set()
    seen: set[Node] = set()
    for walk in (named, others):
        for node in (each for each in walk if each not in seen):
            seen.add(node)
            if not len(seen) % PAGE:
                yield
            followers, group = node.dependents, node.group
            if group.owner:
                affected.setdefault(group.owner, False)
                walk.append(group.owner)
            if cleans_up_again and group not in cleaned and not node.policy.task.finally_:
                cleaned.add(group)
                followers = followers + group.finals
            for follower in followers:
                how = follower.notes.how
                stands = how == "marked" and not (walk is named or follower.policy.task.external)
                if not (stands or how == "completed") or follower.notes.members is not None:
                    walk.append(follower)
                    affected[follower] = True
    return affected


def _is_to_be_retried(node: Node) -> bool:
    if node.state not in (FAILED, BLOCKED, CANCELLED):
        return False
    above = node.group.owner.lineage() if node.group.owner else ()
    owners = ((each.state, each.notes.how, each.policy.task.allow_failure) for each in above)
    return not stays_on_retry(node.state, node.policy.task.allow_failure, owners)


def _reset_one(run: Run, node: Node, *, asked: bool, replaced: bool) -> None:
    old = node.notes
    redo = asked or (node.policy.task.completed and (node.state != PENDING or old.redo))
    members = None if replaced else old.members
    notes = Notes(redo=redo, members=members) if redo or members is not None else NO_NOTES
    attempts = _most_attempts(node) if replaced and old.members is not None else node.attempts
    if old.has_result:
        run.context.changes_of(run.id).results[node.id] = None
    run.views.discard(node)
    if old.due:
        run.context.timers.cancel(("time out", node))
    if node.state != PENDING or old != notes:
        run.move(node, Record(PENDING, attempts, notes=notes), "reset")


def _most_attempts(owner: Node) -> int:
    """The most attempts of a task or its members.

    Its next members count on from there, so that their output does not replace the old.
    """
    nodes = [owner]
    for node in nodes:
        if node.members:
            nodes += node.members.nodes
    return max(node.attempts for node in nodes)
