"""Results that are large or are not JSON. Reading one gives a stand-in, to be loaded if needed."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, time
from enum import Enum
from typing import Any, Final

from dagdispatch.model.errors import ExpansionError
from dagdispatch.phrases import amount_of_bytes

MAX_RESULT: Final = 1 << 30
MAX_INLINE: Final = 1 << 20
"""Bytes of a result that may stay in Redis."""
PACKED: Final = "@"
"""Begins the stored text of a `Packed`. No JSON begins so."""


@dataclass(frozen=True)
class Packed:
    """A result with a JSON form, a pickled one or both. Each is here, or else in storage."""

    type: str
    size: int
    json: str | None = None
    json_in: str | None = None
    pickle: str | None = None
    """In Base64."""
    pickle_in: str | None = None
    shape: str | None = None
    """Of a list whose items are all made of the same types, a digest of those."""

    @property
    def text(self) -> str:
        return PACKED + json.dumps({key: v for key, v in vars(self).items() if v is not None})

    @property
    def is_stored(self) -> bool:
        return bool(self.json_in or self.pickle_in)

    @property
    def pickled(self) -> str | None:
        return self.pickle or self.pickle_in

    @property
    def has_json(self) -> bool:
        return bool(self.json or self.json_in)

    def __str__(self) -> str:
        return f"{self.type}, {amount_of_bytes(self.size)}"


@dataclass(frozen=True)
class Gathered:
    """The results of a group's members, of which some have yet to be loaded."""

    members: list[Any] | dict[str, Any]


Load = Callable[[Packed], Any]


def read_result(text: str | bytes) -> Any:
    text = text if isinstance(text, str) else text.decode(errors="surrogatepass")
    return Packed(**json.loads(text[1:])) if text[:1] == PACKED else json.loads(text)


def needs_storage(value: Any) -> bool:
    if type(value) is not Gathered:
        return type(value) is Packed and value.is_stored
    members = value.members
    return any(map(needs_storage, members if isinstance(members, list) else members.values()))


def gathered(members: list[Any] | dict[str, Any]) -> Any:
    values = members if isinstance(members, list) else members.values()
    return members if {Packed, Gathered}.isdisjoint(map(type, values)) else Gathered(members)


def loaded(value: Any, load: Load) -> Any:
    if type(value) is not Gathered:
        return load(value) if type(value) is Packed else value
    if isinstance(value.members, list):
        return [loaded(each, load) for each in value.members]
    return {name: loaded(each, load) for name, each in value.members.items()}


def inline_json(packed: Packed) -> Any:
    """A `Load` that does not go to storage."""
    if packed.json is None:
        lack = "is too large to be read here" if packed.json_in else "has no JSON form"
        raise ExpansionError(f"a result that it reads ({packed}) {lack}; only a call can take it")
    return json.loads(packed.json)


def json_form(value: Any) -> Any:
    """The `default` of a JSON encoder."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Enum):
        return value.value
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    if _is_a(value, "decimal", "Decimal") or _is_a(value, "uuid", "UUID"):
        return str(value)
    if _is_a(value, "numpy", "generic") and not _is_a(item := value.item(), "numpy", "generic"):
        return str(value) if _is_a(value, "numpy", "datetime64") else item
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
