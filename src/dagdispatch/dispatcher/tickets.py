"""Takes back queued jobs that nobody should, or can, claim, so that they hold nothing."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Final

from dagdispatch.readiness.decisions import Decisions

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

STRAY_BEATS: Final = 10
"""After this long, a job that is neither on its queue nor claimed was popped by a dead worker."""


def recall_unwanted(term: Term, decisions: Decisions) -> None:
    """At once: the jobs of a run that was just paused or stopped."""
    unwanted = decisions.stops
    for run, changes in decisions.runs.items():
        if changes.header and run.paused:
            unwanted = unwanted + term.engine.jobs_of(run)
    if unwanted:
        term.calls += [term.store.withdraw(job.ticket) for job in unwanted if not job.worker]


def recall_stale(term: Term) -> None:
    engine, heartbeat = term.engine, term.clocks.heartbeat
    recalled: Counter[str] = Counter()
    for job in reversed(engine.jobs.values()):
        age, queue = engine.now - job.ticket.issued, job.grant.lane.backlog.queue
        if job.worker or age < heartbeat or job.run.busy:
            continue
        if job.stopping or job.run.paused or queue.used - recalled[queue.name] > queue.slots:
            recalled[queue.name] += 1
            term.calls.append(term.store.withdraw(job.ticket))
        elif age > STRAY_BEATS * heartbeat:
            term.calls.append(term.store.withdraw(job.ticket, "stray"))
