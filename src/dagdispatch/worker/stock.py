"""What a bare `rq worker` calls: the same machinery, with one slot, for one job."""

import os
import secrets
from typing import Any

from rq import get_current_job
from rq.exceptions import AbandonedJobError, DeserializationError
from rq.job import Job

from dagdispatch.clocks import Clocks
from dagdispatch.errors import ServerError, UsageError
from dagdispatch.model.states import FATAL, LOST, Detail, Outcome
from dagdispatch.state.messages import Report
from dagdispatch.state.rq import address_in
from dagdispatch.state.server import Server
from dagdispatch.state.worker_link import WorkerLink
from dagdispatch.worker.endings import one_line
from dagdispatch.worker.supervisor import Supervisor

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
    supervisor = Supervisor(server, link, name, 1, clocks, os.environ.get("DAGDISPATCH_SHARED_DIR"))

    def watch_parent() -> None:
        while not supervisor.closed.wait(_PARENT_CHECK):
            if os.getppid() != parent:
                supervisor.callbacks.put(
                    lambda: supervisor.halt(LOST, Detail(error="its rq worker died"))
                )
                return

    # RQ sets this only when it runs the job in a child. A SimpleWorker's parent is a mere shell.
    if os.environ.get("RQ_JOB_ID") == job.id:
        supervisor.start(watch_parent)
    supervisor.run(lambda slot: slot.serve_one(address))
    supervisor.sweep()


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
            payload, now = claim[0], link.now()
            outcomes = [
                Outcome(attempt.task, FATAL, now, now, detail) for attempt in payload.attempts
            ]
            slot.send(Report(payload.run, payload.token, name, [] if passing else outcomes))
    finally:
        link.leave()
