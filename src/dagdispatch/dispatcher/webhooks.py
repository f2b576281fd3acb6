"""Sends the webhooks that are owed. Requests go out in threads of their own."""

import logging
import os
import threading
import time
from contextlib import closing, suppress
from typing import Final
from urllib.parse import urlsplit

from dagdispatch.errors import ServerError
from dagdispatch.phrases import quoted
from dagdispatch.state.codec import encode
from dagdispatch.state.server import Server
from dagdispatch.state.webhooks import Delivery, Outbox

log = logging.getLogger("dagdispatch.dispatcher")

VARIABLE: Final = "DAGDISPATCH_WEBHOOK_"
AT_ONCE: Final = 16
LONGEST_PAUSE: Final = 600.0
GIVE_UP: Final = 86400.0
GIVE_UP_LOCALLY: Final = 60.0
"""The local host process stays for as long as a delivery is owed."""
_STUCK: Final = 30.0
"""A request that has dragged on for this long no longer keeps others waiting."""


class Webhooks:
    def __init__(self, server: Server, outbox: Outbox, *, private: bool) -> None:
        self._server = server
        self._outbox = outbox
        self._give_up = GIVE_UP_LOCALLY if private else GIVE_UP
        self._sending: dict[bytes, tuple[threading.Thread, float]] = {}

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

        notice, server, variable = delivery.notice, self._server, VARIABLE + delivery.name.upper()
        url = os.environ.get(variable, "") if delivery.name else delivery.url
        problem = f"this dispatcher's {variable} is not set to an http or https URL"
        if url.lower().startswith(("http://", "https://")):
            problem = post(url, notice.id, encode(notice)) or ""
        # If the server cannot be told, the delivery stays due and goes out again.
        with suppress(ServerError), closing(server.channel()) as channel:
            outbox, now = Outbox(server.keys, channel), channel.now()
            pause = self._pause(now - (delivery.since or notice.ended or 0)) if problem else None
            if problem:
                log.warning(
                    "The webhook of %s, on %s, failed: %s. %s",
                    f"run {notice.run}" if notice.run else f"the schedule {notice.schedule}",
                    *(quoted(delivery.name or urlsplit(url).hostname), problem),
                    "Giving up." if pause is None else f"Trying again in {pause:.0f} s.",
                )
            if pause is None:
                outbox.drop(stored)
            else:
                outbox.postpone(stored, now + pause)

    def _pause(self, age: float) -> float | None:
        """As long again as it has been owed, which doubles each time. None when time is up."""
        left = self._give_up - age
        return min(max(age, 1.0), LONGEST_PAUSE, left) if left > 0 else None
