"""What params and results are inside a `@graph`: references, which have no value yet."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, Final, NoReturn, Protocol

from dagdispatch.manifest.identity_tests import place_of_test
from dagdispatch.manifest.misuse import IN_A_TASK, Place, is_users, misuse, users_frame
from dagdispatch.manifest.param_types import ParamType
from dagdispatch.model.references import Reference
from dagdispatch.phrases import quoted

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Unicode keeps these for a program's own use. They enclose a stand-in that is part of a text."""
MARK_SIGN: Final = "7305918264430571"
"""Digits in every mark. They outlast quoting and escaping, so a damaged mark is still found."""
_SEAL: Final = " aA-_/.:,01"
"""Part of every mark. Methods such as `upper` and `split` change it, and so are noticed."""
MARK: Final = re.compile(f"{_OPEN}{MARK_SIGN}([0-9]+){re.escape(_SEAL)}{_CLOSE}")
_UNTYPED: Final = ParamType()


class _Scope(Protocol):
    def in_text(self, value: StandIn) -> str: ...


def mark(number: int) -> str:
    return f"{_OPEN}{MARK_SIGN}{number}{_SEAL}{_CLOSE}"


def plain(text: Any) -> Any:
    if isinstance(text, str) and (_OPEN in text or _CLOSE in text or MARK_SIGN in text):
        hint = "It can only be a plain {name} in an f-string that is passed on. Use a task."
        raise misuse("a text was worked on that holds a param or a result", hint)
    return text


def refuse_identity_test(value: StandIn, place: Place, more: str = "") -> NoReturn:
    hint = f"Give the task .options(when=... == None), or test it in a task.{more}"
    message = f"{value._name} has no value until the run, so it cannot be tested with `is`"
    raise misuse(message, hint, place)


def handed_out(value: StandIn) -> StandIn:
    """Give a stand-in to the user's code, unless that is about to test it with `is`."""
    if place := place_of_test(users_frame()):
        refuse_identity_test(value, place)
    return value


def _refused(use: str, hint: str = IN_A_TASK) -> Callable[..., NoReturn]:
    def refuse(self: StandIn, *_: object, **__: object) -> NoReturn:
        raise misuse(f"{self._name} has no value until the run, so it cannot be {use}", hint)

    return refuse


class StandIn:
    """A param, result or item inside a `@graph`.

    Its own attributes begin with _, since any other names a part of the value.
    """

    def __init__(
        self,
        scope: _Scope,
        reference: Reference,
        *,
        stated: ParamType = _UNTYPED,
        as_argument: Any = None,
        unreadable: tuple[str, str] | None = None,
    ) -> None:
        self._scope = scope
        self._reference = reference
        self._type = stated
        self._as_argument = as_argument
        """How a call is given it, if not by its reference alone."""
        self._unreadable = unreadable
        """The fault and the hint, if tasks can only depend on it."""

    @property
    def _name(self) -> str:
        root, path = self._reference
        kind = {"params": "the param", "results": "the result of"}.get(root)
        return f"{kind} {quoted(path[0])}" if kind else "the item"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for it. Libraries and debuggers may."""
        frame: Any = sys._getframe(1)
        if frame.f_code.co_name == "__instancecheck__":
            frame = frame.f_back
        if is_users(file := frame.f_code.co_filename) and "-packages/" not in file:
            _refused("asked for its type")(self)
        return type(self)

    def __getitem__(self, step: object) -> StandIn:
        if self._type.is_text or type(step) not in (str, int):
            _refused("taken apart like that")(self)
        root, path = self._reference
        part = Reference(root, (*path, plain(step)))
        return handed_out(StandIn(self._scope, part, unreadable=self._unreadable))

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __format__(self, form: str) -> str:
        if form:
            _refused(f"formatted as {quoted(form)}")(self)
        return self._scope.in_text(self)

    def __add__(self, other: object) -> str:
        return f"{self}{other}" if type(other) is str else self.__mul__()

    def __radd__(self, other: object) -> str:
        return f"{other}{self}" if type(other) is str else self.__mul__()

    def __eq__(self, other: object) -> Any:
        return Comparison(self, "==", other)

    def __ne__(self, other: object) -> Any:
        return Comparison(self, "!=", other)

    def __repr__(self) -> str:
        return f"<{self._name} {MARK_SIGN}>"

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
    """A stand-in compared with a plain value. Only `when` can take it."""

    def __init__(self, left: StandIn, operator: str, right: object) -> None:
        fault = f"{left._name} has no value until the run, so only when= can compare it"
        super().__init__(left._scope, left._reference, unreadable=(fault, IN_A_TASK))
        self._parts = left, operator, right
