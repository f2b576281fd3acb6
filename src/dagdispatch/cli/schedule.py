"""The `schedule` commands."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from dagdispatch.cli.options import (
    json_option,
    open_client,
    param_option,
    server_options,
    ship_option,
)
from dagdispatch.cli.terminal import say, say_json, table

if TYPE_CHECKING:
    from dagdispatch.client.client import Client
    from dagdispatch.schedules.firing import Fired
    from dagdispatch.schedules.schedules import ScheduleView

_LOCAL = "Without a shared server, schedules fire only while `dagdispatch schedule run` is running."


@click.group()
def schedule() -> None:
    """Run a graph by the clock.

    \b
    Example:
      dagdispatch schedule add nightly.yaml --cron "30 2 * * *" --timezone Europe/Paris
    """


@schedule.command()
@click.argument("file")
@click.option("--cron", metavar="EXPR", help="Minute, hour, day, month, weekday.")
@click.option("--timezone", metavar="ZONE", help="Of --cron. Default: UTC.")
@click.option(
    "--after",
    multiple=True,
    metavar="NAME",
    help="In place of --cron: run when this schedule's run of a tick succeeds.",
)
@click.option("--name", metavar="NAME", help="Default: the graph's name.")
@param_option
@click.option(
    "--overlap",
    type=click.Choice(["skip", "queue", "allow"]),
    help="What a tick does while the last run has not ended. "
    "Default: skip; with --after or inOrder, queue.",
)
@click.option(
    "--catch-up",
    type=click.Choice(["latest", "all"]),
    help="Which ticks get a run, of those that were missed. Default: latest; with inOrder, all.",
)
@click.option("--replace", is_flag=True, help="Replace the schedule of that name, if there is one.")
@ship_option
@server_options
@json_option
def add(
    file: str, params: Sequence[str], url: str | None, namespace: str, as_json: bool, **options: Any
) -> None:
    """Check FILE and keep it as it is now, to be run at each tick.

    Each run gets its tick's time as the parameter `tick`.

    \b
    Example:
      dagdispatch schedule add nightly.yaml --cron "30 2 * * mon-fri" -p region=eu
      dagdispatch schedule add report.yaml --after nightly
    """
    from dagdispatch.manifest.checker import load
    from dagdispatch.manifest.prepare import parse_params

    graph = load(file)
    say(graph.settings.notes, err=True)
    with open_client(url, namespace) as client:
        added = client.schedules.add(
            graph, params=parse_params(params), say=partial(say, err=True), **options
        )
        say_who_fires(client)
    if as_json:
        say_json(added)
    else:
        say(_outlook(added))


def say_who_fires(client: Client) -> None:
    if client.session.on_demand:
        say(_LOCAL, err=True)
    elif not client.session.fleet().leader:
        say("No dispatcher is up. Schedules fire once one is.", err=True)


def _outlook(view: ScheduleView) -> str:
    if view.paused:
        return f"{view.name} is paused."
    when = f"at {view.next}" if view.next else f"after {' and '.join(view.after)}"
    return f"{view.name} next runs {when}."


@schedule.command("list")
@server_options
@json_option
def list_(url: str | None, namespace: str, as_json: bool) -> None:
    """Show each schedule, its next tick, and what became of its last.

    \b
    Example:
      dagdispatch schedule list
    """

    with open_client(url, namespace) as client:
        views = client.schedules.all()
    if as_json:
        say_json({"schedules": views})
    elif views:
        click.echo(table(("NAME", "CRON", "ZONE", "OVERLAP", "NEXT", "LAST"), map(_row, views)))
        say(
            f"{view.name} is backfilling {each.first} to {each.last}: "
            f"{each.started:,} of {each.total:,} started."
            for view in views
            for each in view.backfills
        )
    else:
        click.echo("There is no schedule.")
    if any(view.overdue for view in views):
        click.echo("A tick is overdue. Is a dispatcher up?" if url else _LOCAL, err=True)


def _row(view: ScheduleView) -> tuple[str, ...]:
    last = view.last.outcome if view.last else "-"
    next = ("paused" if view.paused else view.next or "-") + (
        f", {view.queued:,} queued" * bool(view.queued)
    )
    cron = view.cron or f"after {', '.join(view.after)}"
    return view.name, cron, view.timezone, view.overlap, next, last


@schedule.command()
@click.argument("name")
@server_options
@json_option
def pause(name: str, url: str | None, namespace: str, as_json: bool) -> None:
    """Skip a schedule's ticks until `resume`. Its runs and backfills go on.

    \b
    Example:
      dagdispatch schedule pause nightly
    """

    with open_client(url, namespace) as client:
        view = client.schedules.pause(name)
    say_json(view) if as_json else say(_outlook(view))


@schedule.command()
@click.argument("name")
@server_options
@json_option
def resume(name: str, url: str | None, namespace: str, as_json: bool) -> None:
    """Go on from the next tick. `backfill` runs those that were skipped.

    \b
    Example:
      dagdispatch schedule resume nightly
    """

    with open_client(url, namespace) as client:
        view = client.schedules.resume(name)
    say_json(view) if as_json else say(_outlook(view))


@schedule.command()
@click.argument("name")
@server_options
@json_option
def trigger(name: str, url: str | None, namespace: str, as_json: bool) -> None:
    """Start a run now, with this second as its tick, and return at once.

    \b
    Example:
      dagdispatch schedule trigger nightly
    """

    with open_client(url, namespace) as client:
        fired = client.schedules.trigger(name)
    say_json(fired) if as_json else say(str(fired))
    if not fired.run:
        raise click.exceptions.Exit(1)


@schedule.command()
@click.argument("name")
@server_options
@json_option
def remove(name: str, url: str | None, namespace: str, as_json: bool) -> None:
    """Remove a schedule. Runs that it has started go on.

    \b
    Example:
      dagdispatch schedule remove nightly
    """

    with open_client(url, namespace) as client:
        client.schedules.remove(name)
    if as_json:
        say_json({"removed": name})
    else:
        click.echo(f"Removed {name}.")


@schedule.command()
@click.option("--once", is_flag=True, help="Fire what is due, and exit.")
@server_options
@json_option
def run(once: bool, url: str | None, namespace: str, as_json: bool) -> None:
    """Fire the schedules until interrupted, and print a line for each tick.

    Local schedules need this, and their tasks get its environment. On a shared server the
    dispatcher does it.

    \b
    Example:
      dagdispatch schedule run
    """

    def tell(fired: Fired) -> None:
        say_json(fired) if as_json else say(str(fired))

    with open_client(url, namespace) as client, suppress(KeyboardInterrupt):
        if not once:
            names = ", ".join(view.name for view in client.schedules.all()) or "none yet"
            click.echo(f"Firing schedules ({names}). Ctrl-C stops.", err=True)
            client.schedules.keep_firing(tell)
        for fired in client.schedules.fire_due():
            tell(fired)
