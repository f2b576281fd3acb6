"""Gathers what metrics cannot read from the runs, and adds it to the store with the upkeep."""

from bisect import bisect_right
from collections import Counter
from typing import Final

from dagdispatch.readiness.decisions import Decisions
from dagdispatch.readiness.engine import Engine
from dagdispatch.store.commit import Commit
from dagdispatch.store.metrics import BUCKETS, add_totals, remember_queues

_REFRESH_QUEUES: Final = 3600.0


class Timings:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waits: list[float] = []
        self._runs: list[float] = []
        self._endings: Counter[str] = Counter()
        self._remembered: set[str] = set()
        self._refresh_at = 0.0

    def note(self, decisions: Decisions) -> None:
        """This is on every task's way, so it only collects: `publish` sorts into buckets."""
        waited, ran = self._waits.append, self._runs.append
        for run, changes in decisions.runs.items():
            nodes = run.nodes
            for task, (_, _, queued, started, ended, _, _) in changes.records.items():
                if ended and started and queued and (node := nodes.get(task)):
                    waited(started - (node.ready or queued))
                    ran(ended - started)
        for run in self._engine.ended:
            self._endings[f"ended:{run.header.state}"] += 1

    def publish(self, commit: Commit) -> None:
        add_totals(commit, _binned("wait", self._waits) | _binned("run", self._runs))
        add_totals(commit, self._endings)
        self._waits, self._runs, self._endings = [], [], Counter()
        now = self._engine.now
        if now >= self._refresh_at:
            self._remembered, self._refresh_at = set(), now + _REFRESH_QUEUES
        if new := self._engine.admission.queues.keys() - self._remembered:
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
