"""Gathers a run's page."""

import json
import shlex
from typing import Any, Final, NamedTuple

from flask import render_template

from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard.diagram import draw
from dagdispatch.dashboard.selection import Selection
from dagdispatch.dashboard.timeline import chart
from dagdispatch.errors import NotFoundError
from dagdispatch.model.states import PENDING
from dagdispatch.queries.following import attempt_of
from dagdispatch.queries.mirror import Mirror, Mirrors
from dagdispatch.queries.overview import last_lines
from dagdispatch.queries.views import TaskView, Why

PAGE_SIZE: Final = 100
LOG_LINES: Final = 300


class Panel(NamedTuple):
    """One task in full."""

    view: TaskView
    why: Why
    attempt: int
    log: list[str]

    @property
    def action(self) -> str | None:
        task = self.view.task
        action = task.run or task.call or task.graph
        return action if action is None or isinstance(action, str) else shlex.join(action)

    @property
    def result(self) -> str | None:
        result = self.view.result
        return None if result is None else json.dumps(result, ensure_ascii=False)

    @property
    def approvable(self) -> bool:
        return awaits_approval(self.view, self.why)


def awaits_approval(view: TaskView, why: Why) -> bool:
    ready = any(reason.kind == "external" for reason in why.reasons)
    return view.task.external and ready and view.state == PENDING


def run_page(run: RunHandle, mirrors: Mirrors, selection: Selection) -> str:
    overview, now = run.overview(), run.session.channel.now()
    parts = _side(run, selection)
    with mirrors.current(run.session.runs, run.id) as mirror:
        if selection.view == "graph":
            parts["diagram"] = draw(mirror, selection)
        elif selection.view == "timeline":
            report = mirror.report(run.session.runs, now)
            parts["timeline"] = chart(mirror, selection, report, overview)
        else:
            parts |= _table(mirror, selection)
        return render_template(
            "run.html", overview=overview, selection=selection, mirror=mirror, now=now, **parts
        )


def _side(run: RunHandle, selection: Selection) -> dict[str, Any]:
    if selection.task is None:
        return {}
    try:
        view = run.task(selection.task)
        attempt = attempt_of(run.session, run.id, view.id, selection.attempt)
        log = last_lines(run.session.runs.output(run.id, view.id, attempt).end, LOG_LINES)
    except NotFoundError as error:
        return {"not_found": str(error)}
    return {"panel": Panel(view, run.why(view.id), attempt, log)}


def _table(mirror: Mirror, selection: Selection) -> dict[str, Any]:
    tasks = mirror.by_urgency(selection.matches(mirror))
    pages = max(1, -(-len(tasks) // PAGE_SIZE))
    page = min(selection.page, pages)
    listed = tasks[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    return {"listed": listed, "found": len(tasks), "page": page, "pages": pages}
