"""`status`, `why` and `runs`: how runs are doing."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from dagdispatch.cli.options import json_option, open_client, open_run, run_option, server_options
from dagdispatch.cli.terminal import is_terminal, live, say, say_json, table
from dagdispatch.phrases import counted, elapsed

if TYPE_CHECKING:
    from dagdispatch.client.client import Client
    from dagdispatch.client.handle import RunHandle
    from dagdispatch.queries.views import Overview

_WATCH_PERIOD = 0.5


@click.command()
@run_option
@click.option("--tasks", is_flag=True, help="List every task too.")
@click.option("--watch", "-w", is_flag=True, help="Keep showing it until the run ends.")
@json_option
@server_options
def status(
    run_id: str | None, tasks: bool, watch: bool, as_json: bool, url: str | None, namespace: str
) -> None:
    """Show what runs, what failed, and what waits and why.

    It exits 0 whenever it can answer, and needs no dispatcher.

    \b
    Examples:
      dagdispatch status
      dagdispatch status --run 3f2a --tasks --json
    """
    run = open_run(url, namespace, run_id)
    from dagdispatch.cli import rendering

    overview = _watch(run, as_json) if watch else run.overview()
    if as_json:
        listed = {task: view.as_json() for task, view in run.tasks().items()} if tasks else None
        say_json(overview.as_json() | ({} if listed is None else {"tasks": listed}))
        return
    say(rendering.whole(overview))
    if tasks:
        rows = rendering.task_rows(run.tasks(results=False))
        click.echo("\n" + table(("TASK", "STATE", "ATTEMPTS", "TIME", "DETAIL"), rows))


def _watch(run: RunHandle, as_json: bool) -> Overview:
    """Show the run until it has ended, and return how it did."""
    from dagdispatch.cli import rendering
    from dagdispatch.cli.progress import overviews

    if is_terminal(err=False) and not as_json:
        with live(err=False) as (redraw, _):
            for overview in overviews(run, _WATCH_PERIOD):
                redraw(rendering.whole(overview))
        return overview
    shown = None
    for overview in overviews(run, 2 * _WATCH_PERIOD):
        if overview.status.ended is None and shown != (overview.status, overview.missing):
            shown = overview.status, overview.missing
            if as_json:
                say_json(overview.as_json())
            else:
                say([*rendering.whole(overview), ""])
    return overview


@click.command()
@click.argument("task")
@run_option
@json_option
@server_options
def why(task: str, run_id: str | None, as_json: bool, url: str | None, namespace: str) -> None:
    """Say why TASK waits, or why it ended as it did.

    \b
    Example:
      dagdispatch why deploy
    """
    answer = open_run(url, namespace, run_id).why(task)
    if as_json:
        say_json(answer.as_json())
    else:
        say([f"{task}: {answer.state}", *(f"  {reason.text}" for reason in answer.reasons)])


@click.command()
@click.argument("name", required=False)
@click.option(
    "--state",
    metavar="STATE",
    help="running, paused, success, failed, cancelled, late, or approval for those that await one.",
)
@click.option("--since", metavar="WHEN", help="Submitted since then: 7d, 2027-01-02.")
@click.option("--until", metavar="WHEN", help="Submitted up to then.")
@click.option("-p", "--param", "params", multiple=True, metavar="K=V", help="With this parameter.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 10_000),
    default=20,
    show_default=True,
    metavar="N",
    help="How many runs to list.",
)
@json_option
@server_options
def runs(
    params: tuple[str, ...], as_json: bool, url: str | None, namespace: str, **filters: Any
) -> None:
    """List the latest runs, the newest first; with NAME, those of that graph or schedule.

    \b
    Examples:
      dagdispatch runs -n 5
      dagdispatch runs nightly --state failed --since 7d -p region=eu
    """
    from dagdispatch.cli.rendering import fraction, state_of

    wanted = {}
    if params:
        from dagdispatch.manifest.prepare import parse_params

        wanted = parse_params(params)
    with open_client(url, namespace) as client:
        found = client.find_runs(params=wanted, **filters).runs
        notes = [*_late_ticks(client, filters["name"])] if filters["state"] == "late" else []
    rows = [
        (
            *(each.run, each.label, state_of(each), fraction(each)),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.created)),
            elapsed(each.ended - each.started) if each.ended else "",
        )
        for each in found
    ]
    if as_json:
        say_json([each.as_json() for each in found])
    elif rows:
        click.echo(table(("RUN", "NAME", "STATE", "ENDED TASKS", "SUBMITTED", "TOOK"), rows))
    elif params or any(filters[each] for each in ("name", "state", "since", "until")):
        say("No run fits.", err=True)
    else:
        say("There is no run yet. Start one with: dagdispatch submit FILE", err=True)
    for note in notes:
        say(note, err=True)


def _late_ticks(client: Client, wanted: str | None) -> Iterator[str]:
    for each in client.schedules.all():
        if wanted in (None, each.name, each.graph) and (each.after or each.queued):
            past = client.history(each.name)
            if late := sum(tick.late and not tick.run for tick in past.ticks):
                ticks = ("at least " if past.more_ticks else "") + counted(late, "late tick")
                command = client.session.command("history", each.name)
                yield f"{each.name} has {ticks} with no run. See: {command}"
