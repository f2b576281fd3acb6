"""What a link to a run's page asks to see."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Final, Self

from dagdispatch.errors import UsageError
from dagdispatch.model.states import TASK_STATES
from dagdispatch.phrases import quoted
from dagdispatch.queries.mirror import Mirror

VIEWS: Final = ("graph", "timeline", "tasks")


@dataclass(frozen=True)
class Selection:
    view: str
    task: str | None
    attempt: int | None
    text: str
    state: str | None
    group: str | None
    """Any task of the group."""
    page: int

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        return cls(
            view=_one_of(query, "view", VIEWS) or VIEWS[0],
            task=query.get("task") or None,
            attempt=number(query, "attempt"),
            text=query.get("q", "").strip().casefold(),
            state=_one_of(query, "state", TASK_STATES),
            group=query.get("group") or None,
            page=number(query, "page") or 1,
        )

    @property
    def filters(self) -> bool:
        return bool(self.text or self.state or self.group)

    def matches(self, mirror: Mirror) -> list[str]:
        rows, records, text = mirror.rows, mirror.records, self.text
        tasks: Iterable[str] = mirror.shape.group_of(self.group) if self.group else rows
        if self.state:
            tasks = (task for task in tasks if records[task].state == self.state)
        if text:
            tasks = (
                task
                for task in tasks
                if text in task.casefold() or text in (rows[task].task.title or "").casefold()
            )
        return list(tasks)


def number(query: Mapping[str, str], name: str) -> int | None:
    text = query.get(name)
    if text and not (text.isdecimal() and len(text) < 10 and int(text)):
        raise UsageError(f"In a link, {name} is a number from 1 to 999999999, not {quoted(text)}.")
    return int(text) if text else None


def _one_of(query: Mapping[str, str], name: str, choices: tuple[str, ...]) -> str | None:
    text = query.get(name)
    if text and text not in choices:
        raise UsageError(f"In a link, {name} is one of {', '.join(choices)}, not {quoted(text)}.")
    return text or None
