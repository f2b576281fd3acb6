"""A graph while it is being checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dagdispatch.manifest.fields import TASK, Vocabulary
from dagdispatch.manifest.nodes import line_of
from dagdispatch.manifest.problems import ProblemReport
from dagdispatch.model.task import Task
from dagdispatch.phrases import quoted

PLAIN_FIELDS = frozenset({"id", "title", "depends_on", "category", "weight", "estimate"})
"""Fields that no rule ties to another field."""


@dataclass
class Draft:
    """Until checking ends, the draft owns its tasks and may change their `vars`."""

    report: ProblemReport
    top: dict[str, Any] = field(default_factory=dict)
    """The checked top-level fields."""
    top_source: Mapping[str, Any] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    sources: dict[str, Any] = field(default_factory=dict)
    """Each task as it was written, for its lines."""
    special: list[Task] = field(default_factory=list)
    """The tasks that use more than plain fields and a plain action. Most rules read only these."""
    matrices: dict[str, list[str]] = field(default_factory=dict)
    exec_defaults: dict[str, Any] = field(default_factory=dict)
    param_types: Mapping[str, str] = field(default_factory=dict)
    _refused: set[tuple[int, str, str]] = field(default_factory=set)

    def refuse(self, task: Task, field: str, kind: str, message: str, hint: str | None) -> None:
        """Report a fault in one field. `message` continues a sentence about the task."""
        source = self.sources.get(task.id)
        # The instances of a matrix share their source, and one of them speaks for all.
        if (fault := (id(source or task), field, message)) in self._refused:
            return
        self._refused.add(fault)
        line = field_line(source, field, TASK)
        self.report.add(kind, f"task {quoted(task.id)} {message}", hint, line)


def written_key(source: Any, field: str, vocabulary: Vocabulary) -> str | None:
    return next((key for key in source or () if vocabulary.field(key) == field), None)


def field_line(source: Any, field: str, vocabulary: Vocabulary) -> int | None:
    return line_of(source, written_key(source, field, vocabulary))
