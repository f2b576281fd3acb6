"""`plan` and `graph`: what a graph will do, and what it looks like."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import exec_option, json_option, open_run, param_option, server_options
from dagdispatch.cli.terminal import say
from dagdispatch.errors import UsageError

if TYPE_CHECKING:
    from dagdispatch.model.graph import Graph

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
@json_option
def plan(
    file: str,
    workers: int | None,
    params: Sequence[str],
    exec: str | None,
    goals: Sequence[str],
    plugins: Sequence[str],
    as_json: bool,
) -> None:
    """Show what a run of FILE would do, and how long it would take.

    \b
    Examples:
      dagdispatch plan graph.yaml
      dagdispatch plan graph.yaml --workers 8 --goal report -p day=2027-01-02
    """
    from dagdispatch.manifest.prepare import parse_params, prepare
    from dagdispatch.model.plugins import load_plugins
    from dagdispatch.planning.plan import make_plan
    from dagdispatch.planning.plan_text import describe

    load_plugins(plugins)
    made = make_plan(prepare(_load(file), parse_params(params), goals, exec), workers)
    click.echo(json.dumps(made.as_json()) if as_json else describe(made))
    if made.deadlock:
        raise UsageError("This graph cannot finish. Raise the limits that its tasks lack.")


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
