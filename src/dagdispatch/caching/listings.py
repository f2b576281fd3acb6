"""What a pattern matches in a folder, remembered while that cannot have changed."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from dagdispatch.caching.digests import is_settled
from dagdispatch.disk import FileStamp, file_stamp
from dagdispatch.watch import NAMES, Watch, sees_all

_MOST: Final = 1000
_MOST_WATCHED: Final = 4
_WORTH_A_WATCH: Final = 16 << 10
"""The size of a folder's own entries: some hundreds of them."""

Names = list[tuple[str, bool]]


class _Known(NamedTuple):
    stamp: FileStamp
    settled: bool
    names: Names


class Listings:
    """Remembers what patterns match in folders. Threads may share it.

    A build that writes beside its sources changes their folder with each task. So for a large
    folder the kernel is asked which names changed.
    """

    def __init__(self) -> None:
        self._known: dict[object, _Known] = {}
        self._watches: dict[object, Watch] = {}
        self._lock = threading.Lock()

    def of(
        self,
        key: object,
        folder: str,
        matches: Callable[[str], object],
        read: Callable[[], Iterable[tuple[str, bool]]],
    ) -> Names:
        with self._lock:
            found, known, watch = os.stat(folder), self._known.get(key), self._watches.get(key)
            stamp = file_stamp(found)
            if known and known.settled and known.stamp == stamp:
                return known.names
            if known and watch and known.stamp[3:] == stamp[3:]:
                changed = watch.names()
                if all(changed) and not any(map(matches, changed)):
                    return known.names
            self._known.pop(key, None)
            self._watch(key, folder, found)
            if len(self._known) > _MOST:
                self._known.clear()
            self._known[key] = known = _Known(stamp, is_settled(found), [*read()])
            return known.names

    def _watch(self, key: object, folder: str, found: os.stat_result) -> None:
        if key in self._watches:
            self._watches.pop(key).close()
        if found.st_size >= _WORTH_A_WATCH and sees_all(folder):
            if len(self._watches) == _MOST_WATCHED:
                self._watches.pop(next(iter(self._watches))).close()
            self._watches[key] = Watch()
            self._watches[key].add(os.path.realpath(folder), NAMES)
