"""Limits across a graph and its children, and the demands that they can never meet."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from dagdispatch.graph.errors import quoted
from dagdispatch.graph.settings import Limits
from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.report import did_you_mean, listed


def merged_limits(drafts: Sequence[Draft], max_parallel: int | None) -> Limits:
    """The smallest of each cap, budget and rate that any of these graphs states."""

    def smallest(field: str, size: Any = None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for draft in drafts:
            for name, limit in (draft.top.get(field) or {}).items():
                found[name] = min(found.get(name, limit), limit, key=size)
        return found

    rates = smallest("rates", lambda rate: rate.starts / rate.seconds)
    return Limits(smallest("caps"), smallest("budgets"), rates, max_parallel)


def note_idle_limits(drafts: Sequence[Draft], limits: Limits) -> None:
    """A cap whose name is a slip away from a category would silently limit nothing."""
    if not (limits.caps or limits.rates):
        return
    used = {task.category for draft in drafts for task in draft.tasks.values() if task.category}
    if idle := sorted({*limits.caps, *limits.rates} - used):
        drafts[0].report.note(f"No task has the category of the cap or rate {listed(idle)}.")


def check_spellings(drafts: Sequence[Draft], limits: Limits) -> None:
    """Names that differ only in case, - or _ are meant as one, and would not share a limit."""
    categories = {_folded(name): name for name in (*limits.caps, *limits.rates)}
    mutexes: dict[str, str] = {}
    for draft in drafts:
        for task in draft.tasks.values():
            keys = vars(task)
            if "category" in keys or "mutex" in keys:
                named = [("mutex", mutexes, name) for name in task.mutex]
                named += [("category", categories, task.category)] if task.category else []
                for field, known, name in named:
                    if (first := known.setdefault(_folded(name), name)) != name:
                        message = f"has the {field} {quoted(name)}, beside {quoted(first)}"
                        hint = "These would count apart. Spell them alike, or tell them well apart."
                        draft.refuse(task, field, "conflict", message, hint)


@lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "-", name.strip().casefold())


def check_demands(draft: Draft, limits: Limits) -> None:
    for task in draft.special:
        for name, amount in task.resources.items():
            needs = f"needs {amount:g} of {quoted(name)}"
            if name not in limits.budgets:
                hint = did_you_mean(name, limits.budgets) or "Add it to `budgets` at the top."
                draft.refuse(task, "resources", "demand", f"{needs}, which has no budget", hint)
            elif amount > limits.budgets[name]:
                message = f"{needs}, but the whole budget is {limits.budgets[name]:g}"
                hint = "It could never start. Raise the budget, or ask for less."
                draft.refuse(task, "resources", "demand", message, hint)
