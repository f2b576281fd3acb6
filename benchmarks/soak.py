"""Runs arrive and expire for a while, and nothing may grow: `python -m benchmarks.soak`.

The first third warms up. The medians of the second and the last third are compared.
"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import median

import psutil

from benchmarks.stack import running
from benchmarks.traffic import Traffic, webhook
from dagdispatch import RunHandle
from tests.support.fleet import Fleet
from tests.support.redis_server import free_port
from tests.support.web import fetch, listening, start_dashboard

RETENTION = 15
PERIOD = 1.0
SHORT_LIFE = 600
"""Keys that Redis deletes within this many seconds level off only by then, and are not counted."""
HISTORY = (b":past:", b":ticks:", b":deleted")
"""These keys are meant to grow, to a fixed number of entries or for a week, and are not counted."""
GIVE_BACK = {"MALLOC_MMAP_THRESHOLD_": "131072"}
"""Otherwise glibc keeps the largest buffer that each thread has freed, which looks like growth."""
SLACK = {
    "kB": 1024,
    "descriptors": 3,
    "threads": 2,
    "processes": 1,
    "keys": 25,
    "entries": 200,
    "data kB": 100,
    "connections": 3,
    "run folders": 20,
    "blobs": 20,
    "blob kB": 5000,
    "temporary files": 50,
}
"""How far a median moves with where in its cycle the traffic, or the sweep of folders, is."""

Sample = Counter[tuple[str, str]]
_LENGTH = {b"hash": "HLEN", b"list": "LLEN", b"set": "SCARD", b"zset": "ZCARD", b"stream": "XLEN"}


def _of_processes(roots: dict[str, int]) -> Sample:
    sample = Sample()
    for name, pid in roots.items():
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            part = name if process is root else f"{name}'s children"
            with suppress(psutil.Error):
                sample[name, "processes"] += 1
                sample[part, "kB"] += process.memory_info().rss // 1024
                sample[part, "descriptors"] += process.num_fds()
                sample[part, "threads"] += process.num_threads()
    return sample


def _of_storage(fleet: Fleet) -> Sample:
    sample, passing = Sample(), 0
    with fleet.redis.client() as redis:
        for key in set(redis.scan_iter(count=1000)):
            if 0 <= redis.ttl(key) <= SHORT_LIFE or any(part in key for part in HISTORY):
                passing += redis.memory_usage(key) or 0
            else:
                sample["Redis", "keys"] += 1
                if command := _LENGTH.get(redis.type(key)):
                    sample["Redis", "entries"] += redis.execute_command(command, key)
        info = redis.info()
    sample["Redis", "data kB"] = (info["used_memory_dataset"] - passing) // 1024
    sample["Redis", "connections"] = info["connected_clients"]
    sample["disk", "run folders"] = len(list((fleet.folder / "runs").iterdir()))
    for size in _sizes(fleet.folder / "storage"):
        sample["storage", "blobs"] += 1
        sample["storage", "blob kB"] += size // 1024
    sample["disk", "temporary files"] = len([*_sizes(fleet.folder / "tmp")])
    return sample


def _sizes(top: Path) -> Iterator[int]:
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(FileNotFoundError):
                yield os.lstat(f"{folder}/{name}").st_size


def _look(run: RunHandle, dashboard: int, metrics: int) -> None:
    task = next(iter(run.tasks()))
    views = [f"/runs/{run.id}?view={view}&task={task}" for view in ("graph", "timeline", "tasks")]
    pages = [(dashboard, path) for path in ("/", "/fleet", "/metrics", *views)]
    for port, path in (*pages, (metrics, "/metrics"), (metrics, "/readyz")):
        answer = fetch(port, path)
        if not answer or answer.status != 200:
            raise SystemExit(f"GET {path} gave {answer}")


def _soak(fleet: Fleet, hook: str, seconds: float) -> list[Sample]:
    fleet.env |= {"DAGDISPATCH_SHARED_DIR": str(fleet.folder / "runs"), "no_proxy": "127.0.0.1"}
    (temporary := fleet.folder / "tmp").mkdir()
    fleet.env |= {"DAGDISPATCH_STORAGE": str(fleet.folder / "storage"), "TMPDIR": str(temporary)}
    fleet.env |= GIVE_BACK
    metrics = free_port()
    roots = {"leader": fleet.dispatcher("--metrics-port", metrics).pid}
    fleet.leader()
    roots["standby"] = fleet.dispatcher().pid
    roots["worker"] = fleet.worker(2).pid
    roots["rq worker"] = fleet.stock_worker("stock").pid
    dashboard = start_dashboard(fleet)
    roots["dashboard"] = fleet.processes[-1].pid
    roots["Redis"] = fleet.redis.process.pid
    listening(metrics)
    kinds, samples, end = Traffic(fleet, hook).kinds, [], time.monotonic() + seconds
    for n in count():
        began = time.monotonic()
        if began > end:
            break
        run = kinds[n % len(kinds)](n)
        time.sleep(max(0, began + PERIOD - time.monotonic()))
        if n % len(kinds) == len(kinds) - 1:
            samples.append(_of_processes(roots) + _of_storage(fleet))
        if n % 2:
            _look(run, dashboard, metrics)
    if violations := fleet.audit():
        raise SystemExit(f"the audit found {violations}")
    print(f"{n} rounds of traffic, {len(samples)} samples")
    return samples


def _grown(samples: list[Sample]) -> list[str]:
    third, grown = len(samples) // 3, []
    print(f"{'':36}{'first':>9}{'second':>9}{'last':>9}")
    for key in sorted({key for sample in samples for key in sample}):
        first, second, last = (
            median(sample[key] for sample in samples[at * third : (at + 1) * third])
            for at in range(3)
        )
        label = ": ".join(key)
        print(f"{label:36}{first:9.0f}{second:9.0f}{last:9.0f}")
        if last - second > SLACK[key[1]]:
            grown.append(label)
    return grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="at least 3")
    minutes = parser.parse_args().minutes
    if minutes < 3:
        parser.error("under 3 minutes, the warm-up would count as growth")
    with webhook() as hook, running(0, DAGDISPATCH_RETENTION=str(RETENTION)) as fleet:
        grown = _grown(_soak(fleet, hook, 60 * minutes))
    if grown:
        raise SystemExit(f"These grew: {', '.join(grown)}")
    print("All stayed flat.")


if __name__ == "__main__":
    main()
