"""A `forEach` over files or lines gets a task before it, which reads them on a worker."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Final

from dagdispatch.manifest.problems import ProblemReport
from dagdispatch.model.expansion import when_is_per_item
from dagdispatch.model.graph import Graph
from dagdispatch.model.references import Reference
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted

LISTS: Final = "dagdispatch.worker.listing:"
"""How the `call` of such a task begins."""
_TAKEN_OVER: Final = ("depends_on", "trigger", "delay", "when")
_SUFFIX: Final = ":items"
_SHARED: Final = ("finally_", "in_order", "completed", "allow_failure", "cwd", "weight", "matrix")


def with_listers(graph: Graph, report: ProblemReport) -> Graph:
    """The graph and its children, with a task before each `forEach` that needs one."""
    children = graph.settings.children
    inner = {
        key: _listed(child, os.path.dirname(key), children, report)
        for key, child in children.items()
    }
    graph = _listed(graph, "", children, report)
    return graph.with_settings(replace(graph.settings, children=inner)) if inner else graph


def lists_for(task: Task) -> str | None:
    """The id of the `forEach` task whose items this one lists, if it is such a task."""
    return task.id.removesuffix(_SUFFIX) if (task.call or "").startswith(LISTS) else None


def _listed(
    graph: Graph, folder: str, children: Mapping[str, Graph], report: ProblemReport
) -> Graph:
    tasks = graph.tasks.values()
    if not any(type(task.for_each) is dict for task in tasks):
        return graph

    def split(task: Task) -> Iterator[Task]:
        if not isinstance(task.for_each, Mapping):
            yield task
        elif (id := task.id + _SUFFIX) in graph:
            message = f"task {quoted(id)} has the id of the one that lists {quoted(task.id)}"
            raise report.fatal("duplicate_id", message, "Rename one of the two.")
        else:
            own = {"id": id, "queue": _queue_of(task, children) or Task.queue}
            yield from _pair(task, task.for_each, own | ({"cwd": folder} if folder else {}))

    return Graph.of((each for task in tasks for each in split(task)), graph.settings, checked=True)


def _queue_of(task: Task, children: Mapping[str, Graph]) -> str | None:
    """The queue of the task or, for a child graph, of its first task that a worker runs."""
    if task.graph is None:
        return task.queue if task.run or task.call else None
    queues = (_queue_of(each, children) for each in children[task.graph].tasks.values())
    return next(filter(None, queues), None)


def _pair(task: Task, source: Mapping[str, Any], lister: dict[str, Any]) -> tuple[Task, Task]:
    """The lister waits as the task would have, and the task then waits for the lister alone."""
    keys, ((kind, what),) = dict(vars(task)), source.items()
    moved = _TAKEN_OVER[:-1] if when_is_per_item(task) else _TAKEN_OVER
    id = lister["id"]
    lister |= {"call": LISTS + kind, "args": [what], "outputs": []}
    if task.inputs is not None:  # Then others' files may conflict.
        lister["inputs"] = what if kind == "glob" else [what]
    lister |= {key: keys[key] for key in _SHARED if key in keys}
    lister |= {key: keys.pop(key) for key in moved if key in keys}
    keys |= {"depends_on": [id], "items_depend_on": [*task.depends_on]}
    return Task.of(lister), Task.of(keys | {"for_each": str(Reference("results", (id,)))})
