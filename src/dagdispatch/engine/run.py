"""One run in the engine: its tasks' states, and how one task's end reaches its consumers."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Final, Protocol, TypeVar, cast

from dagdispatch.admission.ready_queues import RunQueues
from dagdispatch.engine import fingerprints
from dagdispatch.engine.context import Context, LiveJob
from dagdispatch.engine.nodes import (
    ANY,
    PLAIN,
    RANK_SHIFT,
    SMALL,
    SMALL_RESULT,
    Group,
    Node,
    Policies,
    member_order,
    with_rank,
)
from dagdispatch.engine.views import Views
from dagdispatch.errors import DagDispatchError, ServerError
from dagdispatch.model.demand import EXTERNAL
from dagdispatch.model.expansion import Child
from dagdispatch.model.plugins import Registries
from dagdispatch.model.records import (
    NO_NOTES,
    STAMPS,
    Header,
    Notes,
    Record,
    Row,
    RunSpec,
    stamp_of,
)
from dagdispatch.model.rules import Tally
from dagdispatch.model.states import (
    BLOCKED,
    FAILED,
    FINISHED,
    MOVES,
    PAUSED,
    PENDING,
    RUNNING,
    SUCCESS,
    TASK_STATES,
)
from dagdispatch.phrases import NAMED, quoted

PAGE: Final = 2000
"""Tasks that long work handles before it lets other runs have a turn."""
_CANONICAL: Final = {state: state for state in TASK_STATES}
"""Stored states arrive as a million separate strings."""

Slices = Iterator[None]
"""Long work, which yields after each page. Every yield leaves a state that can be stored."""
T = TypeVar("T")


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, PAGE)):
        yield page


def _sources_first(finished: list[Node]) -> Iterator[Node]:
    """Order finished tasks so that one whose stamp is made of others' comes after them.

    The caller must propagate each task before it takes the next.
    """

    def is_complete(node: Node) -> bool:
        return not (node.unfinished or (node.members and node.members.unfinished))

    derived = dict.fromkeys(node for node in finished if not node.stamp)
    stack = [node for node in reversed(finished) if node.stamp or is_complete(node)]
    for node in stack:
        derived.pop(node, None)
    while stack or derived:
        yield (node := stack.pop() if stack else derived.popitem()[0])
        for other in (*node.dependents, node.group.owner) if derived else ():
            if other in derived and is_complete(other):
                del derived[other]
                stack.append(other)


class Source(Protocol):
    """Where the engine reads a run. It keeps each row only in its stored form, which is smaller."""

    def row_pages(self) -> Iterable[Iterable[Any]]: ...
    def record_pages(self) -> Iterable[Mapping[str, Record]]: ...
    def decode(self, stored: Any, /) -> Row: ...
    def encode(self, row: Row, /) -> Any: ...
    def size(self, stored: Any, /) -> int: ...
    def child(self, key: str, /) -> Child: ...
    def result(self, task: str, /) -> Generator[None, None, Any]: ...


class Later(Exception):
    """An answer takes long work. Ask again when that is done."""

    def __init__(self, work: Slices) -> None:
        self.work = work


class Run:
    def __init__(
        self, context: Context, spec: RunSpec, header: Header, source: Source, plugins: Registries
    ) -> None:
        self.context = context
        self.id = spec.id
        self.spec = spec
        self.header = header
        self.source = source
        self.queues = RunQueues[Node](spec.limits, shipped=spec.shipped, backfill=spec.backfill)
        self.nodes: dict[str, Node] = {}
        self.root = Group(self.id, None)
        self.positions = 0
        self.counts = dict.fromkeys(TASK_STATES, 0)
        self.cached = self.unexpanded = 0
        self.busy = True
        """It is being loaded, expanded or reset. Its events must wait."""
        self.held = False
        self.views = Views(context, self.id)
        self.agenda: deque[Node] = deque()
        """Tasks whose rule may now be decided."""
        self.unresolved: deque[Node] = deque()
        """Tasks whose rule holds, and whose `when` or expansion may need stored results."""
        self.retrying: dict[Node, None] = {}
        self.filtered: dict[Node, None] = {}
        self.behind: dict[Node, None] = {}
        """`inOrder` tasks that wait for the previous tick."""
        self.in_turn: set[Node] = set()
        """`inOrder` tasks whose turn has come."""
        self.polling: set[str] = set()
        """Tasks that have said "not yet"."""
        self.failures: dict[str, None] = {}
        self.blocked: dict[str, tuple[int, list[str]]] = {}
        """For each root failure: how many tasks it blocked first, and a few of them."""
        self.policies = Policies(spec, plugins)
        self.answers: dict[object, Any] = {}
        """What long work has found for `now_or_later`."""

    def now_or_later(self, question: object, work: Generator[None, None, T]) -> T:
        """What `work` returns. If that takes more than one slice, raises `Later` the first time."""
        if question in self.answers:
            if isinstance(answer := self.answers[question], DagDispatchError):
                raise answer
            return cast(T, answer)
        try:
            next(work)
        except StopIteration as done:
            return cast(T, done.value)
        raise Later(self._find(question, work))

    def _find(self, question: object, work: Generator[None, None, Any]) -> Slices:
        try:
            self.answers[question] = yield from work
        except ServerError:
            raise
        except DagDispatchError as error:
            self.answers[question] = error

    def add(self, row: Row, stored: Any) -> Node:
        """Take in one task. They may come in any order; `survey` must follow."""
        task, position, rank, group, path_ms = row
        nodes = self.nodes
        node = nodes.get(task.id) or self._mention(task.id)
        if node.row:
            return node
        node.policy = self.policies.of(task, self.source.size(stored))
        node.row = stored
        if group is None:
            node.group, needs = self.root, task.depends_on
            node.order = rank << RANK_SHIFT | position
        else:
            owner, needs = nodes.get(group) or self._mention(group), row.needs
            node.group = owner.members = owner.members or Group(self.id, owner)
            node.order = member_order(task.weight, path_ms, position)
        node.group.nodes.append(node)
        if task.finally_:
            node.group.finals.append(node)
        for name in needs:
            (nodes.get(name) or self._mention(name)).dependents.append(node)
        node.dependencies = node.unfinished = len(needs)
        self.counts[PENDING] += 1
        if position >= self.positions:
            self.positions = position + 1
        return node

    def _mention(self, task: str) -> Node:
        node = self.nodes[task] = Node(task)
        return node

    def restore(self, task: str, record: Record) -> None:
        node = self.nodes[task]
        self.counts[node.state] -= 1
        node.state, node.attempts, node.notes = (
            _CANONICAL[record.state],
            record.attempts,
            record.notes,
        )
        node.stamp = stamp_of(record, node.policy.task)
        self.counts[node.state] += 1

    def row(self, node: Node) -> Row:
        return self.source.decode(node.row)

    def jobs(self) -> list[LiveJob]:
        return [live for live in self.context.jobs.values() if live.job.run == self.id]

    def job_of(self, node: Node) -> LiveJob | None:
        return next((live for live in self.jobs() if node.id in live.tasks), None)

    def nodes_of(self, live: LiveJob) -> list[Node]:
        return [self.nodes[task] for task in live.tasks]

    @property
    def paused(self) -> bool:
        return self.header.state == PAUSED

    def halts(self, node: Node) -> bool:
        """Whether the run is stopping, and this task with it."""
        return bool(self.header.stopping) and (self.header.forced or not node.cleans_up)

    def stir(self) -> None:
        """Have the next step look at this run, and store its counts."""
        self.context.stirred[self.id] = None
        self.context.changes_of(self.id)

    def set_header(self, header: Header) -> None:
        changes = self.context.changes_of(self.id)
        if header.state != self.header.state or header.stopping != self.header.stopping:
            state = "stopping" if header.stopping and header.ended is None else header.state
            changes.events.append((self.context.now, None, state, 0, header.reason))
        self.header = changes.header = header
        self.stir()

    def move(self, node: Node, record: Record, text: str | None = None) -> None:
        """The one place where a task changes state."""
        context = self.context
        changes = context.changes.runs.get(self.id) or context.changes_of(self.id)
        state, attempts, _, started, ended, _, notes = record
        id, before, counts = node.id, node.state, self.counts
        assert state in MOVES[before], f"{id} cannot go from {before} to {state}"
        changes.before.setdefault(id, before)
        changes.records[id] = record
        changes.events.append((ended or started or context.now, id, state, attempts, text))
        context.changes.moves += 1
        counts[before] -= 1
        counts[state] += 1
        node.state, node.attempts, node.notes = state, attempts, notes

    def annotate(self, node: Node, notes: Notes) -> None:
        """Record why a pending task waits, for `why`. That is no event."""
        self.move(node, Record(PENDING, node.attempts, notes=notes))
        self.context.changes_of(self.id).events.pop()

    def settle(self, node: Node, state: str, notes: Notes) -> None:
        """End a task that no worker ran."""
        if node.policy.expands and node.members is None:
            self.unexpanded -= 1
        if self.retrying or self.filtered or self.behind:
            self.stop_waiting(node)
        record = Record(state, node.attempts, ended=self.context.now, notes=notes)
        self.finish(node, record, notes.how or notes.note or notes.cause)

    def finish(self, node: Node, record: Record, text: str | None = None) -> None:
        if node.notes.due:
            self.context.timers.cancel(("time out", node))
        if self.views.used or record.notes.changes:
            if record.queued is None:
                notes = self.views.without_attempt(node, record.notes)
            else:
                notes = self.views.after_attempt(node, record.notes, record.state == FAILED)
            record = record._replace(notes=notes)
        if node.policy.fingerprinted:
            record = record._replace(notes=self.with_fingerprint(node, record))
        self.move(node, record, text)
        node.stamp = stamp_of(record, node.policy.task)
        self.propagate(node)
        if record.state == FAILED:
            self.fail_fast(node)

    def with_fingerprint(self, node: Node, record: Record) -> Notes:
        """The notes, with a fingerprint, of a task that is ending. Its result is among the
        changes."""
        result = self.context.changes_of(self.id).results.get(node.id)
        return fingerprints.finished(node, record, result)

    def drop_changes(self) -> None:
        """Drop from later views the changes that `views` was told to discard."""
        if (dropped := self.views.dropping(self.header.dropped)) != self.header.dropped:
            self.set_header(self.header._replace(dropped=dropped))

    def fail_fast(self, failed: Node) -> None:
        tolerated = any(node.policy.task.allow_failure for node in failed.lineage())
        if self.spec.fail_fast and not (self.header.stopping or tolerated):
            self.stop(FAILED, f"{quoted(failed.id)} failed, and the run fails fast")

    def stop(self, outcome: str, reason: str, *, force: bool = False) -> None:
        """Cancel what has not ended; `finally` tasks too, if `force`."""
        old = self.header
        stopping, forced = old.stopping or outcome, force or old.forced
        self.set_header(
            old._replace(
                state=RUNNING, stopping=stopping, forced=forced, reason=old.reason or reason
            )
        )
        spares = not forced and (self.root.finals or len(self.nodes) > len(self.root.nodes))
        self.context.admission.withdraw(
            self.queues, keep=(lambda n: n.cleans_up) if spares else None
        )
        self.agenda.extend(self.nodes.values())
        self.stop_halted_jobs()

    def stop_for_problem(self) -> None:
        if self.policies.problem and self.header.ended is None and not self.header.forced:
            self.stop(FAILED, self.policies.problem, force=True)

    def stop_halted_jobs(self) -> None:
        for live in self.jobs():
            self.stop_if_unwanted(live)

    def stop_if_unwanted(self, live: LiveJob) -> None:
        """Stop a job if none of its tasks is wanted. In a batch, its worker may be at any of
        them."""
        if all(self.halts(node) or node.notes.marking for node in self.nodes_of(live)):
            self.stop_job(live)

    def stop_job(self, live: LiveJob) -> None:
        """Ask for a job to stop. It holds its limits until its worker confirms, or is lost."""
        live.stopping = True
        external = live.job.demand.queue == EXTERNAL
        self.context.changes.stops[live.job.token] = None if external else live.worker
        if external:
            self.context.timers.set(("lapse", live.job.token), self.context.now)

    def withdraw(self, node: Node) -> None:
        """Take a pending task out of admission."""
        if node.decided:
            self.context.admission.withdraw(
                self.queues, node.policy.demand, lambda n: n is not node
            )

    def stop_waiting(self, node: Node) -> None:
        self.retrying.pop(node, None)
        self.filtered.pop(node, None)
        self.behind.pop(node, None)
        self.context.timers.cancel(("wake", node))

    def propagate(self, node: Node) -> None:
        """Tell a finished task's consumers and its group."""
        agenda = self.agenda
        stamp = node.stamp or (node.basis + (node.members.stamp if node.members else 0)) % STAMPS
        if node.state == SUCCESS and node.notes is NO_NOTES:
            for consumer in node.dependents:
                consumer.unfinished -= 1
                consumer.basis += stamp
                if not consumer.unfinished or consumer.policy.task.trigger != "all_success":
                    agenda.append(consumer)
        else:
            self._propagate_unusual(node, stamp)
        group = node.group
        if group.owner:
            group.stamp += stamp
        ordinary = group.ordinary
        group.count_finished(node)
        if ordinary and not group.ordinary:
            agenda.extend(group.finals)
        if not group.unfinished and group.owner:
            agenda.append(group.owner)

    def _propagate_unusual(self, node: Node, stamp: int) -> None:
        notes, ending = node.notes, node.counts_as
        cause = (notes.cause or node.id) if ending in (FAILED, BLOCKED) else None
        gives = PLAIN if node.state == SUCCESS and notes.members is None else ANY
        if gives == PLAIN and notes.has_result:
            result = self.context.changes_of(self.id).results.get(node.id)
            gives = SMALL if result and len(result) <= SMALL_RESULT else ANY
        for consumer in node.dependents:
            consumer.unfinished -= 1
            consumer.basis += stamp
            if gives > consumer.inputs:
                consumer.inputs = gives
            if ending != SUCCESS:
                others = consumer.others or Tally()
                consumer.others = others._replace(**{ending: getattr(others, ending) + 1})
                consumer.cause = consumer.cause or cause
            elif consumer.unfinished and consumer.policy.task.trigger == "all_success":
                continue
            self.agenda.append(consumer)
        if notes.fingerprint:
            fingerprints.pass_on(node)
        if notes.view:
            self.views.pass_on(node)
        if notes.how == "cached":
            self.cached += 1
        elif node.state == FAILED and not notes.cause:
            self.failures[node.id] = None
        elif node.state == BLOCKED and cause:
            count, named = self.blocked.get(cause, (0, []))
            self.blocked[cause] = count + 1, [*named, node.id] if count < NAMED else named

    def survey(self) -> Slices:
        """Work out all that follows from the tasks' states alone, after a load or a reset."""
        self.context.admission.withdraw(self.queues)
        for node in (*self.retrying, *self.filtered, *self.behind):
            self.stop_waiting(node)
        self.in_turn.clear()
        self.agenda.clear()
        self.unresolved.clear()
        self.answers.clear()
        self.views.forget()
        self.failures, self.blocked = {}, {}
        self.cached = self.unexpanded = 0
        groups, finished, size = [self.root], [], 0
        for group in groups:
            group.reopen()
            size += len(group.nodes)
            for page in pages(group.nodes):
                for node in page:
                    self.enrol(node)
                    if node.notes.members is None:
                        node.members = None
                    else:
                        node.members = node.members or Group(self.id, node)
                        groups.append(node.members)
                    if node.state in FINISHED:
                        finished.append(node)
                if len(page) == PAGE:
                    yield
        if size < len(self.nodes):
            yield from self._drop_orphans(groups)
        for count, node in enumerate(_sources_first(finished)):
            if not count % PAGE:
                yield
            self.propagate(node)

    def enrol(self, node: Node) -> None:
        """Count a task in as if none of its dependencies had ended."""
        node.unfinished = node.dependencies
        node.basis = 0
        node.others = node.cause = node.views = node.upstream = None
        node.decided = False
        owner = node.group.owner
        node.inputs = ANY if owner and owner.policy.has_items else PLAIN
        if owner:
            node.order = with_rank(node.order, owner.order >> RANK_SHIFT)
            node.attempts = node.attempts or owner.attempts
        if node.state == PENDING:
            policy = node.policy
            if policy.expands and node.notes.members is None:
                self.unexpanded += 1
            unusual = policy.task.completed or node.notes is not NO_NOTES or self.header.stopping
            if unusual or not node.dependencies:
                self.agenda.append(node)

    def _drop_orphans(self, groups: list[Group]) -> Slices:
        """Delete the members of expansions that were undone, or cut off half-way."""
        live = set(groups)
        for page in pages(tuple(self.nodes.values())):
            for node in page:
                if not node.row:
                    del self.nodes[node.id]
                elif node.group not in live:
                    del self.nodes[node.id]
                    self.views.discard(node)
                    self.counts[node.state] -= 1
                    self.context.timers.cancel(("time out", node))
                    self.context.changes_of(self.id).dropped.append(node.id)
                    self.context.changes.moves += 1
            self.drop_changes()
            yield

    def abandon(self, reason: str) -> None:
        """Fail a run that makes no sense. Its jobs hold their limits until they have stopped."""
        self.policies.problem = reason
        self.context.timers.cancel_all(set(self.nodes.values()))
        self.nodes, self.root, self.retrying, self.filtered = {}, Group(self.id, None), {}, {}
        self.behind.clear()
        self.agenda.clear()
        self.unresolved.clear()
        for live in self.jobs():
            live.tasks.clear()
        if self.header.ended is None:
            self.header = self.header._replace(stopping=None, reason=None, reset=None)
            self.stop(FAILED, reason, force=True)

    def outcome(self) -> str:
        return self.header.stopping or self.root.outcome

    def dismantle(self) -> Slices:
        """Free a run's memory a page at a time; tasks and groups refer to each other."""
        self.root.nodes, self.root.finals, self.root.failed = [], [], None
        while self.nodes:
            for _ in range(min(10 * PAGE, len(self.nodes))):
                node = self.nodes.popitem()[1]
                node.dependents.clear()
                node.group.nodes.clear()
                if node.members:
                    node.members.finals, node.members.failed, node.members = [], None, None
            yield
