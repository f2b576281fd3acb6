"""The lines about a run that stay on the screen, or in a log."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Final

from dagdispatch.cli import rendering
from dagdispatch.client import RunHandle
from dagdispatch.client.following import Events
from dagdispatch.client.reading import Tasks
from dagdispatch.client.views import Overview, Status
from dagdispatch.phrases import elapsed
from dagdispatch.readiness.records import Event
from dagdispatch.readiness.states import BLOCKED, CANCELLED, FINISHED, PENDING, RUNNING

LINE_BY_LINE: Final = 500
"""A run of more tasks gets counts, and no line for each task."""
_MOST_NOTICES: Final = 50
_POOL_START: Final = 10.0


class Journal:
    """The lines that stay: each task's news, and each thing that a person may have to act on."""

    def __init__(self, run: RunHandle, events: Events, *, plain: bool) -> None:
        self._events = events
        self._plain = plain
        self._patiently = run.session.patiently
        self._tasks = Tasks(run.session.runs, run.id)
        self._cacheable: set[str] = set()
        self._local = run.session.local is not None
        self._began = time.monotonic()
        self._next_count = 2.0
        self._counts: dict[str, int] = {}
        self._started: dict[str, float] = {}
        self._said: set[object] = set()

    def settling(self) -> bool:
        """A local run's dispatcher and pool are on their way, so they are not missing."""
        return self._local and time.monotonic() - self._began < _POOL_START

    def news(self, overview: Overview) -> Iterator[str]:
        status = overview.status
        if status.counts["total"] <= LINE_BY_LINE:
            # A fan-out may have made it a large run since it was counted.
            events = list(islice(self._events.so_far(), 10 * LINE_BY_LINE))
            taken = [event.task for event in events if event.task and event.state == RUNNING]
            views = self._patiently(lambda: self._tasks.some(taken))
            self._cacheable = {view.id for view in views if view.task.cache}
            yield from filter(None, map(self._line, events))
        elif status.ended is None:
            for failure in overview.failures:
                yield from self._once(failure.task, f"failed    {rendering.failure_line(failure)}")
            yield from self._count(status)
        for entry in overview.waiting:
            if (reason := entry.reasons[-1]).kind == "external":  # Whole, to be pasted.
                yield from self._once(reason, f"waiting   {rendering.waits(entry)[-1]}")
        if self._plain:
            yield from self._notices(overview)

    def _line(self, event: Event) -> str | None:
        when, task, state, attempt, text = event
        if task is None:
            return None
        if state == RUNNING:
            self._started[task] = when
            again = f" (attempt {attempt})" if attempt > 1 else ""
            if self._plain and task in self._cacheable:
                return f"checking  {task}{again}: it runs unless the cache has it"
            return f"started   {task}{again}" if self._plain else None
        started = self._started.pop(task, None)
        if state in FINISHED:
            took = None if started is None else elapsed(when - started)
            text = {BLOCKED: f"by {text}", CANCELLED: None}.get(state, text)
            details = ", ".join(filter(None, [took, text]))
            return f"{state:<9} {task}" + (f" ({details})" if details else "")
        return f"{state:<9} {task} ({text})" if state == PENDING and started else None

    def _count(self, status: Status) -> Iterator[str]:
        """Ever less often, so that a long run does not flood a log."""
        age = time.monotonic() - self._began
        if self._plain and age >= self._next_count and status.counts != self._counts:
            self._next_count, self._counts = age + min(max(2, age / 5), 60), status.counts
            yield f"[{rendering.fraction(status)}] {rendering.tally(status)}"

    def _notices(self, overview: Overview) -> Iterator[str]:
        for reason in [] if self.settling() else overview.missing:
            yield from self._once(reason, reason.text)
        for entry in overview.waiting:
            for reason, line in zip(entry.reasons, rendering.waits(entry), strict=True):
                elsewhere = reason.run not in (None, overview.status.run)
                limited = reason.kind in ("cap", "budget") and not overview.running
                if elsewhere or limited or reason.kind in ("paused", "filter"):
                    key = reason.kind, reason.name or reason.text, reason.run
                    yield from self._once(key, f"waiting   {line}")
        for line in rendering.deadlock(overview):
            yield from self._once(line, line)

    def _once(self, key: object, line: str) -> Iterator[str]:
        if key not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(key)
            yield line
