"""What a bare `rq worker` calls: the same machinery, with one slot, for one job."""

import os
import secrets

from rq import get_current_job

from dagdispatch.clocks import Clocks
from dagdispatch.errors import UsageError
from dagdispatch.model.states import LOST, Detail
from dagdispatch.state.server import Server
from dagdispatch.state.worker_link import WorkerLink
from dagdispatch.worker.endings import WorkerError
from dagdispatch.worker.supervisor import Supervisor

_PARENT_CHECK = 0.1


def perform(address: str) -> None:
    parent = os.getppid()
    job = get_current_job()
    if job is None:
        raise UsageError("only an RQ worker can perform a job")
    clocks = Clocks.from_env()
    server = Server.from_rq(job.connection, address)
    name = f"{job.worker_name or 'rq'}-{secrets.token_hex(3)}"
    link = WorkerLink(server, name, [job.origin], clocks, stock=True)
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
    supervisor.run(lambda slot: slot.serve_one(address), waits=lambda: os.getppid() == parent)
    if trouble := supervisor.health.trouble or link.no_storage:
        raise WorkerError(trouble)  # The dispatcher learns of it from RQ's failed jobs.
    job.connection.delete(server.keys.unfit(job.worker_name or ""))
    supervisor.sweep()
