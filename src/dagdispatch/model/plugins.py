"""Trigger rules, sorters and filters that users register by name."""

import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Generic, NamedTuple, TypeVar

from dagdispatch.errors import UsageError
from dagdispatch.model.rules import RULES, Rule
from dagdispatch.model.task import Task
from dagdispatch.phrases import printable, quoted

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

    def take(self) -> "Registry[F]":
        """Move what users have registered into a registry of its own."""
        taken = Registry(self._kind, self._entries, self._reserved)
        self._entries = {name: self._entries[name] for name in self._reserved if name in self}
        return taken

    def __contains__(self, name: str) -> bool:
        return name in self._entries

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


class Registries(NamedTuple):
    rules: Registry[Rule]
    sorters: Registry[Sorter]
    filters: Registry[Filter]


SHARED = Registries(rules, sorters, filters)
"""What a run uses, unless it brought plugins of its own."""

register_rule = rules.register
register_sorter = sorters.register
register_filter = filters.register


def load_plugins(modules: Iterable[str]) -> None:
    """Import the modules that register things, from the working directory or the usual path."""
    for module in modules:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        try:
            import_module(module)
        except (Exception, SystemExit) as error:
            raise UsageError(
                printable(
                    f"The plugin {quoted(module)} cannot be loaded: {type(error).__name__}: "
                    f"{error}. Name a module that Python can import from {os.getcwd()}, "
                    "such as my_rules for my_rules.py."
                )
            ) from error
