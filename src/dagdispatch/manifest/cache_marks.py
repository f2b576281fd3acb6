"""What the cache must know of a task that only the whole graph shows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from posixpath import dirname, join, normpath

from dagdispatch.model.edges import reachable
from dagdispatch.model.graph import Graph, changed_throughout, with_childrens_tasks
from dagdispatch.model.references import OPENING
from dagdispatch.model.task import Task


def with_cache_marks(graph: Graph) -> Graph:
    """The graph and its children, with `feeds_cache` and `shares_outputs` set on their tasks."""
    if not uses_cache(graph):
        return graph
    children = graph.settings.children

    @cache
    def has_cached(key: str) -> bool:
        return any(map(is_cached, children[key].tasks.values()))

    def is_cached(task: Task) -> bool:
        return task.cache is not None or bool(task.graph and has_cached(task.graph))

    def marked(one: Graph) -> Graph:
        tasks = [*one.tasks.values()]
        cached = [at for at, task in enumerate(tasks) if task.depends_on and is_cached(task)]
        if not (sharing := _sharing_outputs(tasks)) and not cached:
            return one
        needs = one.edges.dependencies
        for at in reachable(needs, {need for each in cached for need in needs[each]}):
            tasks[at] = tasks[at].with_keys(feeds_cache=True)
        for at in sharing:
            tasks[at] = tasks[at].with_keys(shares_outputs=True)
        return Graph.of(tasks, one.settings, checked=True)

    return changed_throughout(graph, marked)


def uses_cache(graph: Graph) -> bool:
    return any("cache" in task.__dict__ for task in with_childrens_tasks(graph))


def _sharing_outputs(tasks: Sequence[Task]) -> list[int]:
    """The positions of the tasks with an output that is, or holds, another task's output.

    The items of a `forEach` count as several tasks.
    """
    paths = [{*_outputs(task)} for task in tasks]
    users = Counter[str]()
    for task, own in zip(tasks, paths, strict=True):
        for path in {above for each in own for above in _and_folders(each)}:
            users[path] += 1 if task.for_each is None else 2
    return [
        at
        for at, own in enumerate(paths)
        if any(users[path] > 1 and OPENING not in path for path in own)
    ]


def _outputs(task: Task) -> Iterator[str]:
    for each in (each.removesuffix("/**").removesuffix("/*") for each in task.all_outputs):
        if not each.startswith("!"):
            yield normpath(join(task.cwd or "", each)) if task.cwd or "/" in each else each


def _and_folders(path: str) -> Iterator[str]:
    while path.strip("/"):
        yield path
        path = dirname(path) if "/" in path else ""
