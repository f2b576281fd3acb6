"""`cancel`, `pause`, `resume`, `mark`, `claim` and `delete`: the commands that steer a run."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from dagdispatch.cli.options import (
    Duration,
    current_env_option,
    json_option,
    open_client,
    open_run,
    server_options,
    steered_run_option,
)
from dagdispatch.cli.terminal import say, say_json
from dagdispatch.errors import UsageError
from dagdispatch.phrases import counted

if TYPE_CHECKING:
    from dagdispatch.client.handle import RunHandle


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
@click.option("--run", "run_id", metavar="ID", help="A run's id, or a unique prefix.")
@click.option("--older-than", type=Duration(), help="Every run that ended so long ago, as in 2d.")
@click.option("--cache", is_flag=True, help="Every cached success, and no run.")
@json_option
@server_options
def delete(
    run_id: str | None,
    older_than: float | None,
    cache: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Remove finished runs now, with their results, logs and folders.

    \b
    Examples:
      dagdispatch delete --run 3f2a
      dagdispatch delete --older-than 2d
    """

    if (run_id is not None) + (older_than is not None) + cache != 1:
        raise UsageError("Give either --run ID or --older-than DURATION, or else --cache.")
    if cache:
        with open_client(url, namespace) as client:
            client.delete_cache()
        say(json.dumps({"deleted": []}) if as_json else "Deleted the cache.")
        return
    if older_than is None:
        (run := open_run(url, namespace, run_id)).delete()
        deleted = [run.id]
    else:
        with open_client(url, namespace) as client:
            deleted = client.delete_runs(older_than)
    if as_json:
        say_json({"deleted": deleted})
    else:
        say([f"Deleted {counted(len(deleted), 'run')}."])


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


@click.command()
@click.argument("task")
@click.argument("state", type=click.Choice(["success", "failed", "skipped"]))
@steered_run_option
@click.option("--result", metavar="JSON", help="The result of a success; - reads standard input.")
@click.option("--token", metavar="T", help="From `claim`: refuse if that claim has ended.")
@click.option("--wait", type=Duration(), help="Give an external task this long to become ready.")
@click.option("--force", is_flag=True, help="Overrule a claim or a decision on an external task.")
@current_env_option
@json_option
@server_options
def mark(
    task: str,
    state: str,
    run_id: str,
    result: str | None,
    token: str | None,
    wait: float | None,
    force: bool,
    current_env: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Report an external task, or overrule any other.

    A running task is stopped first. If TASK had ended, what follows it is decided again.

    \b
    Examples:
      dagdispatch mark approve success --run 3f2a --wait 10m
      dagdispatch mark scan success --run 3f2a --result '{"findings": 0}' --token 9c41d07e
    """
    value = None if result is None else _parse(result)
    run = open_run(url, namespace, run_id)
    run.mark(task, state, value, token, wait, force=force, current_env=current_env)
    if as_json:
        say_json(run.status().as_json() | {"task": task, "marked": state})
    else:
        say(f"Marked {task} as {state} in run {run.id}.")


def _parse(result: str) -> Any:
    try:
        return json.loads(sys.stdin.buffer.read() if result == "-" else result)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"""--result is not JSON: {error}. Text needs quotes of its own: --result '"ok"'"""
        ) from None


@click.command()
@steered_run_option
@click.option("-n", default=1, show_default=True, metavar="N", help="Take at most N tasks.")
@click.option(
    "--lease", type=Duration(), help="Free a task again if it is not marked in time: 90, 10m."
)
@click.option("--wait", type=Duration(), help="With none ready, wait this long for one.")
@click.option("--renew", metavar="TOKEN", help="Take nothing, and start this claim's lease anew.")
@json_option
@server_options
def claim(
    run_id: str,
    n: int,
    lease: float | None,
    wait: float | None,
    renew: str | None,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Take the next ready external tasks of a run.

    They hold their mutexes and caps until `mark` reports them. With none ready it prints no task
    and exits 0.

    \b
    Examples:
      dagdispatch claim --run 3f2a -n 4 --lease 10m --wait 1h --json
      dagdispatch claim --run 3f2a --renew 9c41d07e5b2a8f16
    """
    if renew is not None and (n != 1 or wait is not None):
        raise UsageError("--renew takes no task, so it goes with neither -n nor --wait.")
    run = open_run(url, namespace, run_id)
    claimed = run.claim(n, lease, wait or 0) if renew is None else [run.renew(renew, lease)]
    if as_json:
        say_json(run.status().as_json() | {"tasks": [each.as_json() for each in claimed]})
        return
    for each in claimed:
        facts = {"title": each.title, **each.attributes, "inputs": each.inputs or None}
        say(f"{each.task} (token {each.token})")
        say(
            f"  {k}: {json.dumps(v, ensure_ascii=False)}" for k, v in facts.items() if v is not None
        )
    if not claimed:
        say(f"No external task of run {run.id} is ready.", err=True)
