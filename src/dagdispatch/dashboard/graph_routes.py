"""The addresses under `/graphs`: a graph over time, and its schedule."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Final

from flask import Flask, Response, render_template, request

from dagdispatch.client.client import Client
from dagdispatch.dashboard import schedule_actions
from dagdispatch.dashboard.selection import number
from dagdispatch.dashboard.serving import plain
from dagdispatch.errors import NotFoundError, RefusedError, UsageError
from dagdispatch.queries.attention import unfinished

RUNS: Final = 30
MOST_RUNS: Final = 100


def add_graph_routes(app: Flask, client: Client) -> None:
    @app.get("/graphs")
    def schedules() -> str:
        return render_template("schedules.html", schedules=client.schedules.all())

    @app.get("/graphs/<name>")
    def graph(name: str) -> str:
        """A name that no path can hold comes in the query."""
        return _graph_page(client, request.args.get("name", name), request.args)

    @app.post(f"/graphs/<name>/<any({', '.join(schedule_actions.ACTIONS)}):action>")
    def steer(name: str, action: str) -> Response:
        return plain(schedule_actions.carry_out(client, name, action, request.args))


def _graph_page(client: Client, name: str, query: Mapping[str, str]) -> str:
    schedules, parts = client.schedules.all(), dict[str, Any]()
    own = next((each for each in schedules if each.name == name), None)
    going = [run for run in unfinished(client.session) if name in (run.name, run.schedule)]
    shown = min(number(query, "runs") or RUNS, MOST_RUNS)
    with suppress(*[NotFoundError] if going else []):
        history = parts["history"] = client.history(name, runs=shown, ticks=2 * shown)
        by_tick = all(run.tick for run in history.runs)
        order = sorted(history.runs, key=lambda run: (by_tick and _instant(run.tick), run.created))
        parts |= {"past": order, "more": len(order) == shown < MOST_RUNS and MOST_RUNS}
    if own:
        try:
            parts["plan"] = (
                schedule_actions.plan(client, name, query) if query.get("from") else None
            )
        except (UsageError, RefusedError) as error:
            parts["refusal"] = str(error)
    return render_template(
        "graph.html",
        name=name,
        schedule=own,
        others=[each for each in schedules if each.graph == name != each.name],
        going=going,
        now=client.session.channel.now(),
        **parts,
    )


def _instant(tick: str | None) -> float:
    return datetime.fromisoformat(tick or "").timestamp()
