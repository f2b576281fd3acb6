"""Writing values that hold stand-ins, as a file would have them."""

import json
import os
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any, Final

from dagdispatch.manifest.limits import MAX_DEPTH
from dagdispatch.manifest.misuse import IN_A_TASK, Place, misuse, users_place
from dagdispatch.manifest.stand_ins import MARK, MARK_SIGN, Comparison, StandIn, mark, plain
from dagdispatch.model.literals import kind_of, tag
from dagdispatch.model.references import LITERAL_OPENING, OPENING, Reference

_FORMS: Final[Mapping[type, tuple[str, Callable[[Any], Any]]]] = {
    tuple: ("tuple", list),
    set: ("set", lambda members: sorted(members, key=repr)),
    dict: ("dict", lambda pairs: [[plain(key), each] for key, each in pairs.items()]),
    type(Path()): ("Path", os.fspath),
    date: ("date", date.isoformat),
    datetime: ("datetime", datetime.isoformat),
    time: ("time", time.isoformat),
    timedelta: ("timedelta", lambda span: [span.days, span.seconds, span.microseconds]),
    Decimal: ("Decimal", str),
}
"""For each type that JSON lacks: its tag, and how to write it for `literals.MAKERS`."""
_numbers: Final = count()


class Scope:
    """The stand-ins of one graph."""

    def __init__(self) -> None:
        self.read: dict[str, None] = {}
        """The tasks whose results have been written since this was last cleared."""
        self._in_texts: dict[int, StandIn] = {}
        self._unused: dict[int, Place] = {}

    def in_text(self, value: StandIn) -> str:
        number = next(_numbers)
        self._in_texts[number], self._unused[number] = value, users_place()
        return mark(number)

    def check_texts(self) -> None:
        """Refuse an f-string with a stand-in that no task was given.

        The graph's function must have compared, printed or looked it up, which cannot work.
        """
        for number, place in self._unused.items():
            name = self._in_texts[number]._name
            message = f"{name} has no value until the run, so a text with it can only be passed on"
            raise misuse(message, f"This one reaches no task. {IN_A_TASK}", place)

    def argument(self, value: Any, depth: int = 0) -> Any:
        """Write an argument so that the call gets an equal value. `${{` in text stays text."""
        kind = type(value)
        if kind is str:
            whole = MARK.fullmatch(value)
            if whole and not (alone := self._marked(whole))._type.is_text:
                hint = "Pass it without the f-string, and let the task make text of it."
                raise misuse(f"{alone._name} is all that an f-string holds", hint)
            return self._text(value.replace(OPENING, LITERAL_OPENING))
        if isinstance(value, StandIn):
            reference = str(self._reference(value))
            return value._as_argument or reference
        if value is None or kind in (bool, int, float) or depth > MAX_DEPTH:
            return value
        if kind is list:
            return [self.argument(each, depth + 1) for each in value]
        if kind is dict and all(type(key) is str for key in value) and not kind_of(value):
            return {plain(key): self.argument(each, depth + 1) for key, each in value.items()}
        if kind in (datetime, time) and not isinstance(value.tzinfo, timezone | None):
            what = f"{kind.__name__} in a named zone"
        elif kind in _FORMS:
            name, form = _FORMS[kind]
            return {tag(name): self.argument(form(value), depth + 1)}
        else:
            what = kind.__name__
        raise misuse(
            f"an argument holds a {what}, which would not reach the task as itself",
            "Pass what it is made from, or have a task return it.",
        )

    def key(self, value: Any, depth: int = 0) -> Any:
        """A key's value, in which `${{ ... }}` means what it does in a file."""
        if isinstance(value, StandIn):
            return str(self._reference(value))
        if isinstance(value, str | os.PathLike):
            return self._text(os.fspath(value))
        if isinstance(value, list | tuple) and depth <= MAX_DEPTH:
            return [self.key(each, depth + 1) for each in value]
        if isinstance(value, Mapping) and depth <= MAX_DEPTH:
            return {plain(key): self.key(each, depth + 1) for key, each in value.items()}
        return value.isoformat() if isinstance(value, date) else value

    def fixed(self, name: str, value: Any) -> Any:
        """The value of a key that is settled before the run."""
        if MARK_SIGN in repr(value):
            raise misuse(f"{name} cannot hold a param or a result", "Write the value itself.")
        return value

    def condition(self, value: Any) -> Any:
        if not isinstance(value, Comparison):
            return self.key(value)
        left, operator, right = value._parts
        right = right.isoformat() if type(right) is date else right
        if right is not None and type(right) not in (str, bool, int, float):
            hint = "Compare with text, a number, a boolean or None, or let a task decide."
            raise misuse(f"when cannot compare with a {type(right).__name__}", hint)
        return f"{self._reference(left)} {operator} {json.dumps(plain(right))}"

    def dependencies(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple | dict):
            members = value.values() if isinstance(value, dict) else value
            return [id for each in members for id in self.dependencies(each)]
        if not isinstance(value, StandIn):
            return [] if value is None else [plain(value)]
        if self._own(value)._reference.root != "results":
            raise misuse(f"{value._name} is no task", "Give what a task's call gave, or an id.")
        return [value._reference.path[0]]

    def _own(self, value: StandIn) -> StandIn:
        if value._scope is not self:
            raise misuse(f"{value._name} belongs to another graph", "Pass it as an argument.")
        return value

    def _reference(self, value: StandIn) -> Reference:
        if fault := self._own(value)._unreadable:
            raise misuse(*fault)
        if value._reference.root == "results":
            self.read[str(value._reference.path[0])] = None
        return value._reference

    def _marked(self, found: re.Match[str]) -> StandIn:
        if (number := int(found[1])) not in self._in_texts:
            raise misuse("a text holds a value of another graph", "Pass it as an argument.")
        self._unused.pop(number, None)
        return self._in_texts[number]

    def _text(self, text: str) -> str:
        return str(plain(MARK.sub(lambda m: str(self._reference(self._marked(m))), text)))


def has_tags(written: Any) -> bool:
    if type(written) is dict:
        return bool(kind_of(written)) or any(map(has_tags, written.values()))
    return type(written) is list and any(map(has_tags, written))


def as_item(written: Any, path: tuple[str | int, ...] = ()) -> tuple[Any, Any]:
    """An argument as an item, which is plain JSON, and the argument that makes it from that."""
    if not has_tags(written):
        return written, str(Reference("item", path))
    if kind := kind_of(written):
        item, argument = as_item(written[tag(kind)], path)
        return item, {tag(kind): argument}
    steps = written if type(written) is dict else range(len(written))
    parts = [as_item(written[step], (*path, step)) for step in steps]
    items, arguments = map(list, zip(*parts, strict=True))
    if type(written) is dict:
        return dict(zip(steps, items, strict=True)), dict(zip(steps, arguments, strict=True))
    return items, arguments
