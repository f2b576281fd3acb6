"""The addresses under `/runs/ID`."""

import json
from posixpath import basename
from urllib.parse import parse_qsl

from flask import Flask, Response, abort, redirect, render_template, request, url_for

from dagdispatch.client.client import Client
from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard.actions import ACTIONS, carry_out
from dagdispatch.dashboard.log_page import log_lines, log_page
from dagdispatch.dashboard.paging import paged
from dagdispatch.dashboard.run_page import run_page
from dagdispatch.dashboard.selection import Selection, number
from dagdispatch.dashboard.serving import download, plain
from dagdispatch.dashboard.templating import link
from dagdispatch.errors import NotFoundError
from dagdispatch.phrases import quoted
from dagdispatch.queries.files import TaskFiles
from dagdispatch.queries.following import attempt_of
from dagdispatch.queries.mirror import Mirrors
from dagdispatch.queries.views import TaskView
from dagdispatch.storage.views import Memory


def add_run_routes(app: Flask, client: Client) -> None:
    mirrors, trees, session = Mirrors(), Memory(), client.session

    def found(id: str) -> RunHandle:
        """A name that may come to mean another run leads to this one's id."""
        handle = client.run(None if id == "latest" else id)
        if handle.id != id:
            _move_to(handle.id)
        return handle

    def files_of(run: RunHandle) -> tuple[TaskView, TaskFiles]:
        view, asked = run.task(_task()), number(request.args, "attempt")
        if asked not in (None, view.record.attempts):
            raise NotFoundError(f"Only the latest attempt of {quoted(view.id)} keeps its files.")
        return view, TaskFiles(session, trees, run.id, view.notes.changes)

    @app.get("/runs/<id>")
    def run(id: str) -> str:
        return run_page(found(id), mirrors, trees, Selection.of(request.args))

    @app.get("/runs/<id>/log")
    def log(id: str) -> str:
        run = found(id)
        if not request.args.get("attempt") and (latest := attempt_of(session, id, _task(), None)):
            _move_to(id, attempt=latest)
        return log_page(run, request.args)

    @app.get("/runs/<id>/lines")
    def lines(id: str) -> str:
        return log_lines(found(id), request.args)

    @app.get("/runs/<id>/log.txt")
    def whole_log(id: str) -> Response:
        run = found(id)
        attempt = attempt_of(session, id, _task(), number(request.args, "attempt"))
        return download(f"{_task()}.{attempt}.log", run.stream_logs(_task(), attempt or None))

    @app.get("/runs/<id>/result.json")
    def result(id: str) -> Response:
        text = json.dumps(found(id).result(_task()))
        return download(f"{_task()}.json", iter([text.encode()]))

    @app.get("/runs/<id>/files")
    def files(id: str) -> str:
        run = found(id)
        view, own = files_of(run)
        return render_template("files.html", run=run.status(), view=view, files=paged(own.listed()))

    @app.get("/runs/<id>/file")
    def file(id: str) -> Response:
        _, own = files_of(found(id))
        # A file's name need not be UTF-8.
        query = dict(parse_qsl(request.query_string.decode("latin-1"), errors="surrogateescape"))
        path = query.get("path", "")
        size, parts = own.read(path)
        return download(basename(path), parts, size)

    @app.post(f"/runs/<id>/<any({', '.join(ACTIONS)}):action>")
    def act(id: str, action: str) -> Response:
        return plain(carry_out(session, id, action, _task(), request.args.get("seen")))


def _task() -> str:
    return request.args.get("task", "")


def _move_to(id: str, **changes: int) -> None:
    address = url_for(request.endpoint or "", id=id)
    abort(redirect(link(address, request.args.to_dict() | changes)))
