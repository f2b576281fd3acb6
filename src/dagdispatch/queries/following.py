"""A run's events and a task's output, as they are so far or as they come."""

import time
from collections.abc import Iterator
from typing import Final

from dagdispatch.errors import NotFoundError
from dagdispatch.model.records import Event, Record
from dagdispatch.model.states import FINISHED, IN_FLIGHT, PENDING
from dagdispatch.phrases import counted, quoted
from dagdispatch.queries.tasks import Tasks
from dagdispatch.session import Session
from dagdispatch.state.logs import Output
from dagdispatch.storage.logs import Gap, length_of, read_log

_POLL: Final = 0.2


class Events:
    """A place in a run's events, which moves on as they are read."""

    def __init__(self, session: Session, run: str) -> None:
        self._session = session
        self._run = run
        self._cursor = b"0-0"

    def skip(self) -> None:
        """Pass over all that has happened so far."""
        self._cursor = self._session.runs.last_event(self._run)

    def so_far(self) -> Iterator[Event]:
        while events := self._next(0):
            yield from events

    def until_the_end(self) -> Iterator[Event]:
        session = self._session
        while session.patiently(lambda: session.runs.summary(self._run)).header.ended is None:
            yield from self._next(5 * _POLL)
        yield from self.so_far()

    def _next(self, wait: float) -> list[Event]:
        session = self._session
        events, self._cursor = session.patiently(
            lambda: session.runs.events(self._run, self._cursor, wait)
        )
        return events


def attempt_of(session: Session, run: str, task: str, attempt: int | None) -> int:
    """The attempt that was asked for, or the latest: 0 if there has been none."""
    attempts = Tasks(session.runs, run).one(task).record.attempts  # A hit has a log too.
    if attempt is not None and not 1 <= attempt <= attempts:
        had = counted(attempts, "attempt")
        raise NotFoundError(f"Task {quoted(task)} has no attempt {attempt}: it has had {had}.")
    return attempt or attempts


def whole_output(
    session: Session, run: str, task: str, attempt: int | None
) -> Iterator[bytes | Gap]:
    output = session.runs.output(run, task, attempt_of(session, run, task, attempt))
    return output_from(session, run, output, 0)


def output_from(
    session: Session, run: str, output: Output, offset: int, *, goes_on: bool = False
) -> Iterator[bytes | Gap]:
    """What follows `offset`. If the attempt `goes_on`, it stops at a part that may yet come."""
    if output.total <= offset:
        return
    if len(output.head) + len(output.tail) == output.total:
        yield output.end[offset:]
        return
    final = output.cause
    if output.chunks and session.storage.ledger.was_evicted(run):
        cause = "storage was over its budget, and dropped the oldest finished runs' bytes"
        output = output._replace(chunks=(), cause=cause)
    for part in read_log(session.storage, output, offset):
        if isinstance(part, Gap) and goes_on and part.cause != final:
            return
        yield part


def follow_output(session: Session, run: str, task: str, only: int | None) -> Iterator[bytes | Gap]:
    """The output of the latest attempt and of all later ones, or of `only` one."""
    attempt, offset = max(1, attempt_of(session, run, task, only)), 0

    def read() -> tuple[Record, Output]:
        # In this order, the output of an attempt that has ended is whole.
        session.runs.summary(run)
        return session.runs.reader.records(run, [task])[0], session.runs.output(run, task, attempt)

    while True:
        record, output = session.patiently(read)
        goes_on = record.state in IN_FLIGHT and record.attempts <= attempt
        for part in output_from(session, run, output, offset, goes_on=goes_on):
            yield part
            offset += length_of(part)
        if record.attempts > attempt and not only:
            attempt, offset = attempt + 1, 0
        elif record.state in FINISHED or (
            only and (record.attempts > only or record.state == PENDING)
        ):
            return
        else:
            time.sleep(_POLL)
