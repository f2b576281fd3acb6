"""One task of a graph, and the table of its keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

ACTIONS: Final = ("run", "call", "graph", "external")
SET_FOR_EACH_TASK: Final = re.compile(
    "DAGDISPATCH_(PARAM_.*|MATRIX_.*|RESOURCE_.*|ITEM|RUN_ID|TASK(_ID|_TITLE)?|ATTEMPT|FENCE"
    "|INPUTS|OUTPUT|(RUN|ROOT)_DIR)"
)
_ON_A_WORKER: Final = ("run", "call")
_AT_WORK: Final = ("run", "call", "external")


class Key(NamedTuple):
    """All that is known of a key besides its effect. Every set of keys comes from these."""

    kind: str
    """How a file's value is read: a name in `manifest.kinds.KINDS`."""
    summary: str
    affects: Literal["work", "flow", "nothing"]
    """`work` is what a worker does, so the cache and `--resume` compare it. `flow` is whether and
    with what the task runs, so only `--resume` does."""
    scheduling: bool = False
    """The engine reads it, as `node.policy.task.KEY`."""
    references: Literal["refused", "text", "submit", "dispatcher", "worker"] = "refused"
    """Who gives `${{ ... }}` in it a value. With `text` it is left as it is."""
    actions: tuple[str, ...] = ()
    """Those with which it acts, if not all. Elsewhere it is refused, and a default is left out."""
    needs: str | None = None
    """Another key, without which it cannot act."""
    per_group: bool = False
    """It is decided for a `forEach` task as a whole, so the items do not get it."""
    aliases: tuple[str, ...] = ()
    written: bool = True
    """False if only dagdispatch sets it."""


# fmt: off
@dataclass(frozen=True, init=False, repr=False)
class Task:
    """A task's definition. Durations are seconds.

    An instance stores only the keys that were given; the rest are read from the class. So
    `vars(task)` is its stored form, and a million plain tasks stay small. Once checked, every
    value is plain JSON data: a sequence may be a list or a tuple, and nobody changes it.
    """

    id: Annotated[str, Key(
        "name", "The task's identity, kept as typed.", "flow", references="text")]
    title: Annotated[str | None, Key(
        "text", "A label for people.", "nothing", references="text")] = None
    depends_on: Annotated[Sequence[str], Key(
        "texts", "Ids that this task needs.", "flow", references="text",
        aliases=("needs", "deps", "depends", "dependencies"))] = ()

    run: Annotated[str | Sequence[str] | None, Key(
        "command", "A shell script, or an argument list.", "work", references="worker",
        aliases=("command", "cmd", "script"))] = None
    shell: Annotated[str | None, Key(
        "name", "The shell for `run`. Default: bash -eo pipefail.", "work",
        actions=("run",))] = None
    call: Annotated[str | None, Key(
        "function", "A Python function, as module:function.", "work")] = None
    args: Annotated[Sequence[Any] | Mapping[str, Any], Key(
        "arguments", "A list or mapping of arguments for `call`.", "work", references="worker",
        actions=("call",))] = ()
    graph: Annotated[str | None, Key(
        "child", "Another graph file, run as a child.", "flow")] = None
    """Once checked, a key of the top graph's `Settings.children`."""
    params: Annotated[Mapping[str, Any], Key(
        "params", "The child graph's parameters.", "flow", references="dispatcher",
        actions=("graph",))] = field(default_factory=dict)
    external: Annotated[bool, Key(
        "boolean", "A person or a program claims it and reports.", "flow", True)] = False

    mutex: Annotated[Sequence[str], Key(
        "shared names", "Names that it holds while in flight.", "nothing", True, "submit",
        _AT_WORK)] = ()
    category: Annotated[str | None, Key(
        "name", "Which cap and rate count it.", "nothing", True, actions=_AT_WORK)] = None
    resources: Annotated[Mapping[str, float], Key(
        "amounts", "Amounts of budgets that it holds.", "nothing", True,
        actions=_AT_WORK)] = field(default_factory=dict)
    requests: Annotated[Mapping[str, Any], Key(
        "requests", "What an attempt needs of one worker, such as cpu, memory and gpu.", "nothing",
        True, "submit", _ON_A_WORKER)] = field(default_factory=dict)
    """Amounts, once its references are filled in."""
    queue: Annotated[str, Key(
        "shared name", "The queue, and so the worker pool.", "flow", True, "submit",
        _ON_A_WORKER)] = "default"
    weight: Annotated[float, Key(
        "number", "Priority, higher first.", "nothing", True, aliases=("priority",))] = 0
    estimate: Annotated[float | None, Key(
        "duration", "How long it is expected to take.", "nothing")] = None

    trigger: Annotated[str, Key(
        "trigger", "Which endings of its dependencies let it run.", "flow", True, per_group=True,
        aliases=("trigger_rule",))] = "all_success"
    when: Annotated[str | bool | None, Key(
        "condition", "One reference; if false, it is skipped.", "flow", True, "dispatcher",
        per_group=True)] = None
    finally_: Annotated[bool, Key(
        "boolean", "It runs after all other tasks, also after a cancel.", "flow", True,
        per_group=True)] = False
    completed: Annotated[bool, Key(
        "boolean", "It was done before this run.", "flow", True, per_group=True)] = False
    delay: Annotated[float, Key(
        "duration", "It starts this long after it is ready.", "flow", True, per_group=True)] = 0
    in_order: Annotated[bool, Key(
        "boolean", "It waits for the same task of the schedule's previous tick.", "flow", True,
        per_group=True)] = False
    poll: Annotated[float | None, Key(
        "positive duration", "After exit code 1, or False, ask again in this long.", "flow", True,
        actions=_ON_A_WORKER)] = None

    retries: Annotated[int, Key(
        "whole number", "Extra attempts.", "nothing", True, actions=_AT_WORK)] = 0
    retry_delay: Annotated[float, Key(
        "duration", "The wait before the first retry; it doubles.", "nothing", True,
        actions=_AT_WORK, needs="retries")] = 1.0
    retry_max_delay: Annotated[float, Key(
        "duration", "The longest wait before a retry.", "nothing", True,
        actions=_AT_WORK, needs="retries")] = 300.0
    retry_on_exit: Annotated[Sequence[int], Key(
        "exit codes", "Retry only after these exit codes.", "nothing", True,
        actions=_ON_A_WORKER, needs="retries")] = ()
    timeout: Annotated[float | None, Key(
        "positive duration", "The limit per attempt; with `poll`, for the whole wait.", "nothing",
        True, actions=_AT_WORK)] = None
    ready_timeout: Annotated[float | None, Key(
        "positive duration", "The `timeout` of an external or polled task, which the engine keeps.",
        "nothing", True, written=False)] = None
    on_lost: Annotated[str, Key(
        "on lost", "If its worker dies.", "nothing", True, actions=_AT_WORK)] = "rerun"
    allow_failure: Annotated[bool, Key(
        "boolean", "Its failure blocks and fails nothing.", "nothing", True)] = False
    skip_on_exit: Annotated[Sequence[int], Key(
        "exit codes", "Exit codes that mean skipped.", "flow", True, actions=_ON_A_WORKER)] = ()

    env: Annotated[Mapping[str, str], Key(
        "variables", "Added environment variables.", "work", references="worker",
        actions=_ON_A_WORKER)] = field(default_factory=dict)
    cwd: Annotated[str | None, Key(
        "path", "The directory that it runs in.", "work", references="submit",
        actions=_ON_A_WORKER)] = None
    inputs: Annotated[Sequence[str] | None, Key(
        "patterns", "The files that it reads of those that other tasks wrote.", "work",
        references="worker", actions=_ON_A_WORKER)] = None
    outputs: Annotated[Sequence[str] | None, Key(
        "patterns", "The files that it must make. No others are kept.", "work",
        references="worker", actions=_ON_A_WORKER)] = None
    cache: Annotated[Mapping[str, Sequence[str]] | None, Key(
        "cache", "Reuse an earlier, identical success.", "nothing", references="worker",
        actions=_ON_A_WORKER)] = None
    """Empty for `true`. It may have further `inputs` and `outputs`, which narrow no view."""
    feeds_cache: Annotated[bool, Key(
        "boolean", "A cached task lies after it, so it needs a fingerprint.", "nothing", True,
        written=False)] = False
    shares_outputs: Annotated[bool, Key(
        "boolean", "Another task's outputs lie among its own.", "nothing", written=False)] = False

    matrix: Annotated[Mapping[str, Any], Key(
        "matrix", "One task per combination, or per row.", "work",
        references="text")] = field(default_factory=dict)
    """Once checked, the values of this one instance."""
    for_each: Annotated[str | Sequence[Any] | Mapping[str, Any] | None, Key(
        "items", "One task per item of a list or a result, per file of a glob, or per line.",
        "flow", references="dispatcher", per_group=True)] = None
    items_depend_on: Annotated[Sequence[str] | None, Key(
        "texts", "Whose inputs its items get, if a task that lists them stands in between.",
        "flow", references="text", per_group=True, written=False)] = None
    scope: Annotated[Mapping[str, Any], Key(
        "data", "What a member's references mean: see `model.expansion`.", "flow",
        references="text", written=False)] = field(default_factory=dict)
    attrs: Annotated[Mapping[str, Any], Key(
        "data", "Keys that mean nothing to dagdispatch.", "nothing",
        references="text", written=False)] = field(default_factory=dict)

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

    @property
    def all_outputs(self) -> list[str]:
        """The patterns of `outputs`, and those under `cache`."""
        return [*(self.outputs or ()), *(self.cache or {}).get("outputs", ())]

    def __repr__(self) -> str:
        return f"Task({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"
# fmt: on


KEYS: Final[Mapping[str, Key]] = {
    name: annotation.__metadata__[0] for name, annotation in Task.__annotations__.items()
}

for _name in KEYS.keys() - vars(Task).keys() - {"id"}:
    setattr(Task, _name, MappingProxyType({}))  # A dataclass takes no mapping as a default.


def keys_with(**facts: object) -> frozenset[str]:
    """The keys of which these facts of `Key` hold."""
    return frozenset(
        name for name, key in KEYS.items() if all(getattr(key, f) == v for f, v in facts.items())
    )


def spelling(name: str) -> str:
    """A key as a file writes it: `dependsOn` for `depends_on`."""
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))
