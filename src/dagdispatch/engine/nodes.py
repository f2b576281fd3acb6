"""The tasks of a live run, linked to their consumers and to the group that they belong to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, Final

from dagdispatch.engine.pace import Pace
from dagdispatch.errors import UsageError
from dagdispatch.model import plugins
from dagdispatch.model.demand import TINY, Demand
from dagdispatch.model.records import NO_NOTES, STAMPS, RunSpec
from dagdispatch.model.references import references
from dagdispatch.model.rules import Rule, Tally, counts_as, needs_patience
from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED, PENDING, SKIPPED, SUCCESS
from dagdispatch.model.task import Task, keys_with

# A task's place in its run's order is one integer. From the most significant part: the rank of the
# submitted task that it is or belongs to; among members, weight and longest path; its position.
_PATH_SHIFT: Final = 32
_WEIGHT_SHIFT: Final = _PATH_SHIFT + 40
RANK_SHIFT: Final = _WEIGHT_SHIFT + 40
_FIELD: Final = (1 << 40) - 1
_WITHIN_RANK: Final = (1 << RANK_SHIFT) - 1
MOVE_BYTES: Final = 4096
"""Storing so many bytes counts as one transition, in the bound on a step."""
_HEAVIEST_IN_A_BATCH: Final = 16
PLAIN, SMALL, ANY = range(3)
"""What a task's inputs are known to be: successes with no result, or with small ones."""
SMALL_RESULT: Final = 1024


def member_order(weight: float, path: int, position: int) -> int:
    """Its order within its group's rank. `path` is in milliseconds; weights count to 0.001."""
    lightness = round(max(0, min(_FIELD // 2 - weight * 1000, _FIELD)))
    return lightness << _WEIGHT_SHIFT | _FIELD - min(path, _FIELD) << _PATH_SHIFT | position


def with_rank(order: int, rank: int) -> int:
    return rank << RANK_SHIFT | order & _WITHIN_RANK


@dataclass(frozen=True, slots=True)
class Policy:
    """How a task is scheduled. All the tasks of a run that are scheduled alike share one."""

    task: Task
    """Stands for every task that shares this policy; it has only the keys for scheduling."""
    demand: Demand
    rule: Rule
    acts: bool
    """A worker, or someone outside, has to do something."""
    expands: bool
    has_items: bool
    resolved: bool
    """Once its rule holds, it has a `when`, members, a delay or a turn to see to."""
    calls: bool
    pace: Pace
    batchable: bool
    heft: int
    """About how many `MOVE_BYTES` its definition takes."""
    fingerprinted: bool
    source: str | None
    """For a `forEach` over a result: the task that gives its items."""


_SCHEDULING: Final = keys_with(scheduling=True)
_SHAPE_A_POLICY: Final = _SCHEDULING | {"estimate", "for_each", "graph", "cache"}


@lru_cache(256)
def _shaping(*keys: str) -> tuple[tuple[str, ...], Callable[[Any], Any], bool]:
    """For a task with these keys: its scheduling keys, a function that reads their values, and
    whether nothing else shapes its policy.
    """
    names = tuple(key for key in keys if key in _SCHEDULING)
    is_simple = (_SHAPE_A_POLICY - _SCHEDULING).isdisjoint(keys)
    return names, itemgetter(*names) if names else bool, is_simple


class Policies:
    """The policies of one run."""

    def __init__(self, spec: RunSpec, registries: plugins.Registries) -> None:
        self._spec = spec
        self.plugins = registries
        self.problem: str | None = None
        """Why the run cannot go on, such as a plugin that is missing or faulty."""
        self.ordered = False
        """Some task has `inOrder`."""
        self.patient = False
        """Some task `needs_patience`. A `finally` one does not: it waits for all the others."""
        self._known: dict[object, Policy] = {}
        self._paces: dict[object, Pace] = {}

    def of(self, task: Task, size: int) -> Policy:
        keys, heft = vars(task), size > MOVE_BYTES and 1 << (size // MOVE_BYTES).bit_length()
        signature: tuple[Any, ...] = (task.call, not task.run, heft)
        if not _SHAPE_A_POLICY.isdisjoint(keys):
            names, values_of, is_simple = _shaping(*keys)
            signature += names, repr(values_of(keys))
            if not is_simple:
                signature += (self._slow(task), task.expands, task.has_action)
                signature += (*self._for_the_cache(task), task.for_each is None)
        policy = self._known.get(signature)
        if policy is None:
            policy = self._known[signature] = self._make(task, heft)
        return policy

    def _make(self, task: Task, heft: int) -> Policy:
        fingerprinted, source = self._for_the_cache(task)
        self.ordered |= task.in_order
        self.patient |= needs_patience(task.trigger) and not task.finally_
        polled = bool(task.poll)
        alone = task.external or task.finally_ or task.on_lost == "fail" or self._slow(task)
        # Its view has what the last holder of its mutex saw, so it is made when that has ended.
        alone = alone or bool(task.mutex and self._spec.shipped)
        return Policy(
            task=Task.of(self._shared(task) | {"id": ""}),
            demand=Demand.of(task, self._spec.pool),
            rule=self._rule(task.trigger),
            acts=task.has_action,
            expands=task.expands,
            has_items=task.for_each is not None,
            resolved=task.expands or task.when is not None or bool(task.delay or task.in_order),
            calls=bool(task.call),
            pace=self._paces.setdefault((task.call, task.category, polled), Pace(polled=polled)),
            batchable=not alone and heft <= _HEAVIEST_IN_A_BATCH,
            heft=heft,
            fingerprinted=fingerprinted,
            source=source,
        )

    def _rule(self, name: str) -> Rule:
        try:
            return self.plugins.rules[name]
        except UsageError as error:
            self.problem = self.problem or str(error)
            return plugins.rules["all_done"]

    @staticmethod
    def _shared(task: Task) -> dict[str, Any]:
        return {key: value for key, value in vars(task).items() if key in _SCHEDULING}

    @staticmethod
    def _for_the_cache(task: Task) -> tuple[bool, str | None]:
        read = references(task.for_each) if isinstance(task.for_each, str) else ()
        source = next((str(path[0]) for root, path in read if root == "results"), None)
        return task.feeds_cache or task.cache is not None, source

    @staticmethod
    def _slow(task: Task) -> bool:
        return (task.estimate or 0) > TINY


@dataclass(slots=True)
class Upstream:
    """Sums over the fingerprints of the dependencies that have ended."""

    count: int = 0
    total: int = 0
    items: int = 0
    """The result that gives the task's items, which is not in `total`."""


class Node:
    __slots__ = (
        "attempts", "basis", "cause", "decided", "dependencies", "dependents", "group", "id",
        "inputs", "members", "notes", "order", "others", "policy", "ready", "row", "stamp",
        "state", "unfinished", "upstream", "views",
    )  # fmt: skip

    policy: Policy
    group: Group
    order: int

    def __init__(self, task_id: str) -> None:
        self.id = task_id
        self.row: Any = None
        """In its stored form. None until it has been loaded."""
        self.dependents: list[Node] = []
        self.dependencies = 0
        self.members: Group | None = None
        self.state: str = PENDING
        self.attempts = 0
        self.notes = NO_NOTES
        self.unfinished = 0
        self.others: Tally | None = None
        """How the dependencies that did not succeed ended."""
        self.cause: str | None = None
        """The first root failure upstream."""
        self.inputs = PLAIN
        self.stamp = 0
        """See `stamp_of`."""
        self.basis = 0
        """The sum of the stamps of the dependencies that have ended."""
        self.views: set[str] | None = None
        """The views of the dependencies that have ended."""
        self.upstream: Upstream | None = None
        self.ready = 0.0
        """When it was last handed to admission."""
        self.decided = False
        """Its rule has held, and it waits for something else."""

    def tally(self) -> Tally:
        others = self.others or Tally()
        return others._replace(success=self.dependencies - self.unfinished - sum(others))

    @property
    def counts_as(self) -> str:
        return counts_as(self.state, self.policy.task.allow_failure)

    def lineage(self) -> Iterator[Node]:
        """This task, the task that it is a member of, and so on."""
        node: Node | None = self
        while node:
            yield node
            node = node.group.owner

    def whole_basis(self) -> int:
        """Its basis, plus that of each group that it is a member of."""
        owner = self.group.owner
        return (self.basis + owner.whole_basis() if owner else self.basis) % STAMPS

    @property
    def cleans_up(self) -> bool:
        """It runs even after a cancel."""
        return any(node.policy.task.finally_ for node in self.lineage())


class Group:
    """The submitted graph, or what one task expanded into. It ends when its members have."""

    __slots__ = (
        "cancelled",
        "failed",
        "finals",
        "fingerprint",
        "nodes",
        "ordinary",
        "owner",
        "run",
        "stamp",
        "unfinished",
        "views",
    )  # fmt: skip

    def __init__(self, run: str, owner: Node | None) -> None:
        self.run = run
        self.owner = owner
        self.nodes: list[Node] = []
        self.finals: list[Node] = []
        self.reopen()

    def reopen(self) -> None:
        """Count every member as unfinished."""
        self.unfinished = len(self.nodes)
        self.ordinary = len(self.nodes) - len(self.finals)
        """Unfinished members that the `finally` ones wait for."""
        self.failed: Node | None = None
        self.cancelled = False
        self.stamp = 0
        """The sum of the stamps of the members that have ended."""
        self.fingerprint = 0
        """The sum of their fingerprints."""
        self.views: set[str] = set()
        """The views of the ordinary members that have ended."""

    def count_finished(self, node: Node) -> None:
        self.unfinished -= 1
        if not node.policy.task.finally_:
            self.ordinary -= 1
        if node.state == SUCCESS:
            return
        if node.state == CANCELLED:
            self.cancelled = True
        elif node.counts_as not in (SUCCESS, SKIPPED) and (
            self.failed is None or self.failed.state == BLOCKED
        ):
            self.failed = node

    @property
    def outcome(self) -> str:
        return FAILED if self.failed else CANCELLED if self.cancelled else SUCCESS
