"""Lengths of time, as people write them."""

import re
from datetime import timedelta
from typing import Any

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
