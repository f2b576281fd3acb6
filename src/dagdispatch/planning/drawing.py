"""A graph as Mermaid or DOT text. Ids and titles only ever appear as escaped labels."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

from dagdispatch.errors import UsageError
from dagdispatch.model.task import Task
from dagdispatch.phrases import printable, quoted

FORMATS: Final = ("mermaid", "dot")
_COLOURS: Final = {
    "pending": "#ffffff",
    "queued": "#fff3b0",
    "running": "#9ecbff",
    "success": "#b7e4c7",
    "failed": "#ffadad",
    "skipped": "#e9ecef",
    "blocked": "#ffd6a5",
    "cancelled": "#ced4da",
}
_MERMAID_SPECIAL: Final = re.compile(r"[^\w .,/=()\[\]+-]")


def draw(tasks: Iterable[Task], format: str, states: Mapping[str, str] | None = None) -> str:
    """Arrows point from a dependency to the task that needs it. `states` colours the tasks."""
    if format not in FORMATS:
        raise UsageError(f"Cannot draw {quoted(format)}; use {' or '.join(FORMATS)}.")
    lines = _mermaid if format == "mermaid" else _dot
    return "\n".join(lines({task.id: task for task in tasks}, states or {}))


def as_json(tasks: Iterable[Task], states: Mapping[str, str]) -> dict[str, Any]:
    by_id = {task.id: task for task in tasks}
    nodes = {id: {"title": task.title, "state": states.get(id)} for id, task in by_id.items()}
    return {"tasks": nodes, "edges": list(_arrows(by_id))}


def _mermaid(tasks: Mapping[str, Task], states: Mapping[str, str]) -> Iterator[str]:
    names = {id: f"t{at}" for at, id in enumerate(tasks)}
    yield "flowchart LR"
    for id, task in tasks.items():
        label = "<br>".join(
            _MERMAID_SPECIAL.sub(lambda match: f"#{ord(match[0])};", line)
            for line in _label(task, states)
        )
        yield f'  {names[id]}["{label}"]' + (f":::{states[id]}" if id in states else "")
    for dependency, id in _arrows(tasks):
        yield f"  {names[dependency]} --> {names[id]}"
    for state in sorted(set(states.values())):
        yield f"  classDef {state} fill:{_COLOURS[state]},color:#000000"


def _dot(tasks: Mapping[str, Task], states: Mapping[str, str]) -> Iterator[str]:
    names = {id: _dot_name(id) for id in tasks}
    yield "digraph {"
    yield "  rankdir=LR"
    yield '  node [shape=box, style="rounded,filled", fillcolor="#ffffff"]'
    for id, task in tasks.items():
        label = "\\n".join(_dot_text(line).replace("&", "&amp;") for line in _label(task, states))
        colour = f', fillcolor="{_COLOURS[states[id]]}"' if id in states else ""
        yield f'  {names[id]} [label="{label}"{colour}]'
    for dependency, id in _arrows(tasks):
        yield f"  {names[dependency]} -> {names[id]}"
    yield "}"


def _dot_name(id: str) -> str:
    # Doubling first keeps an id with a control character apart from one that spells it out.
    return '"' + _dot_text(printable(id.replace("\\", "\\\\"))) + '"'


def _dot_text(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')


def _label(task: Task, states: Mapping[str, str]) -> list[str]:
    title = task.title if task.title != task.id else None
    return [printable(line) for line in (task.id, title, states.get(task.id)) if line]


def _arrows(tasks: Mapping[str, Task]) -> Iterator[tuple[str, str]]:
    return ((need, id) for id, task in tasks.items() for need in task.depends_on if need in tasks)
