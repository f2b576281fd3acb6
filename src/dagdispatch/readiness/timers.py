"""Things to do at a later time. Each has a key, by which it is replaced or called off."""

from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count

Entry = tuple[float, int, Hashable]


class Timers:
    def __init__(self) -> None:
        self.heap: list[Entry] = []
        """Also holds entries that were called off, until they surface."""
        self._live: dict[Hashable, tuple[Entry, Callable[[], None]]] = {}
        self._ids = count()

    def __len__(self) -> int:
        return len(self._live)

    def set(self, key: Hashable, when: float, action: Callable[[], None]) -> None:
        entry = when, next(self._ids), key
        self._live[key] = entry, action
        heappush(self.heap, entry)

    def cancel(self, key: Hashable) -> None:
        if self._live.pop(key, None) and len(self.heap) > 2 * len(self._live):
            self.heap[:] = [entry for entry, _ in self._live.values()]
            heapify(self.heap)

    @property
    def next(self) -> float | None:
        """When the earliest is due."""
        heap = self.heap
        while heap:
            live = self._live.get(heap[0][2])
            if live and live[0] is heap[0]:
                return heap[0][0]
            heappop(heap)
        return None

    def fire(self, now: float) -> None:
        while (when := self.next) is not None and when <= now:
            self._live.pop(heappop(self.heap)[2])[1]()
