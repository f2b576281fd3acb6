"""The one rule by which a file, `-p` and `when` read an unquoted value."""

import json
import re
from typing import Any, Final

WORDS: Final = {"~": None} | {
    spelling: value
    for word, value in (("true", True), ("false", False), ("null", None))
    for spelling in (word, word.title(), word.upper())
}
NUMBER: Final = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
BOOLEANS: Final = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
"""What may stand where a boolean is expected, in any case."""
_VERSION: Final = re.compile(r"[0-9]+\.[0-9]+0")


def read_scalar(text: str, *, versions: bool = True) -> Any:
    """A number, boolean or None if `text` spells one. Raises ValueError for too long a number.

    With `versions`, a decimal that would lose its last zero stays text.

    >>> [read_scalar(text) for text in ("3.9", "3.10", "True", "010", "no")]
    [3.9, '3.10', True, '010', 'no']
    """
    if text in WORDS:
        return WORDS[text]
    if NUMBER.fullmatch(text) and not (versions and _VERSION.fullmatch(text)):
        return json.loads(text)
    return text


def read_json(text: str) -> Any:
    """A list or mapping whose decimals follow the same rule."""
    return json.loads(text, parse_float=read_scalar)


def as_boolean(value: Any) -> bool | None:
    return BOOLEANS.get(str(value).strip().lower()) if isinstance(value, str | int) else None
