"""A call's arguments that JSON has no form for, as in `{"${{ date }}": "2027-01-02"}`.

Only what is written in `args` is read so, and never the value of a reference.
"""

from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Final

from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.references import OPENING, Lookup, expand
from dagdispatch.phrases import quoted

MAKERS: Final[Mapping[str, Callable[[Any], Any]]] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "Path": Path,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "Decimal": Decimal,
}
"""By the name of a type, what makes one from its JSON form."""


def tag(kind: str) -> str:
    return f"{OPENING} {kind} }}}}"


_KINDS: Final = {tag(kind): kind for kind in MAKERS}
_NESTED: Final = frozenset({list, tuple, dict})


def kind_of(written: Any) -> str | None:
    """The name of its type, if it is tagged."""
    return _KINDS.get(*written) if type(written) is dict and len(written) == 1 else None


def expand_arguments(written: Any, lookup: Lookup) -> Any:
    """Like `expand`. A tagged None or date stays as it is, since a param may be that."""
    if type(written) not in _NESTED:
        return expand(written, lookup)
    if type(written) is not dict:
        return [expand_arguments(each, lookup) for each in written]
    found = {key: expand_arguments(each, lookup) for key, each in written.items()}
    if not (kind := kind_of(found)):
        return found
    (form,) = found.values()
    try:
        return form if form is None or isinstance(form, date) else MAKERS[kind](form)
    except (TypeError, ValueError, ArithmeticError):
        raise ExpansionError(f"its argument {quoted(form)} is no {kind}") from None
