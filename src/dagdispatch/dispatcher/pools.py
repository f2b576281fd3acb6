"""A local run has a pool of its own, and cannot outlive it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import CANCELLED

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term


def cancel_orphans(term: Term) -> None:
    engine, served = term.engine, term.fleet.slots()
    for run in tuple(engine.runs.values()):
        header = run.header
        if (
            run.spec.pool
            and run.spec.pool not in served
            and not (run.busy or header.forced or header.ended)
            and engine.now - header.started > term.clocks.lease
        ):
            engine.stop(run, CANCELLED, "its local workers are gone", force=True)


def forget(term: Term, run: Run) -> None:
    if run.spec.pool:
        term.commit.forget_queue(run.spec.pool)
