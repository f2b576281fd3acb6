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

_TAKEN_OVER: Final = ("depends_on", "trigger", "when")
_SHARED: Final = ("finally_", "completed", "allow_failure", "queue", "cwd", "weight", "matrix")


def with_listers(graph: Graph, report: ProblemReport) -> Graph:
    """In child graphs too."""
    children = graph.settings.children
    inner = {key: _listed(child, os.path.dirname(key), report) for key, child in children.items()}
    graph = _listed(graph, "", report)
    return graph.with_settings(replace(graph.settings, children=inner)) if inner else graph


def _listed(graph: Graph, folder: str, report: ProblemReport) -> Graph:
    tasks = graph.tasks.values()
    if not any(type(task.for_each) is dict for task in tasks):
        return graph

    def split(task: Task) -> Iterator[Task]:
        if not isinstance(task.for_each, Mapping):
            yield task
        elif (id := f"{task.id}:items") in graph:
            message = f"task {quoted(id)} has the id of the one that lists {quoted(task.id)}"
            raise report.fatal("duplicate_id", message, "Rename one of the two.")
        else:
            yield from _pair(task, task.for_each, id, folder)

    return Graph.of((each for task in tasks for each in split(task)), graph.settings, checked=True)


def _pair(task: Task, source: Mapping[str, Any], id: str, folder: str) -> tuple[Task, Task]:
    """The lister waits as the task would have, and the task then waits for the lister alone."""
    keys, ((kind, what),) = dict(vars(task)), source.items()
    moved = _TAKEN_OVER[:-1] if when_is_per_item(task) else _TAKEN_OVER
    lister = {"id": id, "call": f"dagdispatch.worker.listing:{kind}", "args": [what], "outputs": []}
    lister |= {"cwd": folder} if folder else {}
    lister |= {key: keys[key] for key in _SHARED if key in keys}
    lister |= {key: keys.pop(key) for key in moved if key in keys}
    keys |= {"depends_on": [id], "items_depend_on": [*task.depends_on]}
    return Task.of(lister), Task.of(keys | {"for_each": str(Reference("results", (id,)))})
