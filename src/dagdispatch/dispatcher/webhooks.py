"""Tells each run's webhook that the run has ended. Requests go out in threads of their own."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Final
from urllib.parse import urlsplit

from dagdispatch.errors import ServerError
from dagdispatch.graph.errors import quoted
from dagdispatch.readiness.decisions import Decisions
from dagdispatch.readiness.run import Run
from dagdispatch.store.messages import encode
from dagdispatch.store.webhooks import Delivery, Outbox, queue_webhook

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

log = logging.getLogger("dagdispatch.dispatcher")

AT_ONCE: Final = 16
LONGEST_PAUSE: Final = 600.0
GIVE_UP: Final = 86400.0
GIVE_UP_LOCALLY: Final = 60.0
"""The local host process stays for as long as a delivery is owed."""
_STUCK: Final = 30.0
"""A request that has dragged on for this long no longer keeps others waiting."""


class Webhooks:
    def __init__(self, term: Term) -> None:
        self._term = term
        self._dispatcher = term.dispatcher
        self._outbox = Outbox(term.store.keys, term.store.channel)
        self._sending: dict[bytes, tuple[threading.Thread, float]] = {}

    def note_end(self, run: Run, decisions: Decisions) -> None:
        # A run that was loaded only to refuse a command ends again with its header unchanged.
        if run in decisions.runs and decisions.runs[run].header:
            queue_webhook(
                self._term.commit, self._term.loader.infos[run.id], run.header, run.tally()
            )

    def attend(self, now: float) -> None:
        self._sending = sending = {k: v for k, v in self._sending.items() if v[0].is_alive()}
        room = AT_ONCE - sum(time.monotonic() - began < _STUCK for _, began in sending.values())
        due = self._outbox.due(now, room + len(sending))
        for stored in [stored for stored in due if stored not in sending][:room]:
            thread = threading.Thread(target=self._send, args=(stored, due[stored]), daemon=True)
            sending[stored] = thread, time.monotonic()
            thread.start()

    def _send(self, stored: bytes, delivery: Delivery) -> None:
        from dagdispatch.dispatcher.posting import post  # Loading TLS would slow every start.

        notice, server = delivery.notice, self._dispatcher.server
        problem = post(delivery.url, notice.id, encode(notice))
        # If the server cannot be told, the delivery stays due and goes out again.
        with suppress(ServerError), closing(server.channel()) as channel:
            outbox, now = Outbox(server.keys, channel), channel.now()
            pause = self._pause(now - notice.ended) if problem else None
            if problem:
                log.warning(
                    "The webhook of run %s, on %s, failed: %s. %s",
                    *(notice.run, quoted(urlsplit(delivery.url).hostname), problem),
                    "Giving up." if pause is None else f"Trying again in {pause:.0f} s.",
                )
            if pause is None:
                outbox.drop(stored)
            else:
                outbox.postpone(stored, now + pause)

    def _pause(self, age: float) -> float | None:
        """As long again as it has been owed, which doubles each time. None when time is up."""
        left = (GIVE_UP_LOCALLY if self._dispatcher.private else GIVE_UP) - age
        return min(max(age, 1.0), LONGEST_PAUSE, left) if left > 0 else None
