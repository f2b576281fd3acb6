"""Finds work that could move and does not, by asking admission what it would start now."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from dagdispatch.admission.admission import Admission
from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.audit.invariants import Finding, about, verdict_on
from dagdispatch.audit.reading import FleetReading, RunReading
from dagdispatch.model.demand import Demand
from dagdispatch.model.records import Row
from dagdispatch.model.rules import RUN
from dagdispatch.model.states import PAUSED, PENDING


def find_stalls(at: FleetReading, runs: Sequence[RunReading]) -> Iterator[Finding]:
    admission = Admission[tuple[str, str]](slots=0)
    admission.set_ceilings(at.fleet.ceilings)
    admission.set_slots(_slots(at))
    for category in at.cooling:
        admission.warm(category)
    for run in runs:
        if run.header.ended is None and not run.header.reset:
            held = bool(run.info.shipment.snapshot and at.fleet.queues_without_storage())
            yield from _add_ready(admission, run, at.fleet.now, held=held)
    reserved = {(limit.kind, limit.name) for limit in at.limits if limit.reserved_for}
    for allocation in admission.admit():
        demand = allocation.demand
        if not demand.requests and reserved.isdisjoint(need[:2] for need in demand.amounts()):
            id, task = allocation.items[0]
            yield _stall(id, task, "is ready and fits, yet waits beside a free slot")


def _stall(run: str, task: str, text: str) -> Finding:
    return about(run, "stall", task, text)._replace(may_pass=True)


def _slots(at: FleetReading) -> Counter[str]:
    """The slots of each queue that are surely not taken by another queue's jobs."""
    slots = at.fleet.slots()
    jobs = Counter(job.demand.queue for job in at.jobs.values())
    for queue in slots:
        workers = (worker for worker in at.fleet.workers.values() if queue in worker.queues)
        rivals = {other for worker in workers for other in worker.queues} - {queue}
        slots[queue] = max(0, slots[queue] - sum(jobs[other] for other in rivals))
    return slots


def _add_ready(
    admission: Admission[tuple[str, str]], run: RunReading, now: float, *, held: bool
) -> Iterator[Finding]:
    """Tell admission of a run's jobs and ready tasks, and name what needs no slot to move on."""
    id, queues = run.info.id, RunQueues[tuple[str, str]](run.info.limits)
    # Which tasks a filter lets through, or a stop spares, is for the dispatcher to say.
    queues.paused = bool(
        held or run.header.state == PAUSED or run.info.filters or run.header.stopping
    )
    for job in run.jobs:
        admission.restore(queues, job)
    can_move = bool(run.jobs)
    for row, needs_slot in _decidable(run):
        can_move, task = True, row.task
        if run.snapshot.record(task.id).notes.retry_at > now or (task.in_order and run.info.origin):
            continue
        if needs_slot:
            order = (row.rank - row.path_ms) << 32 | row.position
            demand = Demand.of(task, run.info.pool)
            admission.add(queues, demand, (id, task.id), order, task.weight)
        elif not queues.paused:
            yield _stall(id, task.id, "waits for nothing, yet stays pending")
    if not can_move:
        text = f"Run {id} has not ended, but nothing in it can move."
        yield Finding((id, "stuck"), text, may_pass=True)


def _decidable(run: RunReading) -> Iterator[tuple[Row, bool]]:
    """The pending tasks that wait for no other task, and whether each needs a slot next."""
    snapshot = run.snapshot
    others_finished = cache(lambda group: snapshot.finished(snapshot.ordinary(group)))
    for id, row in snapshot.rows.items():
        if snapshot.record(id).state != PENDING:
            continue
        if row.group is not None and not snapshot.expanded(row.group):
            continue
        if snapshot.expanded(id):
            if snapshot.finished(snapshot.groups.get(id, ())):
                yield row, False
        elif verdict := verdict_on(snapshot, row, patient=True):
            task = row.task
            if not task.finally_ or others_finished(row.group):
                yield row, verdict == RUN and task.has_action and not task.expands
