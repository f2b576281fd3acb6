"""Finds the root failures behind blocked tasks. The answer does not depend on finish order."""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import Final

from dagdispatch.client.views import TaskView
from dagdispatch.readiness.states import BLOCKED, FAILED

MOST_CAUSES: Final = 100
"""A task names at most this many root failures: the lexically first."""


def sources(view: TaskView) -> Sequence[str]:
    """The tasks whose failures can have ended this one."""
    if view.state == BLOCKED:
        return view.task.depends_on
    return view.members if view.state == FAILED else ()


def passes_failure(view: TaskView) -> bool:
    return view.state == BLOCKED or (view.state == FAILED and not view.task.allow_failure)


def root_failures(views: Mapping[str, TaskView]) -> dict[str, tuple[str, ...]]:
    """The causes of each task that has any. Where `views` lacks some of a task's sources, the
    one cause that its record keeps stands in for them."""
    found: dict[str, tuple[str, ...]] = {}
    stack = [view for view in views.values() if "cause" in view.notes]
    opened = set()
    while stack:
        view = stack[-1]
        if view.id in found:
            stack.pop()
            continue
        names = sources(view)
        known = [views[name] for name in names if name in views]
        failing = list(filter(passes_failure, known))
        if view.id not in opened:
            opened.add(view.id)
            stack += (source for source in failing if "cause" in source.notes)
            continue
        roots = {root for source in failing for root in found.get(source.id, (source.id,))}
        if len(known) < len(names) or not roots:
            roots.add(view.notes["cause"])
        found[view.id] = tuple(nsmallest(MOST_CAUSES, roots))
    return found
