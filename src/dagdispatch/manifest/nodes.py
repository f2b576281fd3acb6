"""A file's data as it was typed: text, lists and mappings that know their lines."""

from typing import Any


class Bare(str):
    """Unquoted text that reads as a JSON number, boolean or null. Its key decides which it is."""

    __slots__ = ()


class Items(list[Any]):
    __slots__ = ("lines",)
    lines: list[int]
    """The line of each item, from 0. Empty if all are on the line of its key."""


class Pairs(dict[str, Any]):
    __slots__ = ("lines",)
    lines: list[int]
    """The line of each key, from 0."""


def line_of(node: Any, key: str | None = None) -> int | None:
    """The line of `key` in a mapping or list, or else the first. Data built in code has none."""
    lines: list[int] | None = getattr(node, "lines", None)
    if not lines:
        return None
    return (lines[list(node).index(key)] if key in node else lines[0]) + 1


def lines_of(node: Any) -> list[int | None]:
    """The line of each key or item."""
    lines = getattr(node, "lines", None)
    return [line + 1 for line in lines] if lines else [None] * len(node)
