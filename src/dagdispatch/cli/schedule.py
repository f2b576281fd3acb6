"""The `schedule` commands."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

import click

from dagdispatch.cli.options import json_option, param_option, server_options, ship_option
from dagdispatch.cli.terminal import say, say_json, table

if TYPE_CHECKING:
    from dagdispatch.schedules.schedules import ScheduleView

_POLL = 0.5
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
@click.option("--cron", required=True, metavar="EXPR", help="Minute, hour, day, month, weekday.")
@click.option("--timezone", default="UTC", show_default=True, metavar="ZONE", help="Of --cron.")
@click.option("--name", metavar="NAME", help="Default: the graph's name.")
@param_option
@click.option(
    "--overlap",
    type=click.Choice(["skip", "allow"]),
    default="skip",
    show_default=True,
    help="What a tick does while the last run has not ended.",
)
@click.option("--replace", is_flag=True, help="Replace the schedule of that name, if there is one.")
@ship_option
@server_options
@json_option
def add(
    file: str,
    cron: str,
    timezone: str,
    name: str | None,
    params: Sequence[str],
    overlap: Literal["skip", "allow"],
    replace: bool,
    ship: bool,
    url: str | None,
    namespace: str,
    as_json: bool,
) -> None:
    """Check FILE and keep it as it is now, to be run at each tick.

    Each run gets its tick's time as the parameter `tick`.

    \b
    Example:
      dagdispatch schedule add nightly.yaml --cron "30 2 * * mon-fri" -p region=eu
    """
    from dagdispatch.client.client import Client
    from dagdispatch.manifest.loading import load
    from dagdispatch.manifest.prepare import parse_params

    graph = load(file)
    say(graph.settings.notes, err=True)
    with Client(url, namespace) as client:
        added = client.schedules.add(
            graph,
            cron,
            timezone=timezone,
            name=name,
            params=parse_params(params),
            overlap=overlap,
            replace=replace,
            ship=ship,
            say=partial(say, err=True),
        )
        if not url:
            click.echo(_LOCAL, err=True)
        elif not client.session.fleet().leader:
            click.echo("No dispatcher is up. Schedules fire once one is.", err=True)
    if as_json:
        say_json(added)
    else:
        click.echo(f"{added.name} next runs at {added.next}.")


@schedule.command("list")
@server_options
@json_option
def list_(url: str | None, namespace: str, as_json: bool) -> None:
    """Show each schedule, its next tick, and what became of its last.

    \b
    Example:
      dagdispatch schedule list
    """
    from dagdispatch.client.client import Client

    with Client(url, namespace) as client:
        views = client.schedules.all()
    if as_json:
        say_json({"schedules": views})
    elif views:
        click.echo(table(("NAME", "CRON", "ZONE", "OVERLAP", "NEXT", "LAST"), map(_row, views)))
    else:
        click.echo("There is no schedule.")
    if any(view.overdue for view in views):
        click.echo("A tick is overdue. Is a dispatcher up?" if url else _LOCAL, err=True)


def _row(view: ScheduleView) -> tuple[str, ...]:
    last = view.last.outcome if view.last else "-"
    return view.name, view.cron, view.timezone, view.overlap, view.next, last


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
    from dagdispatch.client.client import Client

    with Client(url, namespace) as client:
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
    from dagdispatch.client.client import Client

    def fire() -> None:
        for fired in client.schedules.fire_due():
            if as_json:
                say_json(fired)
            else:
                click.echo(fired)

    with Client(url, namespace) as client, suppress(KeyboardInterrupt):
        if not once:
            names = ", ".join(view.name for view in client.schedules.all()) or "none yet"
            click.echo(f"Firing schedules ({names}). Ctrl-C stops.", err=True)
        fire()
        while not once:
            time.sleep(_POLL)
            client.session.patiently(fire)
