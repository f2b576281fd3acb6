"""Hands each message to the engine, holding back those of runs that a chore is working on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dagdispatch.dispatcher import commands
from dagdispatch.store.leadership import Letter
from dagdispatch.store.messages import Claimed, Command, Declared, Report, Returned, Submitted

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term


class Inbox:
    def __init__(self, term: Term, cursor: bytes) -> None:
        self._term = term
        self.last_read = cursor
        self.read_up_to = 0.0
        """Every message from before this monotonic time has been read."""
        self.deferred: dict[str, list[Letter]] = {}
        """By run, the run that has waited longest first."""
        self._before_deferred: dict[str, bytes] = {}
        self._start = cursor

    @property
    def cursor(self) -> bytes:
        """Where a new leader must begin. Messages after it may be applied a second time."""
        if not self._term.recovery.finished:
            return self._start
        return next(iter(self._before_deferred.values()), self.last_read)

    def deliver(self, letters: list[Letter]) -> None:
        for letter in letters:
            run = self._run_of(letter)
            if run is not None and (run in self.deferred or not self._apply(run, letter)):
                self.deferred.setdefault(run, []).append(letter)
                self._before_deferred.setdefault(run, self.last_read)
            self.last_read = letter.id

    def redeliver(self) -> None:
        for run, letters in tuple(self.deferred.items()):
            while letters and self._apply(run, letters[0]):
                del letters[0]
            if not letters:
                del self.deferred[run], self._before_deferred[run]

    def _run_of(self, letter: Letter) -> str | None:
        """The run that a message is about. A message about none is dealt with here."""
        term, message = self._term, letter.message
        if isinstance(message, Report):
            if not term.recovery.finished:
                term.recovery.overhear(message)
            return message.run
        if isinstance(message, Claimed | Returned):
            job = term.engine.jobs.get(message.token)
            return job.run.id if job else None
        if isinstance(message, Command):
            return message.run
        if isinstance(message, Submitted):
            term.loader.load_submitted(message.run)
        elif isinstance(message, Declared):
            term.recovery.hear(message)
        else:
            term.upkeep_now()
        return None

    def _apply(self, run_id: str, letter: Letter) -> bool:
        """False if the message has to wait."""
        engine, message = self._term.engine, letter.message
        run = engine.runs.get(run_id)
        if run and run.busy:
            return False
        if isinstance(message, Report):
            engine.report(message.token, message.worker, message.outcomes, message.running)
        elif isinstance(message, Claimed):
            engine.claimed(message.token, message.worker, letter.time)
        elif isinstance(message, Returned):
            engine.returned(message.token, lost=message.lost)
        elif isinstance(message, Command):
            return commands.obey(self._term, run, message, letter.id)
        return True
