"""Chooses what the graph view draws: every task, some of them, or groups."""

from collections import Counter
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Final, NamedTuple

from dagdispatch.dashboard.layout import Edge, Layout, lay_out
from dagdispatch.dashboard.selection import Selection
from dagdispatch.queries.mirror import URGENCY, Mirror

MOST_BOXES: Final = 100
SPARSE: Final = 2
"""With more edges to a box than this, those that others imply are left out."""


class Box(NamedTuple):
    task: str
    """Of a group, its first."""
    label: str
    counts: Counter[str]
    faded: bool
    hidden: int = 0
    """Neighbours that are not drawn."""

    @property
    def size(self) -> int:
        return self.counts.total()

    @property
    def state(self) -> str:
        return min(self.counts, key=URGENCY.index)


class Diagram(NamedTuple):
    kind: str
    """`whole`, `around` the selected task, the `matching` tasks, or `groups`."""
    boxes: list[Box]
    layout: Layout


def draw(mirror: Mirror, selection: Selection) -> Diagram:
    matching = selection.matches(mirror) if selection.filters else None
    wanted = None if matching is None else set(matching)
    needs = mirror.shape.needs
    if len(needs) <= MOST_BOXES:
        return _of_tasks("whole", list(needs), mirror, wanted)
    if selection.task in needs:
        return _of_tasks(
            "around", mirror.shape.around(selection.task, mirror.by_urgency), mirror, wanted
        )
    if matching is not None and len(matching) <= MOST_BOXES:
        return _of_tasks("matching", matching, mirror, wanted)
    return _of_groups(mirror, wanted)


def _of_tasks(kind: str, tasks: Sequence[str], mirror: Mirror, wanted: set[str] | None) -> Diagram:
    shape, place = mirror.shape, {task: at for at, task in enumerate(tasks)}
    edges = [(place[n], place[task]) for task in tasks for n in shape.needs[task] if n in place]
    drawn = Counter(box for edge in edges for box in edge)
    boxes = [
        Box(
            task,
            task,
            Counter([mirror.records[task].state]),
            faded=wanted is not None and task not in wanted,
            hidden=len(shape.needs[task]) + len(shape.consumers.get(task, ())) - drawn[at],
        )
        for task, at in place.items()
    ]
    return _placed(kind, boxes, edges)


def _of_groups(mirror: Mirror, wanted: set[str] | None) -> Diagram:
    records = mirror.records
    boxes = [
        Box(
            tasks[0],
            label if len(tasks) > 1 else tasks[0],
            Counter([records[task].state for task in tasks]),
            faded=wanted is not None and wanted.isdisjoint(tasks),
        )
        for label, tasks in mirror.shape.groups
    ]
    return _placed("groups", boxes, mirror.shape.group_edges)


def _placed(kind: str, boxes: list[Box], edges: Sequence[Edge]) -> Diagram:
    if len(edges) > SPARSE * len(boxes):
        edges = _essential(len(boxes), edges)
    return Diagram(kind, boxes, lay_out(len(boxes), tuple(edges)))


def _essential(count: int, edges: Sequence[Edge]) -> list[Edge]:
    """The edges that no longer path implies."""
    needs: dict[int, list[int]] = {box: [] for box in range(count)}
    for need, box in edges:
        needs[box].append(need)
    implied: dict[int, set[int]] = {}
    for box in TopologicalSorter(needs).static_order():
        implied[box] = {far for need in needs[box] for far in (*needs[need], *implied[need])}
    return [(need, box) for need, box in edges if need not in implied[box]]
