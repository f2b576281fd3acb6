"""Checks the names that a graph and its children use: of limits, rules, sorters and filters."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from dagdispatch.manifest.draft import Draft, field_line
from dagdispatch.manifest.fields import TOP, fold, near_miss
from dagdispatch.manifest.problems import did_you_mean
from dagdispatch.model import plugins
from dagdispatch.model.graph import Limits
from dagdispatch.model.rules import RULES
from dagdispatch.phrases import quoted, some_quoted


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
    """Note each cap or rate that no task uses. A misspelt one would silently limit nothing."""
    if not (limits.caps or limits.rates):
        return
    used = {task.category for draft in drafts for task in draft.tasks.values() if task.category}
    if idle := sorted({*limits.caps, *limits.rates} - used):
        drafts[0].report.note(f"No task has the category of the cap or rate {some_quoted(idle)}.")


def check_spellings(drafts: Sequence[Draft], limits: Limits) -> None:
    """Refuse names that differ only in case, - or _. They are meant as one, and would not be."""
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
            if amount <= limits.budgets.get(name, -1):
                continue
            needs = f"needs {amount:g} of {quoted(name)}"
            if name not in limits.budgets:
                hint = did_you_mean(name, limits.budgets) or (
                    "Add it to `budgets` at the top. For a share of one worker, use `requests`."
                )
                draft.refuse(task, "resources", "demand", f"{needs}, which has no budget", hint)
            else:
                message = f"{needs}, but the whole budget is {limits.budgets[name]:g}"
                hint = "It could never start. Raise the budget, or ask for less."
                draft.refuse(task, "resources", "demand", message, hint)


def check_names(draft: Draft) -> None:
    _check_triggers(draft)
    if sorter := draft.top.get("sorter"):
        built_in = plugins.BUILT_IN_SORTERS
        if meant := _misspelt(draft, "sorter", sorter, built_in, plugins.sorters):
            line = field_line(draft.top_source, "sorter", TOP)
            message = f"there is no sorter {quoted(sorter)}"
            draft.report.add("invalid_value", message, f"Did you mean {meant}?", line)
    for name in draft.top.get("filters") or ():
        _misspelt(draft, "filter", name, (), plugins.filters)


def attribute_note(drafts: Collection[Draft]) -> str | None:
    names: dict[str, object] = {}
    for draft in drafts:
        names |= draft.top.get("attrs", {})
        for task in draft.special:
            names.update(task.attrs)
    if not names:
        return None
    return f"Kept as attributes, with no effect on the run: {some_quoted(names, 40)}."


def _check_triggers(draft: Draft) -> None:
    meant: dict[str, str | None] = {}
    for task in draft.special:
        name = task.trigger
        if name not in meant:
            meant[name] = _misspelt(draft, "trigger rule", name, RULES, plugins.rules)
        if (rule := meant[name]) and fold(rule) == fold(name):
            vars(task)["trigger"] = rule
        elif rule:
            message = f"has the unknown trigger {quoted(name)}"
            draft.refuse(task, "trigger", "invalid_value", message, f"Did you mean {rule}?")


def _misspelt(
    draft: Draft, kind: str, name: str, built_in: Collection[str], registry: plugins.Registry[Any]
) -> str | None:
    """The built-in name that `name` nearly is. Any other unknown name gets a note."""
    if name in built_in or name in registry:
        return None
    meant = near_miss(name, built_in)
    if not meant:
        draft.report.note(
            f"The {kind} {quoted(name)} is not built in. The dispatcher must register it"
            " (--plugin MODULE), or the run fails."
        )
    return meant
