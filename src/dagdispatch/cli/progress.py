"""Shows a run on standard error while it goes on, and then how it ended."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Final, NoReturn

from dagdispatch.cli import rendering
from dagdispatch.cli.terminal import (
    INTERRUPTED,
    Draw,
    Relay,
    discard_unread_output,
    exit_cleanly_on,
    is_terminal,
    live,
    say,
    say_json,
)
from dagdispatch.client.handle import RunHandle
from dagdispatch.errors import RefusedError, ServerError, WaitTimeoutError
from dagdispatch.model.records import Event
from dagdispatch.model.states import BLOCKED, CANCELLED, FINISHED, PENDING, RUNNING, SUCCESS
from dagdispatch.phrases import elapsed, some
from dagdispatch.queries.following import Events
from dagdispatch.queries.output import PREFIXED, Layout, Outputs
from dagdispatch.queries.tasks import Tasks
from dagdispatch.queries.views import Overview, Status

LINE_BY_LINE: Final = 500
"""A run of more tasks gets counts, and no line for each task."""
_MOST_NOTICES: Final = 50
_POOL_START: Final = 10.0
_LOOKING: Final = 1.0
_FRAME: Final = 0.2
_PLAIN_FRAME: Final = 0.5


class Journal:
    """The lines that stay: each task's news, and each thing that a person may have to act on."""

    def __init__(self, run: RunHandle, events: Events, *, plain: bool) -> None:
        self._events = events
        self._plain = plain
        self._patiently = run.session.patiently
        self._tasks = Tasks(run.session.runs, run.id)
        self._cacheable: set[str] = set()
        self._held: dict[str | None, tuple[Event, float]] = {}
        self._hits: list[str] = []
        self._local = run.session.on_demand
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
            self._cacheable = {view.id for view in views if view.task.cache is not None}
            yield from filter(None, map(self._line, self._without_hits(events)))
            if status.ended is not None and self._hits:
                yield f"cached    {some(self._hits)}"
        elif status.ended is None:
            for failure in overview.failures:
                yield from self._once(failure.task, f"failed    {rendering.failure_line(failure)}")
            yield from self._count(status)
        for entry in overview.waiting:
            if (reason := entry.reasons[-1]).kind == "external":  # Whole, to be pasted.
                yield from self._once(reason, f"waiting   {rendering.waits(entry)[-1]}")
        if self._plain:
            yield from self._notices(overview)

    def _without_hits(self, events: list[Event]) -> Iterator[Event]:
        """The start of a cached task is held back for a moment, since it may yet be a hit."""
        held = self._held
        for event in events:
            if event.state == RUNNING and event.task in self._cacheable:
                held[event.task] = event, time.monotonic()
            elif event.task and event.state == SUCCESS and event.text == "cached":
                held.pop(event.task, None)
                self._hits.append(event.task)
            else:
                yield from held.pop(event.task, ())[:1]
                yield event
        for task in [task for task, (_, at) in held.items() if time.monotonic() > at + _LOOKING]:
            yield held.pop(task)[0]

    def _line(self, event: Event) -> str | None:
        when, task, state, attempt, text = event
        if task is None:
            return None
        if state == RUNNING:
            self._started[task] = when
            again = f" (attempt {attempt})" if attempt > 1 else ""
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
                if elsewhere or limited or reason.kind in ("paused", "filter", "memory"):
                    key = reason.kind, reason.name or reason.text, reason.run
                    yield from self._once(key, f"waiting   {line}")
        for line in rendering.deadlock(overview):
            yield from self._once(line, line)

    def _once(self, key: object, line: str) -> Iterator[str]:
        if key not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(key)
            yield line


class Echo:
    """Shows what tasks write, as `--output` asks."""

    def __init__(self, run: RunHandle, mode: str, *, err: bool, earlier: bool) -> None:
        """Without `earlier`, only what is written from now on."""
        self._outputs = Outputs(run.session, run.id, live=mode == PREFIXED)
        self._layout = Layout(mode)
        self._relay = Relay(err=err)
        self._earlier = earlier
        self.is_showing = False

    def show(self, *, last: bool) -> None:
        outputs, earlier, self._earlier = self._outputs, self._earlier, False
        self.is_showing = True
        before = outputs.earlier(every_attempt=True) if earlier else ()
        pieces = chain(before, outputs.rest() if last else outputs.news())
        self._relay.write(self._layout.text(pieces))
        self.is_showing = False


def overviews(run: RunHandle, period: float, until: float | None = None) -> Iterator[Overview]:
    """One each `period`, and the last as soon as the run ends or `until` has passed."""
    while True:
        overview = run.session.patiently(run.overview, until)
        yield overview
        left = period if until is None else min(period, until - time.monotonic())
        if overview.status.ended is not None or left <= 0:
            return
        run.session.await_ending(run.id, left, until)


def see_through(
    run: RunHandle,
    events: Events,
    *,
    as_json: bool,
    timeout: float | None = None,
    finish: Callable[[RunHandle], bool] | None = None,
    echo: Echo | None = None,
    tied: bool = False,
) -> NoReturn:
    """Watch `run` and exit with its outcome. Ctrl-C cancels it if it is hosted here, or `tied`.

    `finish` is called at its end, and may turn a success into exit code 1.
    """
    journal = Journal(run, events, plain=bool(echo) or not is_terminal(err=True))
    until = None if timeout is None else time.monotonic() + timeout
    owned, interrupts = tied or run.session.hosts(run.id), 0

    def interrupt(*_: object) -> None:
        """While output is being shown, cancel from a thread. An exception would lose that
        output."""
        nonlocal interrupts
        if interrupts >= 2 or not (echo and echo.is_showing):
            raise KeyboardInterrupt
        interrupts += 1
        threading.Thread(target=_cancel_aside, args=(run, interrupts > 1)).start()

    if owned:
        signal.signal(signal.SIGTERM, interrupt)
        if echo and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
    if tied:
        exit_cleanly_on(signal.SIGHUP)
    while True:
        try:
            if interrupts:
                _cancel(run, force=interrupts > 1)
            overview = _watch(run, journal, until, echo)
            break
        except KeyboardInterrupt:
            interrupts += 1
            if not owned or interrupts > 2:
                _leave(run)
        except BrokenPipeError:  # As with `| head`. The exit code is still to tell the outcome.
            if not discard_unread_output():
                raise
    with suppress(BrokenPipeError):
        _conclude(run, overview, as_json)
    discard_unread_output()
    finished = finish(run) if finish else True
    run.session.await_exit_handlers(run.id)
    if overview.status.ended is None:
        raise WaitTimeoutError(f"Run {run.id} has not ended after {timeout:g} s. It goes on.")
    raise SystemExit(0 if overview.status.state == SUCCESS and finished else 1)


def _watch(run: RunHandle, journal: Journal, until: float | None, echo: Echo | None) -> Overview:
    if echo or not is_terminal(err=True):
        for overview in overviews(run, _FRAME if echo else _PLAIN_FRAME, until):
            say(journal.news(overview), err=True)
            if echo:
                echo.show(last=overview.status.ended is not None)
        return overview
    with live(err=True) as (redraw, above):
        for overview in overviews(run, _FRAME, until):
            above(journal.news(overview))
            _draw(redraw, overview, journal)
    return overview


def _draw(redraw: Draw, overview: Overview, journal: Journal) -> None:
    lines = [rendering.bar(overview), rendering.tally(overview.status)]
    if not (overview.missing and journal.settling()):
        lines += (reason.text for reason in overview.missing)
        lines += (*rendering.running(overview, 8), *rendering.waiting(overview, 4))
    redraw([*lines, *rendering.deadlock(overview)])


def _cancel(run: RunHandle, *, force: bool) -> None:
    again = "Ctrl-C again stops `finally` tasks too."
    say("Cancelling every task." if force else f"Cancelling. {again}", err=True)
    with suppress(RefusedError):  # It has just ended.
        run.cancel(force=force)


def _cancel_aside(run: RunHandle, force: bool) -> None:
    try:
        _cancel(run, force=force)
    except ServerError as error:
        say(str(error), err=True)


def _leave(run: RunHandle) -> NoReturn:
    cancel = run.session.command("cancel", "--run", run.id)
    say(["", f"Stopped watching. Run {run.id} goes on; to cancel it: {cancel}"], err=True)
    raise SystemExit(INTERRUPTED)


def _conclude(run: RunHandle, overview: Overview, as_json: bool) -> None:
    status = overview.status
    if trouble := list(
        rendering.sections(rendering.failures(overview), rendering.deadlock(overview))
    ):
        say([*trouble, ""], err=True)
    if overview.failures:
        logs = run.session.command("logs", overview.failures[0].task, "--run", run.id)
        say(f"All output: {logs}", err=True)
    if status.ended is not None and status.state != SUCCESS:
        say(f"To go on from here: {run.session.command('retry', '--run', run.id)}", err=True)
    if as_json:
        say_json(overview.as_json())
    else:
        say(rendering.headline(overview))
