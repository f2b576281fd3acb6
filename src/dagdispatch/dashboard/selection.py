"""What a link to a run's page asks to see."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Final, Self

from dagdispatch.errors import UsageError
from dagdispatch.model.labels import family
from dagdispatch.model.states import TASK_STATES
from dagdispatch.phrases import quoted
from dagdispatch.queries.mirror import Mirror
from dagdispatch.queries.tasks import item_of

VIEWS: Final = ("graph", "timeline", "tasks")
RELATIONS: Final[dict[str, Callable[[Mirror, str], Iterable[str]]]] = {
    "group": lambda mirror, task: mirror.shape.group_of(task),
    "like": lambda mirror, name: [task for task in mirror.rows if family(task) == name],
    "needed_by": lambda mirror, task: mirror.shape.needs.get(task, ()),
    "needing": lambda mirror, task: mirror.shape.consumers.get(task, ()),
    "blocked_by": lambda mirror, task: mirror.blocked_by.get(task, ()),
    "blocking": lambda mirror, task: mirror.causes.get(task, ()),
}
"""Filters that name a task."""


@dataclass(frozen=True)
class Selection:
    view: str
    task: str | None
    attempt: int | None
    text: str
    state: str | None
    related: tuple[str, str] | None
    """One of `RELATIONS`, and its task."""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        return cls(
            view=_one_of(query, "view", VIEWS) or VIEWS[0],
            task=query.get("task") or None,
            attempt=number(query, "attempt"),
            text=query.get("q", "").strip().casefold(),
            state=_one_of(query, "state", TASK_STATES),
            related=next(((name, query[name]) for name in RELATIONS if query.get(name)), None),
        )

    @property
    def filters(self) -> bool:
        return bool(self.text or self.state or self.related)

    def matches(self, mirror: Mirror) -> list[str]:
        rows, records, text = mirror.rows, mirror.records, self.text
        tasks = RELATIONS[self.related[0]](mirror, self.related[1]) if self.related else rows
        if self.state:
            tasks = (task for task in tasks if records[task].state == self.state)
        if text:
            tasks = (
                task
                for task in tasks
                if text in task.casefold()
                or text in (rows[task].task.title or "").casefold()
                or text in (item_of(rows[task].task) or "").casefold()
            )
        return list(tasks)


def number(query: Mapping[str, str], name: str, least: int = 1) -> int | None:
    text = query.get(name)
    if text and not (text.isdecimal() and len(text) < 16 and int(text) >= least):
        raise UsageError(f"In a link, {name} is a number from {least} up, not {quoted(text)}.")
    return int(text) if text else None


def _one_of(query: Mapping[str, str], name: str, choices: tuple[str, ...]) -> str | None:
    text = query.get(name)
    if text and text not in choices:
        raise UsageError(f"In a link, {name} is one of {', '.join(choices)}, not {quoted(text)}.")
    return text or None
