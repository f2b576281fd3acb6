"""A job from its opening to its close, and what the end of an attempt means for its task."""

from collections.abc import Sequence
from functools import cache
from typing import Final

from dagdispatch.admission.admission import Allocation
from dagdispatch.engine import polls
from dagdispatch.engine.context import LiveJob
from dagdispatch.engine.nodes import Node
from dagdispatch.engine.run import Run
from dagdispatch.model.demand import EXTERNAL, MUTEX
from dagdispatch.model.offers import Placement
from dagdispatch.model.records import NO_NOTES, ForgottenJob, Job, Notes, Record, amended, stamp_of
from dagdispatch.model.states import (
    CANCELLED,
    FAILED,
    FATAL,
    LOST,
    PENDING,
    QUEUED,
    RUNNING,
    SKIPPED,
    STOPPED,
    SUCCESS,
    Detail,
    Outcome,
)

LOST_RERUNS: Final = 3
_new: Final = tuple.__new__
"""Makes a named tuple in a third of the time."""
_ONLY_A_RESULT: Final = Detail()[1:]
_only_lacked: Final = cache(lambda kind: Notes(lacked=kind))
_with_result: Final = cache(lambda kind: Notes(has_result=True, lacked=kind))
"""The notes of most tasks that have any. Comparing or hashing others takes long."""


def open_job(run: Run, allocation: Allocation[Node], lease: float | None = None) -> LiveJob:
    """Queue the tasks that admission has let through."""
    context, ids = run.context, [node.id for node in allocation.items]
    fence = context.fence = max(context.fence + 1, int(context.now * 1_000_000))
    context.fence += len(ids) - 1  # Each task of a batch has its own.
    token, demand = f"{context.random.getrandbits(64):016x}", allocation.demand
    expires = context.now + lease if lease else None
    timing = context.now, allocation.quick, allocation.period, expires, allocation.placement
    if expires:
        context.timers.set(("lapse", token), expires)
    return _open(run, Job(token, run.id, demand, ids, fence, *timing, lease), allocation)


def adopt(run: Run, job: ForgottenJob) -> bool:
    """Open a job again, if its tasks are just where they were, with the same inputs."""
    nodes, context = [run.nodes[task] for task in job.attempts if task in run.nodes], run.context
    if not nodes or len(nodes) < len(job.attempts):
        return False
    for node in nodes:
        ready = node.state == PENDING and node.decided and not node.policy.expands
        if not ready or (node.attempts + 1, node.whole_basis()) != job.attempts[node.id]:
            return False
        view = run.views.for_attempt(node, run.header.dropped) if run.views.used else ""
        if view != job.views.get(node.id, ""):
            return False
    demand = nodes[0].policy.demand
    lacks = context.admission.obstacles(run.queues, demand)
    if any(lack.kind == MUTEX and lack.used for lack in lacks):
        return False
    placement = None if job.devices is None else Placement(job.worker, job.devices)
    allocation = context.admission.hold(run.queues, demand, placement)
    allocation.items = nodes
    for node in nodes:
        run.stop_waiting(node)
        node.notes = node.notes._replace(adopted=job.attempts[node.id][1])
    opened = Job(
        job.token, run.id, demand, [*job.attempts], job.fence, job.issued, placement=placement
    )
    claim_job(run, _open(run, opened, allocation), job.worker, job.started)
    return True


def _open(run: Run, job: Job, allocation: Allocation[Node]) -> LiveJob:
    context, nodes, lacked, issued = run.context, allocation.items, allocation.lacked, job.issued
    live = context.jobs[job.token] = context.opened[job.token] = LiveJob(job, allocation)
    record = None  # The tasks of a batch mostly share one, which is then encoded once.
    for node in nodes:
        notes = node.notes
        if lacked:
            notes = _only_lacked(lacked) if notes is NO_NOTES else amended(notes, lacked=lacked)
        if run.views.used:
            notes = amended(notes, view=run.views.for_attempt(node, run.header.dropped))
        if job.placement and (devices := job.placement.devices):
            listed = "; ".join(f"{name} {','.join(ids)}" for name, ids in devices.items())
            notes = amended(notes, devices=listed)
        if record is None or notes is not record.notes or node.attempts != record.attempts:
            record = _new(Record, (QUEUED, node.attempts, issued, None, None, None, notes))
        run.move(node, record)
        if heft := node.policy.heft:
            context.changes.moves += heft
    return live


def claim_job(run: Run, live: LiveJob, worker: str, when: float) -> None:
    if live.tasks and not (live.job.quick or live.worker):
        _start(run, live, run.nodes[next(iter(live.tasks))], worker, when)


def report(
    run: Run, live: LiveJob, worker: str, outcomes: Sequence[Outcome], running: str | None = None
) -> None:
    """Accept a report. With a task still `running`, the others are handed back."""
    _accept(run, live, outcomes, worker)
    if live.job.period:
        begun = len(live.job.tasks) - len(live.tasks) + (running is not None)
        _start_rate(run, live, run.context.now, begun)
    if running is None:
        close(run, live)
        return
    if running in live.tasks:
        for node in run.nodes_of(live):
            if node.id != running:
                _hand_back(run, live, node)
        node, now = run.nodes[running], run.context.now
        if node.state == QUEUED:
            since = outcomes[-1].ended if outcomes else live.job.issued
            node.policy.pace.observe(max(now - since, 0.05), 1)
            _start(run, live, node, worker, now)
    if len(live.tasks) < len(live.job.tasks):
        amend(run, live, live.job._replace(tasks=[*live.tasks]))
    run.stir()


def close(run: Run, live: LiveJob, *, lost: bool = False) -> None:
    """Free what a job holds. Its unreported tasks were never started, or their worker is `lost`."""
    context, job = run.context, live.job
    for node in run.nodes_of(live) if live.tasks else ():
        _hand_back(run, live, node, lost=lost)
    if job.period:
        _start_rate(run, live, context.now, len(job.tasks) if lost or live.inherited else 1)
    del context.jobs[job.token]
    changes = context.changes
    changes.amended.pop(job.token, None)
    changes.stops.pop(job.token, None)
    if not context.opened.pop(job.token, None):
        changes.closed.append(job)
        if live.stopping or live.inherited:
            changes.stopped.append(job.token)
    if job.demand.queue == EXTERNAL:
        context.timers.cancel(("lapse", job.token))
    context.admission.release(live.allocation)
    context.stirred[run.id] = None


def report_external(run: Run, live: LiveJob, node: Node, state: str, detail: Detail) -> None:
    now = run.context.now
    report(
        run, live, live.worker or "", [Outcome(node.id, state, live.started or now, now, detail)]
    )


def time_out(run: Run, node: Node) -> None:
    """An external task was not reported in time, or a polled one has not said yes."""
    now = run.context.now
    if not polls.is_overdue(node, now):
        return
    live = run.job_of(node) if node.state != PENDING else None
    if node.policy.task.external and live:
        report_external(run, live, node, FAILED, _timed_out(node))
    elif live:
        # One of a batch waits for its answer, or until the others have been handed back.
        run.context.timers.set(("time out", node), now + 1)
        if len(live.tasks) == 1 and not live.stopping:
            run.stop_job(live)
    elif node.state == PENDING and (node.policy.task.external or _is_in_admission(run, node)):
        run.withdraw(node)
        fail_unanswered(run, node)


def _is_in_admission(run: Run, node: Node) -> bool:
    """A polled task that is not there yet is found overdue by `make_ready` instead."""
    return node.decided and node not in run.unresolved


def fail_unanswered(run: Run, node: Node) -> None:
    run.stop_waiting(node)
    record = Record(FAILED, node.attempts + 1, ended=run.context.now)
    _conclude(run, node, FAILED, _timed_out(node), record)
    run.stir()


def _timed_out(node: Node) -> Detail:
    task = node.policy.task
    waited = f': it still said "{polls.NOT_YET}"' if task.poll else ""
    return Detail(error=f"timed out after {task.ready_timeout:g}s{waited}")


def marked(run: Run, node: Node, state: str, result: str | None) -> Notes:
    """The notes of a task that someone has put into `state`. Its result is replaced."""
    if result is not None or node.notes.has_result:
        run.context.changes_of(run.id).results[node.id] = result
    error = "marked as failed" if state == FAILED else None
    return Notes("marked", result is not None, error=error, members=node.notes.members)


def _start(run: Run, live: LiveJob, node: Node, worker: str, when: float) -> None:
    if live.job.period:
        _start_rate(run, live, when, 1)
    live.worker = worker
    if live.job.demand.queue != EXTERNAL:
        run.context.admission.claimed(live.allocation, worker)
    if node.state == QUEUED:
        live.started, notes = when, node.notes
        if notes is not NO_NOTES:
            notes = notes._replace(error=None, exit_code=None, note=None, retry_at=0, usage=None)
        record = Record(RUNNING, node.attempts + 1, live.job.issued, when, None, worker, notes)
        run.move(node, record, worker)
    if live.stopping or node.notes.marking:
        run.stop_job(live)


def _start_rate(run: Run, live: LiveJob, when: float, begun: int) -> None:
    """Begin the period in which a rate counts the `begun` tasks. Give back the others' starts."""
    job = live.job
    category, until = job.demand.category or "", when + job.period
    amend(run, live, job._replace(period=0.0))
    starts = starts_of(job.token, min(begun, len(job.tasks)))
    for start in starts:
        run.context.changes.cooling.append((start, category, until))
        run.context.timers.set(("cool", (start, category)), until)
    for _ in job.tasks[len(starts) :]:
        run.context.admission.cool(category)


def starts_of(token: str, tasks: int) -> list[str]:
    """The names by which a rate counts a job's attempts."""
    return [token, *(f"{token}+{place}" for place in range(1, tasks))]


def amend(run: Run, live: LiveJob, job: Job) -> None:
    live.job = job
    if job.token not in run.context.opened:
        run.context.changes.amended[job.token] = job


def _accept(run: Run, live: LiveJob, outcomes: Sequence[Outcome], worker: str) -> None:
    """Take the outcomes of tasks that are still this job's; any other is late or a repeat."""
    context, tasks, issued = run.context, live.tasks, live.job.issued
    changes, waited, ran = context.changes_of(run.id), context.changes.waited, context.changes.ran
    events = changes.events
    seconds, accepted, stamp, now = 0.0, 0, 0, context.now
    # A worker reads the server's clock a little late. No attempt may seem to start before its job
    # was opened, or to end after its report was read.
    lag = max(issued - outcomes[0].started, 0) if outcomes else 0
    for task, ending, started, ended, detail in outcomes:
        if task not in tasks:
            continue
        del tasks[task]
        # One that writes files ends its batch, so it counts as slow.
        seconds += 1 if detail and detail.changes and not detail.cached else ended - started
        if lag or ended > now:
            started, ended = min(started + lag, now), min(ended + lag, now)
        node = run.nodes[task]
        attempts = node.attempts
        if node.state == QUEUED:
            attempts += 1
            events.append((started, task, RUNNING, attempts, None))
        notes = node.notes
        plain = ending == SUCCESS and not node.policy.fingerprinted
        if plain and notes is not NO_NOTES:
            plain = notes.lacked is not None and notes is _only_lacked(notes.lacked)
        if plain and detail:
            # From a polled call, false is no success.
            plain = detail.result not in (None, "false") and detail[1:] == _ONLY_A_RESULT
            if plain:
                changes.results[task], notes = detail.result, _with_result(notes.lacked)
        record = _new(Record, (SUCCESS, attempts, issued, started, ended, worker, notes))
        if plain:
            node.stamp = stamp = stamp or stamp_of(record, node.policy.task)
            run.move(node, record)
            run.propagate(node)
        else:
            _conclude(run, node, ending, detail or Detail(), record)
        if node.state != PENDING:
            waited.append(started - (node.ready or issued))
            ran.append(ended - started)
        accepted += 1
    if accepted:
        node.policy.pace.observe(seconds, accepted)


def _hand_back(run: Run, live: LiveJob, node: Node, *, lost: bool = False) -> None:
    """A task will not be reported on. Unless it had started, that costs it nothing."""
    del live.tasks[node.id]
    now = run.context.now
    if node.state == RUNNING and lost:
        record = Record(
            FAILED, node.attempts, live.job.issued, live.started or now, now, live.worker
        )
        _conclude(run, node, LOST, Detail(), record)
    elif node.notes.marking:
        _conclude(run, node, STOPPED, Detail(), Record(attempts=node.attempts, ended=now))
    else:
        notes = node.notes._replace(alone=True) if lost else node.notes
        # A claim may never have reached its slot; a quick task runs only on its worker's word.
        attempts = node.attempts - (node.state == RUNNING and not live.job.quick)
        _requeue(run, node, attempts, notes, "worker lost" if lost else "handed back")


def _conclude(run: Run, node: Node, ending: str, detail: Detail, record: Record) -> None:
    """Decide what the end of an attempt means for its task. `record` holds the attempt's facts."""
    task, facts = node.policy.task, record[1:-1]
    if node.notes.marking:
        state, result = node.notes.marking
        notes = marked(run, node, state, result)
        notes = notes._replace(view=node.notes.view, changes=detail.changes)
        run.finish(node, Record(state, *facts, notes), "marked")
        return
    due = None
    if task.poll:
        not_yet, overdue = (
            polls.says_not_yet(ending, detail, is_call=node.policy.calls),
            polls.is_overdue(node, run.context.now),
        )
        if run.halts(node):
            ending, detail = (STOPPED, Detail()) if not_yet else (ending, detail)
        elif overdue and (not_yet or ending == STOPPED):
            ending, detail = FAILED, _timed_out(node)
        elif not_yet:
            _ask_later(run, node, record)
            return
        elif ending in (STOPPED, LOST):
            due = node.notes.due
        run.polling.discard(node.id)
    result, error, exit_code, cached, fingerprint, note, changes, sources, usage = detail
    if ending == FAILED and exit_code in task.skip_on_exit:
        ending, error, note = SKIPPED, None, error or "skipped"
    if has_result := ending == SUCCESS and result is not None:
        run.context.changes_of(run.id).results[node.id] = result
    notes = (Notes._replace if usage or fingerprint else amended)(
        node.notes,
        usage=usage,
        how="cached" if cached else None,
        has_result=has_result,
        fingerprint=fingerprint,
        sources=sources,
        error=error,
        exit_code=exit_code,
        note=note,
        retry_at=0,
        due=due,
        changes=changes,
    )
    if ending in (SUCCESS, SKIPPED):
        run.finish(node, Record(ending, *facts, notes), notes.how or note)
    elif not run.halts(node):
        _retry_or_fail(run, node, ending, record._replace(notes=notes))
    elif ending in (STOPPED, LOST):
        notes = notes._replace(error=None, note=run.header.reason or "cancelled")
        run.finish(node, Record(CANCELLED, *facts, notes), notes.note)
    else:
        run.finish(node, Record(FAILED, *facts, notes), error)


def _ask_later(run: Run, node: Node, record: Record) -> None:
    """Have a polled task asked again. A "not yet" spends no attempt."""
    context, first = run.context, node.id not in run.polling and not node.notes.due
    notes = polls.waiting(node, record.started or context.now, context.now)
    context.timers.cancel(("time out", node))
    run.polling.add(node.id)
    _requeue(run, node, record.attempts - 1, notes, polls.NOT_YET if first else None)


def _retry_or_fail(run: Run, node: Node, ending: str, record: Record) -> None:
    task, notes, now = node.policy.task, record.notes, run.context.now
    again = task.on_lost == "rerun"
    if ending == STOPPED:
        notes = notes._replace(error="its worker was shut down")
    elif ending == LOST:
        losses, what = notes.losses + 1, "its claim lapsed" if task.external else "worker lost"
        error = what if losses == 1 else f"{what} {losses} times"
        notes = notes._replace(losses=losses, alone=True, error=error)
        again = again and losses <= LOST_RERUNS
    else:
        notes = notes._replace(failures=notes.failures + 1)
        ruled_out = task.retry_on_exit and notes.exit_code not in task.retry_on_exit
        again = ending != FATAL and notes.failures <= task.retries and not ruled_out
        if again and task.retry_delay:
            doubled = task.retry_delay * 2.0 ** min(notes.failures - 1, 64)
            longest = vars(task).get("retry_max_delay", max(task.retry_max_delay, task.retry_delay))
            delay = min(doubled * run.context.random.uniform(1, 1.25), longest)
            notes = notes._replace(retry_at=now + delay)
    if not again:
        run.finish(node, record._replace(state=FAILED, notes=notes), notes.error)
        return
    started = record.started or now
    ran = notes.ran_before + (record.ended or started) - started
    first = notes.first_started or started
    notes = notes._replace(first_started=first, ran_before=ran, changes=None, fingerprint=None)
    run.context.timers.cancel(("time out", node))
    _requeue(run, node, record.attempts, notes, f"{notes.error}; will run again")


def _requeue(run: Run, node: Node, attempts: int, notes: Notes, text: str | None) -> None:
    run.move(node, Record(PENDING, attempts, notes=notes), text)
    node.decided = False
    run.agenda.append(node)
