"""What can be wrong with a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dagdispatch.errors import DagDispatchError
from dagdispatch.phrases import printable, quoted

_LONGEST_WITNESS = 40
_MOST_SHOWN = 50


class GraphError(DagDispatchError, ValueError):
    """The root of the errors in a graph's definition."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The subclasses take other arguments than their message, so copying skips `__init__`.
        return type(self).__new__, (type(self), *self.args), vars(self)


class DuplicateTaskError(GraphError):
    def __init__(self, task: str) -> None:
        super().__init__(f"task {quoted(task)} is defined twice")
        self.task = task


class UnknownTaskError(GraphError, KeyError):
    __str__ = Exception.__str__

    def __init__(self, task: str, hint: str = "") -> None:
        super().__init__(f"the graph has no task {quoted(task)}. {hint}".strip())
        self.task = task


class UnknownDependencyError(GraphError):
    def __init__(self, task: str, dependency: str) -> None:
        super().__init__(
            f"task {quoted(task)} depends on {quoted(dependency)}, which is not defined"
        )
        self.task = task
        self.dependency = dependency


class CycleError(GraphError):
    """`witness` is one closed path, in which each task depends on the next. `cycles` lists every
    cyclic group, and `blocked` their tasks with all that depend on them."""

    def __init__(self, witness: list[str], blocked: list[str], cycles: list[list[str]]) -> None:
        shown = witness
        if len(witness) > _LONGEST_WITNESS:
            shown = [*witness[:10], f"({len(witness) - 12:,} more)", *witness[-2:]]
        super().__init__(f"Cycle detected: {printable(' → '.join(shown))}")
        self.witness = witness
        self.blocked = blocked
        self.cycles = cycles


class ExpansionError(GraphError):
    """A `${{ ... }}` reference or a fan-out that cannot be read or given a value."""


class UnknownResultError(ExpansionError):
    """A reference to a result, where there is no run."""


@dataclass(frozen=True)
class Problem:
    """One fault in a graph. `stage` is syntax, field, identity or structure."""

    kind: str
    stage: str
    message: str
    hint: str | None = None
    file: str | None = None
    line: int | None = None
    first_line: int | None = None
    """Where a repeated id or key was first given."""
    witness: Sequence[str] | None = None
    blocked: Sequence[str] | None = None
    cycles: Sequence[Sequence[str]] | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        text = f"{self.message}. {self.hint}" if self.hint else self.message
        return printable(f"{place}: {text}" if place else text)

    def as_json(self) -> dict[str, Any]:
        always = ("hint", "file", "line")
        return {k: v for k, v in vars(self).items() if v is not None or k in always}


class InvalidGraphError(GraphError):
    """Every fault that checking a graph found."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        lines = [str(problem) for problem in problems[:_MOST_SHOWN]]
        if len(problems) > _MOST_SHOWN:
            more = len(problems) - _MOST_SHOWN
            lines.append(f"... and {more:,} more; `dagdispatch validate --json` lists them.")
        super().__init__("\n".join(lines))
        self.problems = list(problems)
