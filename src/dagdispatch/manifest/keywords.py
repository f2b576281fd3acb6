"""The keys of tasks and graphs as keywords, for type checkers and editors."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, TypedDict

Duration = float | str | timedelta
Names = str | Sequence[str]
Path = str | PathLike[str]
Patterns = Path | Sequence[Path]


class TaskKeys(TypedDict, total=False):
    id: str
    title: str
    depends_on: object
    """What the calls of other tasks gave, or their ids: one, or a list."""
    shell: str
    external: bool
    mutex: Names
    category: str
    resources: Mapping[str, float]
    requests: Mapping[str, float | str]
    queue: str
    weight: float
    estimate: Duration
    trigger: str
    when: object
    """A param or a result, alone or compared with a value by == or !=."""
    finally_: bool
    completed: bool
    delay: Duration
    in_order: bool
    poll: Duration
    retries: int
    retry_delay: Duration
    retry_max_delay: Duration
    retry_on_exit: int | Sequence[int]
    timeout: Duration
    on_lost: Literal["rerun", "fail"]
    allow_failure: bool
    skip_on_exit: int | Sequence[int]
    env: Mapping[str, object]
    cwd: Path
    inputs: Patterns
    outputs: Patterns
    cache: bool | Mapping[str, Patterns]
    matrix: Mapping[str, object] | Sequence[Mapping[str, object]]
    for_each: Sequence[object] | Mapping[str, Patterns]


class GraphKeys(TypedDict, total=False):
    name: str
    caps: Mapping[str, int]
    budgets: Mapping[str, float]
    rates: Mapping[str, str]
    max_parallel: int
    sorter: str
    filters: Names
    webhook: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]
    deadline: Duration
    ship: bool | Patterns
    requirements: Path | Sequence[str]
    defaults: TaskKeys
