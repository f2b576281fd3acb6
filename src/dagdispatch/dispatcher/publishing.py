"""Stores what `status`, `why` and the metrics cannot read from the tasks' records."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from math import inf
from typing import Final

from dagdispatch.engine.changes import Changes
from dagdispatch.engine.engine import Engine
from dagdispatch.model.records import LimitInForce
from dagdispatch.state.commit import Commit
from dagdispatch.state.metrics import BUCKETS, add_totals, remember_queues

PERIOD: Final = 0.1
_REFRESH_QUEUES: Final = 3600.0


class Digests:
    def __init__(self, engine: Engine, clock: Callable[[], float]) -> None:
        self._engine = engine
        self._clock = clock
        self._changed: dict[str, None] = {}
        self._next = 0.0
        self._limits: list[LimitInForce] | None = None

    @property
    def due(self) -> float:
        return self._next if self._changed else inf

    def note(self, changes: Changes, commit: Commit, *, at_once: bool) -> None:
        engine = self._engine
        for run in changes.runs:
            self._changed[run] = None
        for run, digest in changes.ended.items():
            self._changed.pop(run, None)
            commit.add_digest(run, digest)
        began = self._clock()
        if not (at_once or began >= self.due or (changes.ended and not engine.runs())):
            return
        for run in self._changed:
            if not engine.is_busy(run):
                commit.add_digest(run, engine.digest(run))
        self._changed = dict.fromkeys(filter(engine.is_deciding, self._changed))
        self.publish_limits(commit)
        # However many demands there are, this takes a twentieth of the dispatcher's time at most.
        self._next = began + max(PERIOD, 20 * (self._clock() - began))

    def publish_limits(self, commit: Commit) -> None:
        if (limits := self._engine.limits()) != self._limits:
            self._limits = limits
            commit.add_limits(limits)


class Totals:
    def __init__(self) -> None:
        self._waited: list[float] = []
        self._ran: list[float] = []
        self._endings: Counter[str] = Counter()
        self._remembered: set[str] = set()
        self._refresh_at = 0.0

    def note(self, changes: Changes) -> None:
        self._waited += changes.waited
        self._ran += changes.ran
        for run in changes.ended:
            if (own := changes.runs.get(run)) and own.header:
                self._endings[f"ended:{own.header.state}"] += 1

    def publish(self, commit: Commit, queues: Iterable[str], now: float) -> None:
        add_totals(commit, _binned("wait", self._waited) | _binned("run", self._ran))
        add_totals(commit, self._endings)
        self._waited, self._ran, self._endings = [], [], Counter()
        if now >= self._refresh_at:
            self._remembered, self._refresh_at = set(), now + _REFRESH_QUEUES
        if new := set(queues) - self._remembered:
            self._remembered |= new
            remember_queues(commit, new, now)


def _binned(name: str, seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    seconds.sort()
    # A worker's reading of the server's clock may be a little behind the dispatcher's.
    total = sum(seconds[bisect_right(seconds, 0) :])
    counts = {f"{name}:{bound}": bisect_right(seconds, bound) for bound in BUCKETS}
    return {f"{name}:sum": total} | counts
