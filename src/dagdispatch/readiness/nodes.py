"""The tasks of a live run, linked to their consumers and to the group that they belong to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from dagdispatch.readiness.policy import Policy
from dagdispatch.readiness.records import Notes
from dagdispatch.readiness.rules import Tally, counts_as
from dagdispatch.readiness.states import BLOCKED, CANCELLED, FAILED, PENDING, SKIPPED, SUCCESS

if TYPE_CHECKING:
    from dagdispatch.readiness.run import Run

NO_NOTES: Final[Notes] = {}


class Node:
    __slots__ = (
        "attempts", "cause", "decided", "dependencies", "dependents", "group", "id", "members",
        "notes", "order", "others", "plain_inputs", "policy", "ready", "row", "state", "unfinished",
    )  # fmt: skip

    policy: Policy
    group: Group
    order: int

    def __init__(self, task_id: str) -> None:
        self.id = task_id
        self.row = b""
        """The stored definition, which the engine never reads. Empty until it has been loaded."""
        self.dependents: list[Node] = []
        self.dependencies = 0
        self.members: Group | None = None
        self.state: str = PENDING
        self.attempts = 0
        self.notes = NO_NOTES
        """Replaced, never changed: records share it."""
        self.unfinished = 0
        self.others: Tally | None = None
        """How the dependencies that did not succeed ended."""
        self.cause: str | None = None
        """The first root failure upstream."""
        self.plain_inputs = True
        self.ready = 0.0
        """When it was last offered for admission."""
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

    @property
    def cleans_up(self) -> bool:
        """It runs even after a cancel."""
        return any(node.policy.task.finally_ for node in self.lineage())


class Group:
    """The submitted graph, or what one task expanded into. It ends when its members have."""

    __slots__ = ("cancelled", "failed", "finals", "nodes", "ordinary", "owner", "run", "unfinished")

    def __init__(self, run: Run, owner: Node | None) -> None:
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

    def count_finished(self, node: Node) -> None:
        self.unfinished -= 1
        if not node.policy.task.finally_:
            self.ordinary -= 1
        if node.state == CANCELLED:
            self.cancelled = True
        elif node.counts_as not in (SUCCESS, SKIPPED) and (
            self.failed is None or self.failed.state == BLOCKED
        ):
            self.failed = node

    @property
    def outcome(self) -> str:
        return FAILED if self.failed else CANCELLED if self.cancelled else SUCCESS
