"""The dashboard's addresses."""

from typing import Final

from flask import Flask, Response, make_response, render_template, request
from werkzeug.exceptions import NotFound

from dagdispatch.client.client import Client
from dagdispatch.dashboard.graph_routes import add_graph_routes
from dagdispatch.dashboard.guard import protect
from dagdispatch.dashboard.probes import add_health, add_metrics, connect_for_each_request
from dagdispatch.dashboard.run_routes import add_run_routes
from dagdispatch.dashboard.runs_page import runs_page
from dagdispatch.dashboard.serving import plain
from dagdispatch.dashboard.templating import set_up_templates
from dagdispatch.errors import DagDispatchError, NotFoundError, RefusedError, ServerError

_STATUSES: Final = ((NotFoundError, 404), (RefusedError, 409), (ServerError, 503))


def create_app(client: Client, token: str | None = None) -> Flask:
    app = Flask(__name__)
    set_up_templates(app, client.session)
    protect(app, token, str(client.session.server))
    connect_for_each_request(app, client.session)
    add_health(app, client.session, lambda: True)
    add_metrics(app, client.session)
    _add_fleet_pages(app, client)
    add_run_routes(app, client)
    add_graph_routes(app, client)
    app.register_error_handler(DagDispatchError, _explain)
    app.register_error_handler(NotFound, lambda _: _explain(NotFoundError("No such page.")))
    return app


def _add_fleet_pages(app: Flask, client: Client) -> None:
    session = client.session

    @app.get("/")
    def runs() -> str:
        return runs_page(client, request.args)

    @app.get("/fleet")
    def fleet() -> str:
        return render_template(
            "fleet.html",
            fleet=session.fleet(),
            queues=client.queues(),
            workers=client.workers(),
            locks=client.locks(),
            caps=client.caps(),
            storage=client.storage(),
        )


def _explain(error: DagDispatchError) -> Response:
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 400)
    if request.endpoint == "static":  # It needs no token, and a page names the server.
        return plain("Not found.", 404)
    if request.method == "POST" or request.endpoint == "lines":
        return plain(str(error), status)
    return make_response(
        render_template("problem.html", problem=str(error), away=status >= 500), status
    )
