"""The immutable graph, and its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import chain
from threading import Lock
from types import MappingProxyType
from typing import Any, NamedTuple

from dagdispatch.model.edges import Adjacency, Edges, reachable
from dagdispatch.model.errors import DuplicateTaskError, GraphError, Problem, UnknownTaskError
from dagdispatch.model.task import Task, keys_with
from dagdispatch.model.values import in_seconds

Webhooks = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None
"""Once checked, a URL, or a list of mappings that have `on`, and `url` or `name`."""


class Rate(NamedTuple):
    starts: int
    seconds: float


@dataclass(frozen=True)
class Limits:
    """How much may be in flight. All but `max_parallel` count across runs."""

    caps: Mapping[str, int] = field(default_factory=dict)
    budgets: Mapping[str, float] = field(default_factory=dict)
    rates: Mapping[str, Rate] = field(default_factory=dict)
    max_parallel: int | None = None


@dataclass(frozen=True)
class Settings:
    name: str = "graph"
    params: Mapping[str, Any] = field(default_factory=dict)
    """Defaults, where None means required; in a bound graph, the run's values."""
    limits: Limits = field(default_factory=Limits)
    sorter: str | None = None
    filters: Sequence[str] = ()
    webhook: Webhooks = None
    ship: bool | Sequence[str] = False
    """Whether the graph's folder is sent to the workers, or the patterns of what is."""
    requirements: str | Sequence[str] = ()
    """The path of a requirements file, or its lines."""
    deadline: float | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)

    matrices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The id of each matrix task, with the ids of the instances that replace it."""
    children: Mapping[str, Graph] = field(default_factory=dict)
    """Every graph that a `graph:` task names, at any depth. Only the top graph has them."""
    exec_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The `defaults` that milestones were spared, for when `--exec` gives them a command."""

    without_exec: Sequence[Problem] = ()
    """What is wrong with the graph unless `--exec` gives its milestones a command."""
    named: bool = False
    """Its name was given, and is not just its file's."""
    path: str | None = field(default=None, compare=False)
    """The file that it was read from, as an absolute path."""
    param_types: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The name of the type that a `@graph` gives each of its params."""
    notes: Sequence[str] = ()
    """What to tell the user once, on standard error."""


_TASK_KEYS = keys_with(written=True) | {"attrs"}
_NAME_LISTS = ("depends_on", "mutex")
_KEPT_AS_GIVEN = _TASK_KEYS - {*_NAME_LISTS, "attrs", "weight", "trigger", "resources", "estimate"}
_NO_SETTINGS = Settings()
_APPENDING = Lock()


class _Log:
    """What was added along one line of graphs. Each of them is a prefix of it."""

    __slots__ = ("links", "position", "tasks")

    def __init__(self, tasks: list[dict[str, Any]], links: list[str]) -> None:
        self.tasks = tasks
        self.links = links
        """Flat pairs: a task, then a dependency of it."""
        self.position = {keys["id"]: at for at, keys in enumerate(tasks)}


class Graph:
    """Tasks and their dependencies. A graph never changes, so threads can share it.

    `add_node` and `depends_on` return a new graph in constant time. Extending a graph that has
    already been extended costs one copy of it. A graph may be cyclic, and a dependency may be
    added before the task that it names: the queries report both.

    >>> graph = Graph().add_node("b").add_node("a", weight=3).depends_on("b", "a")
    >>> graph.topo_sort(), graph.ancestors("b"), graph["a"].weight
    (['a', 'b'], {'a'}, 3)
    """

    _log: _Log | None = None
    _size = 0
    _links = 0
    _tasks: dict[str, Task] | None = None
    _edges: Edges | None = None
    _checked = False

    def __init__(
        self,
        name: str = "graph",
        *,
        params: Mapping[str, Any] | None = None,
        caps: Mapping[str, int] | None = None,
        budgets: Mapping[str, float] | None = None,
        rates: Mapping[str, Any] | None = None,
        max_parallel: int | None = None,
        sorter: str | None = None,
        filters: str | Sequence[str] = (),
        webhook: Webhooks = None,
        ship: bool | str | Sequence[str] = False,
        requirements: str | Sequence[str] = (),
        deadline: float | str | timedelta | None = None,
    ) -> None:
        limits = Limits(dict(caps or {}), dict(budgets or {}), dict(rates or {}), max_parallel)
        self._settings = Settings(
            name,
            dict(params or {}),
            limits,
            sorter,
            _names(filters),
            webhook,
            ship,
            requirements,
            in_seconds(deadline),
        )
        self._tasks = {}

    @classmethod
    def of(
        cls, tasks: Iterable[Task], settings: Settings = _NO_SETTINGS, *, checked: bool = False
    ) -> Graph:
        """A graph of ready-made tasks. `checked` vouches that `manifest` has passed them."""
        by_id: dict[str, Task] = {}
        for task in tasks:
            if task.id in by_id:
                raise DuplicateTaskError(task.id)
            needs = task.depends_on
            if len(needs) > 1 and len(set(needs)) < len(needs):
                task = task.with_keys(depends_on=_names(needs))
            by_id[task.id] = task
        graph = object.__new__(cls)
        graph._settings, graph._tasks, graph._size = settings, by_id, len(by_id)
        graph._checked = checked
        return graph

    @classmethod
    def from_mapping(cls, dependencies: Mapping[str, str | Iterable[str] | None]) -> Graph:
        """A graph from each task's dependencies: `{"B": ["A"], "A": []}`."""
        return cls.of(Task(id, depends_on=_names(needs)) for id, needs in dependencies.items())

    def add_node(self, id: str, **keys: Any) -> Graph:
        """This graph with one more task. Keywords that are not task keys become its `attrs`."""
        if not isinstance(id, str):
            raise GraphError(f"a task's id is text, not {id!r}")
        if not _KEPT_AS_GIVEN.issuperset(keys):
            keys = _sort_out(keys)
        keys["id"] = id
        size = self._size
        with _APPENDING:
            log = self._log
            if log is None or len(log.tasks) != size or len(log.links) != self._links:
                log = self._own_log()
            if log.position.setdefault(id, size) != size:
                raise DuplicateTaskError(id)
            log.tasks.append(keys)
        return self._version(log, size + 1, self._links)

    def depends_on(self, node: str, dependency: str) -> Graph:
        """This graph, in which `node` also needs `dependency`."""
        if not isinstance(dependency, str):
            raise GraphError(f"a dependency is one task's id, not {dependency!r}")
        size = self._size
        with _APPENDING:
            log = self._log
            if log is None or len(log.tasks) != size or len(log.links) != self._links:
                log = self._own_log()
            if node not in log.position:
                raise UnknownTaskError(node, "Add it before its dependencies.")
            log.links += (node, dependency)
        return self._version(log, size, self._links + 2)

    def with_settings(self, settings: Settings, *, checked: bool | None = None) -> Graph:
        """The same tasks under other settings, in constant time."""
        graph = object.__new__(type(self))
        vars(graph).update(vars(self), _settings=settings)
        graph._checked = self._checked if checked is None else checked
        return graph

    def subgraph_for(self, goals: str | Iterable[str]) -> Graph:
        """The goals, their ancestors, and the `finally` tasks that need nothing else."""
        edges, matrices = self.edges, self._settings.matrices
        ids = [id for goal in _names(goals) for id in matrices.get(goal, (goal,))]
        kept = reachable(edges.dependencies, map(self._number, ids))
        tasks = list(self.tasks.values())
        for at in edges.order:
            if tasks[at].finally_ and kept.issuperset(edges.dependencies[at]):
                kept.add(at)
        return self.of((tasks[at] for at in sorted(kept)), self._settings, checked=self._checked)

    @property
    def tasks(self) -> Mapping[str, Task]:
        """Each task by its id, in the order of adding."""
        if self._tasks is None:
            assert self._log is not None
            self._tasks = _replay(self._log.tasks[: self._size], self._log.links[: self._links])
        return MappingProxyType(self._tasks)

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def checked(self) -> bool:
        """Whether every value has been checked and put in its stored form."""
        return self._checked

    @property
    def edges(self) -> Edges:
        """The numbered shape. Raises `UnknownDependencyError`."""
        if self._edges is None:
            self._edges = Edges(self.tasks)
        return self._edges

    def dependencies(self, id: str) -> list[str]:
        """The tasks that `id` needs directly, sorted."""
        return sorted(self[id].depends_on)

    def dependents(self, id: str) -> list[str]:
        """The tasks that need `id` directly, sorted."""
        return sorted(self.edges.ids[at] for at in self.edges.dependents[self._number(id)])

    def ancestors(self, id: str) -> set[str]:
        """Every task that `id` needs, at any distance. On a cycle that includes itself."""
        return self._beyond(id, self.edges.dependencies)

    def descendants(self, id: str) -> set[str]:
        """Every task that needs `id`, at any distance. On a cycle that includes itself."""
        return self._beyond(id, self.edges.dependents)

    def topo_sort(self) -> list[str]:
        """Every id after its dependencies, the smallest ready id first. Raises `CycleError`."""
        return self.edges.lexical_order()

    def has_cycle(self) -> bool:
        return self.edges.has_cycle

    def cycles(self) -> list[list[str]]:
        """Every group of tasks that need each other, sorted."""
        return self.edges.cycles()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        return iter(self.tasks)

    def __contains__(self, id: object) -> bool:
        if self._log is None:
            return id in self.tasks
        return self._log.position.get(id, self._size) < self._size

    def __getitem__(self, id: str) -> Task:
        try:
            return self.tasks[id]
        except KeyError:
            raise UnknownTaskError(id) from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return self._settings == other._settings and self.tasks == other.tasks

    def __hash__(self) -> int:
        return hash(frozenset(self.tasks))

    def __repr__(self) -> str:
        return f"<Graph {self._settings.name!r} of {self._size} tasks>"

    def _version(self, log: _Log, size: int, links: int) -> Graph:
        graph = object.__new__(type(self))
        graph._settings = self._settings
        graph._log = log
        graph._size = size
        graph._links = links
        return graph

    def _own_log(self) -> _Log:
        if self._log is None:
            return _Log([vars(task) for task in self.tasks.values()], [])
        return _Log(self._log.tasks[: self._size], self._log.links[: self._links])

    def _number(self, id: str) -> int:
        return self.edges.index[self[id].id]

    def _beyond(self, id: str, neighbours: Adjacency) -> set[str]:
        ids = self.edges.ids
        return {ids[at] for at in reachable(neighbours, neighbours[self._number(id)])}


def _names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """One name or several, without repeats."""
    if isinstance(names, str):
        return (names,) if names else ()
    try:
        return tuple(dict.fromkeys(names or ()))
    except TypeError:
        raise GraphError(f"expected a name or a list of names, not {names!r}") from None


def _sort_out(given: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in given.items():
        key = "finally_" if key == "finally" else key
        if key not in _TASK_KEYS:
            keys.setdefault("attrs", {})[key] = value
        elif key == "attrs":
            keys.setdefault("attrs", {}).update(value or {})
        elif key == "estimate" and value is not None:
            keys[key] = in_seconds(value)
        elif value is not None:
            keys[key] = _names(value) if key in _NAME_LISTS else value
    return keys


def _replay(added: list[dict[str, Any]], links: list[str]) -> dict[str, Task]:
    linked: dict[str, list[str]] = {}
    pairs = iter(links)
    for node, dependency in zip(pairs, pairs, strict=True):
        if node in linked:
            linked[node].append(dependency)
        else:
            linked[node] = [dependency]
    tasks = {}
    wrap = Task.of
    for keys in added:
        id = keys["id"]
        if id in linked:
            needs = (*keys.get("depends_on", ()), *linked[id])
            keys = keys.copy()
            keys["depends_on"] = tuple(dict.fromkeys(needs)) if len(needs) > 1 else needs
        tasks[id] = wrap(keys)
    return tasks


def with_childrens_tasks(graph: Graph) -> Iterator[Task]:
    """The tasks of a checked graph, and then those of its children at any depth."""
    graphs = graph, *graph.settings.children.values()
    return chain.from_iterable(each.tasks.values() for each in graphs)


def changed_throughout(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """A checked graph, with `change` made to it and to each of its children."""
    children = {key: change(child) for key, child in graph.settings.children.items()}
    graph = change(graph)
    return graph.with_settings(replace(graph.settings, children=children))
