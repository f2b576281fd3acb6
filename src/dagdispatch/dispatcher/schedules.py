"""Has schedules fired and late runs explained. A child process does it, since both take long."""

import logging
import os
import subprocess
import sys
import threading
import time
from typing import Final

from dagdispatch.state.leadership import Leadership
from dagdispatch.state.schedules import Schedules
from dagdispatch.state.webhooks import Deadlines

log = logging.getLogger("dagdispatch.dispatcher")

_COMMAND: Final = (sys.executable, "-P", "-m", "dagdispatch.schedules")


class Timekeeper:
    def __init__(self, store: Leadership, pause_after_failure: float, *, fires: bool) -> None:
        """Unless it `fires`, it only sees to deadlines."""
        self._where = {
            "DAGDISPATCH_REDIS_URL": store.server.url,
            "DAGDISPATCH_NAMESPACE": store.server.namespace,
        }
        self._store = store
        self._schedules = Schedules(store.keys, store.channel) if fires else None
        self._deadlines = Deadlines(store.keys, store.channel)
        self._dismissed = False
        self._pause = pause_after_failure
        self._thread: threading.Thread | None = None
        self._child: subprocess.Popen[str] | None = None

    def attend(self, now: float) -> None:
        if self._thread and self._thread.is_alive():
            return
        if (self._schedules and self._schedules.next_due() <= now) or self._a_run_is_late(now):
            self._thread = threading.Thread(target=self._keep_time, name="schedules", daemon=True)
            self._thread.start()

    def dismiss(self) -> None:
        self._dismissed = True
        if self._child and self._child.stdin:
            self._child.stdin.close()

    def _a_run_is_late(self, now: float) -> bool:
        """Most end in time, and need no process."""
        passed = self._deadlines.passed(now)
        late = {each.info.id for each in self._store.summaries(passed) if each.late}
        for run in {*passed} - late:
            self._deadlines.settle(run)
        return bool(late)

    def _keep_time(self) -> None:
        try:
            problem = self._run_child()
        except OSError as error:
            problem = str(error)
        if problem:
            log.warning("Firing the schedules failed, and will be tried again: %s", problem)
            time.sleep(self._pause)

    def _run_child(self) -> str | None:
        with subprocess.Popen(
            [*_COMMAND, *([] if self._schedules else ["deadlines"])],
            env=os.environ | self._where,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as child:
            self._child = child
            if self._dismissed:
                self.dismiss()
            for line in child.stdout or ():
                if line.startswith("Schedule "):
                    log.info("%s", line.rstrip())
                else:
                    log.warning("%s", line.rstrip())
        return f"exit code {child.returncode}" if child.returncode else None
