"""Names that only a dispatcher or a reader can vouch for: rules, sorters, filters, attributes."""

from collections.abc import Collection
from typing import Any

from dagdispatch.graph.errors import quoted
from dagdispatch.manifest.draft import Draft, field_line
from dagdispatch.manifest.report import listed
from dagdispatch.manifest.spelling import TOP, fold, near_miss
from dagdispatch.readiness import plugins
from dagdispatch.readiness.rules import RULES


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
    return f"Kept as attributes, with no effect on the run: {listed(names, 40)}."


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
