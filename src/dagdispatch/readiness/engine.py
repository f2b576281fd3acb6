"""The engine: events in, decisions out. It does no I/O and has no clock of its own.

A caller sets `now`, feeds it what happened, calls `step`, and stores what `step` returns.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Final

from dagdispatch.readiness import plugins
from dagdispatch.readiness.admission import Admission, Grant
from dagdispatch.readiness.decisions import Decisions
from dagdispatch.readiness.jobs import Job
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.records import Notes, Record, Ticket
from dagdispatch.readiness.rules import RUN, decide
from dagdispatch.readiness.run import PAGE, Run
from dagdispatch.readiness.states import (
    BLOCKED,
    CANCELLED,
    FAILED,
    PENDING,
    QUEUED,
    RUNNING,
    SKIPPED,
    SUCCESS,
    Outcome,
)

MOVES: Final = 2000
"""Transitions after which a step stops deciding, so that no commit holds Redis for long."""
FILTER_PERIOD: Final = 1.0


def _batch_size(node: Node) -> int:
    policy = node.policy
    if not policy.batchable or "alone" in node.notes or (node.group.owner and node.cleans_up):
        return 0
    return policy.pace.batch


class Engine:
    def __init__(self, random: Random, now: float = 0.0, fence: int = 0) -> None:
        self.random = random
        self.now = now
        self.fence = fence
        self.admission: Admission[Node] = Admission(slots=0, batch=_batch_size)
        self.admitting = True
        self.runs: dict[str, Run] = {}
        self.jobs: dict[str, Job] = {}
        self.decisions = Decisions()
        self.asking: dict[Run, None] = {}
        """Runs that have `questions`."""
        self.ended: list[Run] = []
        self.unfinished_business = False
        """The last step ran out of room; another should follow at once."""
        self._attend: dict[Run, None] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_ids = count()

    # What the caller feeds in. Each of these may come late, or twice.

    def add(self, run: Run) -> None:
        """Take on a run that is still to be loaded. `release` it when it is."""
        self.runs[run.id] = run
        run.share.paused = True

    def occupy(self, run: Run) -> None:
        """Start nothing of a run while a chore works on it."""
        run.busy = run.share.paused = True

    def release(self, run: Run) -> None:
        run.busy = False
        self.decisions.of(run)
        self.attend(run)

    def restore(self, run: Run, ticket: Ticket) -> None:
        """Take on a job that was granted before this engine existed."""
        if ticket.period:
            self.admission.warm(ticket.demand.category or "")
        self.jobs[ticket.token] = Job(run, ticket, self.admission.hold(run.share, ticket.demand))
        self.fence = max(self.fence, ticket.fence)
        if ticket.expires:
            self.at(ticket.expires, lambda: self._expire(ticket.token))

    def claimed(self, token: str, worker: str, when: float) -> None:
        job = self.jobs.get(token)
        if job and job.tasks and not job.ticket.quick:
            self._start(job, job.nodes()[0], worker, when)

    def report(
        self, token: str, worker: str, outcomes: Sequence[Outcome], running: str | None = None
    ) -> None:
        job = self.jobs.get(token)
        if job is None:
            return
        job.accept(outcomes, worker)
        if running is None:
            self.close(job)
        elif running in job.tasks:
            for node in job.nodes():
                if node.id != running:
                    job.give_back(node)
            node = job.run.nodes[running]
            if node.state == QUEUED:
                since = outcomes[-1].ended if outcomes else job.ticket.issued
                node.policy.pace.observe(max(self.now - since, 0.05), 1)
            self._start(job, node, worker, self.now)
            self.decisions.amended[token] = job
            self.attend(job.run)

    def returned(self, token: str, *, lost: bool = False) -> None:
        """A job ends with no report: it was never started, or its worker is `lost`."""
        if job := self.jobs.get(token):
            self.close(job, lost=lost)

    # What comes out.

    def step(self) -> Decisions:
        """Decide all that follows from the events so far, up to a bounded amount."""
        while self._timers and self._timers[0][0] <= self.now:
            heappop(self._timers)[2]()
        self.unfinished_business = False
        self.catch_up()
        if self.admitting:
            most = self.decisions.moves + MOVES
            for grant in self.admission.admit():
                self.open(grant)
                if self.decisions.moves > most:
                    self.unfinished_business = True
                    break
        decisions, self.decisions = self.decisions, Decisions()
        return decisions

    @property
    def next_timer(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def catch_up(self) -> None:
        """Decide the rules that can be decided, and end the runs that are over."""
        runs, self._attend = self._attend, {}
        for run in runs:
            if run.busy or self.runs.get(run.id) is not run:
                continue
            self._work_through(run)
            if run.agenda:
                # Until all that is ready has been offered, the best of it is not known.
                run.share.paused = self.unfinished_business = True
                self.attend(run)
            elif not (run.root.unfinished or run.share.in_flight):
                self._end(run)
            elif run.paused:
                run.share.paused = True
            elif run.share.paused:
                self.admission.resume(run.share)

    # The rest serves the engine's own parts.

    def attend(self, run: Run) -> None:
        self._attend[run] = None

    def at(self, when: float, action: Callable[[], None]) -> None:
        heappush(self._timers, (when, next(self._timer_ids), action))

    def halts(self, run: Run, node: Node) -> bool:
        """Whether the run is stopping, and this task with it."""
        return bool(run.header.stopping) and (run.header.forced or not node.cleans_up)

    def stop(self, run: Run, outcome: str, reason: str, *, force: bool = False) -> None:
        """Cancel what has not ended; `finally` tasks too, if `force`."""
        header = run.header
        run.set_header(
            header._replace(
                state=RUNNING,
                stopping=header.stopping or outcome,
                forced=force or header.forced,
                reason=header.reason or reason,
            )
        )
        cleans_up = not run.header.forced and (
            run.root.finals or len(run.nodes) > len(run.root.nodes)
        )
        for lane in run.share.lanes.values():
            self.admission.withdraw(lane, (lambda node: node.cleans_up) if cleans_up else None)
        run.agenda.extend(run.nodes.values())
        self.stop_halted_jobs(run)

    def stop_halted_jobs(self, run: Run) -> None:
        for job in self.jobs_of(run):
            if any(self.halts(run, node) or "marking" in node.notes for node in job.nodes()):
                self.stop_job(job)

    def stop_job(self, job: Job) -> None:
        """Its limits stay held until its worker confirms, or is lost."""
        job.stopping = True
        self.decisions.stops.append(job)
        if job.tasks and job.nodes()[0].policy.task.external:
            self.at(self.now, lambda: self._expire(job.ticket.token))

    def jobs_of(self, run: Run) -> list[Job]:
        return [job for job in self.jobs.values() if job.run is run]

    def offer(self, run: Run, node: Node) -> None:
        """A task may go ahead: its rule and its `when` hold."""
        policy = node.policy
        if run.spec.filters and not self._eligible(run, node):
            return
        if policy.acts:
            node.ready = self.now
            self.admission.offer(run.share, policy.demand, node, node.order, policy.task.weight)
        else:
            run.settle(node, SUCCESS, {})

    def open(
        self, grant: Grant[Node], expires: float | None = None, token: str = "", fence: int = 0
    ) -> Job:
        lane, nodes = grant.lane, grant.items
        run = nodes[0].group.run
        self.fence = max(self.fence + 1, int(self.now * 1_000_000), fence)
        token = token or f"{self.random.getrandbits(64):016x}"
        ids = [node.id for node in nodes]
        ticket = Ticket(
            token,
            run.id,
            lane.demand,
            ids,
            fence or self.fence,
            self.now,
            grant.quick,
            grant.period,
            expires,
        )
        job = self.jobs[token] = self.decisions.opened[token] = Job(run, ticket, grant)
        lacked: Notes | None = {"lacked": lane.lacked} if lane.lacked else None
        if not lane.items:
            lane.lacked = None
        for node in nodes:
            notes = node.notes | lacked if lacked else node.notes or None
            run.move(node, Record(QUEUED, node.attempts, self.now, None, None, None, notes))
        if expires:
            self.at(expires, lambda: self._expire(token))
        return job

    def close(self, job: Job, *, lost: bool = False) -> None:
        ticket = job.ticket
        if job.tasks:
            for node in job.nodes():
                job.give_back(node, lost=lost)
        if ticket.period:
            self._start_rate(job, self.now)
        del self.jobs[ticket.token]
        self.decisions.amended.pop(ticket.token, None)
        if not self.decisions.opened.pop(ticket.token, None):
            self.decisions.closed.append(job)
        self.admission.release(job.grant)
        self._attend[job.run] = None

    def cool_at(self, category: str, when: float) -> None:
        self.at(when, lambda: self.admission.cool(category))

    def _start(self, job: Job, node: Node, worker: str, when: float) -> None:
        if job.ticket.period:
            self._start_rate(job, when)
        job.start(node, worker, when)
        if job.stopping:
            self.decisions.stops.append(job)

    def _start_rate(self, job: Job, when: float) -> None:
        """Begin the period for which a rate counts this job. A ticket's `period` is owed once."""
        ticket, job.ticket = job.ticket, job.ticket._replace(period=0.0)
        if ticket.token not in self.decisions.opened:
            self.decisions.amended[ticket.token] = job
        category = ticket.demand.category or ""
        self.decisions.cooling.append((ticket.token, category, when + ticket.period))
        self.cool_at(category, when + ticket.period)

    def _expire(self, token: str) -> None:
        job = self.jobs.get(token)
        if job and job.run.busy:
            self.at(self.now + FILTER_PERIOD, lambda: self._expire(token))
        elif job:
            self.close(job, lost=True)

    def _work_through(self, run: Run) -> None:
        agenda, decisions = run.agenda, self.decisions
        # Every run gets some way, however much the runs before it had to do.
        most = max(MOVES, decisions.moves + 16)
        for _ in range(4 * PAGE):
            if not agenda or decisions.moves > most:
                return
            node = agenda.popleft()
            if node.state == PENDING:
                try:
                    self._consider(run, node)
                except PluginError as error:
                    self.stop(run, FAILED, str(error))
                    if node.state == PENDING:
                        run.settle(node, FAILED, {"error": str(error)})

    def _consider(self, run: Run, node: Node) -> None:
        """Move a pending task on, if its rule allows."""
        policy = node.policy
        task = policy.task
        if node.members is not None:
            self._join(run, node)
        elif task.completed and "note" not in node.notes:
            run.settle(node, SUCCESS, {"how": "completed"})
        elif run.header.stopping and self.halts(run, node):
            run.settle(node, CANCELLED, {"note": run.header.reason or "cancelled"})
        elif node.decided or (task.finally_ and node.group.ordinary):
            return
        elif (verdict := self._verdict(node)) == RUN:
            node.decided = True
            if node.notes and node.notes.get("retry_at", 0) > self.now:
                self._wait(run, node, run.retrying, node.notes["retry_at"])
            elif policy.expands or task.when is not None:
                run.questions.append(node)
                self.asking[run] = None
            else:
                self.offer(run, node)
        elif verdict == BLOCKED and node.cause:
            run.settle(node, BLOCKED, {"cause": node.cause})
        elif verdict:
            run.settle(node, verdict, {"note": f"its trigger rule {task.trigger} did not hold"})

    @staticmethod
    def _verdict(node: Node) -> str | None:
        policy = node.policy
        trigger = policy.task.trigger
        if trigger == "all_success" and node.others is None:
            return None if node.unfinished else RUN
        try:
            verdict = decide(trigger, policy.rule, node.tally(), node.unfinished)
        except Exception as error:
            raise PluginError(f'trigger rule "{trigger}" raised {error!r}') from error
        if verdict not in (RUN, SKIPPED, BLOCKED) and not (verdict is None and node.unfinished):
            raise PluginError(
                f'trigger rule "{trigger}" gave {verdict!r}, not run, skipped or blocked'
            )
        return verdict

    @staticmethod
    def _join(run: Run, node: Node) -> None:
        """An expanded task ends when its members have."""
        members = node.members
        if members and not members.unfinished:
            notes: Notes = {}
            if members.failed:
                notes["cause"] = members.failed.notes.get("cause", members.failed.id)
                notes["error"] = f"{notes['cause']} failed"
            run.settle(node, members.outcome, notes)

    def _eligible(self, run: Run, node: Node) -> bool:
        task = run.parse(node.row)
        for name in run.spec.filters:
            try:
                passed = bool(plugins.filters[name](task))
            except Exception as error:
                message = f'filter "{name}" raised {error!r}'
                self.stop(run, FAILED, message)
                run.settle(node, FAILED, {"error": message})
                return False
            if not passed:
                self._wait(run, node, run.filtered, self.now + FILTER_PERIOD)
                return False
        return True

    def _wait(self, run: Run, node: Node, among: dict[Node, None], until: float) -> None:
        def wake() -> None:
            if node in among:
                del among[node]
                node.decided = False
                run.agenda.append(node)
                self.decisions.of(run)
                self.attend(run)

        among[node] = None
        self.decisions.of(run)
        self.at(until, wake)

    def _end(self, run: Run) -> None:
        if run.header.ended is None:
            run.set_header(run.header._replace(state=run.outcome(), ended=self.now))
        self.admission.remove(run.share)
        del self.runs[run.id]
        self.asking.pop(run, None)
        self.ended.append(run)


class PluginError(Exception):
    """A registered function misbehaved. That fails its own run and no other."""
