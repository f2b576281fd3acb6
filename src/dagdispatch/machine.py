"""What this machine has for a worker to use."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product, takewhile
from pathlib import Path
from typing import Final

from dagdispatch.errors import UsageError
from dagdispatch.model.offers import CPU, GPU, MEMORY, MOST_IDS, read_name, read_offered
from dagdispatch.phrases import quoted

_OWN_GROUPS: Final = Path("/proc/self/cgroup")
_GROUPS: Final = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def offer_with(given: Mapping[str, object]) -> dict[str, float | list[str]]:
    """What the operator gives, and the processors, memory and GPUs that are found."""
    gpus, memory = _gpus(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    offer: dict[str, float | list[str]] = {
        CPU: min([usable_cpus(), *_cpu_quotas()]),
        MEMORY: min(
            [memory, *(each[0] for each in _limits("memory.max", "memory.limit_in_bytes"))]
        ),
        GPU: gpus,
    }
    for name, value in given.items():
        try:
            offer[read_name(name)] = read_offered(read_name(name), value)
        except ValueError as error:
            raise UsageError(f"The offer {quoted(f'{name}={value}')} is wrong: {error}.") from None
    if not isinstance(count := offer[GPU], list):
        if count > (len(gpus) or MOST_IDS):
            raise UsageError(f"The offer has {count} of gpu, and {len(gpus)} were found. List ids.")
        offer[GPU] = (gpus or [*map(str, range(int(count)))])[: int(count)]
    return {name: each for name, each in offer.items() if each}


def _gpus() -> list[str]:
    """As CUDA reads the variable: up to the first id that is none."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(at) for at, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    ids = (each.strip() for each in visible.split(","))
    return [*dict.fromkeys(takewhile(re.compile(r"[0-9]+|(GPU|MIG)-\S+").fullmatch, ids))]


def _cpu_quotas() -> Iterator[float]:
    old = zip(_limits("cpu.cfs_quota_us"), _limits("cpu.cfs_period_us"), strict=False)
    quotas = (*_limits("cpu.max"), *((quota[0], period[0]) for quota, period in old))
    return (round(quota / period, 3) for quota, period in quotas if quota > 0)


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, of this process's control groups and all above them."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for folder, name in product((Path(path), *Path(path).parents), names):
                with suppress(OSError, ValueError):  # There is no such limit, or it is `max`.
                    text = Path(f"{_GROUPS}/{controllers}{folder}", name).read_text()
                    yield [*map(int, text.split())]


def kills_for_memory() -> int:
    """How many processes the kernel has killed since the machine started."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("\noom_kill ")[1].split()[0])
    return 0
