"""What must be true of the stored state after every commit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from dagdispatch.admission.admission import Admission
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.audit.bases import Bases
from dagdispatch.audit.reading import FleetReading, RunReading
from dagdispatch.clocks import SKEW
from dagdispatch.model.demand import BUDGET, CAP, MUTEX, Demand
from dagdispatch.model.offers import size_of
from dagdispatch.model.records import Record, Row
from dagdispatch.model.rules import RULES, RUN, TALLY_COLUMN, Tally, decide
from dagdispatch.model.states import (
    BLOCKED,
    CANCELLED,
    FAILED,
    FINISHED,
    IN_FLIGHT,
    PENDING,
    SKIPPED,
)
from dagdispatch.phrases import quoted
from dagdispatch.state.fleet import amounts_held
from dagdispatch.state.snapshot import RunSnapshot


class Finding(NamedTuple):
    key: tuple[object, ...]
    """The same in two passes if it is the same fault. It begins with the run, or None."""
    text: str
    may_pass: bool = False
    """A healthy system shows this for a moment, so it counts only if it lasts."""


def about(run: str, check: str, task: str, text: str) -> Finding:
    return Finding((run, check, task), f"Run {run}: task {quoted(task)} {text}.")


def check_run(run: RunReading) -> Iterator[Finding]:
    yield from _counts(run)
    yield from _header(run)
    yield from _jobs(run)
    if not run.header.reset:
        yield from _rules(run)


def check_fleet(at: FleetReading, runs: Sequence[RunReading]) -> Iterator[Finding]:
    yield from _locks(at)
    yield from _allocations(at, runs)
    yield from _placements(at)
    if at.settled:
        yield from _usage(at)
    for run in at.active - {run.info.id for run in runs}:
        yield Finding((run, "missing"), f"Run {run} is listed as unfinished, but is not stored.")
    for token, job in at.jobs.items():
        if job.run not in at.active:
            text = f"Job {token} is in flight, but its run {job.run} has ended or is gone."
            yield Finding((None, "stray", token), text)


def _placements(at: FleetReading) -> Iterator[Finding]:
    held = Counter[tuple[str, str, str]]()
    for job in at.jobs.values():
        worker, devices = job.placement or ("", {})
        if job.demand.requests and not worker:
            yield Finding((None, "unplaced", job.token), f"Job {job.token} was given no worker.")
        held.update({(worker, name, ""): amount for name, amount in job.demand.requests})
        held.update((worker, name, id) for name, ids in devices.items() for id in ids)
    for (worker, name, id), amount in held.items():
        info = at.fleet.workers.get(worker)
        if info and amount > (1 if id else size_of(info.offer.get(name, 0))) + 1e-6:
            what = f"{name} {id} twice" if id else f"more {name} than it offers"
            text = f"The jobs on worker {worker} hold {what}."
            yield Finding((None, "placement", worker, name, id), text, may_pass=True)


def _counts(run: RunReading) -> Iterator[Finding]:
    found = Counter(record.state for record in run.snapshot.records.values())
    found[PENDING] += run.size - found.total()
    said = run.counts.states
    wrong = [state for state in said | found if said.get(state, 0) != found[state]]
    if wrong:
        text = "; ".join(f"{said.get(s, 0)} {s}, but a recount gives {found[s]}" for s in wrong)
        yield Finding((run.info.id, "counts"), f"Run {run.info.id}: its counts say {text}.")


def _header(run: RunReading) -> Iterator[Finding]:
    id, ended = run.info.id, run.header.ended is not None
    if ended == run.listed_active:
        listed = "is still" if ended else "is not"
        text = f"Run {id} is {run.header.state}, and {listed} listed as unfinished."
        yield Finding((id, "listed"), text)
    for task in run.snapshot.rows if ended else ():
        if (state := run.snapshot.record(task).state) not in FINISHED:
            yield about(id, "left", task, f"is {state}, but the run has ended")


def _jobs(run: RunReading) -> Iterator[Finding]:
    id, snapshot = run.info.id, run.snapshot
    jobs = Counter(task for job in run.jobs for task in job.tasks)
    for task, record in snapshot.records.items():
        if record.state in IN_FLIGHT and jobs[task] != 1:
            yield about(id, "jobs", task, f"is {record.state}, and has {jobs[task]} jobs")
    for job in run.jobs:
        for task in job.tasks:
            state, row = snapshot.record(task).state, snapshot.rows.get(task)
            if state not in IN_FLIGHT:
                yield about(id, "jobs", task, f"is {state}, yet job {job.token} is for it")
            elif row and Demand.of(row.task, run.info.pool) != job.demand:
                yield about(id, "demand", task, "is in flight without all that it needs")


def _rules(run: RunReading) -> Iterator[Finding]:
    id, snapshot = run.info.id, run.snapshot
    bases = Bases(snapshot)
    others_finished = cache(lambda group: snapshot.finished(snapshot.ordinary(group)))
    for task, row in snapshot.rows.items():
        record = snapshot.record(task)
        if task in run.moved or not _was_judged(record, run.info.created):
            continue
        if not _follows_rule(snapshot, row, record):
            rule = row.task.trigger
            yield about(id, "rule", task, f"is {record.state}, against its trigger rule {rule}")
        elif record.notes.adopted is not None and bases.differs(task, record.notes.adopted):
            yield about(
                id, "basis", task, "was adopted, though its inputs were not the accepted ones"
            )
        elif row.task.finally_ and not others_finished(row.group):
            yield about(id, "rule", task, f"is {record.state}, ahead of the tasks that it follows")
        elif (
            record.state in FINISHED
            and snapshot.expanded(task)
            and not snapshot.finished(snapshot.groups.get(task, ()))
        ):
            yield about(id, "rule", task, f"is {record.state}, before its members have ended")


def _was_judged(record: Record, created: float) -> bool:
    """Whether this run's engine moved the task on because of its rule."""
    notes = record.notes
    if record.state == CANCELLED or notes.how in ("marked", "completed"):
        return False
    if record.state == PENDING:
        return notes.members is not None
    taken_over = record.ended is not None and record.ended < created
    return not taken_over


def verdict_on(
    snapshot: RunSnapshot, row: Row, by: float | None = None, *, patient: bool = False
) -> str | None:
    """What a task's rule says, given the dependencies that had ended `by` that time.

    A registered rule is known only to the dispatcher, so here it just waits for them all.
    """
    tally, unfinished = [0, 0, 0, 0], 0
    for name in row.needs:
        record = snapshot.record(name)
        place = TALLY_COLUMN.get(record.state)
        if place is None or (by and record.ended and record.ended > by):
            unfinished += 1
        elif record.state == FAILED and name in snapshot.rows:
            tally[0 if snapshot.rows[name].task.allow_failure else place] += 1
        else:
            tally[place] += 1
    trigger = row.task.trigger
    rule = RULES.get(trigger, RULES["all_done"])
    return decide(trigger, rule, Tally(*tally), unfinished, patient=patient)


def _follows_rule(snapshot: RunSnapshot, row: Row, record: Record) -> bool:
    # What an adopted task waited for may have been decided again, later.
    by = record.queued and record.queued + SKEW if record.notes.adopted is None else None
    verdict = verdict_on(snapshot, row, by)
    if verdict == RUN:
        return record.state != BLOCKED or row.task.trigger not in RULES
    return verdict == record.state and verdict in (SKIPPED, BLOCKED)


def _locks(at: FleetReading) -> Iterator[Finding]:
    needed = {(m, token) for token, job in at.jobs.items() for m in job.demand.mutexes}
    for mutex, token in sorted(needed ^ at.locks.items()):
        if (mutex, token) in needed:
            job = at.jobs[token]
            text = f"is not locked for job {token} of run {job.run}, which is in flight"
        else:
            text = f"is locked by {token}, which is no job in flight that needs it"
        yield Finding((None, "lock", mutex, token), f"Mutex {quoted(mutex)} {text}.")


def _allocations(at: FleetReading, runs: Sequence[RunReading]) -> Iterator[Finding]:
    """Each job had to fit beside the older ones. The operator's limits may have fallen since."""
    admission = Admission[str]()
    queues_of = {run.info.id: RunQueues[str](run.info.limits) for run in runs}
    for job in sorted(at.jobs.values(), key=lambda job: job.fence):
        if queues := queues_of.get(job.run):
            admission.hold(queues, job.demand)
            for kind, name, used, limit, _ in admission.obstacles(queues, job.demand):
                if used > limit:
                    what = f"{kind} {quoted(name)}" if name else kind
                    text = f"Job {job.token} of run {job.run} takes {what} to {used:g}"
                    key = (None, "over", job.token, kind, name)
                    yield Finding(key, f"{text}, past its limit of {limit:g}.")


def _usage(at: FleetReading) -> Iterator[Finding]:
    """The dispatcher publishes its own sums a moment after they change."""
    taken = amounts_held(at.jobs.values())
    for limit in at.limits:
        actual = taken[limit.kind, limit.name]
        if limit.kind in (CAP, BUDGET, MUTEX) and abs(actual - limit.used) > 1e-3:
            yield Finding(
                (None, "usage", limit.kind, limit.name, limit.used, round(actual, 3)),
                f"The dispatcher counts {limit.used:g} of {limit.kind} {quoted(limit.name)} as "
                f"used, but the tasks in flight take {actual:g}.",
                may_pass=True,
            )
