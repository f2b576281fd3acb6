"""From a function's signature to a task's `args`, or to a graph's params."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from inspect import Parameter
from typing import Annotated, Any, Final, Literal, get_args, get_origin

from dagdispatch.manifest.stand_ins import misuse
from dagdispatch.manifest.tracing import Place
from dagdispatch.phrases import quoted

PARAM_TYPES: Final = {kind.__name__: kind for kind in (str, bool, int, float, list, dict)}
_ABSTRACT: Final[Mapping[Any, type]] = {Sequence: list, Mapping: dict}
_NAMED: Final = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_signature: Final = lru_cache(maxsize=256)(inspect.signature)


def arguments(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Any] | dict[str, Any]:
    """By name where that can be, since a file's `args` are a list or a mapping and never both."""
    if hasattr(function, "__wrapped__") and not (args and keywords):
        return [*args] if args else {**keywords}  # Its decorator may add arguments of its own.
    bound = _bound(function, args, keywords)
    kinds = {name: each.kind for name, each in bound.signature.parameters.items()}
    if all(kinds[name] in (*_NAMED, Parameter.VAR_KEYWORD) for name in bound.arguments):
        return {n: v for n, v in bound.arguments.items() if kinds[n] in _NAMED} | bound.kwargs
    if bound.kwargs:
        message = f"{function.__name__}() gets keywords, and arguments that have no name"
        raise misuse(message, "Give each a name, or pass those as one list.")
    return [*bound.args]


def params_given(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(_bound(function, args, keywords, partly=True).arguments)


def _bound(
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    *,
    partly: bool = False,
) -> inspect.BoundArguments:
    try:
        signature = _signature(function)
        return (signature.bind_partial if partly else signature.bind)(*args, **keywords)
    except (TypeError, ValueError) as error:
        raise misuse(f"{function.__name__}(): {error}", "Mend the call.") from None


def declared_params(
    function: Callable[..., Any], place: Place
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each param's default, where None means required, and the name of each stated type."""
    defaults, types = {}, {}
    for name, each in _signature(function).parameters.items():
        subject = f"the param {quoted(name)}"
        if each.kind not in _NAMED:
            raise misuse(f"{subject} must be a plain argument", "Leave out *, ** and /.", place)
        if each.default is None:
            hint = 'Give it no default, so that it is required, or one such as "".'
            raise misuse(f"{subject} cannot have the default None", hint, place)
        defaults[name] = None if each.default is each.empty else each.default
        hinted = _hinted_type(each.annotation, function)
        for kind in filter(None, (hinted, defaults[name] is not None and type(each.default))):
            if kind not in PARAM_TYPES.values():
                hint = f"Use {', '.join(PARAM_TYPES)}, and let a task convert it."
                what = getattr(kind, "__name__", kind)
                raise misuse(f"{subject} cannot be of the type {what}", hint, place)
        if hinted:
            types[name] = hinted.__name__
    return defaults, types


def _hinted_type(hint: Any, function: Callable[..., Any]) -> Any:
    if isinstance(hint, str):
        try:
            hint = eval(hint, inspect.unwrap(function).__globals__)
        except NameError:  # It is imported only for type checkers.
            hint = PARAM_TYPES.get(hint.partition("[")[0].lower().replace("sequence", "list"), hint)
    origin = get_origin(hint)
    if origin is Annotated:
        return _hinted_type(get_args(hint)[0], function)
    if origin is Literal and len(kinds := {*map(type, get_args(hint))}) == 1:
        return kinds.pop()
    if hint in (Parameter.empty, Any, object):
        return None
    return _ABSTRACT.get(origin or hint, origin if origin in (list, dict) else hint)
