"""What the attempts on one worker hold of its offer.

The dispatcher places no more than fits. But one that it has given up for lost may still be here.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from math import floor
from pathlib import Path
from time import sleep
from typing import Final

from dagdispatch.admission.limits import UNIT
from dagdispatch.disk import try_lock
from dagdispatch.model.offers import CPU, GPU, Offer, size_of

_PAUSE: Final = 0.01

Devices = Mapping[str, list[str]]


def variables(requests: Mapping[str, float], devices: Devices) -> dict[str, str]:
    """The environment variables that tell a task which resources and devices it was given."""
    given = {n: ",".join(devices[n]) if n in devices else str(a) for n, a in requests.items()}
    found = {f"DAGDISPATCH_RESOURCE_{name.upper()}": text for name, text in given.items()}
    if GPU in requests:
        found["CUDA_VISIBLE_DEVICES"] = ",".join(devices.get(GPU, ()))
    if CPU in requests:
        found["OMP_NUM_THREADS"] = str(max(1, floor(requests[CPU])))
    return found


class Holdings:
    """One worker's count of what is free.

    Workers that are given the same folder of `locks` also keep out of each other's devices.
    """

    def __init__(self, offer: Offer, locks: Path | None = None) -> None:
        self._free = Counter({name: round(size_of(each) * UNIT) for name, each in offer.items()})
        self._taken: set[str] = set()
        self._locks = locks
        self._lock = threading.Lock()

    @contextmanager
    def held(
        self, requests: Mapping[str, float], devices: Devices, waiting: Callable[[], None]
    ) -> Iterator[None]:
        """Hold these resources for the block. Until they are free it calls `waiting`, which may
        raise."""
        amounts = {name: round(amount * UNIT) for name, amount in requests.items()}
        ids = {f"{name}={id}" for name in devices for id in devices[name]}
        while True:
            with ExitStack() as undo:
                if self._take(amounts, ids, undo) and self._lock_all(ids, undo):
                    yield
                    return
            waiting()
            sleep(_PAUSE)

    def _take(self, amounts: Mapping[str, int], ids: set[str], undo: ExitStack) -> bool:
        with self._lock:
            if self._taken & ids or any(self._free[name] < each for name, each in amounts.items()):
                return False
            self._free.subtract(amounts)
            self._taken |= ids
        undo.callback(self._give_back, amounts, ids)
        return True

    def _give_back(self, amounts: Mapping[str, int], ids: set[str]) -> None:
        with self._lock:
            self._free.update(amounts)
            self._taken -= ids

    def _lock_all(self, ids: set[str], undo: ExitStack) -> bool:
        for id in sorted(ids) if self._locks else ():
            place = f"{self._locks}/device-{sha256(id.encode()).hexdigest()[:16]}"
            descriptor = os.open(place, os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, descriptor)
            if not try_lock(descriptor):
                return False
        return True
