"""Hands each message to the engine, holding back those of runs that are busy."""

from dagdispatch.dispatcher.loading import LoadedRuns
from dagdispatch.engine import commands
from dagdispatch.engine.engine import Engine, Later
from dagdispatch.errors import DagDispatchError
from dagdispatch.state.commit import Commit
from dagdispatch.state.leadership import Entry
from dagdispatch.state.messages import (
    Claimed,
    Command,
    FleetChanged,
    Reply,
    Report,
    Returned,
    Submitted,
)
from dagdispatch.state.stored import stream_position


class Inbox:
    def __init__(self, engine: Engine, runs: LoadedRuns, cursor: bytes) -> None:
        self._engine = engine
        self._runs = runs
        self.last_read = cursor
        self.lead = 0.0
        """Seconds by which the engine's clock is ahead of the server's."""
        self.deferred: dict[str, list[Entry]] = {}
        """By run, the run that has waited longest first."""
        self._before_deferred: dict[str, bytes] = {}

    @property
    def cursor(self) -> bytes:
        """Every message up to this one has been applied."""
        return next(iter(self._before_deferred.values()), self.last_read)

    def deliver(self, entries: list[Entry], commit: Commit) -> bool:
        """Tell whether one of them says that the fleet has changed."""
        fleet_changed = False
        for entry in entries:
            message, run = entry.message, None
            if isinstance(message, Report | Command):
                run = message.run
            elif isinstance(message, Claimed | Returned):
                run = self._engine.run_of(message.token)
            elif isinstance(message, Submitted):
                self._runs.load_submitted(message.run)
            elif isinstance(message, FleetChanged):
                fleet_changed = True
            if run is not None and (run in self.deferred or not self._apply(run, entry, commit)):
                self.deferred.setdefault(run, []).append(entry)
                self._before_deferred.setdefault(run, self.last_read)
            self.last_read = entry.id
        return fleet_changed

    def redeliver(self, commit: Commit) -> None:
        for run, entries in tuple(self.deferred.items()):
            while entries and self._apply(run, entries[0], commit):
                del entries[0]
            if not entries:
                del self.deferred[run], self._before_deferred[run]

    def _apply(self, run: str, entry: Entry, commit: Commit) -> bool:
        """False if the message has to wait."""
        engine, message = self._engine, entry.message
        if engine.is_busy(run):
            return False
        if isinstance(message, Report):
            engine.report(message.token, message.worker, message.outcomes, message.running)
        elif isinstance(message, Claimed):
            engine.claimed(message.token, message.worker, entry.time + self.lead)
        elif isinstance(message, Returned):
            engine.returned(message.token, lost=message.lost)
        elif isinstance(message, Command):
            if engine.header(run) is None:
                return self._answer_for_ended_run(message, commit)
            try:
                self._obey_once(message, entry.id, commit)
            except Later:
                return False
        return True

    def _obey_once(self, command: Command, id: bytes, commit: Commit) -> None:
        cursors = self._runs.command_cursors
        if stream_position(id) <= stream_position(cursors[command.run]):
            return
        try:
            reply = self._obey(command)
        except DagDispatchError as error:
            reply = Reply(refusal=str(error))
        cursors[command.run] = id
        if header := self._engine.header(command.run):
            commit.add_command_cursor(command.run, header, id)
        commit.add_reply(command.id, reply)

    def _obey(self, command: Command) -> Reply:
        engine, run = self._engine, command.run
        if command.seen is not None:
            engine.check_seen(run, command.seen, command.tasks)
        match command.action:
            case "cancel":
                engine.obey(run, commands.cancel, force=command.force)
            case "pause":
                engine.obey(run, commands.pause)
            case "resume":
                engine.obey(run, commands.resume)
            case "retry":
                return Reply(reset=engine.obey(run, commands.retry, command.tasks, command.stale))
            case "mark":
                details = command.tasks[0], command.state, command.result, command.token
                engine.obey(run, commands.mark, *details, force=command.force)
            case "claim":
                return Reply(claims=engine.claim(run, command.most, command.claimer, command.lease))
            case "renew":
                return Reply(
                    claims=[engine.obey(run, commands.renew, command.token or "", command.lease)]
                )
        return Reply()

    def _answer_for_ended_run(self, command: Command, commit: Commit) -> bool:
        """False if the run is being loaded for it."""
        summary = self._runs.summary(command.run)
        if summary is None:
            refusal = f"Run {command.run} has expired."
        elif command.action in ("retry", "mark"):
            if not (refusal := self._runs.reopen(summary) or ""):
                return False
        else:
            refusal = f"Run {command.run} has already ended: {summary.header.state}."
        commit.add_reply(
            command.id, Reply(None if summary and command.action == "claim" else refusal)
        )
        return True
