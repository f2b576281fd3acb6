"""All that is known of RQ's format: its keys, its jobs, and how it lists and commands workers.

The scripts in `lua/` get RQ's keys from here.
"""

import json
import os
import re
import zlib
from base64 import b64decode
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from math import ceil
from typing import Final, NamedTuple

import redis

from dagdispatch.state.channel import Call, Channel, pairs
from dagdispatch.state.stored import WorkerInfo

JOB_PREFIX: Final = "dagdispatch-"
PAYLOAD: Final = "assignment"
"""The field of an RQ job that holds our `JobPayload`, until it is claimed."""
_MISHAP: Final = re.compile(r"(rq|redis)\.|[\w.]*(ServerError|FullError|BusyError|SystemExit)")
_FAILURE_SECONDS: Final = 600
_ENTRY: Final = "dagdispatch.worker.stock"
"""Queued jobs name this module, so it cannot move."""


class RQFailure(NamedTuple):
    """One of our jobs that failed in a bare worker."""

    token: str
    queue: str
    worker: str
    cause: str | None
    """Why that worker cannot run our jobs. None if this was a mere mishap."""


def _cause(traceback: str) -> str | None:
    last = traceback.strip().rpartition("\n")[2]
    if "DeserializationError" in traceback:
        return "it cannot read them: start it without --serializer"
    if f"Invalid attribute name: {_ENTRY}" in traceback:
        return "it cannot import dagdispatch"
    mishap = "Traceback" not in traceback or _MISHAP.match(last)
    return None if mishap else last[:300]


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
    def stand_in(worker: str) -> str:
        """The id of the RQ job that stands for all of a worker's tasks. A slot is one execution."""
        return f"{JOB_PREFIX}on-{re.sub('[^A-Za-z0-9_-]', '-', worker)}"

    def enqueue(
        self, token: str, queue: str, run_key: str, kind: str, payload: bytes, *, listed: bool
    ) -> list[Call]:
        """A job's `data` is RQ's default format, a pickle, put together as plain text.

        Unless it is `listed`, only our own workers find it.
        """
        job = ("HSET", self.job(token), PAYLOAD, payload, "run", run_key, "kind", kind)
        if not listed:
            return [job]
        for_rq = (
            "data", f"(V{_ENTRY}.perform\nN(V{self._namespace}:{token}\nt(dt.",
            "origin", self._queue_prefix + queue,
            "status", "queued",
            "timeout", "-1",
            "result_ttl", "0",
            "failure_ttl", _FAILURE_SECONDS,
            "queue", queue,
        )  # fmt: skip
        return [job + for_rq, ("RPUSH", self.queue(queue), JOB_PREFIX + token)]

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
        """`busy` gives each slot's queue. The job goes with its entries, so RQ fails none."""
        id, idle = self.stand_in(worker), was_busy.items() - busy.items()
        calls: list[Call] = [("ZREM", self.listings(queue)[1], f"{id}:{n}") for n, queue in idle]
        if not busy:
            return [*calls, ("DEL", self.jobs + id)] if calls else []
        job = (
            "HSET", self.jobs + id,
            "data", "(Vbuiltins.int\nN(t(dt.",
            "description", f"dagdispatch tasks on {worker}",
            "origin", self._queue_prefix + next(iter(busy.values())),
            "status", "started",
            "worker_name", worker,
        )  # fmt: skip
        calls += job, ("EXPIREAT", self.jobs + id, ceil(until))
        return calls + [
            ("ZADD", self.listings(q)[1], ceil(until), f"{id}:{n}") for n, q in busy.items()
        ]

    def failures(self, channel: Channel, queue: str, now: float) -> list[RQFailure]:
        """RQ orders failed jobs by when they expire, and ours expire soon."""
        soon = now + 2 * _FAILURE_SECONDS
        ids = channel.one("ZRANGEBYSCORE", self._failed(queue), now, soon, "LIMIT", 0, 1000)
        found = []
        for id in [id.decode() for id in ids if id.startswith(JOB_PREFIX.encode())][:100]:
            worker, results = channel.call(
                ("HGET", self.jobs + id, "worker_name"),
                ("XREVRANGE", f"{self._base}results:{id}", "+", "-", "COUNT", 1),
            )
            fields = dict(pairs(results[0][1])) if results else {}
            packed = fields.get(b"exc_string")
            cause = _cause(zlib.decompress(b64decode(packed)).decode()) if packed else None
            name = (worker or fields.get(b"worker_name", b"")).decode()
            found.append(RQFailure(id.removeprefix(JOB_PREFIX), queue, name, cause))
        return found

    def forget_failure(self, failure: RQFailure) -> list[Call]:
        id = JOB_PREFIX + failure.token
        return [
            ("ZREM", self._failed(failure.queue), id),
            ("DEL", self.jobs + id, f"{self._base}results:{id}"),
        ]

    def _failed(self, queue: str) -> str:
        return f"{self._base}failed:{self._queue_prefix}{queue}"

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
