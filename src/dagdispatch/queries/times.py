"""Times as people type them."""

import re
from datetime import UTC, date, datetime, time, tzinfo
from typing import Final

from dagdispatch.errors import UsageError
from dagdispatch.model.values import in_seconds
from dagdispatch.phrases import quoted

When = str | float | date
_LAST: Final = datetime(2200, 1, 1, tzinfo=UTC).timestamp()


def moment(given: When, now: float, zone: tzinfo | None = None, *, end: bool = False) -> float:
    """Seconds since the epoch. A duration is so long ago. With `end`, a date means its end.

    A time without an offset is in `zone`, or else this machine's.
    """
    try:
        found = _read(given.strip() if isinstance(given, str) else given, now, zone, end)
    except (ValueError, TypeError, OverflowError, OSError):
        raise UsageError(
            f"{quoted(given)} is not a time. Write 2027-01-02, 2027-01-02T10:30, or 7d for so "
            "long ago."
        ) from None
    if not 0 <= found < _LAST:
        raise UsageError(f"{quoted(given)} is not between the years 1970 and 2200.")
    return found


def _read(given: When, now: float, zone: tzinfo | None, end: bool) -> float:
    if isinstance(given, str):
        if given[-1:].isalpha() and isinstance(ago := in_seconds(given), float):
            return max(now - ago, 0)
        whole_day = re.fullmatch(r"\d{4}-?\d\d-?\d\d", given)
        given = (date if whole_day else datetime).fromisoformat(given)
    if not isinstance(given, date):
        return float(given)
    if not isinstance(given, datetime):
        given = datetime.combine(given, time.max.replace(fold=1) if end else time.min)
    return (given if given.tzinfo else given.replace(tzinfo=zone)).timestamp()
