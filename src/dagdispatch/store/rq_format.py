"""What RQ's tools must find: jobs that a bare `rq worker` runs, workers that `rq info` lists."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from math import ceil
from typing import Final

from dagdispatch.store.channel import Call
from dagdispatch.store.keys import Keys
from dagdispatch.store.stored import WorkerInfo

_ENTRY: Final = "dagdispatch.worker.stock"


def job_call(
    keys: Keys, token: str, queue: str, run_key: str, kind: str, assignment: bytes
) -> Call:
    """Write a job. Its `data` is RQ's default format, a pickle, put together as plain text."""
    return (
        "HSET", keys.rq_job(token),
        "data", f"(V{_ENTRY}.perform\nN(V{keys.namespace}:{token}\nt(dt.",
        "origin", keys.rq_name(queue),
        "status", "queued",
        "timeout", "-1",
        "result_ttl", "0",
        "failure_ttl", "600",
        "failure_callback_name", f"{_ENTRY}.failed",
        "assignment", assignment,
        "run", run_key,
        "kind", kind,
        "queue", queue,
    )  # fmt: skip


def ticket_in(data: bytes) -> str:
    """The argument in a job's `data`, for a worker whose serializer cannot read it."""
    return data.splitlines()[1].removeprefix(b"N(V").decode()


def worker_calls(
    keys: Keys,
    name: str,
    info: WorkerInfo,
    jobs: Sequence[str],
    done: int,
    now: float,
    lease: float,
) -> list[Call]:
    """Describe one of our workers to RQ. `jobs` are the tokens that it holds."""
    key = keys.rq_worker(name)
    fields: Mapping[str, str | int] = {
        "queues": ",".join(map(keys.rq_name, info.queues)),
        "state": "busy" if jobs else "idle",
        "hostname": info.host,
        "pid": info.pid,
        "successful_job_count": done,
        "last_heartbeat": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    }
    calls: list[Call] = [
        ("HSET", key, *(word for pair in fields.items() for word in pair)),
        ("EXPIRE", key, ceil(lease)),
        ("SADD", keys.rq_queues, *map(keys.rq_queue, info.queues)),
    ]
    return calls + [("SADD", listing, key) for listing in worker_sets(keys, info.queues)]


def worker_sets(keys: Keys, queues: Sequence[str]) -> list[str]:
    return [keys.rq_workers, *map(keys.rq_queue_workers, queues)]
