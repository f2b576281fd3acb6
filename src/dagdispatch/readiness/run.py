"""One run in the engine: its tasks' states, and how one task's end reaches its consumers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Final, TypeVar

from dagdispatch.graph.errors import quoted
from dagdispatch.graph.task import Task
from dagdispatch.readiness.header import Header, RunSpec
from dagdispatch.readiness.lanes import Share
from dagdispatch.readiness.nodes import NO_NOTES, Group, Node
from dagdispatch.readiness.ordering import RANK_SHIFT, member_order, with_rank
from dagdispatch.readiness.policy import Policies
from dagdispatch.readiness.records import Counts, Notes, Record
from dagdispatch.readiness.rules import Tally
from dagdispatch.readiness.states import (
    BLOCKED,
    FAILED,
    FINISHED,
    PAUSED,
    PENDING,
    SUCCESS,
    TASK_STATES,
)

if TYPE_CHECKING:
    from dagdispatch.readiness.engine import Engine

PAGE: Final = 2000
"""Tasks that a long chore handles before it lets other runs have a turn."""
NAMED: Final = 10
"""Blocked tasks that are remembered by name for each failure."""

Chore = Iterator[None]
T = TypeVar("T")


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, PAGE)):
        yield page


class Run:
    def __init__(
        self, engine: Engine, spec: RunSpec, header: Header, parse: Callable[[bytes], Task]
    ) -> None:
        self.engine = engine
        self.id = spec.id
        self.spec = spec
        self.header = header
        self.parse = parse
        self.share: Share[Node] = Share(spec.limits)
        self.nodes: dict[str, Node] = {}
        self.root = Group(self, None)
        self.positions = 0
        self.counts = dict.fromkeys(TASK_STATES, 0)
        self.cached = self.unexpanded = 0
        self.busy = True
        """It is being loaded, expanded or reset. Its events must wait."""
        self.agenda: deque[Node] = deque()
        """Tasks whose rule may now be decided."""
        self.questions: deque[Node] = deque()
        """Tasks whose rule holds, and whose `when` or expansion needs results from the store."""
        self.retrying: dict[Node, None] = {}
        self.filtered: dict[Node, None] = {}
        self.failures: dict[str, None] = {}
        self.blocked: dict[str, tuple[int, list[str]]] = {}
        """For each root failure: how many tasks it blocked first, and a few of them."""
        self.policies = Policies(spec.pool)

    def add(self, task: Task, position: int, rank: int, group: str | None, row: bytes) -> Node:
        """Take in one task. They may come in any order; `survey` must follow.

        A member has its group's rank, so its own `rank` is minus its remaining path.
        """
        nodes = self.nodes
        node = nodes.get(task.id) or self._mention(task.id)
        if node.row:
            return node
        node.policy = self.policies.of(task)
        node.row = row
        dependencies = task.depends_on
        if group is None:
            node.group = self.root
            node.order = rank << RANK_SHIFT | position
        else:
            node.order = member_order(task.weight, -rank, position)
            owner = nodes.get(group) or self._mention(group)
            node.group = owner.members = owner.members or Group(self, owner)
            # What an item's task depended on is input to the item, and had ended before it existed.
            dependencies = [name for name in dependencies if name.startswith(f"{group}/")]
        node.group.nodes.append(node)
        if task.finally_:
            node.group.finals.append(node)
        for name in dependencies:
            (nodes.get(name) or self._mention(name)).dependents.append(node)
        node.dependencies = node.unfinished = len(dependencies)
        self.counts[PENDING] += 1
        if position >= self.positions:
            self.positions = position + 1
        return node

    def _mention(self, task_id: str) -> Node:
        node = self.nodes[task_id] = Node(task_id)
        return node

    def restore(self, task_id: str, record: Record) -> None:
        node = self.nodes[task_id]
        self.counts[node.state] -= 1
        node.state = _CANONICAL[record.state]
        self.counts[node.state] += 1
        node.attempts = record.attempts
        node.notes = record.notes or NO_NOTES

    def tally(self) -> Counts:
        return Counts(self.counts, self.cached, self.unexpanded)

    @property
    def paused(self) -> bool:
        return self.header.state == PAUSED

    def halts(self, node: Node) -> bool:
        """Whether the run is stopping, and this task with it."""
        return bool(self.header.stopping) and (self.header.forced or not node.cleans_up)

    def set_header(self, header: Header) -> None:
        changes = self.engine.decisions.of(self)
        if header.state != self.header.state or header.stopping != self.header.stopping:
            stopping = header.stopping and header.ended is None
            state = "stopping" if stopping else header.state
            changes.events.append((self.engine.now, None, state, 0, header.reason))
        self.header = header
        changes.header = True
        self.engine.attend(self)

    def move(self, node: Node, record: Record, text: str | None = None) -> None:
        """The one place where a task changes state."""
        decisions = self.engine.decisions
        changes = decisions.runs.get(self) or decisions.of(self)
        state, attempts, _, started, ended, _, notes = record
        changes.before.setdefault(node.id, node.state)
        changes.records[node.id] = record
        changes.events.append((ended or started or self.engine.now, node.id, state, attempts, text))
        decisions.moves += 1
        self.counts[node.state] -= 1
        self.counts[state] += 1
        node.state, node.attempts, node.notes = state, attempts, notes or NO_NOTES

    def settle(self, node: Node, state: str, notes: Notes) -> None:
        """End a task that no worker ran."""
        if node.policy.expands and node.members is None:
            self.unexpanded -= 1
        if self.retrying or self.filtered:
            self._stop_waiting(node)
        record = Record(state, node.attempts, ended=self.engine.now, notes=node.notes | notes)
        self.finish(node, record, notes.get("how") or notes.get("note") or notes.get("cause"))

    def finish(self, node: Node, record: Record, text: str | None = None) -> None:
        if "due" in node.notes:
            self.engine.timers.cancel((node, "due"))
        self.move(node, record, text)
        self.propagate(node)
        if record.state == FAILED:
            self.fail_fast(node)

    def fail_fast(self, failed: Node) -> None:
        tolerated = any(node.policy.task.allow_failure for node in failed.lineage())
        if self.spec.fail_fast and not (self.header.stopping or tolerated):
            self.engine.stop(self, FAILED, f"{quoted(failed.id)} failed, and the run fails fast")

    def _stop_waiting(self, node: Node) -> None:
        self.retrying.pop(node, None)
        self.filtered.pop(node, None)
        self.engine.timers.cancel(node)

    def propagate(self, node: Node) -> None:
        """Tell a finished task's consumers and its group."""
        agenda = self.agenda
        if node.state == SUCCESS and node.notes is NO_NOTES:
            for consumer in node.dependents:
                consumer.unfinished -= 1
                if not consumer.unfinished or consumer.policy.task.trigger != "all_success":
                    agenda.append(consumer)
        else:
            self._propagate_unusual(node)
        group = node.group
        ordinary = group.ordinary
        group.count_finished(node)
        if ordinary and not group.ordinary:
            agenda.extend(group.finals)
        if not group.unfinished and group.owner:
            agenda.append(group.owner)

    def _propagate_unusual(self, node: Node) -> None:
        notes, ending = node.notes, node.counts_as
        cause = notes.get("cause", node.id) if ending in (FAILED, BLOCKED) else None
        plain = node.state == SUCCESS and not notes.keys() & {"has_result", "cache_key", "members"}
        for consumer in node.dependents:
            consumer.unfinished -= 1
            consumer.plain_inputs &= plain
            if ending != SUCCESS:
                others = consumer.others or Tally()
                consumer.others = others._replace(**{ending: getattr(others, ending) + 1})
                consumer.cause = consumer.cause or cause
        self.agenda.extend(node.dependents)
        if notes.get("how") == "cached":
            self.cached += 1
        elif node.state == FAILED and "cause" not in notes:
            self.failures[node.id] = None
        elif node.state == BLOCKED and cause:
            count, named = self.blocked.get(cause, (0, []))
            self.blocked[cause] = count + 1, [*named, node.id] if count < NAMED else named

    def survey(self) -> Chore:
        """Work out all that follows from the tasks' states alone, after a load or a reset."""
        for lane in self.share.lanes.values():
            self.engine.admission.withdraw(lane)
        for node in (*self.retrying, *self.filtered):
            self._stop_waiting(node)
        self.agenda.clear()
        self.questions.clear()
        self.failures, self.blocked = {}, {}
        self.cached = self.unexpanded = 0
        groups, finished, size = [self.root], [], 0
        for group in groups:
            group.reopen()
            size += len(group.nodes)
            for page in pages(group.nodes):
                for node in page:
                    self.enrol(node)
                    if "members" in node.notes:
                        node.members = node.members or Group(self, node)
                        groups.append(node.members)
                    else:
                        node.members = None
                    if node.state in FINISHED:
                        finished.append(node)
                if len(page) == PAGE:
                    yield
        if size < len(self.nodes):
            yield from self._drop_orphans(groups)
        for page in pages(finished):
            for node in page:
                self.propagate(node)
            yield

    def enrol(self, node: Node) -> None:
        """Count a task in as if none of its dependencies had ended."""
        node.unfinished = node.dependencies
        node.others = node.cause = None
        node.decided = False
        owner = node.group.owner
        node.plain_inputs = owner is None
        if owner:
            node.order = with_rank(node.order, owner.order >> RANK_SHIFT)
            node.attempts = node.attempts or owner.attempts
        if node.state == PENDING:
            policy = node.policy
            if policy.expands and "members" not in node.notes:
                self.unexpanded += 1
            if not node.dependencies or policy.task.completed or node.notes or self.header.stopping:
                self.agenda.append(node)

    def _drop_orphans(self, groups: list[Group]) -> Chore:
        """Delete the members of expansions that were undone, or cut off half-way."""
        live = set(groups)
        for page in pages(tuple(self.nodes.values())):
            for node in page:
                if not node.row:
                    del self.nodes[node.id]
                elif node.group not in live:
                    del self.nodes[node.id]
                    self.counts[node.state] -= 1
                    self.engine.decisions.of(self).dropped.append(node.id)
                    self.engine.decisions.moves += 1
            yield

    def outcome(self) -> str:
        return self.header.stopping or self.root.outcome

    def dismantle(self) -> Chore:
        """Free a run's memory a page at a time; tasks and groups refer to each other."""
        self.root.nodes, self.root.finals, self.root.failed = [], [], None
        while self.nodes:
            for _ in range(min(10 * PAGE, len(self.nodes))):
                node = self.nodes.popitem()[1]
                node.dependents.clear()
                if node.members:
                    node.members.nodes, node.members.finals, node.members.failed = [], [], None
                    node.members = None
            yield


_CANONICAL: Final = {state: state for state in TASK_STATES}
"""Stored states arrive as a million separate strings."""
