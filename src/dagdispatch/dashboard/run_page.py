"""Gathers a run's page."""

import json
import shlex
from typing import Any, NamedTuple

from flask import render_template

from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard.diagram import draw
from dagdispatch.dashboard.paging import paged
from dagdispatch.dashboard.selection import Selection
from dagdispatch.dashboard.timeline import chart
from dagdispatch.errors import NotFoundError, RefusedError, StorageAwayError, StorageError
from dagdispatch.model.records import Header
from dagdispatch.model.states import SUCCESS
from dagdispatch.queries.files import ChangedFile, TaskFiles
from dagdispatch.queries.following import attempt_of
from dagdispatch.queries.mirror import Mirrors
from dagdispatch.queries.results import has_json
from dagdispatch.queries.steering import actions_for_run, actions_for_task
from dagdispatch.queries.views import TaskView, Why
from dagdispatch.storage.views import Memory


class Panel(NamedTuple):
    """One task in full."""

    view: TaskView
    why: Why
    attempt: int
    possible: dict[str, str]
    files: list[ChangedFile]
    no_files: str | None
    """Why they cannot be listed."""
    is_json: bool
    """It has a result that can be downloaded."""

    @property
    def action(self) -> str | None:
        task = self.view.task
        action = task.run or task.call or task.graph
        return action if action is None or isinstance(action, str) else shlex.join(action)

    @property
    def result(self) -> str | None:
        result = self.view.result
        return (
            None
            if result is None or self.view.state != SUCCESS
            else json.dumps(result, ensure_ascii=False)
        )


def run_page(run: RunHandle, mirrors: Mirrors, trees: Memory, selection: Selection) -> str:
    session = run.session
    # Read first, so that the buttons carry no later state than the page shows.
    header = session.runs.summary(run.id).header
    overview, fleet = run.overview(), session.fleet()
    parts = _side(run, header, trees, selection)
    with mirrors.current(session.runs, run.id) as mirror:
        if selection.view == "graph":
            parts["diagram"] = draw(mirror, selection)
        elif selection.view == "timeline":
            report = mirror.report(session.runs, fleet.now)
            parts["timeline"] = chart(mirror, selection, report, overview)
        else:
            parts["listed"] = paged(mirror.by_urgency(selection.matches(mirror)))
        parts |= {"possible": actions_for_run(header, mirror), "lost": fleet.lapsed}
        return render_template(
            "run.html",
            overview=overview,
            selection=selection,
            mirror=mirror,
            now=fleet.now,
            **parts,
        )


def _side(run: RunHandle, header: Header, trees: Memory, selection: Selection) -> dict[str, Any]:
    if selection.task is None:
        return {}
    try:
        view = run.task(selection.task)
        attempt = attempt_of(run.session, run.id, view.id, selection.attempt)
    except NotFoundError as error:
        # A graph's history has one row for all instances of a matrix, and that is no task.
        return {} if selection.related == ("like", selection.task) else {"not_found": str(error)}
    try:
        files, no_files = TaskFiles(run.session, trees, run.id, view.notes.changes).listed(), None
    except (RefusedError, StorageError, StorageAwayError) as error:
        files, no_files = [], str(error)
    why = run.why(view.id)
    is_json = view.result is not None and has_json(run.session.runs.reader.result(run.id, view.id))
    possible = actions_for_task(header, view, why)
    return {"panel": Panel(view, why, attempt, possible, files, no_files, is_json)}
