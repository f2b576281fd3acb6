"""Finds work that could move and does not, by asking admission what it would grant now."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from dagdispatch.readiness.admission import Admission
from dagdispatch.readiness.demand import Demand
from dagdispatch.readiness.lanes import Share
from dagdispatch.readiness.rules import RUN
from dagdispatch.readiness.states import PAUSED, PENDING
from dagdispatch.store.invariants import Finding, about
from dagdispatch.store.messages import Row
from dagdispatch.store.snapshot import FleetAt, RunAt


def find_stalls(at: FleetAt, runs: Sequence[RunAt]) -> Iterator[Finding]:
    admission = Admission[tuple[str, str]](slots=0)
    admission.set_ceilings(at.fleet.ceilings)
    for queue, slots in _slots(at).items():
        admission.queue(queue).slots = slots
    for category in at.cooling:
        admission.warm(category)
    for run in runs:
        if run.header.ended is None and not run.header.reset:
            yield from _offer(admission, run, at.fleet.now)
    reserved = {(limit.kind, limit.name) for limit in at.limits if limit.reserved_for}
    for grant in admission.admit():
        demand = grant.lane.demand
        if reserved.isdisjoint(need[:2] for need in demand.amounts()):
            id, task = grant.items[0]
            yield _stall(id, task, "is ready and fits, yet waits beside a free slot")


def _stall(run: str, task: str, text: str) -> Finding:
    return about(run, "stall", task, text)._replace(may_pass=True)


def _slots(at: FleetAt) -> Counter[str]:
    """The slots of each queue that are surely not taken by another queue's jobs."""
    slots = at.fleet.slots()
    jobs = Counter(ticket.demand.queue for ticket in at.tickets.values())
    for queue in slots:
        workers = (worker for worker in at.fleet.workers.values() if queue in worker.queues)
        rivals = {other for worker in workers for other in worker.queues} - {queue}
        slots[queue] = max(0, slots[queue] - sum(jobs[other] for other in rivals))
    return slots


def _offer(admission: Admission[tuple[str, str]], run: RunAt, now: float) -> Iterator[Finding]:
    """Tell admission of a run's jobs and ready tasks, and name what needs no slot to move on."""
    id, share = run.info.id, Share[tuple[str, str]](run.info.limits)
    # Which tasks a filter lets through, or a stop spares, is for the dispatcher to say.
    share.paused = bool(run.header.state == PAUSED or run.info.filters or run.header.stopping)
    for ticket in run.tickets:
        admission.hold(share, ticket.demand)
        if ticket.period:
            admission.warm(ticket.demand.category or "")
    can_move = bool(run.tickets)
    for row, needs_slot in _decidable(run):
        can_move, task = True, row.task
        if (run.picture.record(task.id).notes or {}).get("retry_at", 0) > now:
            continue
        if needs_slot:
            order = row.rank << 32 | row.position
            demand = Demand.of(task, run.info.pool)
            admission.offer(share, demand, (id, task.id), order, task.weight)
        elif not share.paused:
            yield _stall(id, task.id, "waits for nothing, yet stays pending")
    if not can_move:
        text = f"Run {id} has not ended, but nothing in it can move."
        yield Finding((id, "stuck"), text, may_pass=True)


def _decidable(run: RunAt) -> Iterator[tuple[Row, bool]]:
    """The pending tasks that wait for no other task, and whether each needs a slot next."""
    picture = run.picture
    others_finished = cache(lambda group: picture.finished(picture.ordinary(group)))
    for id, row in picture.rows.items():
        if picture.record(id).state != PENDING:
            continue
        if row.group is not None and not picture.expanded(row.group):
            continue
        if picture.expanded(id):
            if picture.finished(picture.groups.get(id, ())):
                yield row, False
        elif verdict := picture.verdict(row):
            task = row.task
            if not task.finally_ or others_finished(row.group):
                yield row, verdict == RUN and task.has_action and not task.expands
