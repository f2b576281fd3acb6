"""How typed text becomes a value, in a file, in `-p` and in `when`."""

import json
import re
from datetime import timedelta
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
_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_AMOUNT = r"([0-9]++(?:\.[0-9]+)?|\.[0-9]+)\s*+([a-z]++)\s*+"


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


def in_seconds(value: Any) -> Any:
    """The seconds of a `timedelta`, or of text such as `1h 30m`. Anything else is left as it is."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    spelled = value.strip().lower()
    if re.fullmatch(r"[0-9.]+", spelled):
        spelled += "s"
    parts = re.findall(_AMOUNT, spelled) if re.fullmatch(f"(?:{_AMOUNT})++", spelled) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        return value
    return sum(float(amount) * _UNITS[unit] for amount, unit in parts)


def in_bytes(text: str) -> int | None:
    """The number that a size spells, if it is one.

    >>> [in_bytes(text) for text in ("512", "1.5k", "8Gi", "2 MiB", "much")]
    [512, 1500, 8589934592, 2097152, None]
    """
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        return None
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
