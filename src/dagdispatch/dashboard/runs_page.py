"""Gathers the list of runs."""

import re
import shlex
from collections.abc import Mapping
from typing import Any, Final

from flask import render_template

from dagdispatch.client.client import Client
from dagdispatch.errors import UsageError
from dagdispatch.phrases import quoted
from dagdispatch.queries.attention import needs, unfinished
from dagdispatch.queries.runs import STATES, RunPage

LISTED: Final = 50
FILTERS: Final = ("graph", "state", "since", "until", "params")


def runs_page(client: Client, query: Mapping[str, str]) -> str:
    session, parts = client.session, dict[str, Any]()
    given = {name: query.get(name, "").strip() for name in (*FILTERS, "after")}
    try:
        page = client.find_runs(
            given["graph"] or None,
            state=given["state"] or None,
            since=_in_utc(given["since"], "00:00"),
            until=_in_utc(given["until"], "23:59:59.999999"),
            params=_params(given["params"]),
            limit=LISTED,
            after=given["after"] or None,
        )
    except UsageError as error:
        page, parts["refusal"] = RunPage([]), str(error)
    if not any(given.values()):
        going, listed = unfinished(session), {run.run for run in page.runs}
        parts["needs"] = needs(session, going)
        parts["older"] = [run for run in going if page.next and run.run not in listed]
    return render_template(
        "runs.html",
        page=page,
        given=given,
        filters=any(map(given.get, FILTERS)),
        STATES=STATES,
        fleet=session.fleet(),
        queues=client.queues(),
        workers=client.workers(),
        **parts,
    )


def _in_utc(text: str, time: str) -> str | None:
    """The page shows times in UTC, so its days are UTC's."""
    return f"{text}T{time}Z" if re.fullmatch(r"\d{4}-\d\d-\d\d", text) else text or None


def _params(text: str) -> dict[str, str]:
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        raise UsageError(
            f"Write parameters as day=3 title='two words', not {quoted(text)}."
        ) from None
