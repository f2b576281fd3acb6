"""Jobs in flight, and what a worker's word about one does to its tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from dagdispatch.readiness.admission import Grant
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.records import Notes, Record, Ticket
from dagdispatch.readiness.states import (
    CANCELLED,
    FAILED,
    FATAL,
    LOST,
    PENDING,
    QUEUED,
    RUNNING,
    SKIPPED,
    STOPPED,
    SUCCESS,
    Detail,
    Outcome,
)

if TYPE_CHECKING:
    from dagdispatch.readiness.run import Run

LOST_RERUNS: Final = 3
_OF_ONE_ATTEMPT: Final = ("error", "exit_code", "note", "retry_at", "cache_key")


class Job:
    __slots__ = ("grant", "inherited", "run", "started", "stopping", "tasks", "ticket", "worker")

    def __init__(self, run: Run, ticket: Ticket, grant: Grant[Node]) -> None:
        self.run = run
        self.ticket = ticket
        self.grant = grant
        self.tasks = dict.fromkeys(ticket.tasks)
        """Those that the worker has not reported on."""
        self.worker: str | None = None
        """None until it is known to have been claimed."""
        self.started: float | None = None
        self.stopping = False
        self.inherited = False
        """An earlier dispatcher granted it, and may have asked for it to be stopped."""

    def nodes(self) -> list[Node]:
        return [self.run.nodes[task] for task in self.tasks]

    def start(self, node: Node, worker: str, when: float) -> None:
        self.worker = worker
        if node.state == QUEUED:
            self.started = when
            notes = without(node.notes, *_OF_ONE_ATTEMPT) if node.notes else None
            record = Record(
                RUNNING, node.attempts + 1, self.ticket.issued, when, None, worker, notes
            )
            self.run.move(node, record, worker)

    def accept(self, outcomes: Sequence[Outcome], worker: str) -> None:
        """Take the outcomes of tasks that are still this job's; any other is late or a repeat."""
        run, tasks, issued = self.run, self.tasks, self.ticket.issued
        events = run.engine.decisions.of(run).events
        seconds, accepted, now = 0.0, 0, run.engine.now
        # A worker reads the server's clock a little late. No attempt may seem to start before it
        # was granted, or to end after its report was read.
        lag = max(issued - outcomes[0].started, 0) if outcomes else 0
        for outcome in outcomes:
            task, ending, started, ended, detail = outcome
            if task not in tasks:
                continue
            del tasks[task]
            seconds += ended - started
            if lag or ended > now:
                started, ended = min(started + lag, now), min(ended + lag, now)
            node = run.nodes[task]
            attempts = node.attempts
            if node.state == QUEUED:
                attempts += 1
                events.append((started, task, RUNNING, attempts, None))
            record = Record(SUCCESS, attempts, issued, started, ended, worker, None)
            if ending == SUCCESS and detail is None and not node.notes:
                run.finish(node, record)
            else:
                conclude(run, node, ending, detail or Detail(), record)
            accepted += 1
        if accepted:
            node.policy.pace.observe(seconds, accepted)

    def give_back(self, node: Node, *, lost: bool = False) -> None:
        """A task will not be reported on. Unless it had started, that costs it nothing."""
        del self.tasks[node.id]
        run, now = self.run, self.run.engine.now
        if node.state == RUNNING and lost:
            started = self.started or now
            record = Record(FAILED, node.attempts, self.ticket.issued, started, now, self.worker)
            conclude(run, node, LOST, Detail(), record)
        elif "marking" in node.notes:
            _apply_mark(run, node, Record(attempts=node.attempts, ended=now))
        else:
            notes: Notes = node.notes | {"alone": True} if lost else node.notes
            # A claim may never have reached its slot; a quick task runs only on its worker's word.
            attempts = node.attempts - (node.state == RUNNING and not self.ticket.quick)
            _requeue(run, node, attempts, notes, "worker lost" if lost else "handed back")


def without(notes: Notes, *keys: str) -> Notes:
    kept = notes.copy()
    for key in keys:
        kept.pop(key, None)  # type: ignore[misc]
    return kept


def conclude(run: Run, node: Node, ending: str, detail: Detail, record: Record) -> None:
    """Decide what the end of an attempt means for its task. `record` holds the attempt's facts."""
    if "marking" in node.notes:
        _apply_mark(run, node, record)
        return
    task = node.policy.task
    notes = without(node.notes, *_OF_ONE_ATTEMPT, "due") | _notes_from(detail)
    if ending == FAILED and detail.exit_code in task.skip_on_exit:
        ending, notes = SKIPPED, without(notes, "error") | {"note": detail.error or "skipped"}
    if ending in (SUCCESS, SKIPPED):
        if ending == SUCCESS:
            notes |= keep_result(run, node, detail.result)
        text = notes.get("how") or notes.get("note")
        run.finish(node, record._replace(state=ending, notes=notes or None), text)
        return

    halted = run.halts(node)
    if ending in (STOPPED, LOST) and halted:
        notes = without(notes, "error") | {"note": run.header.reason or "cancelled"}
        run.finish(node, record._replace(state=CANCELLED, notes=notes), notes["note"])
    elif not halted and (delay := _delay_before_next(run, node, ending, notes)) is not None:
        started = record.started or run.engine.now
        notes.setdefault("first_started", started)
        ran = (record.ended or started) - started
        notes["ran_before"] = notes.get("ran_before", 0.0) + ran
        if delay:
            notes["retry_at"] = run.engine.now + delay
        _requeue(run, node, record.attempts, notes, f"{notes.get('error')}; will run again")
    else:
        run.finish(node, record._replace(state=FAILED, notes=notes), notes.get("error"))


def keep_result(run: Run, node: Node, result: str | None) -> Notes:
    if result is None:
        return {}
    run.engine.decisions.of(run).results[node.id] = result
    return {"has_result": True}


def _notes_from(detail: Detail) -> Notes:
    notes: Notes = {}
    if detail.error:
        notes["error"] = detail.error
    if detail.exit_code:
        notes["exit_code"] = detail.exit_code
    if detail.note:
        notes["note"] = detail.note
    if detail.cache_key:
        notes["cache_key"] = detail.cache_key
    if detail.cached:
        notes["how"] = "cached"
    return notes


def _delay_before_next(run: Run, node: Node, ending: str, notes: Notes) -> float | None:
    """Charge a bad ending to `notes`. None if no further attempt is due."""
    task = node.policy.task
    if ending == STOPPED:
        notes["error"] = "its worker was shut down"
        return 0 if task.on_lost == "rerun" else None
    if ending == LOST:
        losses = notes["losses"] = notes.get("losses", 0) + 1
        notes["alone"] = True
        what = "its claim lapsed" if task.external else "worker lost"
        notes["error"] = what if losses == 1 else f"{what} {losses} times"
        return 0 if task.on_lost == "rerun" and losses <= LOST_RERUNS else None
    failures = notes["failures"] = notes.get("failures", 0) + 1
    if (
        ending == FATAL
        or failures > task.retries
        or (task.retry_on_exit and notes.get("exit_code") not in task.retry_on_exit)
    ):
        return None
    doubled = task.retry_delay * 2.0 ** min(failures - 1, 64)
    longest = vars(task).get("retry_max_delay", max(task.retry_max_delay, task.retry_delay))
    return float(min(doubled * run.engine.random.uniform(1, 1.25), longest))


def _requeue(run: Run, node: Node, attempts: int, notes: Notes, text: str) -> None:
    run.move(node, Record(PENDING, attempts, notes=notes or None), text)
    node.decided = False
    run.agenda.append(node)


def _apply_mark(run: Run, node: Node, record: Record) -> None:
    state, result = node.notes["marking"]
    run.finish(node, record._replace(state=state, notes=marked(run, node, state, result)), "marked")


def marked(run: Run, node: Node, state: str, result: str | None) -> Notes:
    """The notes of a task that someone has put into `state`."""
    notes: Notes = {"how": "marked"}
    if state == FAILED:
        notes["error"] = "marked as failed"
    if "members" in node.notes:
        notes["members"] = node.notes["members"]
    if node.notes.get("has_result"):
        run.engine.decisions.of(run).results[node.id] = None
    return notes | keep_result(run, node, result)
