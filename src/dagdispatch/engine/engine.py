"""The engine: events in, changes out. It has no clock, and reads only through a run's `Source`.

A caller sets the time, tells it what happened, calls `step`, and stores what that returns. Any
event may come late, or twice. Events of a run that `is_busy` have to wait.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from heapq import heappop, heappush
from itertools import chain, count, islice
from random import Random
from typing import Any, Concatenate, Final, NamedTuple, ParamSpec, TypeVar

from dagdispatch.engine import commands, deciding, fingerprints, jobs, polls
from dagdispatch.engine.changes import Changes, NewJob
from dagdispatch.engine.context import Context, LiveJob, Timer
from dagdispatch.engine.nodes import ANY, PLAIN, SMALL
from dagdispatch.engine.outline import outline
from dagdispatch.engine.pace import LONGEST_BATCH
from dagdispatch.engine.run import PAGE, Later, Run, Slices, Source
from dagdispatch.errors import UsageError
from dagdispatch.model.labels import cut
from dagdispatch.model.offers import Room
from dagdispatch.model.plugins import SHARED, Registries
from dagdispatch.model.records import (
    Claim,
    Counts,
    Digest,
    Failure,
    ForgottenJob,
    Header,
    Job,
    LimitInForce,
    Reset,
    RunSpec,
    Waiting,
)
from dagdispatch.model.states import FINISHED, IN_FLIGHT, PENDING, RUNNING, Outcome

MOST_MOVES: Final = 2000
"""Transitions after which a step stops deciding, so that no commit holds Redis for long."""
BUSY_WAIT: Final = 0.1
"""Seconds by which a timer is put off while its run is busy."""
LARGE: Final = 20_000
DEMANDS: Final = 200
LISTED: Final = 20
_LONGEST_ERROR: Final = 300

_SIGNS_OF_DAMAGE: Final = (ValueError, LookupError, TypeError, AttributeError)

P = ParamSpec("P")
T = TypeVar("T")
__all__ = ["Engine", "JobStatus", "Later"]


def _unreadable(error: Exception) -> str:
    return f"what is stored of it cannot be read: {error!r}"


def _result(run: Run, task: str) -> Any:
    return run.now_or_later(task, run.source.result(task))


def _failure(run: Run, task: str) -> Failure:
    error = run.nodes[task].notes.error if task in run.nodes else None
    return Failure(task, *run.blocked.get(task, (0, [])), error and cut(error, _LONGEST_ERROR))


class JobStatus(NamedTuple):
    job: Job
    worker: str | None
    """None until it is known to have been claimed."""
    guarded: bool


class Engine:
    def __init__(
        self,
        random: Random,
        now: float = 0.0,
        fence: int = 0,
        *,
        batches: bool = True,
        places: bool = True,
    ) -> None:
        self.admitting = True
        self._context = context = Context(random, now, fence, batches=batches, places=places)
        self._admission, self._jobs = context.admission, context.jobs
        self._runs: dict[str, Run] = {}
        self._ended: dict[str, Run] = {}
        """Runs that have ended since the last step."""
        self._resolving: dict[Run, None] = {}
        self._long_work: list[tuple[int, int, Run, Slices]] = []
        self._arrivals = count()
        self._large: set[Run] = set()
        self._cut_short = False

    # Events

    def set_time(self, now: float) -> None:
        self._context.now = max(self._context.now, now)

    def set_slots(self, slots: Mapping[str, float]) -> None:
        self._admission.set_slots(slots)

    def set_rooms(self, rooms: Mapping[str, Room]) -> None:
        """What each worker has for placed jobs, by its name."""
        self._admission.hosts.set_rooms(rooms)

    def set_ceilings(self, ceilings: Mapping[tuple[str, str], float]) -> None:
        self._admission.set_ceilings(ceilings)

    def load(
        self,
        spec: RunSpec,
        header: Header,
        counts: Counts,
        source: Source,
        plugins: Registries = SHARED,
        problem: str | None = None,
    ) -> None:
        """Take on a run. It is busy until `work` has read it. With a `problem` it then fails."""
        run = self._runs[spec.id] = Run(self._context, spec, header, source, plugins)
        run.policies.problem = problem
        self._begin(run, self._load(run, counts), counts.total)

    def restore(self, job: Job) -> None:
        """Take on a job that an earlier dispatcher opened."""
        allocation = self._admission.restore(self._runs[job.run].queues, job)
        live = self._jobs[job.token] = LiveJob(job, allocation)
        live.inherited = True
        self._context.fence = max(self._context.fence, job.fence)
        if job.expires:
            self._context.timers.set(("lapse", job.token), job.expires)

    def restore_start(self, token: str, category: str, until: float) -> None:
        """Take on a start that a rate still counts."""
        self._admission.warm(category)
        self._context.timers.set(("cool", (token, category)), until)

    def claimed(self, token: str, worker: str, when: float, *, for_sure: bool = False) -> None:
        """A worker has claimed a job. For a quick job that counts only if it is known
        `for_sure`."""
        if live := self._jobs.get(token):
            when = min(max(when, live.job.issued), self.now)
            jobs.claim_job(self._runs[live.job.run], live, worker, when)
            live.worker = worker if for_sure else live.worker

    def report(
        self, token: str, worker: str, outcomes: Sequence[Outcome], running: str | None = None
    ) -> None:
        if live := self._jobs.get(token):
            jobs.report(self._runs[live.job.run], live, worker, outcomes, running)

    def returned(self, token: str, *, lost: bool = False) -> None:
        """A job ends with no report: it was never started, or its worker is `lost`."""
        if live := self._jobs.get(token):
            jobs.close(self._runs[live.job.run], live, lost=lost)

    def obey(
        self, run: str, command: Callable[Concatenate[Run, P], T], *args: P.args, **keys: P.kwargs
    ) -> T:
        """Carry out one of `engine.commands`. After `Later`, repeat it when the run is not busy."""
        found = self._runs[run]
        try:
            answer = command(found, *args, **keys)
        except Later as later:
            self._begin(found, later.work)
            raise
        finally:
            found.answers.pop(Reset, None)
        if found.header.reset:
            self._begin(found, commands.finish_reset(found))
        return answer

    def check_seen(self, run: str, seen: str, tasks: Sequence[str]) -> None:
        """Refuse a command if the run is no longer as `seen`.

        It bypasses `obey`, which would drop the long work that a repeated command has waited for.
        """
        commands.check_seen(self._runs[run], seen, tasks)

    def claim(self, run: str, most: int, claimer: str, lease: float | None) -> list[Claim]:
        """Raises `Later` while it is not yet known which tasks are ready."""
        if not self.is_settled(run):
            raise Later(iter(()))
        if self.admitting and run in self._runs:
            return commands.claim(self._runs[run], most, claimer, lease)
        return []

    def is_settled(self, run_id: str) -> bool:
        """Whether all that follows from a run's events is decided, and this step has room left."""
        self._catch_up()
        run = self._runs.get(run_id)
        deciding = run and (run.busy or run.agenda or run.unresolved)
        return not deciding and self._context.changes.moves <= MOST_MOVES

    def adopt(self, job: ForgottenJob) -> bool:
        """Take on a forgotten job, if its tasks are where they were, with the same inputs.

        Pass jobs in the order of their fences, each once its run `is_settled`, before any is
        admitted. Then `survey` the runs.
        """
        return job.run in self._runs and jobs.adopt(self._runs[job.run], job)

    def count_start(self, job: ForgottenJob) -> None:
        """Count a forgotten job's fences and its rate's starts, whether or not it was adopted."""
        context = self._context
        context.fence = max(context.fence, job.fence + len(job.attempts) - 1)
        if job.rate and ("cool", (job.token, job.rate[0])) not in context.timers:
            last = job.started if len(job.attempts) == 1 else job.started + 2 * LONGEST_BATCH
            for name in jobs.starts_of(job.token, len(job.attempts)):
                start = name, job.rate[0], last + job.rate[1]
                context.changes.cooling.append(start)
                self.restore_start(*start)

    def forbid(self, run_id: str, attempts: Mapping[str, int]) -> None:
        """Note attempts that began and were not adopted. Each such task fails when it is next
        ready."""
        run = self._runs[run_id]
        run.set_header(run.header._replace(forgotten={**run.header.forgotten, **attempts}))

    def give_up(self, run_id: str, reason: str) -> None:
        """Fail a run. One that is busy stops growing, and fails when its work is done."""
        run = self._runs[run_id]
        run.policies.problem = reason
        if not run.busy:
            run.stop_for_problem()

    def hold(self, run_id: str, *, held: bool) -> None:
        """Start nothing of a run for now, as if it were paused, or end that."""
        if (run := self._runs.get(run_id)) and run.held != held:
            run.held = held
            run.stir()

    def give_turn(self, run_id: str, task: str) -> None:
        """Let a task that is `behind` go ahead."""
        run = self._runs[run_id]
        run.in_turn.add(node := run.nodes[task])
        run.annotate(node, node.notes._replace(lacked="order"))
        deciding.wake(run, node)

    def survey(self, run: str) -> None:
        """Decide a run afresh from its tasks' states."""
        if found := self._runs.get(run):
            self._begin(found, found.survey())

    # Progress

    def resolve(self, out_of_time: Callable[[], bool]) -> None:
        """Test conditions and expand groups. Call it while every accepted result is stored."""
        for run in tuple(self._resolving):
            result = cache(partial(_result, run))
            while run.unresolved and not run.busy:
                try:
                    self._resolve_next(run, result)
                except _SIGNS_OF_DAMAGE as error:
                    run.abandon(_unreadable(error))
                if out_of_time() or self._context.changes.moves > MOST_MOVES:
                    break
            if not run.unresolved:
                del self._resolving[run]
                run.answers.clear()
            run.stir()

    def work(self, out_of_time: Callable[[], bool]) -> None:
        """Go on loading, expanding, resetting and freeing runs, the smallest first."""
        heap, changes = self._long_work, self._context.changes
        most = changes.moves + MOST_MOVES
        while heap and changes.moves < most:
            run = (entry := heappop(heap))[2]
            try:
                unfinished = next(entry[3], entry) is None
            except _SIGNS_OF_DAMAGE as error:
                unfinished = False
                run.abandon(_unreadable(error))
            if unfinished:
                heappush(heap, entry)
            elif self._runs.get(run.id) is run:
                run.busy = False
                run.stop_for_problem()
                run.stir()
            elif not run.nodes:
                self._large.discard(run)
            if out_of_time():
                return

    def step(self) -> Changes:
        """Decide all that follows from the events so far, up to a bounded amount."""
        context, runs = self._context, self._runs
        changes = context.changes
        for timer in context.timers.due(context.now) if context.timers else ():
            self._ring(timer)
        self._cut_short = False
        self._catch_up()
        most = changes.moves + MOST_MOVES
        for allocation in self._admission.admit() if self.admitting else ():
            jobs.open_job(runs[allocation.items[0].group.run], allocation)
            if changes.moves > most:
                self._cut_short = True
                break
        self._describe(changes)
        context.changes, context.opened = Changes(), {}
        return changes

    # Queries

    @property
    def now(self) -> float:
        return self._context.now

    @property
    def fence(self) -> int:
        return self._context.fence

    @property
    def next_timer(self) -> float | None:
        return self._context.timers.next

    @property
    def has_work(self) -> bool:
        """`resolve`, `work` or `step` would get further without any new event."""
        return bool(self._cut_short or self._resolving or self._long_work)

    @property
    def is_working_on_much(self) -> bool:
        return bool(self._large and self._long_work)

    @property
    def holds_a_large_run(self) -> bool:
        return bool(self._large)

    @property
    def job_count(self) -> int:
        return len(self._jobs)

    def runs(self) -> list[str]:
        return [*self._runs]

    def header(self, run: str) -> Header | None:
        """None if it does not have that run."""
        found = self._runs.get(run) or self._ended.get(run)
        return found.header if found else None

    def is_busy(self, run: str) -> bool:
        found = self._runs.get(run)
        return found.busy if found else run in self._ended

    def is_deciding(self, run: str) -> bool:
        return run in self._runs and (self._runs[run].busy or bool(self._runs[run].agenda))

    def run_of(self, token: str) -> str | None:
        return live.job.run if (live := self._jobs.get(token)) else None

    def jobs(self) -> list[JobStatus]:
        return [JobStatus(e.job, e.worker, e.allocation.guarded) for e in self._jobs.values()]

    def unclaimed(self, seconds: float) -> Iterator[tuple[Job, bool]]:
        """The jobs that have been queued for so long, and whether each is not wanted there."""
        recalled: Counter[str] = Counter()
        for live in reversed(self._jobs.values()):
            run, queue = self._runs[live.job.run], live.job.demand.queue
            if not (live.worker or run.busy) and self.now - live.job.issued >= seconds:
                surplus = self._admission.excess(queue) > recalled[queue]
                stranded = self._admission.is_stranded(live.allocation)
                unwanted = live.stopping or run.paused or run.held or surplus or stranded
                recalled[queue] += unwanted
                yield live.job, unwanted

    def ready(self, run: str) -> list[str]:
        """The tasks that wait for no other task, or are in flight."""
        nodes = self._runs[run].nodes.values()
        return [n.id for n in nodes if n.decided and n.state not in FINISHED and not n.members]

    def behind(self) -> dict[str, list[str]]:
        """By run, the `inOrder` tasks that wait for their turn."""
        runs = (run for run in self._runs.values() if run.behind and not run.busy)
        return {run.id: [node.id for node in run.behind] for run in runs}

    def queues(self) -> list[str]:
        return [*self._admission.queues]

    def limits(self) -> list[LimitInForce]:
        return [
            LimitInForce(
                kind, name, size, used, period, (first.group.run, first.id) if first else None
            )
            for (kind, name, used, size, _), period, first in self._admission.in_force()
        ]

    def digest(self, run_id: str) -> Digest:
        run = self._runs[run_id]
        waiting, backlog = self._admission.waiting(run.queues), Counter[str]()
        for demand, tasks, _ in waiting:
            backlog[demand.queue] += tasks
        return Digest(
            [Waiting(demand, tasks, first.id) for demand, tasks, first in waiting[:DEMANDS]],
            dict(backlog),
            [n.id for n in islice(chain(run.behind, run.retrying), LISTED) if n.state == PENDING],
            [node.id for node in islice(run.filtered, LISTED) if node.state == PENDING],
            [_failure(run, id) for id in islice(run.failures, LISTED)],
        )

    def _begin(self, run: Run, slices: Slices, size: int = 0) -> None:
        """The run stands still until this work is done."""
        run.busy = run.queues.paused = True
        if (size := size or len(run.nodes)) > LARGE:
            self._large.add(run)
        heappush(self._long_work, (size, next(self._arrivals), run, slices))

    def _resolve_next(self, run: Run, result: Callable[[str], Any]) -> None:
        node = run.unresolved.popleft()
        try:
            wanted = node.state == PENDING and not run.halts(node)
            expansion = deciding.resolve(run, node, result) if wanted else None
        except Later as later:
            run.unresolved.appendleft(node)
            self._begin(run, later.work)
            return
        except deciding.PluginError as error:
            deciding.fail_run(run, node, error)
            return
        # A group's result is final. That of a matrix, which is no task, may yet grow.
        for matrix in [each for each in run.answers if each not in run.nodes]:
            del run.answers[matrix]
        if expansion and next(expansion, True) is None:
            self._begin(run, expansion, len(run.nodes) + LARGE)

    def _load(self, run: Run, counts: Counts) -> Slices:
        try:
            yield from self._read(run)
        except _SIGNS_OF_DAMAGE:
            run.counts = dict.fromkeys(run.counts, 0) | counts.states
            raise

    def _read(self, run: Run) -> Slices:
        add, decode = run.add, run.source.decode
        for page in run.source.row_pages():
            for stored in page:
                add(decode(stored), stored)
            yield
        held = {task: live for live in run.jobs() for task in live.tasks}
        for records in run.source.record_pages():
            for task, record in records.items():
                run.restore(task, record)
                if record.state in IN_FLIGHT and task not in held:
                    raise LookupError(f"{task} is {record.state}, and has no job")
                if record.state == RUNNING:
                    held[task].worker, held[task].started = record.worker, record.started
                    if record.worker and not run.nodes[task].policy.task.external:
                        self._admission.claimed(held[task].allocation, record.worker)
                    if record.notes.due:
                        self._context.timers.set(("time out", run.nodes[task]), record.notes.due)
            yield
        try:
            for name in run.spec.filters:
                run.policies.plugins.filters[name]
        except UsageError as error:
            run.policies.problem = run.policies.problem or str(error)
        if run.spec.sorter:
            for group in (run.root, *filter(None, (node.members for node in run.nodes.values()))):
                yield from deciding.sort(run, group)
        yield from commands.finish_reset(run)
        run.stop_halted_jobs()

    def _ring(self, timer: Timer) -> None:
        what, subject = timer
        if what == "cool":
            self._admission.cool(subject[1])
            return
        run = self._runs[self._jobs[subject].job.run if what == "lapse" else subject.group.run]
        if what == "wake":
            deciding.wake(run, subject)
        elif run.busy:
            self._context.timers.set(timer, self.now + BUSY_WAIT)
        elif what == "lapse":
            jobs.close(run, self._jobs[subject], lost=True)
        else:
            jobs.time_out(run, subject)

    def _catch_up(self) -> None:
        """Decide the rules that can be decided, and end the runs that are over."""
        context = self._context
        stirred, context.stirred = context.stirred, {}
        for run in map(self._runs.get, stirred):
            if run is None or run.busy:
                continue
            self._work_through(run)
            if run.unresolved:
                self._resolving[run] = None
            if run.agenda or run.unresolved:
                # Until all that is ready has reached admission, the best of it is not known.
                run.queues.paused = self._cut_short = True
                context.stirred[run.id] = None
            elif not (run.root.unfinished or run.queues.in_flight):
                if run.header.ended is None:
                    run.set_header(run.header._replace(state=run.outcome(), ended=self.now))
                self._remove(run)
            elif run.paused or run.held:
                run.queues.paused = True
            elif run.queues.paused:
                self._admission.resume(run.queues)

    def _work_through(self, run: Run) -> None:
        agenda, changes = run.agenda, self._context.changes
        # Each run gets a few moves, however many the runs before it have used.
        most = max(MOST_MOVES, changes.moves + 16)
        for _ in range(4 * PAGE):
            if not agenda or changes.moves > most:
                return
            node = agenda.popleft()
            if node.state == PENDING:
                try:
                    deciding.consider(run, node)
                except deciding.PluginError as error:
                    deciding.fail_run(run, node, error)

    def _remove(self, run: Run) -> None:
        """Let go of a run that has ended and has nothing in flight."""
        self._admission.remove(run.queues)
        self._context.changes.ended[run.id] = self.digest(run.id)
        self._context.changes.outlines[run.id] = outline(run)
        self._ended[run.id] = self._runs.pop(run.id)
        self._resolving.pop(run, None)

    def _describe(self, changes: Changes) -> None:
        """Add what follows from the state in which this step leaves its runs and jobs."""
        for id, each in changes.runs.items():
            run = self._runs.get(id) or self._ended[id]
            each.counts = Counts(run.counts.copy(), run.cached, run.unexpanded)
            if run.polling:
                each.events = polls.without_repeats(each.events, run.polling)
            if run.policies.ordered and not changes.order_moved:
                moved = filter(None, map(run.nodes.get, each.records))
                passed = any(n.policy.task.in_order and n.state in FINISHED for n in moved)
                changes.order_moved = passed or id in changes.ended
            if each.header and run.paused:
                changes.recalled += (live.job for live in run.jobs() if not live.worker)
        for live in map(self._jobs.__getitem__, changes.stops):
            if not live.worker:
                changes.recalled.append(live.job)
        for live in self._context.opened.values():
            nodes = [] if live.worker else self._runs[live.job.run].nodes_of(live)
            attempts = [
                (
                    node.id,
                    node.attempts + 1,
                    node.policy.task.timeout,
                    node.inputs == PLAIN,
                    node.row,
                    node.whole_basis(),
                    node.inputs == SMALL,
                    node.inputs != ANY or not any(each.unfinished for each in node.lineage()),
                )
                for node in nodes
            ]
            cleans_up = bool(nodes) and not live.job.quick and nodes[0].cleans_up
            seconds = (
                min(len(nodes) * nodes[0].policy.pace.mean, LONGEST_BATCH) if len(nodes) > 1 else 0
            )
            new = NewJob(
                live.job, attempts, live.allocation.guarded, cleans_up, {}, {}, [], seconds
            )
            for node in nodes:
                if node.notes.view:
                    new.views[node.id] = node.notes.view
                if node.policy.fingerprinted:
                    new.upstream[node.id] = fingerprints.for_attempt(node, live.job.fence)
                    if any(each.notes.redo for each in node.lineage()):
                        new.fresh.append(node.id)
            changes.opened.append(new)
        while self._ended:
            run = self._ended.popitem()[1]
            self._begin(run, run.dismantle())
