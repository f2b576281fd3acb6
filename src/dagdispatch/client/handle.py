"""One run, as a program holds it."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Final

from dagdispatch.client.report import Report, make_report
from dagdispatch.client.session import Session
from dagdispatch.client.views import Status, TaskView
from dagdispatch.errors import NotFoundError, RefusedError, WaitTimeoutError
from dagdispatch.readiness.records import Event, Record
from dagdispatch.store.messages import Claim, Command, Reply, decode_row

_POLL: Final = 1.0


class RunHandle:
    def __init__(self, session: Session, run: str) -> None:
        self.session = session
        self.id = run

    def __repr__(self) -> str:
        return f"<run {self.id} on {self.session.server}>"

    def status(self) -> Status:
        return Status.of(self.session.runs.summary(self.id))

    def wait(self, timeout: float | None = None) -> Status:
        """Block until the run has ended. It rides out a short outage of the server."""
        until = None if timeout is None else time.monotonic() + timeout
        while True:
            left = _POLL if until is None else min(_POLL, until - time.monotonic())
            summary = self.session.patiently(
                lambda: self.session.runs.await_ending(self.id, left),  # noqa: B023
                until,
            )
            if summary.header.ended is not None:
                return Status.of(summary)
            if left <= 0:
                raise WaitTimeoutError(f"Run {self.id} has not ended after {timeout:g} s.")

    def tasks(self) -> dict[str, TaskView]:
        """Every task, in the file's order."""
        runs = self.session.runs
        rows = [decode_row(row) for page in runs.row_pages(self.id) for row in page]
        records = {
            task: record for page in runs.record_pages(self.id) for task, record in page.items()
        }
        results = runs.reader.results(self.id, records)
        rows.sort(key=lambda row: row.position)
        return {
            task.id: TaskView(task, records.get(task.id, Record()), results.get(task.id))
            for task in (row.task for row in rows)
        }

    def report(self) -> Report:
        """Where the time went; so far, if the run has not ended."""
        return make_report(self.session, self.id)

    def result(self, task: str) -> Any:
        return self.session.runs.reader.result(self.id, task)

    def logs(self, task: str, attempt: int | None = None) -> bytes:
        runs = self.session.runs
        if not runs.rows(self.id, [task]):
            raise NotFoundError(f'Run {self.id} has no task "{task}".')
        attempt = attempt or runs.reader.records(self.id, [task])[0].attempts
        return runs.output(self.id, task, attempt).since()

    def events(self) -> Iterator[Event]:
        cursor = b"0-0"
        while True:
            events, cursor = self.session.runs.events(self.id, cursor)
            if not events:
                return
            yield from events

    def cancel(self, *, force: bool = False) -> None:
        """Stop what runs and start nothing more, apart from `finally` tasks unless `force`."""
        self._ask("cancel", force=force)

    def pause(self) -> None:
        self._ask("pause")

    def resume(self) -> None:
        self._ask("resume")

    def retry(self, from_: str | Sequence[str] = ()) -> int:
        """Run again what failed, and `from_` with its descendants. Returns how many tasks."""
        return self._ask("retry", tasks=[from_] if isinstance(from_, str) else list(from_)).reset

    def mark(self, task: str, state: str, result: Any = None, token: str | None = None) -> None:
        text = None if result is None else json.dumps(result)
        self._ask("mark", tasks=[task], state=state, result=text, token=token)

    def claim(self, n: int = 1, lease: float | None = None) -> list[Claim]:
        return self._ask("claim", most=n, lease=lease, claimer="external").claims

    def _ask(self, action: Any, **details: Any) -> Reply:
        session = self.session
        command = Command(secrets.token_hex(8), self.id, action, **details)

        def ask() -> Reply | None:
            # Sent each time: it counts once, and a server that forgot it hears it again.
            session.runs.send(command)
            return session.runs.reply(command, _POLL)

        reply = ask()
        while reply is None:
            reply = session.patiently(ask)
        if reply.refusal:
            raise RefusedError(reply.refusal)
        return reply
