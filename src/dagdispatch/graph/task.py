"""One task of a graph, as checked data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Self

_NOTHING: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, init=False, repr=False)
class Task:
    """A task's definition. Durations are seconds.

    An instance stores only the keys that were given; the rest are read from the class. So
    `vars(task)` is its stored form, and a million plain tasks stay small. Once checked, every
    value is plain JSON data: a sequence may be a list or a tuple, and nobody changes it.
    """

    id: str
    title: str | None = None
    depends_on: Sequence[str] = ()

    run: str | Sequence[str] | None = None
    shell: str | None = None
    call: str | None = None
    args: Sequence[Any] | Mapping[str, Any] = ()
    graph: str | None = None
    """A key of the top graph's `Settings.children`."""
    params: Mapping[str, Any] = field(default_factory=dict)
    external: bool = False

    mutex: Sequence[str] = ()
    category: str | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    queue: str = "default"
    weight: float = 0
    estimate: float | None = None

    trigger: str = "all_success"
    when: str | bool | None = None
    finally_: bool = False
    completed: bool = False

    retries: int = 0
    retry_delay: float = 1.0
    retry_max_delay: float = 300.0
    retry_on_exit: Sequence[int] = ()
    timeout: float | None = None
    ready_timeout: float | None = None
    """The `timeout` of an external task, which counts from when it is ready."""
    on_lost: str = "rerun"
    allow_failure: bool = False
    skip_on_exit: Sequence[int] = ()

    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    cache: Mapping[str, Sequence[str]] | None = None
    """`inputs` and `outputs`, both always present."""
    matrix: Mapping[str, Any] = field(default_factory=dict)
    """The values of this one instance."""
    for_each: str | Sequence[Any] | None = None
    """A whole-value reference, or the items themselves."""
    scope: Mapping[str, Any] = field(default_factory=dict)
    """Set only on the members of an expansion: see `graph.expansion`."""

    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Keys that mean nothing to dagdispatch."""

    def __init__(self, id: str, **keys: Any) -> None:
        vars(self).update(keys, id=id)

    @classmethod
    def of(cls, keys: dict[str, Any]) -> Self:
        """Wrap `keys`, which the task then owns, without copying or checking them."""
        task = object.__new__(cls)
        object.__setattr__(task, "__dict__", keys)
        return task

    def with_keys(self, **changes: Any) -> Self:
        return self.of(vars(self) | changes)

    @property
    def has_action(self) -> bool:
        return bool(self.run or self.call or self.graph or self.external)

    @property
    def expands(self) -> bool:
        """It stands for members: the items of a `forEach`, or the tasks of a child graph."""
        return self.for_each is not None or self.graph is not None

    def __repr__(self) -> str:
        return f"Task({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"


# A dataclass takes no mapping as a default, so these get theirs here.
for _name in ("params", "resources", "env", "matrix", "scope", "attrs"):
    setattr(Task, _name, _NOTHING)
