"""Fires the ticks that are due. A shared dispatcher runs this in a child process."""

import os

from dagdispatch.errors import DagDispatchError
from dagdispatch.schedules.schedules import Scheduling
from dagdispatch.session import Session

try:
    session = Session.at(os.environ["DAGDISPATCH_REDIS_URL"], os.environ["DAGDISPATCH_NAMESPACE"])
    for fired in Scheduling(session).fire_due():
        print(fired, flush=True)
except DagDispatchError as error:
    raise SystemExit(str(error)) from None
