"""Keeps one run from filling the server, and starts nothing while it is full."""

import logging
from typing import Final

from dagdispatch.engine.changes import Changes
from dagdispatch.engine.engine import Engine
from dagdispatch.state.leadership import Leadership

log = logging.getLogger("dagdispatch.dispatcher")

NEARLY_FULL: Final = 0.9
_MOST_UNMEASURED: Final = 0.02
_BYTES_PER_MOVE: Final = 400


class MemoryGuard:
    def __init__(self, engine: Engine, store: Leadership) -> None:
        self.full = False
        self._engine = engine
        self._store = store
        self._most = self._unmeasured = 0

    def note(self, changes: Changes) -> None:
        if self._most:
            results = (result for each in changes.runs.values() for result in each.results.values())
            self._unmeasured += _BYTES_PER_MOVE * changes.moves + sum(
                map(len, filter(None, results))
            )

    @property
    def is_due(self) -> bool:
        """So much has been stored that the next upkeep might come too late."""
        return self._unmeasured > max(_MOST_UNMEASURED * self._most, 1 << 20)

    def check(self) -> None:
        """A run that takes more than all else together, on a server that is nearly full, fails."""
        used, most = memory = self._store.memory()
        if memory.full and not self.full:
            log.warning("The server is out of memory, so no task starts. Raise its maxmemory.")
        self.full, self._most, self._unmeasured = memory.full, most, 0
        for run in self._engine.runs() if most and used > NEARLY_FULL * most else ():
            if 2 * (size := self._store.size_of(run)) > used:
                self._engine.give_up(
                    run,
                    f"it does not fit in the server's memory: it takes {size / 1e6:,.0f} MB of "
                    f"{most / 1e6:,.0f}. Delete it, or raise maxmemory and retry it.",
                )
