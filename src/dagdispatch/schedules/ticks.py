"""When a cron expression fires. Times are seconds since the epoch."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile
from typing import Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from dagdispatch.errors import UsageError
from dagdispatch.phrases import quoted

_SHORTHANDS: Final = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAYS: Final = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_FORM: Final = 'Write minute, hour, day, month and weekday, such as "30 2 * * mon-fri".'


def _expression(cron: str) -> str:
    """As cronsim reads it: no shorthand, and no range of weekdays that passes Saturday."""

    def unwrapped(days: str) -> str:
        ends = [str(_DAYS.index(end)) if end in _DAYS else end for end in days.split("-")]
        if len(ends) == 2 and {*ends} <= {*"01234567"} and ends[0] > ends[1]:
            return f"{ends[0]}-7,0-{ends[1]}"
        return days

    cron = cron.strip().lower()
    *fields, weekdays = _SHORTHANDS.get(cron, cron).split() or [""]
    return " ".join([*fields, ",".join(map(unwrapped, weekdays.split(",")))])


class Ticks:
    def __init__(self, cron: str, timezone: str) -> None:
        self._cron = cron
        try:
            self._zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise UsageError(
                f"There is no time zone {quoted(timezone)}. Use a name such as Europe/Paris or UTC."
            ) from None

    def after(self, moment: float) -> float:
        for tick in self._from(moment):
            return tick
        raise UsageError(f"The cron expression {quoted(self._cron)} never fires.")

    def latest(self, due: float, now: float) -> float:
        """The last tick up to `now`, given that `due` is one."""
        window = 60
        while True:
            since = max(due, now - window)
            found = deque(takewhile(lambda tick: tick <= now, self._from(since)), maxlen=1)
            if found or since == due:
                return found[0] if found else due
            window *= 8

    def text(self, tick: float) -> str:
        """ISO 8601 with the zone's offset, which tells the two halves of a repeated hour apart."""
        return datetime.fromtimestamp(tick, self._zone).isoformat()

    def _from(self, moment: float) -> Iterator[float]:
        start = datetime.fromtimestamp(moment, self._zone)
        try:
            times = CronSim(_expression(self._cron), start)
        except (CronSimError, ValueError) as error:
            cause = str(error).lower() if isinstance(error, CronSimError) else "bad number"
            raise UsageError(
                f"The cron expression {quoted(self._cron)} cannot be read: {cause}. {_FORM}"
            ) from None
        # From inside a repeated hour, cronsim offers that hour's first pass again.
        return (tick for time in times if (tick := time.timestamp()) > moment)
