"""Why a task waits, or ended as it did. It needs the store alone, and no dispatcher."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from dagdispatch.client.contention import Contention
from dagdispatch.client.reading import SEARCHED, Tasks
from dagdispatch.client.session import Session
from dagdispatch.client.suggesting import command
from dagdispatch.client.views import Reason, TaskView, Why
from dagdispatch.phrases import NAMED, elapsed, no_progress, some
from dagdispatch.readiness.demand import EXTERNAL, Demand
from dagdispatch.readiness.rules import RULES, RUN, START_EARLY, Tally, decide
from dagdispatch.readiness.states import (
    BLOCKED,
    FAILED,
    FINISHED,
    IN_FLIGHT,
    PAUSED,
    PENDING,
    QUEUED,
    SKIPPED,
    SUCCESS,
)
from dagdispatch.store.channel import pages

_NOT_EXECUTED = {
    "resumed": "Kept from the run that this one resumes, so not executed",
    "cached": "Cached: an identical earlier success was reused",
    "completed": "Completed before this run, so it was not run",
}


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

    def waits(self, view: TaskView) -> list[Reason]:
        """Why a pending task has not started."""
        if "members" in view.notes:
            return [self._members(view)]
        if reason := self._dependencies(view) or self._finally(view) or self._delay(view):
            return [*self._steered(), reason]
        if self._filtered(view):
            filters = ", ".join(self.summary.info.filters)
            return [Reason("filter", f"Held back by a filter of the run: {filters}")]
        if not view.task.has_action or view.task.expands:
            return [Reason("ready", "Ready: it needs no worker, only the dispatcher's next step")]
        return self.lacks(Demand.of(view.task, self.summary.info.pool), view.id)

    def lacks(self, demand: Demand, task: str) -> list[Reason]:
        """Why a ready task has not started."""
        contention = self.contention
        reasons = [*self._steered(), *contention.lacks(demand)]
        reasons += filter(None, [contention.no_worker(demand.queue)])
        if demand.queue == EXTERNAL:
            claim = command(self.session, "claim", "--run", self.run)
            text = f"External: take it with `{claim}`, or report it with `{self._mark(task)}`"
            return [*reasons, Reason("external", text)]
        return reasons or [contention.slot(demand.queue)]

    def needs(self, view: TaskView) -> str | None:
        """What a task needs and cannot get, if nothing of its run can move any more."""
        if view.state == BLOCKED and self.ran_aground:
            upstream = self.tasks.some(view.task.depends_on[:SEARCHED])
            failing = [each for each in upstream if each.counts_as in (FAILED, BLOCKED)]
            names = [f"{each.id} ({each.state})" for each in failing]
            return f"{view.id} needs: {some(names) or view.notes.get('cause', '') + ' (failed)'}"
        if view.state == PENDING and self.starved and not self._dependencies(view):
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
        return command(self.session, "mark", task, SUCCESS, "--run", self.run, *more)

    def _steered(self) -> list[Reason]:
        header = self.summary.header
        if header.state == PAUSED:
            resume = command(self.session, "resume", "--run", self.run)
            return [Reason("paused", f"The run is paused. To go on: {resume}")]
        return [Reason("stopping", f"Stopping: {header.reason}")] if header.stopping else []

    def _dependencies(self, view: TaskView) -> Reason | None:
        task = view.task
        if view.group and view.id.endswith("]") and not view.id.startswith(f"{view.group}/"):
            return None  # An item exists only once the rule of its `forEach` task has held.
        early = task.trigger in START_EARLY
        endings, unfinished, whole = self._survey(task.depends_on, enough=not early)
        if not unfinished:
            return None
        if early:
            tally = Tally(*(endings[ending] for ending in Tally._fields))
            if decide(task.trigger, RULES[task.trigger], tally, len(unfinished)) == RUN:
                return None
        text = f"Waiting for: {_listed(unfinished, whole)} (not completed)"
        rule = "" if task.trigger == "all_success" else f"; its trigger rule is {task.trigger}"
        return Reason("dependencies", text + rule, tuple(unfinished[:NAMED]))

    def _members(self, view: TaskView) -> Reason:
        _, unfinished, whole = self._survey(view.members, enough=True)
        text = f"Waiting for its members: {_listed(unfinished, whole) or 'all have just ended'}"
        return Reason("members", text, tuple(unfinished[:NAMED]))

    def _survey(self, ids: Sequence[str], enough: bool) -> tuple[Counter[str], list[str], bool]:
        """How these tasks ended, which have not, and whether all were read. With `enough`, a
        long list is read only until it has shown an unfinished one."""
        endings, unfinished = Counter[str](), list[str]()
        for at, page in enumerate(pages(ids, SEARCHED)):
            if at and enough and unfinished:
                return endings, unfinished, False
            records = self.tasks.records(page)
            states = [(task, record.state) for task, record in zip(page, records, strict=True)]
            unfinished += (task for task, state in states if state not in FINISHED)
            endings.update(state for _, state in states if state in (SUCCESS, SKIPPED))
            if not enough:
                others = [task for task, state in states if state in FINISHED - {SUCCESS, SKIPPED}]
                endings.update(each.counts_as for each in self.tasks.some(others))
        return endings, unfinished, True

    def _finally(self, view: TaskView) -> Reason | None:
        """Only the dispatcher knows that all the others have ended: it then lists it as ready."""
        if not view.task.finally_ or view.attempts:
            return None
        demand = Demand.of(view.task, self.summary.info.pool)
        for waiting in self.summary.digest.waiting:
            if waiting.demand == demand and self.tasks.one(waiting.first).task.finally_:
                return None
        return Reason("finally", "Waiting for all other tasks to end (finally)")

    def _filtered(self, view: TaskView) -> bool:
        """The digest names only some. The others show in that nothing like them is ready."""
        digest, demand = self.summary.digest, Demand.of(view.task, self.summary.info.pool)
        return view.id in digest.filtered or (
            bool(digest.filtered) and all(each.demand != demand for each in digest.waiting)
        )

    def _delay(self, view: TaskView) -> Reason | None:
        left = view.notes.get("retry_at", 0) - self.contention.fleet.now
        if left <= 0:
            return None
        text = f"Retry delay: attempt {view.attempts + 1} starts in {elapsed(left)}"
        return Reason("retry", f"{text} (after {view.error})")

    def _in_flight(self, view: TaskView) -> Reason:
        record, contention = view.record, self.contention
        if view.state == QUEUED:
            queue = Demand.of(view.task, self.summary.info.pool).queue
            taken = Reason(QUEUED, "Queued: it has all that it needs, and a worker takes it next")
            return contention.no_worker(queue) or taken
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
        how, note = notes.get("how"), notes.get("note")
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
            if note and view.task.cache is not None:
                yield Reason("cache_miss", f"Cache miss: {note.removeprefix('cache miss: ')}")
        else:
            yield Reason(state, f"{state.capitalize()}: {note or 'no reason was given'}")


def _failure(view: TaskView) -> str:
    return f"{view.id} ({view.state}: {view.error})" if view.error else f"{view.id} ({view.state})"


def _listed(names: list[str], whole: bool) -> str:
    if whole:
        return some(names)
    return f"{some(names[:NAMED])} and {'more' if len(names) > NAMED else 'maybe more'}"
