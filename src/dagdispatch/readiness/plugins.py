"""Trigger rules, sorters and filters that users register by name."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from dagdispatch.errors import UsageError
from dagdispatch.graph.task import Task
from dagdispatch.readiness.rules import RULES, Rule

Sorter = Callable[[Task], Any]
"""Gives a sort key: ready tasks with smaller keys start first."""
Filter = Callable[[Task], bool]
"""Says whether a ready task may start now."""

F = TypeVar("F", bound=Callable[..., Any])

BUILT_IN_SORTERS = ("priority_weight", "critical_path", "file_order", "lexical", "shortest_first")


class Registry(Generic[F]):
    def __init__(self, kind: str, entries: dict[str, F], reserved: tuple[str, ...]) -> None:
        self._kind = kind
        self._entries = entries
        self._reserved = reserved

    def register(self, name: str) -> Callable[[F], F]:
        """A decorator that registers a function under `name`."""
        if name in self._reserved:
            raise UsageError(f'The {self._kind} "{name}" is built in; choose another name.')

        def add(function: F) -> F:
            self._entries[name] = function
            return function

        return add

    def __getitem__(self, name: str) -> F:
        if name not in self._entries:
            raise UsageError(
                f'No {self._kind} "{name}" is registered. '
                "Name the module that registers it with --plugin MODULE."
            )
        return self._entries[name]


rules: Registry[Rule] = Registry("trigger rule", dict(RULES), tuple(RULES))
sorters: Registry[Sorter] = Registry("sorter", {}, BUILT_IN_SORTERS)
filters: Registry[Filter] = Registry("filter", {}, ())

register_rule = rules.register
register_sorter = sorters.register
register_filter = filters.register
