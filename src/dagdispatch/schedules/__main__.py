"""Fires the schedules and tells of late runs. A leading dispatcher runs this in a child process.

It stays while there is something to do now and then, and until its standard input is closed.
"""

import os
import select
import sys
import time

from dagdispatch.errors import DagDispatchError
from dagdispatch.schedules.firing import Firing
from dagdispatch.schedules.late_runs import tell_of_late_runs
from dagdispatch.session import Session

LINGER = 90.0


def _is_dismissed() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def serve(session: Session) -> None:
    firing, last_needed = Firing(session), time.monotonic()
    while time.monotonic() < last_needed + LINGER and not _is_dismissed():
        ring = firing.store.last_ring()
        for fired in firing.fire_due():
            print("Schedule", fired, flush=True)
            last_needed = time.monotonic()
            tell_of_late_runs(session)
            if _is_dismissed():
                return
        tell_of_late_runs(session)
        firing.await_more(ring, 0.5)


try:
    own = Session.at(os.environ["DAGDISPATCH_REDIS_URL"], os.environ["DAGDISPATCH_NAMESPACE"])
    (tell_of_late_runs if "deadlines" in sys.argv[1:] else serve)(own)
except DagDispatchError as error:
    raise SystemExit(str(error)) from None
