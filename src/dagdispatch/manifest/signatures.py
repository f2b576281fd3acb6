"""From a function's signature to a task's `args`, or to a graph's params."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Final, Literal, Union, get_args, get_origin

from dagdispatch.manifest.misuse import Place, misuse
from dagdispatch.manifest.param_types import KINDS, MADE_FROM_TEXT, ParamType
from dagdispatch.model.results import json_form
from dagdispatch.phrases import quoted

_SAME: Final[Mapping[Any, type]] = {Sequence: list, Mapping: dict, type(Path()): Path}
_BY_NAME: Final = {**KINDS, "None": NoneType} | {kind.__name__: _SAME[kind] for kind in _SAME}
_NAMED: Final = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_signature: Final = lru_cache(maxsize=256)(inspect.signature)


def arguments(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Any] | dict[str, Any]:
    """A call's `args`: a mapping where each has a name, and otherwise a list. It cannot be both."""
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
    """Each param's default, or None, and the types as in `Settings.param_types`."""
    defaults, types = {}, {}
    for name, each in _signature(function).parameters.items():
        subject = f"the param {quoted(name)}"
        if each.kind not in _NAMED:
            raise misuse(f"{subject} must be a plain argument", "Leave out *, ** and /.", place)
        default = None if each.default is each.empty else each.default
        hinted = _hinted_types(each.annotation, function)
        optional = each.default is None or NoneType in hinted
        if optional and each.default is each.empty:
            raise misuse(f"{subject} may be None, but has no default", "Add = None.", place)
        kinds = hinted - {NoneType}
        own = set() if default is None else _hinted_types(type(default), function)
        if len(kinds) > 1 or not (kinds | own) <= {*KINDS.values()}:
            what = " | ".join(sorted(getattr(k, "__name__", str(k)) for k in kinds | own))
            hint = f"Use one of {', '.join(KINDS)}, and let a task convert it."
            raise misuse(f"{subject} cannot be of the type {what}", hint, place)
        is_made = any(kind.__name__ in MADE_FROM_TEXT for kind in own)
        defaults[name] = json_form(default) if is_made else default
        kind = next((kind.__name__ for kind in kinds or (own if is_made else ())), "")
        if stated := str(ParamType(kind, optional)):
            types[name] = stated
    return defaults, types


def _hinted_types(hint: Any, function: Callable[..., Any]) -> set[Any]:
    """The types that an annotation allows. Empty if it allows any."""
    if isinstance(hint, str):
        try:
            hint = eval(hint, inspect.unwrap(function).__globals__)
        except NameError:  # It is imported only for type checkers.
            names = (each.strip() for each in re.sub(r"\[.*\]", "", hint).split("|"))
            return {_BY_NAME.get(name.rpartition(".")[2], name) for name in names}
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Annotated, Union, UnionType):
        allowed = parts[:1] if origin is Annotated else parts
        return {kind for each in allowed for kind in _hinted_types(each, function)}
    if origin is Literal:
        return {*map(type, parts)}
    if hint in (Parameter.empty, Any, object):
        return set()
    kind = _SAME.get(origin or hint, origin or hint)
    inner = [_hinted_types(each, function) for each in parts] if kind in (list, dict) else []
    has_other_keys = kind is dict and inner and not inner[0] <= {str}
    if has_other_keys or any(_is_not_json(each) for kinds in inner for each in kinds):
        return {str(hint)}  # Its tasks would get text where they expect something else.
    return {kind}


def _is_not_json(kind: Any) -> bool:
    if isinstance(kind, type):
        return not (kind in (str, bool, int, float, list, NoneType) or issubclass(kind, dict))
    return isinstance(kind, str)
