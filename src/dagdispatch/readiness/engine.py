"""The engine: events in, decisions out. It does no I/O and has no clock of its own.

A caller sets `now`, feeds it what happened, calls `step`, and stores what `step` returns.
"""

from collections.abc import Sequence
from math import inf
from random import Random
from typing import Final

from dagdispatch.readiness.admission import Admission, Grant
from dagdispatch.readiness.deciding import PluginError, consider, fail_run
from dagdispatch.readiness.decisions import Decisions
from dagdispatch.readiness.demand import EXTERNAL
from dagdispatch.readiness.jobs import Job, conclude
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.records import Notes, Record, Ticket
from dagdispatch.readiness.run import PAGE, Run
from dagdispatch.readiness.states import FAILED, PENDING, QUEUED, RUNNING, Detail, Outcome
from dagdispatch.readiness.timers import Timers

MOVES: Final = 2000
"""Transitions after which a step stops deciding, so that no commit holds Redis for long."""
BUSY_WAIT: Final = 0.1
"""Seconds by which the end of a claim is put off while a chore works on its run."""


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
        self.timers = Timers()
        self._attend: dict[Run, None] = {}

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
        grant = self.admission.hold(run.share, ticket.demand)
        job = self.jobs[ticket.token] = Job(run, ticket, grant)
        job.inherited = True
        self.fence = max(self.fence, ticket.fence)
        if ticket.expires:
            self._expire_at(ticket.token, ticket.expires)

    def claimed(self, token: str, worker: str, when: float) -> None:
        job = self.jobs.get(token)
        if job and job.tasks and not (job.ticket.quick or job.worker):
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
            return
        if running in job.tasks:
            for node in job.nodes():
                if node.id != running:
                    job.give_back(node)
            node = job.run.nodes[running]
            if node.state == QUEUED:
                since = outcomes[-1].ended if outcomes else job.ticket.issued
                node.policy.pace.observe(max(self.now - since, 0.05), 1)
                self._start(job, node, worker, self.now)
        if len(job.tasks) < len(job.ticket.tasks):
            self._amend(job, job.ticket._replace(tasks=[*job.tasks]))
        self.attend(job.run)

    def returned(self, token: str, *, lost: bool = False) -> None:
        """A job ends with no report: it was never started, or its worker is `lost`."""
        if job := self.jobs.get(token):
            self.close(job, lost=lost)

    # What comes out.

    def step(self) -> Decisions:
        """Decide all that follows from the events so far, up to a bounded amount."""
        if self.timers.heap:
            self.timers.fire(self.now)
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
        return self.timers.next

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
            if any(run.halts(node) or "marking" in node.notes for node in job.nodes()):
                self.stop_job(job)

    def stop_job(self, job: Job) -> None:
        """Its limits stay held until its worker confirms, or is lost."""
        job.stopping = True
        self.decisions.stops.append(job)
        if job.ticket.demand.queue == EXTERNAL:
            self._expire_at(job.ticket.token, self.now)

    def jobs_of(self, run: Run) -> list[Job]:
        return [job for job in self.jobs.values() if job.run is run]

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
            self._expire_at(token, expires)
        return job

    def close(self, job: Job, *, lost: bool = False) -> None:
        ticket = job.ticket
        if job.tasks:
            for node in job.nodes():
                job.give_back(node, lost=lost)
        if ticket.period:
            self._start_rate(job, self.now)
        del self.jobs[ticket.token]
        decisions = self.decisions
        decisions.amended.pop(ticket.token, None)
        if not decisions.opened.pop(ticket.token, None):
            decisions.closed.append(job)
        elif job.stopping:
            decisions.stops = [other for other in decisions.stops if other is not job]
        if ticket.demand.queue == EXTERNAL:
            self.timers.cancel(ticket.token)
        self.admission.release(job.grant)
        self._attend[job.run] = None

    def start_timeout(self, node: Node, seconds: float) -> None:
        """Give an external task its time to be reported, unless that is already running."""
        run = node.group.run
        if "due" not in node.notes:
            notes: Notes = node.notes | {"due": self.now + seconds}
            run.move(node, Record(PENDING, node.attempts, notes=notes), f"ready, for {seconds:g}s")
        self.timers.set((node, "due"), node.notes["due"], lambda: self._time_out(node, seconds))

    def _time_out(self, node: Node, seconds: float) -> None:
        run, now = node.group.run, self.now
        if self.runs.get(run.id) is not run:
            return
        if run.busy:
            self.timers.set((node, "due"), now + BUSY_WAIT, lambda: self._time_out(node, seconds))
        elif run.nodes.get(node.id) is node and node.notes.get("due", inf) <= now:
            detail = Detail(error=f"timed out after {seconds:g}s")
            if job := next((job for job in self.jobs_of(run) if node.id in job.tasks), None):
                outcome = Outcome(node.id, FAILED, job.started or now, now, detail)
                self.report(job.ticket.token, job.worker or "", [outcome])
            elif node.state == PENDING:
                self.withdraw(node)
                conclude(run, node, FAILED, detail, Record(FAILED, node.attempts + 1, ended=now))
                self.attend(run)

    def withdraw(self, node: Node) -> None:
        """Take a pending task out of admission."""
        if node.decided and (lane := node.group.run.share.lanes.get(node.policy.demand)):
            self.admission.withdraw(lane, lambda other: other is not node)

    def cool_at(self, category: str, when: float) -> None:
        self.timers.set(object(), when, lambda: self.admission.cool(category))

    def _start(self, job: Job, node: Node, worker: str, when: float) -> None:
        if job.ticket.period:
            self._start_rate(job, when)
        job.start(node, worker, when)
        if job.stopping:
            self.decisions.stops.append(job)

    def _start_rate(self, job: Job, when: float) -> None:
        """Begin the period for which a rate counts this job. A ticket's `period` is owed once."""
        ticket = job.ticket
        self._amend(job, ticket._replace(period=0.0))
        category = ticket.demand.category or ""
        self.decisions.cooling.append((ticket.token, category, when + ticket.period))
        self.cool_at(category, when + ticket.period)

    def _amend(self, job: Job, ticket: Ticket) -> None:
        job.ticket = ticket
        if ticket.token not in self.decisions.opened:
            self.decisions.amended[ticket.token] = job

    def _expire_at(self, token: str, when: float) -> None:
        def expire() -> None:
            job = self.jobs[token]
            if job.run.busy:
                self._expire_at(token, self.now + BUSY_WAIT)
            else:
                self.close(job, lost=True)

        self.timers.set(token, when, expire)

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
                    consider(run, node)
                except PluginError as error:
                    fail_run(run, node, error)

    def _end(self, run: Run) -> None:
        if run.header.ended is None:
            run.set_header(run.header._replace(state=run.outcome(), ended=self.now))
        self.remove(run)

    def remove(self, run: Run) -> None:
        """Let go of a run that has ended and has nothing in flight."""
        self.admission.remove(run.share)
        del self.runs[run.id]
        self.asking.pop(run, None)
        self.ended.append(run)
