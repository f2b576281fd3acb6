"""What a graph says besides its tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dagdispatch.graph.errors import Problem

if TYPE_CHECKING:
    from dagdispatch.graph.dag import Graph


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
    webhook: str | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)

    matrices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The id of each matrix task, with the ids of the instances that replace it."""
    children: Mapping[str, Graph] = field(default_factory=dict)
    """Every graph that a `graph:` task names, at any depth. Only the top graph has them."""
    exec_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The `defaults` that milestones were spared, for when `--exec` gives them a command."""

    without_exec: Sequence[Problem] = ()
    """What is wrong with the graph unless `--exec` gives its milestones a command."""
    path: str | None = None
    """The file that it was read from, as an absolute path."""
    notes: Sequence[str] = ()
    """What to tell the user once, on standard error."""
