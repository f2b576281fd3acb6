"""What a bare `rq worker` calls: the same machinery, with one slot, for one job."""

import os
import secrets
from typing import Any

from rq import get_current_job
from rq.exceptions import AbandonedJobError, DeserializationError
from rq.job import Job

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError, UsageError
from dagdispatch.readiness.states import FATAL, LOST, Detail, Outcome
from dagdispatch.store.link import WorkerLink
from dagdispatch.store.messages import Report
from dagdispatch.store.rq_format import address_in
from dagdispatch.store.server import Server
from dagdispatch.worker.crew import Crew
from dagdispatch.worker.endings import one_line

_PARENT_CHECK = 0.1


def _connect(job: Job, address: str, clocks: Clocks) -> tuple[Server, WorkerLink, str]:
    server = Server.from_rq(job.connection, address)
    name = f"{job.worker_name or 'rq'}-{secrets.token_hex(3)}"
    return server, WorkerLink(server, name, [job.origin], clocks, stock=True), name


def perform(address: str) -> None:
    parent = os.getppid()
    job = get_current_job()
    if job is None:
        raise UsageError("only an RQ worker can perform a job")
    clocks = Clocks.from_env()
    server, link, name = _connect(job, address, clocks)
    crew = Crew(server, link, name, 1, clocks, os.environ.get("DAGDISPATCH_SHARED_DIR"))

    def watch_parent() -> None:
        while not crew.closed.wait(_PARENT_CHECK):
            if os.getppid() != parent:
                crew.errands.put(lambda: crew.halt(LOST, Detail(error="its rq worker died")))
                return

    # RQ sets this only when it runs the job in a child. A SimpleWorker's parent is a mere shell.
    if os.environ.get("RQ_JOB_ID") == job.id:
        crew.start(watch_parent)
    crew.run(lambda slot: slot.serve_one(address))
    crew.sweep()


def failed(job: Job, _connection: Any, kind: type, error: BaseException, _traceback: Any) -> None:
    """RQ's failure callback: fail a job that could not start, or hand it back if that may pass."""
    passing = issubclass(kind, ServerError | AbandonedJobError | SystemExit)
    cause = f"{kind.__name__}: {error}"
    if issubclass(kind, DeserializationError):
        cause = "it cannot read the job; start it without --serializer, or use `dagdispatch worker`"
    detail = Detail(error=one_line(f"an rq worker could not run it: {cause}"))
    address = address_in(job.data)
    _, link, name = _connect(job, address, Clocks.from_env())
    link.heartbeat(1)
    try:
        slot = link.slot(0)
        if claim := slot.claim(address):
            assignment, now = claim[0], link.now()
            outcomes = [Outcome(step.task, FATAL, now, now, detail) for step in assignment.steps]
            slot.send(Report(assignment.run, assignment.token, name, [] if passing else outcomes))
    finally:
        link.leave()
