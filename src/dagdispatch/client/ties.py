"""Making a run end with this process."""

import atexit
import os
import threading
from contextlib import suppress

from dagdispatch.clocks import Clocks
from dagdispatch.errors import DagDispatchError, NotFoundError, ServerError
from dagdispatch.session import Session
from dagdispatch.state.messages import Command
from dagdispatch.state.ties import renew_tie, untie


class Tie:
    """It lasts until the run ends. An exit cancels the run at once, and a death after a lease."""

    def __init__(self, session: Session, run: str) -> None:
        self._session = Session(session.server)  # Its maker may close that one.
        self._run = run
        self._pid = os.getpid()
        self._pause = min(Clocks.from_env().heartbeat, Clocks.heartbeat) / 2
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, name=f"tie-{run}", daemon=True)
        renew_tie(session.channel, session.keys, run)
        atexit.register(self._at_exit)
        self._thread.start()

    def _keep(self) -> None:
        session = self._session
        while not self._leaving.wait(self._pause):
            with suppress(ServerError):
                if self._has_ended():
                    untie(session.channel, session.keys, self._run)
                    atexit.unregister(self._at_exit)
                    return
                renew_tie(session.channel, session.keys, self._run)

    def _has_ended(self) -> bool:
        try:
            return self._session.runs.summary(self._run).header.ended is not None
        except NotFoundError:
            return True

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        session = self._session
        self._leaving.set()
        self._thread.join(self._pause)
        with suppress(DagDispatchError):
            if not self._has_ended():
                session.runs.send(Command.new(self._run, "cancel"))
            untie(session.channel, session.keys, self._run)
