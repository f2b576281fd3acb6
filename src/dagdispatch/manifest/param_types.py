"""The types that a `@graph` gives its params."""

from collections.abc import Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Any, Final, NamedTuple, Self

KINDS: Final[Mapping[str, type]] = {
    kind.__name__: kind for kind in (str, bool, int, float, list, dict, Path, date, datetime)
}
MADE_FROM_TEXT: Final = frozenset({"Path", "date", "datetime"})
"""The run has these as text, and a call gets them as themselves."""


class ParamType(NamedTuple):
    kind: str = ""
    """A name in `KINDS`, if it is stated."""
    optional: bool = False
    """It may be None."""

    @classmethod
    def of(cls, types: Mapping[str, str], name: str) -> Self:
        """`types` is as in `Settings.param_types`."""
        stored = types.get(name, "")
        return cls(stored.removesuffix("?"), stored.endswith("?"))

    def __str__(self) -> str:
        return self.kind + "?" * self.optional

    @property
    def is_text(self) -> bool:
        return self.kind == "str" or self.kind in MADE_FROM_TEXT

    def with_default(self, default: Any) -> Self:
        """This type or, if it states no kind, the kind of the param's `default`."""
        return self._replace(
            kind=self.kind or ("str" if default is None else type(default).__name__)
        )


def missing(values: Mapping[str, Any], types: Mapping[str, str]) -> list[str]:
    """The params that are required, and have no value."""
    return [n for n, each in values.items() if each is None and not ParamType.of(types, n).optional]
