"""`@task`, `@graph` and `shell`. Nothing is built on import, and little is loaded."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, update_wrapper, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from dagdispatch.manifest import signatures
from dagdispatch.manifest.keywords import GraphKeys, TaskKeys
from dagdispatch.manifest.misuse import Place, misuse
from dagdispatch.manifest.param_types import MADE_FROM_TEXT, ParamType
from dagdispatch.manifest.scope import Scope, as_item, has_tags
from dagdispatch.manifest.stand_ins import StandIn
from dagdispatch.manifest.tracing import (
    Given,
    Trace,
    Traceable,
    Tracer,
    caller,
    current_tracer,
    placed,
    watched,
)
from dagdispatch.model.graph import Graph
from dagdispatch.model.literals import kind_of, tag
from dagdispatch.model.references import LITERAL_OPENING, Reference
from dagdispatch.phrases import quoted

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
Item = TypeVar("Item")
Keys = Mapping[str, Given]


class TaskFunction(Protocol[P, R]):
    """Outside a `@graph`, the plain function. Inside, a call stands for a new task's result."""

    __name__: str

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> R: ...

    def map(
        self: Callable[Concatenate[Item, Rest], T],
        items: Iterable[Item],
        /,
        *args: Rest.args,
        **keywords: Rest.kwargs,
    ) -> list[T]:
        """One task for each item, which is its first argument."""

    def options(self, **keys: Unpack[TaskKeys]) -> Self:
        """The same function with further keys, for one use."""


@overload
def task(function: Callable[P, R], /) -> TaskFunction[P, R]: ...
@overload
def task(**keys: Unpack[TaskKeys]) -> Callable[[Callable[P, R]], TaskFunction[P, R]]: ...
def task(function: Any = None, /, **keys: Any) -> Any:
    """Make a function a task of each `@graph` that calls it. The keywords are a task's keys."""
    given = placed(keys, caller())

    def decorate(function: Any) -> Any:
        _require_function(function, "task")
        return _task_function(function, given, None)

    return decorate if function is None else decorate(function)


def _require_function(function: object, decorator: str) -> None:
    if not (callable(function) and hasattr(function, "__qualname__")):
        hint = f"Write @{decorator} or @{decorator}(KEY=VALUE) above a def."
        raise misuse(f"@{decorator} takes a function, not {quoted(function)}", hint)


def _task_function(function: Any, keys: Keys, named: Any) -> Any:
    """Wrap a function as a task. For a copy made by `options`, `named` is the original."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if tracer := current_tracer():
            return add(tracer, args, keywords, {})
        try:
            return function(*args, **keywords)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise  # So a traceback has only the user's frames.

    def map(items: Any, /, *args: Any, **keywords: Any) -> Any:
        if tracer := current_tracer():
            item, for_each = _fan_out(tracer.scope, items)
            return add(tracer, (item, *args), keywords, for_each)
        if isinstance(items, str | Mapping):
            raise misuse("outside a @graph, map takes only a list", "Pass the items themselves.")
        return [function(item, *args, **keywords) for item in items]

    def options(**more: Any) -> Any:
        return _task_function(function, {**keys, **placed(more, caller())}, named or call)

    @watched(False)
    def add(tracer: Tracer, args: Any, keywords: Any, action: dict[str, Any]) -> StandIn:
        given = signatures.arguments(function, args, keywords)
        if "external" in keys and keys["external"].value:
            _await(tracer.scope, [*args, *keywords.values()])
        else:
            action |= {"call": _import_name(named or call, function)}
            action |= {"args": tracer.scope.argument(given)} if given else {}
        if "matrix" in keys and re.search(rf"{re.escape(LITERAL_OPENING)} *matrix\.", str(action)):
            hint = "Read context().matrix in the task, or use TASK.map(...)."
            raise misuse("an argument names a matrix value, but its text is only text", hint)
        return tracer.add(function.__name__, keys, action)

    vars(call).update(map=map, options=options)
    return call


def _await(scope: Scope, results: list[Any]) -> None:
    """Have an external task depend on its arguments. Whoever claims it is told their values."""
    if not all(isinstance(each, StandIn) for each in results):
        hint = "It takes only params and results, which `claim` gives. Use title= to describe it."
        raise misuse("an external task is given a plain value, which would reach nobody", hint)
    scope.argument(results)


def _import_name(decorated: object, function: Any) -> str:
    from dagdispatch.manifest import actions  # A worker needs none of the checker.
    from dagdispatch.manifest.values import BadValueError

    for each in (decorated, function):
        try:
            return actions.function(each)
        except BadValueError as error:
            hint = error.hint
    message = f"the task {quoted(function.__qualname__)} cannot be found by its name"
    raise misuse(message, f"{hint} Put @task above any other decorator.")


def _fan_out(scope: Scope, items: Any) -> tuple[StandIn, dict[str, Any]]:
    argument = None
    if isinstance(items, StandIn) and not items._type.is_text:
        written = scope.argument(items)
    elif isinstance(items, Mapping) and [*items] in (["glob"], ["lines"]):
        written = scope.key(items)
    elif isinstance(items, str | bytes | Mapping | StandIn) or not isinstance(items, Iterable):
        hint = 'Give a list, a task\'s result, {"glob": PATTERN} or {"lines": FILE}.'
        what = "str" if isinstance(items, StandIn) else type(items).__name__
        raise misuse(f"map cannot take its items from a {what}", hint)
    else:
        in_order = sorted(items, key=repr) if isinstance(items, set | frozenset) else [*items]
        parts = [*map(as_item, scope.argument(in_order))]
        written, argument = [item for item, _ in parts], parts and parts[0][1]
        if any(other != argument for _, other in parts):
            hint = "Give each the same types in the same places, or have a task return the list."
            raise misuse("the items differ in where they hold tuples, paths, dates or such", hint)
    return StandIn(scope, Reference("item"), as_argument=argument), {"for_each": written}


def shell(command: str | Sequence[object], /, **keys: Unpack[TaskKeys]) -> Any:
    """Add a script or an argument list to the `@graph`, named after its first word."""
    if not (tracer := current_tracer()):
        raise misuse("shell() works only inside a @graph", "Use subprocess to run a command now.")
    if not isinstance(command, str | list | tuple | StandIn) or not (
        written := tracer.scope.key(command)
    ):
        raise misuse("shell() takes a script or a list of arguments", 'Write shell("make all").')
    first = str(written if isinstance(written, str) else written[0]).split()[:1]
    name = os.path.basename("".join(first))
    name = name if re.fullmatch(r"\w[\w.-]*", name) else "shell"
    return tracer.add(name, placed(keys, caller()), {"run": written})


class GraphFunction(Traceable, Generic[P]):
    """A `Graph` that is built when it is first used. Inside another, a call makes it a child."""

    def __init__(self, function: Callable[P, object], keys: Keys, place: Place) -> None:
        update_wrapper(self, function)
        self._function = function
        self._keys = keys
        self._place = place
        self._options: Keys = {}
        self._original = self

    def __getattribute__(self, name: str) -> Any:
        is_the_graphs = name == "_settings" or (name in vars(Graph) and not name.startswith("__"))
        return getattr(self._original._built, name) if is_the_graphs else _own(self, name)

    def __repr__(self) -> str:
        return f"<@graph {self._function.__name__}>"

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> Any:
        """Outside a `@graph`: this graph, with these values for its params."""
        given = signatures.params_given(self._function, args, keywords)
        if tracer := current_tracer():
            child, trace = self._add(tracer, given, {}), self.trace()
            return child if trace.returned is None else _as_seen_from(child, trace, trace.returned)
        from dagdispatch.manifest.prepare import with_param_defaults

        return with_param_defaults(self._original._built, given)

    def map(
        self: GraphFunction[Concatenate[Item, Rest]],
        items: Iterable[Item],
        /,
        *args: Rest.args,
        **keywords: Rest.kwargs,
    ) -> Any:
        """One child for each item, which is its first param."""
        if not (tracer := current_tracer()):
            raise misuse("a graph's map works only inside another @graph", "Submit each in turn.")
        item, for_each = _fan_out(tracer.scope, items)
        given = signatures.params_given(self._function, (item, *args), keywords)
        whole = self._add(tracer, given, for_each)
        return whole if self.trace().returned is None else _unreadable(whole)

    def options(self, **keys: Unpack[TaskKeys]) -> Self:
        """The same graph with a task's keys, for one use as a child."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _options={**self._options, **placed(keys, caller())})
        return other

    def trace(self) -> Trace:
        return self._original._trace

    def _add(self, tracer: Tracer, given: dict[str, Any], action: dict[str, Any]) -> StandIn:
        types = self.trace().settings.param_types
        params = {
            name: _as_param(name, tracer.scope.argument(value), ParamType.of(types, name))
            for name, value in given.items()
        }
        action |= {"graph": self.trace()} | ({"params": params} if params else {})
        added = tracer.add(self._function.__name__, self._options, action)
        several = not {"matrix", "for_each"}.isdisjoint(self._options)
        return _unreadable(added) if several and self.trace().returned is not None else added

    @cached_property
    def _built(self) -> Graph:
        from dagdispatch.manifest.checker import check

        return check(self.trace())

    @cached_property
    def _trace(self) -> Trace:
        function, place, keys = self._function, self._place, self._keys
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise misuse("a @graph is a plain def", "Its tasks may be async.", place)
        if clash := sorted(keys.keys() & {"params", "tasks"}):
            hint = "Its arguments are the params, and its calls are the tasks."
            raise misuse(f"@graph takes no {clash[0]}", hint, place)
        defaults, types = signatures.declared_params(function, place)
        trace, tracer = Trace(function.__name__, place.file, types), Tracer(function, place)
        params = {
            name: _param(tracer.scope, name, ParamType.of(types, name), default)
            for name, default in defaults.items()
        }
        with tracer.running():
            trace.returned = function(**params)  # type: ignore[call-arg, arg-type]
        if not tracer.tasks:
            hint = "Call functions that have @task, or shell()."
            raise misuse(f"the graph {quoted(function.__name__)} adds no task", hint, place)
        top = {"name": function.__name__, **{key: each.value for key, each in keys.items()}}
        trace.top = tracer.pairs(
            top | {"params": defaults, "tasks": tracer.tasks}, keys, place.line
        )
        return trace


_own = object.__getattribute__


def _param(scope: Scope, name: str, stated: ParamType, default: Any) -> StandIn:
    reference = Reference("params", (name,))
    made = {tag(stated.kind): str(reference)} if stated.kind in MADE_FROM_TEXT else None
    stated = stated if default is None else stated.with_default(default)
    return StandIn(scope, reference, stated=stated, as_argument=made)


def _as_param(name: str, written: Any, stated: ParamType) -> Any:
    """A value as a child's param, which is plain JSON. Refuse one that would lose its type."""
    kind = kind_of(written)
    if kind and (kind, stated.kind) in ((stated.kind, kind), ("tuple", "list")) and kind != "dict":
        written = written[tag(kind)]
    if has_tags(written):
        hint = "Pass JSON data, or a Path, date or datetime to a param that is annotated so."
        raise misuse(f"the value of {quoted(name)} would not reach the child as itself", hint)
    return written


def _as_seen_from(child: StandIn, trace: Trace, returned: Any) -> Any:
    """What a child graph's function returned, for its parent."""
    if isinstance(returned, StandIn) and returned._reference.root == "results":
        if any("matrix" in t for t in trace.top["tasks"] if t["id"] == returned._reference.path[0]):
            return _unreadable(child)
        whole = Reference("results", (*child._reference.path, *returned._reference.path))
        return StandIn(child._scope, whole, unreadable=child._unreadable or returned._unreadable)
    if type(returned) in (list, tuple) and returned:
        return type(returned)(_as_seen_from(child, trace, each) for each in returned)
    if type(returned) is dict and returned:
        return {key: _as_seen_from(child, trace, each) for key, each in returned.items()}
    return None if returned is None else _unreadable(child)


def _unreadable(child: StandIn) -> StandIn:
    hint = "Only results can be, of one child and of no matrix. To get them all, return nothing."
    fault = f"what the graph of {quoted(child._reference.path[0])} returns cannot be passed on"
    return StandIn(child._scope, child._reference, unreadable=(fault, hint))


@overload
def graph(function: Callable[P, object], /) -> GraphFunction[P]: ...
@overload
def graph(**keys: Unpack[GraphKeys]) -> Callable[[Callable[P, object]], GraphFunction[P]]: ...
def graph(function: Any = None, /, **keys: Any) -> Any:
    """Make a function a graph, with its arguments as params. The keywords are a file's top keys."""
    place = caller()

    def decorate(function: Any) -> Any:
        _require_function(function, "graph")
        return GraphFunction(function, placed(keys, place), place)

    return decorate if function is None else decorate(function)
