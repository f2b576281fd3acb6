"""All that is known of RQ's format: its keys, its jobs, and how it lists and commands workers.

The scripts in `lua/` get RQ's keys from here.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from math import ceil
from typing import Final

import redis

from dagdispatch.state.channel import Call, Channel
from dagdispatch.state.stored import WorkerInfo

JOB_PREFIX: Final = "dagdispatch-"
PAYLOAD: Final = "assignment"
"""The field of an RQ job that holds our `JobPayload`, until it is claimed."""
_ENTRY: Final = "dagdispatch.worker.stock"
"""Queued jobs name this module, so it cannot move."""


def address_in(data: bytes) -> str:
    """The argument in a job's `data`, for a worker whose serializer cannot read it."""
    return data.splitlines()[1].removeprefix(b"N(V").decode()


class RQ:
    """One namespace's view of RQ."""

    def __init__(self, namespace: str, queue_prefix: str, prefix: str | None) -> None:
        self._namespace = namespace
        self._queue_prefix = queue_prefix
        self._base = base = (prefix or os.environ.get("RQ_KEY_PREFIX", "rq")) + ":"
        self.jobs = base + "job:"
        self.queues = base + "queues"
        self.workers = base + "workers"
        self.suspended = base + "suspended"

    def queue(self, queue: str) -> str:
        return f"{self._base}queue:{self._queue_prefix}{queue}"

    def job(self, token: str) -> str:
        return self.jobs + JOB_PREFIX + token

    def worker(self, name: str) -> str:
        return f"{self._base}worker:{name}"

    def commands(self, worker: str) -> str:
        return f"{self._base}pubsub:{worker}"

    def listings(self, queue: str) -> tuple[str, str]:
        """The sets of a queue's workers, and of what they execute."""
        name = self._queue_prefix + queue
        return f"{self._base}workers:{name}", f"{self._base}wip:{name}"

    @staticmethod
    def slot_prefix(worker: str) -> str:
        """In the form JOB:EXECUTION. There is no such job, so RQ's cleanup fails none."""
        return f"{JOB_PREFIX}slot:{worker.replace(':', '-')}-"

    def enqueue(
        self, token: str, queue: str, run_key: str, kind: str, payload: bytes
    ) -> list[Call]:
        """A job's `data` is RQ's default format, a pickle, put together as plain text."""
        job = (
            "HSET", self.job(token),
            "data", f"(V{_ENTRY}.perform\nN(V{self._namespace}:{token}\nt(dt.",
            "origin", self._queue_prefix + queue,
            "status", "queued",
            "timeout", "-1",
            "result_ttl", "0",
            "failure_ttl", "600",
            "failure_callback_name", f"{_ENTRY}.failed",
            PAYLOAD, payload,
            "run", run_key,
            "kind", kind,
            "queue", queue,
        )  # fmt: skip
        return [job, ("RPUSH", self.queue(queue), JOB_PREFIX + token)]

    def describe_worker(
        self, name: str, info: WorkerInfo, busy: bool, done: int, now: float, lease: float
    ) -> list[Call]:
        """Show one of our workers in `rq info`."""
        key = self.worker(name)
        return [
            (
                "HSET", key,
                "queues", ",".join(self._queue_prefix + queue for queue in info.queues),
                "state", "busy" if busy else "idle",
                "hostname", info.host,
                "pid", info.pid,
                "successful_job_count", done,
                "last_heartbeat", f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            ),
            ("EXPIRE", key, ceil(lease)),
            ("SADD", self.queues, *map(self.queue, info.queues)),
            ("SADD", self.workers, key),
            *(("SADD", self.listings(queue)[0], key) for queue in info.queues),
        ]  # fmt: skip

    def describe_slots(
        self, worker: str, busy: Mapping[int, str], was_busy: Mapping[int, str], until: float
    ) -> list[Call]:
        """`busy` gives the queue of each slot's job."""
        slot, idle = self.slot_prefix(worker), was_busy.items() - busy.items()
        return [
            *(("ZREM", self.listings(queue)[1], f"{slot}{n}") for n, queue in idle),
            *(("ZADD", self.listings(q)[1], ceil(until), f"{slot}{n}") for n, q in busy.items()),
        ]

    def bare_workers(self, channel: Channel, names: Sequence[str]) -> dict[str, WorkerInfo]:
        """RQ lists a killed worker for minutes. A live one listens for commands."""
        if not names:
            return {}
        fields, prefix = ("queues", "hostname", "pid", "birth"), self._queue_prefix
        described = channel.call(*(("HMGET", self.worker(name), *fields) for name in names))
        listeners = channel.optional("PUBSUB", "NUMSUB", *map(self.commands, names))
        listening = listeners[1::2] if listeners else [1] * len(names)
        workers = {}
        for name, (listed, host, pid, birth), alive in zip(
            names, described, listening, strict=True
        ):
            # Ours, of another namespace, have no `birth`.
            theirs = listed.decode().split(",") if alive and listed and birth else ()
            if queues := [q.removeprefix(prefix) for q in theirs if q.startswith(prefix)]:
                workers[name] = WorkerInfo((host or b"").decode(), int(pid or 0), queues, 1, True)
        return workers


class ShutdownListener:
    """Hears RQ's `shutdown` command, where the server allows that."""

    def __init__(self, connect: Callable[[], redis.Connection], topic: str) -> None:
        self._connect = connect
        self._topic = topic
        self._connection: redis.Connection | None = None

    def heard(self) -> bool:
        try:
            if self._connection is None:
                self._connection = self._connect()
                self._connection.send_command("SUBSCRIBE", self._topic)
            while self._connection.can_read():
                kind, _, payload = self._connection.read_response()
                if kind == b"message" and json.loads(payload) == {"command": "shutdown"}:
                    return True
        except (redis.ResponseError, ValueError):
            pass
        except (redis.RedisError, OSError):
            self.close()
        return False

    def close(self) -> None:
        if self._connection:
            self._connection.disconnect()
        self._connection = None
