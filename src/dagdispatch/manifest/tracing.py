"""Running a `@graph`'s body, to get what a file would hold. The checker then reads that."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import PurePath
from types import FrameType
from typing import Any, Final, NamedTuple

from dagdispatch.manifest.identity_tests import identity_tests, never_none
from dagdispatch.manifest.misuse import IN_A_TASK, Place, is_users, misuse, shown_path
from dagdispatch.manifest.nodes import Items, Pairs
from dagdispatch.manifest.problems import did_you_mean
from dagdispatch.manifest.scope import Scope
from dagdispatch.manifest.stand_ins import MARK_SIGN, StandIn, handed_out, refuse_identity_test
from dagdispatch.model.graph import Graph, Settings
from dagdispatch.model.references import Reference
from dagdispatch.model.task import KEYS, keys_with
from dagdispatch.phrases import quoted

KEYWORDS: Final = keys_with(written=True) - {"run", "call", "args", "graph", "params"}
"""The keys that a call itself does not give."""
_SETTLED: Final = keys_with(references="text")
_LOOK_AT_THE_DISK: Final = frozenset(
    {"exists", "isfile", "isdir", "is_file", "is_dir", "glob", "iglob", "rglob", "walk"}
)
"""The standard library's functions that take a path which is not there for an answer."""


class Given(NamedTuple):
    """A key's value, and where the user wrote it."""

    value: Any
    place: Place


def caller() -> Place:
    """Where the function that asks was called."""
    frame = sys._getframe(2)
    return Place(frame.f_code.co_filename, frame.f_lineno)


def placed(keys: Mapping[str, Any], place: Place) -> dict[str, Given]:
    return {name: Given(value, place) for name, value in keys.items()}


class Trace(Graph):
    """A graph that has yet to be read. It is a `Graph` only so that it can be a task's child."""

    def __init__(self, name: str, file: str, param_types: Mapping[str, str]) -> None:
        super().__init__()
        self._settings = Settings(name, param_types=param_types)
        self.file = shown_path(file)
        self.top = Pairs()
        self.returned: Any = None

    def __bool__(self) -> bool:
        return True


class Traceable(Graph):
    """A `@graph`, as the checker knows it."""

    @abstractmethod
    def trace(self) -> Trace: ...


class Tracer:
    def __init__(self, function: Callable[..., Any], place: Place) -> None:
        self.function = function
        self.scope = Scope()
        self.tasks = Items()
        self.tasks.lines = []
        self._place = place
        self._ids: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        outer = _tracers.get()
        if any(each.function is self.function for each in outer):
            message = f"the graph {quoted(self.function.__name__)} is a part of itself"
            raise misuse(message, "A graph cannot recurse.")
        token = _tracers.set((*outer, self))
        try:
            with watched(True):
                yield
        finally:
            _tracers.reset(token)
        self.scope.check_texts()

    def add(self, name: str, keys: Mapping[str, Given], action: Mapping[str, Any]) -> StandIn:
        """`action` has been written with this `scope`, so the task depends on all that it reads."""
        if clash := sorted(keys.keys() & action.keys()):
            raise misuse(f"{clash[0]} is given both as a key and by the call", "Remove the key.")
        if "external" not in keys:  # Whoever claims it may be given any attribute.
            _refuse_unknown(keys)
        line, scope = self._line(), self.scope
        written = {key: self._written(key, value) for key, (value, _) in keys.items()}
        if (id := written.pop("id", None)) is None:
            id = self._free_id(name)
        if not (isinstance(id, str) and id):
            raise misuse(f"a task's id is text, not {id!r}", "Give it in quotes.")
        self._ids.add(id)
        if needs := [*written.pop("depends_on", ()), *scope.read]:
            written["depends_on"] = needs
        scope.read.clear()
        self.tasks.append(self.pairs({"id": id, **action, **written}, keys, line))
        self.tasks.lines.append(line - 1)
        return handed_out(StandIn(scope, Reference("results", (id,))))

    def pairs(self, values: Mapping[str, Any], keys: Mapping[str, Given], line: int) -> Pairs:
        """Each value has the line of its key, if that is in the graph's file, or else `line`."""
        pairs = Pairs(values)
        places = (keys[key].place if key in keys else None for key in pairs)
        pairs.lines = [
            (at.line if at and at.file == self._place.file else line) - 1 for at in places
        ]
        return pairs

    def _written(self, key: str, value: Any) -> Any:
        if key == "depends_on":
            return self.scope.dependencies(value)
        if key == "when":
            return self.scope.condition(value)
        if key in _SETTLED or key not in KEYS:
            return self.scope.fixed(key, value)
        return self.scope.key(value)

    def _free_id(self, name: str) -> str:
        id, numbers = name, self._numbers.setdefault(name, count(2))
        while id in self._ids:
            id = f"{name}-{next(numbers)}"
        return id

    def _line(self) -> int:
        """The line that is running in the graph's file."""
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != self._place.file:
            frame = frame.f_back
        return int(frame.f_lineno) if frame else self._place.line


@contextmanager
def watched(on: bool) -> Iterator[None]:
    """Turn `_watch` on or off for the block: it is slow. A real profiler is left alone."""
    if (before := sys.getprofile()) not in (None, _watch):
        yield
        return
    sys.setprofile(_watch if on else None)
    try:
        yield
    finally:
        sys.setprofile(before)


def _watch(frame: FrameType, event: str, _: object) -> None:
    """Sees each call that a body makes, for the uses that a stand-in cannot notice."""
    if event != "call" or frame.f_globals.get("__package__") == __package__:
        return
    code = frame.f_code
    if is_users(code.co_filename):
        for name, value in [*frame.f_locals.items()]:
            if type(value) is StandIn and (line := identity_tests(code).of_names.get(name)):
                if value._type.optional or value._type.kind == "bool":
                    refuse_identity_test(value, Place(code.co_filename, line))
                if not value._type.kind and name in never_none(code):
                    more = f" If None means that there is no task, write {name}=None in the def."
                    refuse_identity_test(value, Place(code.co_filename, line), more)
    elif code.co_name in _LOOK_AT_THE_DISK:
        given = (each for each in frame.f_locals.values() if issubclass(type(each), str | PurePath))
        if any(MARK_SIGN in str(each) for each in given):
            message = "a path that holds a param or a result is not known until the run"
            raise misuse(message, f'{IN_A_TASK} For each file, use TASK.map({{"glob": PATTERN}}).')


def _refuse_unknown(keys: Mapping[str, Given]) -> None:
    for key in keys:
        if key not in KEYWORDS and not key.startswith("x-"):
            hint = did_you_mean(key, KEYWORDS) or "The keys are a file's, written as in depends_on."
            raise misuse(f"a task has no key {quoted(key)}", hint, keys[key].place)


_tracers: Final[ContextVar[tuple[Tracer, ...]]] = ContextVar("tracers", default=())


def current_tracer() -> Tracer | None:
    """None outside a `@graph`."""
    tracers = _tracers.get()
    return tracers[-1] if tracers else None
