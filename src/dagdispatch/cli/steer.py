"""`cancel`, `pause` and `resume`: stopping a run and letting it go on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_run, server_options, steered_run_option
from dagdispatch.cli.terminal import say, say_json

if TYPE_CHECKING:
    from dagdispatch.client import RunHandle


@click.command()
@steered_run_option
@click.option("--force", is_flag=True, help="Stop `finally` tasks too.")
@json_option
@server_options
def cancel(run_id: str, force: bool, as_json: bool, url: str | None, namespace: str) -> None:
    """Stop a run. Only its `finally` tasks still start.

    Running tasks get SIGTERM, then SIGKILL. It returns at once; `wait` waits until they are gone.

    \b
    Example:
      dagdispatch cancel --run 3f2a
    """
    run = open_run(url, namespace, run_id)
    _tell(run, run.cancel(force=force), "cancel", "is being cancelled", as_json)


@click.command()
@steered_run_option
@json_option
@server_options
def pause(run_id: str, as_json: bool, url: str | None, namespace: str) -> None:
    """Start no more tasks of a run. Running ones finish.

    \b
    Example:
      dagdispatch pause --run 3f2a
    """
    run = open_run(url, namespace, run_id)
    _tell(run, run.pause(), "pause", "is paused", as_json)


@click.command()
@steered_run_option
@json_option
@server_options
def resume(run_id: str, as_json: bool, url: str | None, namespace: str) -> None:
    """Let a paused run go on.

    \b
    Example:
      dagdispatch resume --run 3f2a
    """
    run = open_run(url, namespace, run_id)
    _tell(run, run.resume(), "resume", "goes on", as_json)


def _tell(run: RunHandle, applied: bool, request: str, effect: str, as_json: bool) -> None:
    if as_json:
        say_json(run.status().as_json() | {"applied": applied})
    elif applied:
        say(f"Run {run.id} {effect}.")
    else:
        say(f"The {request} of run {run.id} is recorded; the next dispatcher applies it.")
    if not applied:
        say([each.text for each in run.overview().missing if each.kind == "dispatcher"], err=True)
