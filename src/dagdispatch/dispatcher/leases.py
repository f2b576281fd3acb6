"""Dismisses workers whose leases have run out."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

log = logging.getLogger("dagdispatch.dispatcher")

GRACE_BEATS: Final = 3


class Leases:
    """After an outage every lease looks lapsed, so workers first get the time to renew."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._in_contact_since = time.monotonic()
        self._last_check = term.fleet.now

    def lost_contact(self) -> None:
        self._in_contact_since = time.monotonic()

    def dismiss_silent_workers(self) -> None:
        term, now = self._term, time.monotonic()
        fleet, grace = term.fleet, GRACE_BEATS * term.clocks.heartbeat
        if fleet.now - self._last_check > grace:
            # This process or the whole machine slept, or the server's clock jumped.
            self.lost_contact()
        self._last_check = fleet.now
        if now - self._in_contact_since < grace:
            return
        for worker, ends in fleet.leases.items():
            if ends <= fleet.now:
                log.warning("Worker %s is lost: its lease has run out.", worker)
                info = fleet.workers.get(worker)
                term.calls.append(term.store.dismiss(worker, info.queues if info else ()))
