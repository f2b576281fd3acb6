"""Publishes what `status` and `why` cannot work out from the tasks' records alone."""

from __future__ import annotations

import time
from collections import Counter
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Final

from dagdispatch.readiness.decisions import Decisions
from dagdispatch.readiness.demand import MUTEX
from dagdispatch.readiness.resource import UNIT
from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import PENDING
from dagdispatch.store.stored import Digest, Failure, LimitInForce, Waiting

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

PERIOD: Final = 0.1
DEMANDS: Final = 200
LISTED: Final = 20


class Digests:
    def __init__(self, term: Term) -> None:
        self._term = term
        self._changed: dict[Run, None] = {}
        self._next = 0.0
        self._limits: list[LimitInForce] | None = None

    @property
    def due(self) -> float:
        return self._next if self._changed else inf

    def note(self, decisions: Decisions) -> None:
        for run in decisions.runs:
            self._changed[run] = None
        for run in self._term.engine.ended:
            self._changed.pop(run, None)
            self._term.commit.add_digest(run.id, digest(run))
        self.publish(at_once=bool(self._term.engine.ended) and not self._term.engine.runs)

    def publish_limits(self) -> None:
        limits = _limits(self._term)
        if limits != self._limits:
            self._limits = limits
            self._term.commit.add_limits(limits)

    def publish(self, *, at_once: bool) -> None:
        began = time.monotonic()
        if not at_once and (began < self._next or not self._changed):
            return
        runs, self._changed = self._changed, {}
        for run in runs:
            if run.busy or run.agenda:
                self._changed[run] = None
            if not run.busy:
                self._term.commit.add_digest(run.id, digest(run))
        self.publish_limits()
        # However many demands there are, this takes a twentieth of the dispatcher's time at most.
        self._next = began + max(PERIOD, 20 * (time.monotonic() - began))


def digest(run: Run) -> Digest:
    lanes = [lane for lane in run.share.lanes.values() if lane.items]
    backlog: Counter[str] = Counter()
    for lane in lanes:
        backlog[lane.demand.queue] += len(lane.items)
    return Digest(
        [Waiting(lane.demand, len(lane.items), lane.items[0][2].id) for lane in lanes[:DEMANDS]],
        dict(backlog),
        [node.id for node in islice(run.retrying, LISTED) if node.state == PENDING],
        [node.id for node in islice(run.filtered, LISTED) if node.state == PENDING],
        [Failure(task, *run.blocked.get(task, (0, []))) for task in islice(run.failures, LISTED)],
    )


def _limits(term: Term) -> list[LimitInForce]:
    limits = []
    for resource in term.engine.admission.resources.values():
        if resource.limit < inf and (resource.reserver or resource.kind != MUTEX):
            first = resource.reserver[0].items[0][2] if resource.reserver else None
            limits.append(
                LimitInForce(
                    resource.kind,
                    resource.name,
                    resource.limit / UNIT,
                    resource.used / UNIT,
                    resource.period,
                    (first.group.run.id, first.id) if first else None,
                )
            )
    return limits
