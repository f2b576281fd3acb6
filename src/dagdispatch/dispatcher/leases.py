"""Ends the claims of workers whose leases have run out, or who no longer hold them."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Final

from dagdispatch.readiness.demand import EXTERNAL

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
        self.next_confirmation = 0.0

    def confirm_claims(self) -> None:
        """Once a lease, end the jobs that their workers no longer hold."""
        term = self._term
        if time.monotonic() < self.next_confirmation:
            return
        self.next_confirmation = time.monotonic() + term.clocks.lease
        claims: defaultdict[str, list[str]] = defaultdict(list)
        for token, job in term.engine.jobs.items():
            if job.worker and job.ticket.demand.queue != EXTERNAL:
                claims[job.worker].append(token)
        term.calls += [term.store.confirm(worker, tokens) for worker, tokens in claims.items()]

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
