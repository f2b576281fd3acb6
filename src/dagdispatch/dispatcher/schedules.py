"""Has due schedules fired. A child process does it, since submitting a big graph takes seconds."""

import logging
import os
import subprocess
import sys
import threading
import time
from typing import Final

from dagdispatch.state.schedules import Schedules
from dagdispatch.state.server import Server

log = logging.getLogger("dagdispatch.dispatcher")

_COMMAND: Final = (sys.executable, "-P", "-m", "dagdispatch.schedules")


class Firing:
    def __init__(self, server: Server, schedules: Schedules, pause_after_failure: float) -> None:
        self._where = {
            "DAGDISPATCH_REDIS_URL": server.url,
            "DAGDISPATCH_NAMESPACE": server.namespace,
        }
        self._schedules = schedules
        self._pause = pause_after_failure
        self._thread: threading.Thread | None = None

    def attend(self, now: float) -> None:
        if not (self._thread and self._thread.is_alive()) and self._schedules.any_due(now):
            self._thread = threading.Thread(target=self._fire, name="schedules", daemon=True)
            self._thread.start()

    def _fire(self) -> None:
        try:
            child = subprocess.run(
                _COMMAND,
                env=os.environ | self._where,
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
        time.sleep(self._pause)
