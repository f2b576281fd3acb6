"""When a cron expression fires. Times are seconds since the epoch."""

from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from math import ceil
from typing import Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from dagdispatch.errors import UsageError
from dagdispatch.phrases import quoted
from dagdispatch.queries import times
from dagdispatch.state.schedules import Era, Schedule, Schedules

_SHORTHANDS: Final = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MOST_LEAPS: Final = 1000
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
    """The times at which a schedule fires.

    `former` has the times that it used to have, the oldest first. With `others`, only the ticks
    that all have in common count.
    """

    def __init__(
        self, cron: str, timezone: str, former: Sequence[Era] = (), others: Sequence["Ticks"] = ()
    ) -> None:
        self._cron = cron
        self._former = [(era, Ticks(era.cron, era.timezone)) for era in former]
        self._others = others
        try:
            self.zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise UsageError(
                f"There is no time zone {quoted(timezone)}. Use a name such as Europe/Paris or UTC."
            ) from None

    def after(self, moment: float) -> int:
        for tick in self._from(moment):
            return tick
        if self._others:
            raise UsageError("The schedules that it follows have no tick in common.")
        raise UsageError(f"The cron expression {quoted(self._cron)} never fires.")

    def before(self, tick: int) -> int | None:
        return next(iter(self.last(1, 86400, tick - 1)), None)

    def between(self, first: float, last: float) -> Iterator[int]:
        """Both ends included."""
        return _up_to(last, self._from(ceil(first) - 1))

    def last(self, most: int, first: float, last: float) -> list[int]:
        """The latest `most` ticks from `first` to `last`, the oldest first."""
        window = 2 * most
        while True:
            since = max(first, last - window)
            found = deque(self.between(since, last), maxlen=most)
            if len(found) == most or since == first:
                return [*found]
            window *= 4

    def text(self, tick: float) -> str:
        """ISO 8601 with the zone's offset, which tells the two halves of a repeated hour apart."""
        return datetime.fromtimestamp(tick, self._zone_at(tick)).isoformat()

    def read(self, when: times.When, now: float, *, end: bool = False) -> float:
        """A time that someone wrote, in the zone that the schedule had then."""
        roughly = times.moment(when, now, self.zone, end=True)
        return times.moment(when, now, self._zone_at(roughly), end=end)

    def _zone_at(self, time: float) -> ZoneInfo:
        then = (ticks for era, ticks in self._former if era.first <= time <= era.last)
        return next(then, self).zone

    def _from(self, moment: float) -> Iterator[int]:
        if not self._others:
            yield from self._own(moment)
            return
        leaps = 0
        while leaps < _MOST_LEAPS:
            firsts = [next(each._own(moment), 0) for each in (self, *self._others)]
            if not all(firsts):
                return
            moment, leaps = max(firsts) - 1, leaps + 1
            if min(firsts) == max(firsts):
                yield firsts[0]
                moment, leaps = firsts[0], 0

    def _own(self, moment: float) -> Iterator[int]:
        for era, ticks in self._former:
            if moment < era.last:
                yield from _up_to(era.first - 1, self._by_cron(moment))
                yield from _up_to(era.last, ticks._by_cron(max(moment, era.first - 1)))
                moment = era.last
        yield from self._by_cron(moment)

    def _by_cron(self, moment: float) -> Iterator[int]:
        start = datetime.fromtimestamp(moment, self.zone)
        try:
            found = CronSim(_expression(self._cron), start)
        except (CronSimError, ValueError) as error:
            cause = str(error).lower() if isinstance(error, CronSimError) else "bad number"
            raise UsageError(
                f"The cron expression {quoted(self._cron)} cannot be read: {cause}. {_FORM}"
            ) from None
        # From inside a repeated hour, cronsim gives that hour's first pass again.
        return (tick for time in found if (tick := round(time.timestamp())) > moment)


def _up_to(last: float, ticks: Iterator[int]) -> Iterator[int]:
    return takewhile(lambda tick: tick <= last, ticks)


def followed(store: Schedules, after: Sequence[str]) -> dict[str, Schedule]:
    """These schedules, those that they follow, and so on."""
    names, found = [*after], dict[str, Schedule]()
    for name in names:
        if name not in found and (entry := store.get(name)):
            found[name] = entry.schedule
            names += entry.schedule.after
    return found


def ticks_of(store: Schedules, schedule: Schedule) -> Ticks:
    """A schedule's ticks. A follower has those that its leaders share, in the zone of the first."""
    sources = followed(store, schedule.after).values() if schedule.after else [schedule]
    clocks = [*dict.fromkeys((e.cron, e.timezone, e.former) for e in sources if e.cron)]
    if not clocks:
        raise UsageError(f"The schedules that {quoted(schedule.name)} follows are gone.")
    return Ticks(*clocks[0], [Ticks(*each) for each in clocks[1:]])
