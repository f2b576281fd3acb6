"""Long work on big runs, done a slice at a time so that the other runs keep moving."""

import gc
import time
from heapq import heappop, heappush
from itertools import count
from typing import Final

from dagdispatch.readiness.engine import MOVES, Engine
from dagdispatch.readiness.run import Chore, Run

SLICE: Final = 0.01
LARGE: Final = 20_000


class Chores:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._heap: list[tuple[int, int, Run, Chore]] = []
        self._arrivals = count()
        self._large: set[Run] = set()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def start(self, run: Run, chore: Chore, size: int = 0) -> None:
        """The run stands still until the chore is done. Smaller runs' chores go first."""
        self._engine.occupy(run)
        size = size or len(run.nodes)
        if size > LARGE:
            self._large.add(run)
        heappush(self._heap, (size, next(self._arrivals), run, chore))

    def advance(self) -> None:
        engine, heap = self._engine, self._heap
        deadline, most = time.monotonic() + SLICE, engine.decisions.moves + MOVES
        while heap and time.monotonic() < deadline and engine.decisions.moves < most:
            entry = heappop(heap)
            try:
                next(entry[3])
            except StopIteration:
                self._finish(entry[2])
            else:
                heappush(heap, entry)
        if self._large:
            # A full collection of a million tasks would stall every run for a second.
            gc.freeze()

    def _finish(self, run: Run) -> None:
        if self._engine.runs.get(run.id) is run:
            self._engine.release(run)
        elif run in self._large:
            self._large.remove(run)
            if not self._large:
                gc.unfreeze()
