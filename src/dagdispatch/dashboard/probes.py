"""`/healthz`, `/readyz` and `/metrics`, for any process."""

import threading
from collections.abc import Callable

from flask import Flask, Response
from prometheus_client import CollectorRegistry, make_wsgi_app

from dagdispatch.dashboard.serving import listen, plain
from dagdispatch.errors import DagDispatchError
from dagdispatch.queries.metrics import StoreCollector
from dagdispatch.session import Session


def connect_for_each_request(app: Flask, session: Session) -> None:
    """Close the server's connection after each request.

    One that was kept to a host that has vanished would fail a request in each thread.
    """
    app.teardown_request(lambda _: session.channel.close())


def add_health(app: Flask, session: Session, alive: Callable[[], bool]) -> None:
    @app.get("/healthz")
    def healthz() -> Response:
        """It never asks the server: restarting a process does not end an outage."""
        return plain("ok") if alive() else plain("the main loop is stuck", 503)

    @app.get("/readyz")
    def readyz() -> Response:
        try:
            session.ping()
        except DagDispatchError:
            return plain("the server cannot be reached", 503)
        return plain("ok")


def add_metrics(app: Flask, session: Session) -> None:
    registry = CollectorRegistry()
    registry.register(StoreCollector(session))
    exposition = make_wsgi_app(registry)
    app.add_url_rule("/metrics", "metrics", lambda: exposition)


def start_probes(
    session: Session, host: str, port: int, alive: Callable[[], bool], *, metrics: bool
) -> None:
    """Answer from other threads, for as long as the process lives."""
    app = Flask(__name__, static_folder=None)
    connect_for_each_request(app, session)
    add_health(app, session, alive)
    if metrics:
        add_metrics(app, session)
    threading.Thread(target=listen(app, host, port).serve, name="probes", daemon=True).start()
