"""Why a task waits, or ended as it did. It reads Redis, and needs no dispatcher."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property

from dagdispatch.model.demand import EXTERNAL, Demand
from dagdispatch.model.records import Row
from dagdispatch.model.states import (
    BLOCKED,
    FAILED,
    FINISHED,
    IN_FLIGHT,
    PAUSED,
    PENDING,
    QUEUED,
    SKIPPED,
    SUCCESS,
    phrase_for,
)
from dagdispatch.phrases import NAMED, elapsed, no_progress, some
from dagdispatch.queries.contention import Contention
from dagdispatch.queries.tasks import SEARCHED, Tasks
from dagdispatch.queries.views import Reason, TaskView, Why
from dagdispatch.session import Session

_NOT_EXECUTED = {
    "resumed": "Kept from the run that this one resumes, so not executed",
    "cached": "Cached: an identical earlier success was reused",
    "completed": "Completed before this run, so it was not run",
}
_LACKS_A_FILE = re.compile(
    rb"No such file or directory|[Nn]o module named|has no module|FileNotFoundError|: not found"
)
_LAST_OUTPUT = 4096


class Explainer:
    def __init__(self, session: Session, run: str) -> None:
        self.session = session
        self.run = run
        self.summary = session.runs.summary(run)
        self.tasks = Tasks(session.runs, run)

    @cached_property
    def contention(self) -> Contention:
        return Contention(self.session, self.summary.info)

    def why(self, task: str) -> Why:
        view = self.tasks.one(task)
        if view.state in FINISHED:
            reasons = list(self._ended(view))
        else:
            reasons = self.waits(view) if view.state == PENDING else [self._in_flight(view)]
            reasons += filter(None, [self.contention.no_dispatcher()])
        if need := self.needs(view):
            reasons.append(Reason("deadlock", f"{no_progress(failed=self.ran_aground)}. {need}"))
        return Why(self.run, task, view.state, reasons)

    def hint(self, view: TaskView, output: bytes) -> str | None:
        """Advice for a task that seems to have failed because the worker lacks the graph's
        files."""
        if not self.session.server.shared or view.task.external:
            return None
        text = (view.error or "").encode() + b"\n" + output[-_LAST_OUTPUT:]
        if self.summary.info.shipment.snapshot or not _LACKS_A_FILE.search(text):
            return None
        return (
            "If the worker lacks files or code of the graph's folder, send them with `ship: true` "
            "or `submit --ship`. Name packages under `requirements`."
        )

    def waits(self, view: TaskView) -> list[Reason]:
        """Why a pending task has not started."""
        if view.notes.members is not None:
            return [self._members(view)]
        if reason := self._others(view) or self._delay(view) or self._turn(view):
            return [*self._steered(), reason]
        if view.notes.filtered:
            filters = ", ".join(self.summary.info.filters)
            return [Reason("filter", f"Held back by a filter of the run: {filters}")]
        if not view.task.has_action or view.task.expands:
            return [Reason("ready", "Ready: it needs no worker, only the dispatcher's next step")]
        return self.lacks(Demand.of(view.task, self.summary.info.pool), view.id)

    def lacks(self, demand: Demand, task: str) -> list[Reason]:
        """Why a ready task has not started."""
        contention = self.contention
        reasons = [*self._steered(), *contention.lacks(demand, task)]
        reasons += filter(None, [contention.no_worker(demand.queue), contention.no_memory])
        if demand.queue == EXTERNAL:
            claim = self.session.command("claim", "--run", self.run)
            text = f"External: take it with `{claim}`, or report it with `{self._mark(task)}`"
            return [*reasons, Reason("external", text)]
        return reasons or [contention.slot(demand.queue)]

    def needs(self, view: TaskView) -> str | None:
        """What a task needs and cannot get, if nothing of its run can move any more."""
        if view.state == BLOCKED and self.ran_aground:
            upstream = self.tasks.some(view.task.depends_on[:SEARCHED])
            failing = [each for each in upstream if each.counts_as in (FAILED, BLOCKED)]
            names = [f"{each.id} ({each.state})" for each in failing]
            return f"{view.id} needs: " + (some(names) or f"{view.notes.cause} (failed)")
        if view.state == PENDING and self.starved and not self._others(view):
            beyond = self.contention.beyond_reach(Demand.of(view.task))
            return f"{view.id} needs: {some(beyond)}" if beyond else None
        return None

    @property
    def ran_aground(self) -> bool:
        """The run ended by itself, with tasks that failures ruled out."""
        header = self.summary.header
        return header.state == FAILED and not header.stopping

    @cached_property
    def starved(self) -> bool:
        """Nothing is in flight, and all that is ready exceeds an operator's limit."""
        digest, states = self.summary.digest, self.summary.counts.states
        if digest.retrying or digest.filtered or any(states[state] for state in IN_FLIGHT):
            return False
        beyond = [self.contention.beyond_reach(each.demand) for each in digest.waiting]
        return bool(beyond) and all(beyond)

    def _mark(self, task: str, *more: str) -> str:
        return self.session.command("mark", task, SUCCESS, "--run", self.run, *more)

    def _steered(self) -> list[Reason]:
        header = self.summary.header
        if header.state == PAUSED:
            resume = self.session.command("resume", "--run", self.run)
            return [Reason("paused", f"The run is paused. To go on: {resume}")]
        return [Reason("stopping", f"Stopping: {header.reason}")] if header.stopping else []

    def _others(self, view: TaskView) -> Reason | None:
        """The tasks that it waits for, unless the engine has recorded that its rule holds."""
        task = view.task
        if view.notes.ready_at is not None:
            return None
        names, listed = self._unfinished(Row(task, 0, 0, view.group).needs)
        if names:
            rule = "" if task.trigger == "all_success" else f"; its trigger rule is {task.trigger}"
            return Reason("dependencies", f"Waiting for: {listed} (not completed){rule}", names)
        if task.finally_:
            return Reason("finally", "Waiting for all other tasks to end (finally)")
        return None

    def _members(self, view: TaskView) -> Reason:
        names, listed = self._unfinished(view.members)
        return Reason(
            "members", f"Waiting for its members: {listed or 'all have just ended'}", names
        )

    def _unfinished(self, ids: Sequence[str]) -> tuple[tuple[str, ...], str]:
        """The first few of `ids` that have not ended, and a list of them for people."""
        for at in range(0, len(ids), SEARCHED):
            page = ids[at : at + SEARCHED]
            records = zip(page, self.tasks.records(page), strict=True)
            if names := [task for task, record in records if record.state not in FINISHED]:
                more = "more" if len(names) > NAMED else "maybe more"
                whole = at + SEARCHED >= len(ids)
                return tuple(names[:NAMED]), some(
                    names
                ) if whole else f"{some(names[:NAMED])} and {more}"
        return (), ""

    def _delay(self, view: TaskView) -> Reason | None:
        left = view.notes.retry_at - self.contention.fleet.now
        if left <= 0:
            return None
        if view.task.poll and (due := view.notes.due) and not view.error:
            times_out = f"times out in {elapsed(due - self.contention.fleet.now)}"
            return Reason("poll", f"Not yet: it is asked again in {elapsed(left)}, and {times_out}")
        if not view.error:
            return Reason("delay", f"Delay: it starts in {elapsed(left)}")
        text = f"Retry delay: attempt {view.attempts + 1} starts in {elapsed(left)}"
        return Reason("retry", f"{text} (after {view.error})")

    def _turn(self, view: TaskView) -> Reason | None:
        session, info = self.session, self.summary.info
        if not (view.task.in_order and info.origin):
            return None
        from zoneinfo import ZoneInfo  # Most runs have no schedule.

        from dagdispatch.state.order import Order

        order = Order(session.keys, session.channel, session.runs)
        if not (holdup := order.holdups(info, [view.id]).get(view.id)):
            return None
        tick, kind, state, name, task = holdup
        schedule, when = (
            info.origin.schedule,
            datetime.fromtimestamp(tick, ZoneInfo(info.origin.zone)).isoformat(),
        )
        lead = f"In order, after {schedule}@{when}"
        it = "it" if task == view.id else task
        if kind == "task" and state in FINISHED:
            retry = session.command("retry", "--run", name or "")
            skip = session.command("mark", task, SKIPPED, "--run", name or "")
            text = f"{lead}, where {it} {phrase_for(state)}. Use `{retry}`, or `{skip}`"
        elif kind == "task":
            text = f"{lead}, where {it} is {state}"
        elif kind == "gone":
            again = session.command(
                "backfill", schedule, "--from", when, "--to", when, "--redo", "all"
            )
            text = f"{lead}, whose run {phrase_for(state)} and is not kept. Redo it with `{again}`"
        elif kind == "leader" and state in FINISHED:
            text = (
                f"{lead}, which has no run until that of {name} is redone: it {phrase_for(state)}"
            )
        elif state == PAUSED:
            text = f"{lead}, which waits for `{session.command('schedule', 'resume', name or '')}`"
        else:
            text = (
                f"{lead}, which {'has yet to start' if name == schedule else f'waits for {name}'}"
            )
        tasks, run = ((task,), name) if kind == "task" else ((), None)
        return Reason("order", text, tasks, run=run)

    def _in_flight(self, view: TaskView) -> Reason:
        record, contention = view.record, self.contention
        if view.state == QUEUED:
            queue = Demand.of(view.task, self.summary.info.pool).queue
            taken = Reason(QUEUED, "Queued: it has all that it needs, and a worker takes it next")
            return contention.no_worker(queue) or taken
        if lost := contention.lost(record.worker):
            return lost
        host = contention.host(record.worker)
        seconds = elapsed(contention.fleet.now - (record.started or 0))
        if view.task.external:
            report = self._mark(view.id, "--token", "TOKEN")
            text = f"Claimed {seconds} ago by {host}, who reports it with `{report}`"
            return Reason("external", text, host=host)
        text = f"Running for {seconds} on {host} (attempt {view.attempts})"
        return Reason(view.state, text, host=host)

    def _ended(self, view: TaskView) -> Iterator[Reason]:
        notes, state = view.notes, view.state
        how, note = notes.how, notes.note
        if how:
            yield Reason(how, _NOT_EXECUTED.get(how, f"Marked as {state}"))
        elif causes := self.tasks.causes(view):
            roots = [_failure(each) for each in self.tasks.some(causes[:NAMED])]
            lead = "Blocked by" if state == BLOCKED else "Failed with its members"
            yield Reason(state, f"{lead}: {some(roots, len(causes))}", causes)
        elif state in (SUCCESS, FAILED):
            took = f" in {elapsed(view.seconds)}" if view.seconds is not None else ""
            tries = f" on attempt {view.attempts}" if view.attempts > 1 else ""
            allowed = " (allowed)" if view.counts_as != state else ""
            ending = f"Failed{allowed}{tries}: {view.error}" if state == FAILED else None
            yield Reason(state, ending or f"Succeeded{tries}{took}")
            if state == FAILED:
                output = self.session.runs.output(self.run, view.id, view.attempts).end
                yield from [Reason("hint", hint)] if (hint := self.hint(view, output)) else []
            if note and view.task.cache is not None:
                yield Reason("cache_miss", f"Cache miss: {note.removeprefix('cache miss: ')}")
        else:
            yield Reason(state, f"{state.capitalize()}: {note or 'no reason was given'}")


def _failure(view: TaskView) -> str:
    return f"{view.id} ({view.state}: {view.error})" if view.error else f"{view.id} ({view.state})"
