"""A log's page, and the lines that the script fills it with."""

from collections.abc import Mapping

from flask import render_template

from dagdispatch.client.handle import RunHandle
from dagdispatch.dashboard.selection import number
from dagdispatch.errors import UsageError
from dagdispatch.queries.log_lines import Log, Page

LONGEST_SEARCH = 200


def log_page(run: RunHandle, query: Mapping[str, str]) -> str:
    log = _log(run, query)
    asked = {"at": number(query, "at", least=0), "q": _sought(query)}
    return render_template(
        "log.html", run=run.status(), view=run.task(query["task"]), log=log, **asked
    )


def log_lines(run: RunHandle, query: Mapping[str, str]) -> str:
    log = _log(run, query)
    page, replaces = _choose(log, query)
    return render_template(
        "lines.html",
        run=run.id,
        task=query["task"],
        log=log,
        page=page,
        replaces=replaces,
        at=number(query, "at", least=0),
        q=_sought(query),
    )


def _log(run: RunHandle, query: Mapping[str, str]) -> Log:
    return Log(run.session, run.id, query.get("task", ""), number(query, "attempt"))


def _sought(query: Mapping[str, str]) -> str:
    if len(text := query.get("q", "")) > LONGEST_SEARCH:
        raise UsageError(f"A search is {LONGEST_SEARCH} characters at most.")
    return text


def _choose(log: Log, query: Mapping[str, str]) -> tuple[Page, bool]:
    """The page that is asked for, and whether it replaces the lines that are shown."""
    at, before, after = (number(query, name, least=0) for name in ("at", "before", "after"))
    line = number(query, "line")
    if text := _sought(query):
        return log.search(text, after or 0, line), after is None
    if before is not None:
        return log.before(before), False
    if after is None:
        return log.last() if at is None else log.around(at), True
    page = log.after(after, line)
    return (log.last(), True) if page.more and "follow" in query else (page, False)
