"""Shows a run on standard error while it goes on, and then how it ended."""

import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NoReturn

from dagdispatch.cli import rendering
from dagdispatch.cli.journal import Journal
from dagdispatch.cli.terminal import INTERRUPTED, Draw, is_terminal, live, say, say_json
from dagdispatch.client import RunHandle
from dagdispatch.client.following import Events
from dagdispatch.client.suggesting import command
from dagdispatch.client.views import Overview
from dagdispatch.errors import RefusedError, WaitTimeoutError
from dagdispatch.local import launching
from dagdispatch.readiness.states import SUCCESS

_FRAME: Final = 0.2
_PLAIN_FRAME: Final = 0.5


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
    run: RunHandle, events: Events, *, as_json: bool, timeout: float | None = None
) -> NoReturn:
    """Watch `run` and exit with its outcome. Ctrl-C cancels it only if this process hosts it."""
    journal = Journal(run, events, plain=not is_terminal(err=True))
    until = None if timeout is None else time.monotonic() + timeout
    owned, interrupts = launching.owns(run.id), 0
    if owned:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    while True:
        try:
            if interrupts:
                _cancel(run, force=interrupts > 1)
            overview = _watch(run, journal, until)
            break
        except KeyboardInterrupt:
            interrupts += 1
            if not owned or interrupts > 2:
                _leave(run)
    _conclude(run, overview, as_json)
    launching.await_exit_handlers(run.id)
    if overview.status.ended is None:
        raise WaitTimeoutError(f"Run {run.id} has not ended after {timeout:g} s. It goes on.")
    raise SystemExit(0 if overview.status.state == SUCCESS else 1)


def _watch(run: RunHandle, journal: Journal, until: float | None) -> Overview:
    if not is_terminal(err=True):
        for overview in overviews(run, _PLAIN_FRAME, until):
            say(journal.news(overview), err=True)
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


def _leave(run: RunHandle) -> NoReturn:
    cancel = command(run.session, "cancel", "--run", run.id)
    say(["", f"Stopped watching. Run {run.id} goes on; to cancel it: {cancel}"], err=True)
    raise SystemExit(INTERRUPTED)


def _conclude(run: RunHandle, overview: Overview, as_json: bool) -> None:
    status = overview.status
    if trouble := list(
        rendering.sections(rendering.failures(overview), rendering.deadlock(overview))
    ):
        say([*trouble, ""], err=True)
    if overview.failures:
        logs = command(run.session, "logs", overview.failures[0].task, "--run", run.id)
        say(f"All output: {logs}", err=True)
    if status.ended is not None and status.state != SUCCESS:
        say(f"To go on from here: {command(run.session, 'retry', '--run', run.id)}", err=True)
    if as_json:
        say_json(overview.as_json())
    else:
        say(rendering.headline(overview))
