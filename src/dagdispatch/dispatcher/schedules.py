"""Has due schedules fired. A child process does it, since submitting a big graph takes seconds."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Final

from dagdispatch.store.schedules import Schedules

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

log = logging.getLogger("dagdispatch.dispatcher")

_COMMAND: Final = (sys.executable, "-P", "-m", "dagdispatch", "schedule", "run", "--once")
_BEATS_AFTER_FAILURE: Final = 5


class Firing:
    def __init__(self, term: Term) -> None:
        self._dispatcher = term.dispatcher
        self._schedules = Schedules(term.store.keys, term.store.channel)
        self._thread: threading.Thread | None = None

    def attend(self, now: float) -> None:
        # A local run takes its submitter's environment, which a private dispatcher does not have.
        if self._dispatcher.private or (self._thread and self._thread.is_alive()):
            return
        if self._schedules.any_due(now):
            self._thread = threading.Thread(target=self._fire, name="schedules", daemon=True)
            self._thread.start()

    def _fire(self) -> None:
        dispatcher, server = self._dispatcher, self._dispatcher.server
        where = {"DAGDISPATCH_REDIS_URL": server.url, "DAGDISPATCH_NAMESPACE": server.namespace}
        try:
            child = subprocess.run(
                _COMMAND,
                env=os.environ | where,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
        except OSError as error:
            problem = str(error)
        else:
            for line in child.stdout.splitlines():
                log.info("Schedule %s", line)
            if not child.returncode:
                return
            problem = child.stderr.strip() or f"exit code {child.returncode}"
        log.warning("Firing the schedules failed, and will be tried again: %s", problem)
        dispatcher.stopping.wait(_BEATS_AFTER_FAILURE * dispatcher.clocks.heartbeat)
