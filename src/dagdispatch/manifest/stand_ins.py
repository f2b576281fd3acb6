"""What params and results are inside a `@graph`: references, which have no value yet."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Final, NoReturn

from dagdispatch.manifest.limits import MAX_DEPTH
from dagdispatch.model.errors import InvalidGraphError, Problem
from dagdispatch.model.references import LITERAL_OPENING, OPENING, Reference
from dagdispatch.phrases import quoted

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Unicode keeps these for a program's own use. They enclose a stand-in that is part of a text."""
_SEAL: Final = " aA-_/.:,01"
"""Methods of text, such as `upper`, `replace` and `split`, break it, and so are noticed."""
_MARK: Final = re.compile(f"{_OPEN}([0-9]+){re.escape(_SEAL)}{_CLOSE}")
_NOT_THE_USERS: Final = re.compile(
    rf"<frozen |{re.escape(os.path.dirname(os.path.dirname(__file__)))}/"
    rf"|{re.escape(os.path.dirname(os.__file__))}/(?!site-packages)"
)
_IN_A_TASK: Final = "Pass it to a task, and do that there."


def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.match(file)


def shown_path(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def misuse(message: str, hint: str, place: tuple[str, int] | None = None) -> InvalidGraphError:
    """By default at the user's line that is running."""
    stack = ((f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe()))
    file, line = place or next((each for each in stack if is_users(each[0])), ("", 0))
    return InvalidGraphError(
        [Problem("reference", "field", message, hint, shown_path(file), line or None)]
    )


class Scope:
    """The stand-ins of one graph, and how values that hold them are written."""

    def __init__(self) -> None:
        self.in_texts: dict[int, StandIn] = {}
        self.read: dict[str, None] = {}
        """The tasks whose results have been written since this was last cleared."""

    def argument(self, value: Any, depth: int = 0) -> Any:
        """As a file would have it, if a task then gets the same. Text stays text."""
        kind = type(value)
        if kind is str:
            whole = _MARK.fullmatch(value)
            if whole and not (alone := self._marked(whole))._is_text:
                hint = "Pass it without the f-string, and let the task make text of it."
                raise misuse(f"{alone._name} is all that an f-string holds", hint)
            return self._text(value.replace(OPENING, LITERAL_OPENING))
        if isinstance(value, StandIn):
            return str(self._reference(value))
        if value is None or kind in (bool, int, float) or depth > MAX_DEPTH:
            return value
        if kind is list:
            return [self.argument(each, depth + 1) for each in value]
        if kind is dict and all(type(key) is str for key in value):
            return {_plain(key): self.argument(each, depth + 1) for key, each in value.items()}
        what = "dict whose keys are not all text" if kind is dict else kind.__name__
        raise misuse(
            f"an argument holds a {what}, which would not reach the task as itself",
            "Pass text, numbers, booleans, None, lists and dicts, or have a task return it.",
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
            return {_plain(key): self.key(each, depth + 1) for key, each in value.items()}
        return value

    def fixed(self, name: str, value: Any) -> Any:
        """The value of a key that is settled before the run."""
        if _OPEN in repr(value) or ascii(_OPEN)[1:-1] in repr(value):
            raise misuse(f"{name} cannot hold a param or a result", "Write the value itself.")
        return value

    def condition(self, value: Any) -> Any:
        if not isinstance(value, Comparison):
            return self.key(value)
        left, operator, right = value._parts
        if right is not None and type(right) not in (str, bool, int, float):
            hint = "Compare with text, a number, a boolean or None, or let a task decide."
            raise misuse(f"when cannot compare with a {type(right).__name__}", hint)
        return f"{self._reference(left)} {operator} {json.dumps(_plain(right))}"

    def dependencies(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple):
            return [id for each in value for id in self.dependencies(each)]
        if not isinstance(value, StandIn):
            return [] if value is None else [_plain(value)]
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

    def _marked(self, mark: re.Match[str]) -> StandIn:
        if int(mark[1]) not in self.in_texts:
            raise misuse("a text holds a value of another graph", "Pass it as an argument.")
        return self.in_texts[int(mark[1])]

    def _text(self, text: str) -> str:
        return str(_plain(_MARK.sub(lambda m: str(self._reference(self._marked(m))), text)))


def _plain(text: Any) -> Any:
    if isinstance(text, str) and (_OPEN in text or _CLOSE in text):
        hint = "It can only be a plain {name} in an f-string that is passed on. Use a task."
        raise misuse("a text was worked on that holds a param or a result", hint)
    return text


def _refused(use: str, hint: str = _IN_A_TASK) -> Callable[..., NoReturn]:
    def refuse(self: StandIn, *_: object, **__: object) -> NoReturn:
        raise misuse(f"{self._name} has no value until the run, so it cannot be {use}", hint)

    return refuse


class StandIn:
    """Its own names begin with _, since any other names a part of the value."""

    def __init__(
        self,
        scope: Scope,
        reference: Reference,
        *,
        is_text: bool = False,
        unreadable: tuple[str, str] | None = None,
    ) -> None:
        self._scope = scope
        self._reference = reference
        self._is_text = is_text
        self._unreadable = unreadable
        """The fault and the hint, if tasks can only depend on it."""

    @property
    def _name(self) -> str:
        root, path = self._reference
        kind = {"params": "the param", "results": "the result of"}.get(root)
        return f"{kind} {quoted(path[0])}" if kind else "the item"

    def __getitem__(self, step: object) -> StandIn:
        if self._is_text or type(step) not in (str, int):
            _refused("taken apart like that")(self)
        root, path = self._reference
        part = Reference(root, (*path, _plain(step)))
        return StandIn(self._scope, part, unreadable=self._unreadable)

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __format__(self, form: str) -> str:
        if form:
            _refused(f"formatted as {quoted(form)}")(self)
        self._scope.in_texts[id(self)] = self
        return f"{_OPEN}{id(self)}{_SEAL}{_CLOSE}"

    def __add__(self, other: object) -> str:
        return f"{self}{other}" if type(other) is str else self.__mul__()

    def __radd__(self, other: object) -> str:
        return f"{other}{self}" if type(other) is str else self.__mul__()

    def __eq__(self, other: object) -> Any:
        return Comparison(self, "==", other)

    def __ne__(self, other: object) -> Any:
        return Comparison(self, "!=", other)

    def __repr__(self) -> str:
        return f"<{self._name}{_OPEN}>"

    __bool__ = _refused(
        "tested with if, and, or or not", "Give the task .options(when=...), or test it in a task."
    )
    __iter__ = __reversed__ = _refused(
        "looped over or unpacked", "Use TASK.map(...) for each item, or [0] for one."
    )
    __str__ = _refused("made into text", 'Put it in an f-string, as in f"out/{day}.csv".')
    __fspath__ = _refused("used as a path")
    __call__ = _refused("called, and has no methods")
    __hash__ = __contains__ = _refused("looked up, or looked into")
    __len__ = __int__ = __float__ = __index__ = __round__ = _refused("counted, or used as a number")
    __lt__ = __le__ = __gt__ = __ge__ = _refused("compared by size")
    __setitem__ = __delitem__ = _refused("changed")
    __mul__ = __rmul__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = _refused("computed with")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __mul__
    __and__ = __rand__ = __or__ = __ror__ = __neg__ = __abs__ = __invert__ = __mul__
    __rshift__ = __lshift__ = _refused("joined with >> or <<", "Use .options(depends_on=...).")


class Comparison(StandIn):
    """Of a stand-in with a plain value. Only `when` can take it."""

    def __init__(self, left: StandIn, operator: str, right: object) -> None:
        fault = f"{left._name} has no value until the run, so only when= can compare it"
        super().__init__(left._scope, left._reference, unreadable=(fault, _IN_A_TASK))
        self._parts = left, operator, right
