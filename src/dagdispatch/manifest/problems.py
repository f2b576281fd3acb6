"""Where checking collects what it finds, so that one pass names every fault."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from dagdispatch.manifest.limits import MAX_PROBLEMS
from dagdispatch.model.errors import InvalidGraphError, Problem
from dagdispatch.phrases import quoted

_STAGES = {
    "syntax": ("unreadable", "syntax", "duplicate_key", "limit"),
    "field": ("invalid_value", "unknown_key", "conflict", "reference", "param"),
    "identity": ("missing_id", "duplicate_id"),
    "structure": ("unknown_dependency", "cycle", "finally", "demand", "not_ancestor", "child"),
}
_STAGE_OF = {kind: stage for stage, kinds in _STAGES.items() for kind in kinds}


class ProblemReport:
    """The problems of one file. A child's report adds to the lists of its parent's."""

    def __init__(self, file: str | None, parent: "ProblemReport | None" = None) -> None:
        self.file = file
        self.problems: list[Problem] = parent.problems if parent else []
        self.anchor_lines: set[int] = set()
        self.notes: list[str] = parent.notes if parent else []

    def add(
        self, kind: str, message: str, hint: str | None, line: int | None = None, **more: Any
    ) -> None:
        self.problems.append(Problem(kind, _STAGE_OF[kind], message, hint, self.file, line, **more))
        if len(self.problems) == MAX_PROBLEMS:
            stop = f"checking stopped after {MAX_PROBLEMS:,} errors"
            last = Problem("limit", "syntax", stop, "Mend these, then check again.", self.file)
            raise InvalidGraphError([*self.problems, last])

    def fatal(
        self, kind: str, message: str, hint: str, line: int | None = None
    ) -> InvalidGraphError:
        """The error to raise for a problem that checking cannot get past."""
        self.add(kind, message, hint, line)
        return self.error()

    def error(self) -> InvalidGraphError:
        unique = {str(problem): problem for problem in self.problems}.values()
        return InvalidGraphError(sorted(unique, key=lambda p: (p.file or "", p.line or 0)))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f"Did you mean {quoted(by_lower[close[0]])}?" if close else None
