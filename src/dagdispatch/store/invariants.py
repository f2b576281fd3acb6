"""What must be true of the store after every commit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Final, NamedTuple

from dagdispatch.graph.errors import quoted
from dagdispatch.readiness.admission import Admission
from dagdispatch.readiness.demand import BUDGET, CAP, MUTEX, Demand
from dagdispatch.readiness.lanes import Share
from dagdispatch.readiness.records import Record
from dagdispatch.readiness.rules import RULES, RUN
from dagdispatch.readiness.states import BLOCKED, CANCELLED, FINISHED, IN_FLIGHT, PENDING, SKIPPED
from dagdispatch.store.fleet import amounts_held
from dagdispatch.store.messages import Row
from dagdispatch.store.picture import Picture
from dagdispatch.store.snapshot import FleetAt, RunAt

SKEW: Final = 2.0
"""Seconds by which a worker's and the dispatcher's readings of the server's clock may differ."""


class Finding(NamedTuple):
    key: tuple[object, ...]
    """The same in two passes if it is the same fault. It begins with the run, or None."""
    text: str
    may_pass: bool = False
    """A healthy system shows this for a moment, so it counts only if it lasts."""


def about(run: str, check: str, task: str, text: str) -> Finding:
    return Finding((run, check, task), f"Run {run}: task {quoted(task)} {text}.")


def check_run(run: RunAt) -> Iterator[Finding]:
    yield from _counts(run)
    yield from _header(run)
    yield from _tickets(run)
    if not run.header.reset:
        yield from _rules(run)


def check_fleet(at: FleetAt, runs: Sequence[RunAt]) -> Iterator[Finding]:
    yield from _locks(at)
    yield from _grants(at, runs)
    if at.settled:
        yield from _usage(at)
    for run in at.active - {run.info.id for run in runs}:
        yield Finding((run, "missing"), f"Run {run} is listed as unfinished, but is not stored.")
    for token, ticket in at.tickets.items():
        if ticket.run not in at.active:
            text = f"Job {token} is in flight, but its run {ticket.run} has ended or is gone."
            yield Finding((None, "stray", token), text)


def _counts(run: RunAt) -> Iterator[Finding]:
    found = Counter(record.state for record in run.picture.records.values())
    found[PENDING] += run.size - found.total()
    said = run.counts.states
    wrong = [state for state in said | found if said.get(state, 0) != found[state]]
    if wrong:
        text = "; ".join(f"{said.get(s, 0)} {s}, but a recount gives {found[s]}" for s in wrong)
        yield Finding((run.info.id, "counts"), f"Run {run.info.id}: its counts say {text}.")


def _header(run: RunAt) -> Iterator[Finding]:
    id, ended = run.info.id, run.header.ended is not None
    if ended == run.listed_active:
        listed = "is still" if ended else "is not"
        text = f"Run {id} is {run.header.state}, and {listed} listed as unfinished."
        yield Finding((id, "listed"), text)
    for task in run.picture.rows if ended else ():
        if (state := run.picture.record(task).state) not in FINISHED:
            yield about(id, "left", task, f"is {state}, but the run has ended")


def _tickets(run: RunAt) -> Iterator[Finding]:
    id, picture = run.info.id, run.picture
    jobs = Counter(task for ticket in run.tickets for task in ticket.tasks)
    for task, record in picture.records.items():
        if record.state in IN_FLIGHT and jobs[task] != 1:
            yield about(id, "jobs", task, f"is {record.state}, and has {jobs[task]} jobs")
    for ticket in run.tickets:
        for task in ticket.tasks:
            state, row = picture.record(task).state, picture.rows.get(task)
            if state not in IN_FLIGHT:
                yield about(id, "jobs", task, f"is {state}, yet job {ticket.token} is for it")
            elif row and Demand.of(row.task, run.info.pool) != ticket.demand:
                yield about(id, "demand", task, "is in flight without all that it needs")


def _rules(run: RunAt) -> Iterator[Finding]:
    id, picture = run.info.id, run.picture
    others_finished = cache(lambda group: picture.finished(picture.ordinary(group)))
    for task, row in picture.rows.items():
        record = picture.record(task)
        if task in run.moved or not _was_judged(record, run.info.created):
            continue
        if not _follows_rule(picture, row, record):
            rule = row.task.trigger
            yield about(id, "rule", task, f"is {record.state}, against its trigger rule {rule}")
        elif row.keys.get("finally_") and not others_finished(row.group):
            yield about(id, "rule", task, f"is {record.state}, ahead of the tasks that it follows")
        elif (
            record.notes
            and record.state in FINISHED
            and picture.expanded(task)
            and not picture.finished(picture.groups.get(task, ()))
        ):
            yield about(id, "rule", task, f"is {record.state}, before its members have ended")


def _was_judged(record: Record, created: float) -> bool:
    """Whether this run's engine moved the task on because of its rule."""
    notes = record.notes or {}
    if record.state == CANCELLED or notes.get("how") in ("marked", "completed"):
        return False
    if record.state == PENDING:
        return "members" in notes
    taken_over = record.ended is not None and record.ended < created
    return not taken_over


def _follows_rule(picture: Picture, row: Row, record: Record) -> bool:
    verdict = picture.verdict(row, record.queued and record.queued + SKEW)
    if verdict == RUN:
        return record.state != BLOCKED or row.task.trigger not in RULES
    return verdict == record.state and verdict in (SKIPPED, BLOCKED)


def _locks(at: FleetAt) -> Iterator[Finding]:
    needed = {(m, token) for token, ticket in at.tickets.items() for m in ticket.demand.mutexes}
    for mutex, token in sorted(needed ^ at.locks.items()):
        if (mutex, token) in needed:
            ticket = at.tickets[token]
            text = f"is not locked for job {token} of run {ticket.run}, which is in flight"
        else:
            text = f"is locked by {token}, which is no job in flight that needs it"
        yield Finding((None, "lock", mutex, token), f"Mutex {quoted(mutex)} {text}.")


def _grants(at: FleetAt, runs: Sequence[RunAt]) -> Iterator[Finding]:
    """Each job had to fit beside the older ones. The operator's limits may have fallen since."""
    admission = Admission[str]()
    shares = {run.info.id: Share[str](run.info.limits) for run in runs}
    for ticket in sorted(at.tickets.values(), key=lambda ticket: ticket.fence):
        if share := shares.get(ticket.run):
            admission.hold(share, ticket.demand)
            for kind, name, used, limit, _ in admission.obstacles(share, ticket.demand):
                if used > limit:
                    what = f"{kind} {quoted(name)}" if name else kind
                    text = f"Job {ticket.token} of run {ticket.run} takes {what} to {used:g}"
                    key = (None, "over", ticket.token, kind, name)
                    yield Finding(key, f"{text}, past its limit of {limit:g}.")


def _usage(at: FleetAt) -> Iterator[Finding]:
    """The dispatcher publishes its own sums a moment after they change."""
    taken = amounts_held(at.tickets.values())
    for limit in at.limits:
        actual = taken[limit.kind, limit.name]
        if limit.kind in (CAP, BUDGET, MUTEX) and abs(actual - limit.used) > 1e-3:
            yield Finding(
                (None, "usage", limit.kind, limit.name, limit.used, round(actual, 3)),
                f"The dispatcher counts {limit.used:g} of {limit.kind} {quoted(limit.name)} as "
                f"used, but the tasks in flight take {actual:g}.",
                may_pass=True,
            )
