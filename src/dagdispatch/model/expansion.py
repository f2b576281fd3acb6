"""The tasks that a `forEach` or `graph` task stands for. The submitted graph never changes.

A member's `scope` says what its references mean: `item`, and inside a child graph `prefix` (of
its siblings' ids), `params` and `matrices`. There it also has the child file's `folder`, and the
names of the `instances` of child graphs that it is in. An item that is the JSON form of something
else has its `source`: a list as it was written, its place in that, a digest of all the items, and
one of its own. Params of that kind are `passed`, each with a digest, by the task that is `caller`.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from itertools import repeat
from typing import Any, NamedTuple, Self
from zlib import crc32

from dagdispatch.model.edges import minus_remaining_path
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.graph import Graph
from dagdispatch.model.offers import read_amount
from dagdispatch.model.records import Row
from dagdispatch.model.references import (
    NO_ITEM,
    OPENING,
    Lookup,
    as_text,
    expand,
    map_templates,
    references,
    task_references,
)
from dagdispatch.model.results import Load, Packed, gathered, inline_json
from dagdispatch.model.task import Task, keys_with
from dagdispatch.phrases import quoted

MAX_TASKS = 2_000_000
"""In one run, with all that it expands into."""
MAX_ITEMS = 100_000
NAME_KEYS = keys_with(references="submit")
"""The keys that may read only params and matrix values, which are filled in before dispatch."""
_JOIN_LATER = "/./"
"""Separates a child graph's folder from a `cwd` that may yet turn out to be absolute."""
_DECIDED_FOR_THE_GROUP = keys_with(per_group=True)


def lookup_for(
    task: Task,
    run_params: Mapping[str, Any],
    result: Callable[[str], Any],
    env: Mapping[str, str] | None = None,
    load: Load = inline_json,
) -> Lookup:
    """The values of `task`'s references. `result` is asked for full ids."""
    scope = task.scope
    prefix, matrices = scope.get("prefix", ""), scope.get("matrices", {})

    def sibling_result(id: str) -> Any:
        if id in matrices:
            return gathered([result(prefix + instance) for instance in matrices[id]])
        return result(prefix + id)

    params = scope.get("params", run_params)
    reader = sibling_result if prefix or matrices else result
    return Lookup(params, task.matrix, scope.get("item", NO_ITEM), reader, env, load, scope)


def when_is_per_item(task: Task) -> bool:
    """Whether `when` reads `item`, so that it is tested on each item and not on `task` itself."""
    reads = task_references(task, ("when",))
    return task.for_each is not None and any(root == "item" for root, _ in reads)


class Child(NamedTuple):
    """A child graph, whose tasks may be read a page at a time."""

    params: Mapping[str, Any]
    matrices: Mapping[str, Sequence[str]]
    size: int
    rows: Callable[[], Iterable[Row]]
    """Each has its task and its `path_ms`."""

    @classmethod
    def of(cls, graph: Graph) -> Self:
        tasks = graph.tasks.values()
        paths = minus_remaining_path(graph.edges, [*map(_milliseconds, tasks)])
        rows = [Row(task, 0, 0, "", round(-path)) for task, path in zip(tasks, paths, strict=True)]
        return cls(graph.settings.params, graph.settings.matrices, len(rows), lambda: rows)


def children_of(graph: Graph) -> Callable[[str], Child]:
    return cache(lambda key: Child.of(graph.settings.children[key]))


def members(
    owner: Row, lookup: Lookup, children: Callable[[str], Child], position: int
) -> tuple[int, Iterator[Row]]:
    """How many there are, and each in turn: the items of `for_each` or else the child's tasks.

    The first gets `position`. Making one may raise `ExpansionError`.
    """
    task, own = owner.task, _milliseconds(owner.task)
    after = max(owner.path_ms - own, 0)
    tasks: Iterable[tuple[Task, float]]
    if task.for_each is not None:
        items, sources = _read_items(task, lookup)
        size, tasks = len(items), zip(_items(task, items, sources), repeat(own))
    else:
        child = children(task.graph or "")
        given = {name: _read(task, each, lookup) for name, each in task.params.items()}
        size, tasks = child.size, _child_tasks(task, child, given)
    numbered = enumerate(tasks, position)
    return size, (Row(each, at, 0, task.id, round(after + path)) for at, (each, path) in numbered)


def joined(rows: Mapping[str, Row]) -> dict[str, Sequence[str]]:
    """Each task's dependencies, with the members of a group between it and what it depends on.

    Groups must come before their members.
    """
    needs: dict[str, Sequence[str]] = {}
    members: defaultdict[str, list[str]] = defaultdict(list)
    for id, row in rows.items():
        needs[id] = row.task.depends_on
        if row.group in needs:
            members[row.group].append(id)
            needs[id] = row.needs or needs[row.group]
    for owner, ids in members.items():
        inner = {need for id in ids for need in rows[id].needs}
        needs[owner] = [id for id in ids if id not in inner]
    return needs


def _milliseconds(task: Task) -> float:
    return 0 if task.completed else 1000 * (1 if task.estimate is None else task.estimate)


def under_folder(folder: str, cwd: str | None) -> str:
    """The `cwd` of a task whose graph file is in `folder`."""
    if cwd and cwd.startswith(OPENING):
        return folder + _JOIN_LATER + cwd
    return os.path.join(folder, cwd) if cwd else folder


def bind_names(task: Task, params: Mapping[str, Any]) -> Task:
    """`task` with the references in its `NAME_KEYS` filled in."""
    keys = vars(task)
    templates = [key for key in NAME_KEYS if key in keys and OPENING in str(keys[key])]
    if not templates:
        return task
    lookup = Lookup(params, task.matrix)
    bound = {
        key: map_templates(keys[key], lambda text: as_text(expand(text, lookup)))
        for key in templates
    }
    if "cwd" in bound and _JOIN_LATER + OPENING in keys["cwd"]:
        bound["cwd"] = os.path.join(*bound["cwd"].split(_JOIN_LATER, 1))
    if "mutex" in bound:
        bound["mutex"] = list(dict.fromkeys(bound["mutex"]))
    if "requests" in bound:
        try:
            bound["requests"] = {n: read_amount(n, each) for n, each in bound["requests"].items()}
        except ValueError as error:
            raise ExpansionError(f"the requests of task {quoted(task.id)}: {error}") from None
    task = task.with_keys(**bound)
    for name in (*task.mutex, task.queue):
        if not name or "," in name or not name.isprintable():
            raise ExpansionError(
                f"task {quoted(task.id)} would get the mutex or queue {quoted(name)}, but such a"
                " name is not empty and has no comma or control character"
            )
    return task


def _digest(*values: Any) -> str:
    return sha256(ascii(values).encode()).hexdigest()[:16]


def _read(task: Task, written: Any, lookup: Lookup) -> tuple[Any, str | None]:
    """Its JSON form, and a digest if a call can get more than that."""
    noting, pickles = lookup.noting_pickles()
    value = expand(written, noting)
    if "passed" in task.scope or "source" in task.scope:
        pickles += filter(None, map(lookup.original, references(written)))
    return value, _digest(value, pickles) if pickles else None


def _read_items(task: Task, lookup: Lookup) -> tuple[Sequence[Any], Iterator[list[Any] | None]]:
    """Their JSON forms, and the `source` of each."""
    written: Any = task.for_each
    items, digest = _read(task, written, lookup)
    if not isinstance(items, list | tuple):
        raise ExpansionError(f"forEach needs a list, but got {quoted(as_text(items))}")
    if len(items) > MAX_ITEMS:
        raise ExpansionError(f"forEach got {len(items):,} items; the limit is {MAX_ITEMS:,}")
    if not (digest and (task.call or task.graph or when_is_per_item(task))):
        return items, repeat(None)
    unloaded = None
    if all(root == "results" for root, _ in references(written)):
        with suppress(ExpansionError):  # A path leads into a result.
            unloaded = expand(written, replace(lookup, load=lambda packed: packed))

    def source(at: int) -> list[Any]:
        """An item's own digest leaves out the other items where it can, for the cache's sake."""
        shape = unloaded.shape if type(unloaded) is Packed else None
        own = shape or _digest(unloaded[at] if type(unloaded) is list else (digest, at))
        return [*((written, at) if isinstance(written, str) else ([written[at]], 0)), digest, own]

    return items, map(source, range(len(items)))


def _items(task: Task, items: Sequence[Any], sources: Iterator[list[Any] | None]) -> Iterator[Task]:
    shared = {key: value for key, value in vars(task).items() if key not in _DECIDED_FOR_THE_GROUP}
    if when_is_per_item(task):
        shared["when"] = task.when
    if task.items_depend_on is not None:
        shared["depends_on"] = task.items_depend_on
    for at, (item, source) in enumerate(zip(items, sources, strict=False)):
        scope = {**task.scope, "item": item}
        if source:
            scope["source"] = source
        yield Task.of({**shared, "id": f"{task.id}[{at}]", "scope": scope})


def _child_tasks(
    task: Task, child: Child, given: Mapping[str, tuple[Any, str | None]]
) -> Iterator[tuple[Task, int]]:
    prefix = f"{task.id}/"
    params = {**child.params, **{name: value for name, (value, _) in given.items()}}
    scope: dict[str, Any] = {"prefix": prefix, "params": params}
    if passed := {name: digest for name, (_, digest) in given.items() if digest}:
        written = {name: task.params[name] for name in passed}
        caller = {
            "id": task.id,
            "params": written,
            "matrix": {**task.matrix},
            "scope": {**task.scope},
        }
        scope |= {"passed": passed, "caller": caller}
    if child.matrices:
        scope["matrices"] = child.matrices
    if folder := os.path.dirname(task.graph or ""):
        scope["folder"] = folder
    own = [task.id] if task.matrix else []
    if "item" in task.scope:  # After a retry or a resume another may have its place, not its files.
        own = [f"{task.id} {crc32(ascii(as_text([params, passed])).encode()):x}"]
    if instances := [*task.scope.get("instances", ()), *own]:
        scope["instances"] = instances
    for inner, _, _, _, path_ms in child.rows():
        keys = {**vars(inner), "id": prefix + inner.id, "scope": scope}
        if task.feeds_cache:
            keys["feeds_cache"] = True
        if inner.depends_on:
            keys["depends_on"] = [prefix + id for id in inner.depends_on]
        if inner.items_depend_on:
            keys["items_depend_on"] = [prefix + id for id in inner.items_depend_on]
        yield bind_names(Task.of(keys), params), path_ms
