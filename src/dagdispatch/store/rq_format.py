"""What RQ's tools must find: jobs that a bare `rq worker` runs, workers that `rq info` lists."""

from collections.abc import Mapping
from datetime import UTC, datetime
from math import ceil
from typing import Final

from dagdispatch.store.channel import Call
from dagdispatch.store.keys import JOB_PREFIX, Keys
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


def address_in(data: bytes) -> str:
    """The argument in a job's `data`, for a worker whose serializer cannot read it."""
    return data.splitlines()[1].removeprefix(b"N(V").decode()


def worker_calls(
    keys: Keys,
    name: str,
    info: WorkerInfo,
    busy: Mapping[int, str],
    was_busy: Mapping[int, str],
    done: int,
    now: float,
    lease: float,
) -> list[Call]:
    """Describe one of our workers to RQ. `busy` gives the queue of each slot's job."""
    key = keys.rq_worker(name)
    fields: Mapping[str, str | int] = {
        "queues": ",".join(map(keys.rq_name, info.queues)),
        "state": "busy" if busy else "idle",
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
    for listing in (keys.rq_workers, *map(keys.rq_queue_workers, info.queues)):
        calls.append(("SADD", listing, key))
    slots = slot_prefix(name)
    for slot, queue in was_busy.items() - busy.items():
        calls.append(("ZREM", keys.rq_executing(queue), f"{slots}{slot}"))
    for slot, queue in busy.items():
        calls.append(("ZADD", keys.rq_executing(queue), ceil(now + lease), f"{slots}{slot}"))
    return calls


def slot_prefix(worker: str) -> str:
    """In the form JOB:EXECUTION. There is no such job, so RQ's cleanup fails none."""
    return f"{JOB_PREFIX}slot:{worker.replace(':', '-')}-"
