"""`plan` and `graph`: what a graph will do, and what it looks like."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import (
    exec_option,
    json_option,
    offer_option,
    open_client,
    open_run,
    param_option,
    server_options,
)
from dagdispatch.cli.terminal import say
from dagdispatch.errors import UsageError

if TYPE_CHECKING:
    from dagdispatch.model.graph import Graph
    from dagdispatch.submission.forecast import Forecast

_goal_option = click.option(
    "--goal", "goals", metavar="ID", multiple=True, help="Only this task and its ancestors."
)


@click.command()
@click.argument("file")
@click.option(
    "--workers",
    "-j",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="Simulate N slots, and show a timeline. Default: unlimited.",
)
@param_option
@exec_option
@_goal_option
@click.option(
    "--plugin",
    "plugins",
    metavar="MODULE",
    multiple=True,
    help="Import a module that registers rules, sorters or filters.",
)
@offer_option("Plan for one worker that has this for `requests`")
@click.option("--cached", is_flag=True, help="Also say which tasks would run, and why.")
@json_option
@server_options
def plan(
    file: str,
    workers: int | None,
    params: Sequence[str],
    exec: str | None,
    goals: Sequence[str],
    plugins: Sequence[str],
    offer: dict[str, str],
    cached: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Show what a run of FILE would do, and how long it would take.

    \b
    Examples:
      dagdispatch plan graph.yaml
      dagdispatch plan graph.yaml --workers 8 --goal report -p day=2027-01-02
    """
    from dagdispatch.machine import offer_with
    from dagdispatch.manifest.prepare import parse_params, prepare
    from dagdispatch.model.plugins import load_plugins
    from dagdispatch.planning.plan import make_plan
    from dagdispatch.planning.plan_text import describe

    load_plugins(plugins)
    graph, values = _load(file), parse_params(params)
    offered = offer_with(offer) if offer else None
    made, found = make_plan(prepare(graph, values, goals, exec), workers, offered), None
    if cached:
        with open_client(url, namespace) as client:
            found = client.plan_cached(graph, params=values, goal=goals, exec=exec)
    if as_json:
        more = {} if found is None else {"cache": {id: vars(each) for id, each in found.items()}}
        click.echo(json.dumps(made.as_json() | more))
    else:
        click.echo(describe(made))
        say(() if found is None else _forecast(found))
    if made.deadlock:
        raise UsageError("This graph cannot finish. Raise the limits that its tasks lack.")


def _forecast(found: Mapping[str, Forecast]) -> Iterator[str]:
    counts = Counter(each.outcome for each in found.values())
    yield ""
    hits, certain, possible = (counts[each] for each in ("cached", "runs", "may run"))
    yield f"Cached: {hits:,}. Would run: {certain:,}. May run: {possible:,}."
    yield from (f"  {e.outcome:<8} {id}: {e.reason}" for id, e in found.items() if e.reason)


@click.command()
@click.argument("file", required=False)
@click.option(
    "--format", type=click.Choice(["mermaid", "dot"]), default="mermaid", show_default=True
)
@_goal_option
@click.option("--run", "run_id", metavar="ID", help="Draw a run, coloured by its tasks' states.")
@json_option
@server_options
def graph(
    file: str | None,
    format: str,
    goals: Sequence[str],
    run_id: str | None,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Draw FILE, or a run, as Mermaid or DOT. With neither, draw the latest run.

    \b
    Examples:
      dagdispatch graph graph.yaml
      dagdispatch graph --run 3f2a --format dot | dot -Tsvg > run.svg
    """
    from dagdispatch.model.expansion import joined
    from dagdispatch.model.records import Row
    from dagdispatch.planning import drawing

    states: dict[str, str] = {}
    if file is None:
        if goals:
            raise UsageError("--goal needs a FILE; a run is drawn whole.")
        views = open_run(url, namespace, run_id).tasks(results=False)
        states = {id: view.state for id, view in views.items()}
        needs = joined({id: Row(view.task, 0, 0, view.group) for id, view in views.items()})
        tasks = [view.task.with_keys(depends_on=needs[id]) for id, view in views.items()]
    elif run_id:
        raise UsageError("Give a FILE or --run, not both: a run knows its own graph.")
    else:
        loaded = _load(file)
        tasks = list((loaded.subgraph_for(goals) if goals else loaded).tasks.values())
    if as_json:
        click.echo(json.dumps(drawing.as_json(tasks, states)))
    else:
        click.echo(drawing.draw(tasks, format, states))


def _load(file: str) -> Graph:
    from dagdispatch.manifest.checker import load

    loaded = load(file)
    say(loaded.settings.notes, err=True)
    return loaded
