"""`submit`, `retry` and `wait`: the commands that see a run through to its end."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from dagdispatch.cli.options import (
    Duration,
    current_env_option,
    exec_option,
    json_option,
    offer_option,
    open_run,
    param_option,
    run_option,
    server_options,
    ship_option,
    steered_run_option,
)
from dagdispatch.cli.terminal import say, say_json
from dagdispatch.collector import importing
from dagdispatch.errors import RefusedError, UsageError
from dagdispatch.phrases import counted

if TYPE_CHECKING:
    from dagdispatch.cli.progress import Echo
    from dagdispatch.client.handle import RunHandle
    from dagdispatch.queries.views import Status

_slots_option = click.option(
    "-j",
    "--jobs",
    "slots",
    type=click.IntRange(min=1),
    metavar="N",
    help="Run N tasks at once (local only). Default: one for each CPU.",
)
_detach_option = click.option(
    "--detach", "-d", is_flag=True, help="Print the run's id and return at once."
)
_output_option = click.option(
    "--output",
    type=click.Choice(["failed", "grouped", "prefixed"]),
    default="failed",
    show_default=True,
    help="Whose output to print: failures' last lines, each task's as it ends, or all as it comes.",
)


@click.command()
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@_slots_option
@param_option
@click.option("--goal", multiple=True, metavar="ID", help="Run only this task and its ancestors.")
@exec_option
@click.option("--external", is_flag=True, help="Leave tasks that have no action to `claim`.")
@click.option("--key", metavar="K", help="The same key gives the same run, while that is kept.")
@click.option("--fail-fast", is_flag=True, help="Stop the run at its first failure.")
@click.option("--no-cache", is_flag=True, help="Run cached tasks again.")
@click.option("--resume", metavar="RUN", help="Keep the unchanged successes of an earlier run.")
@ship_option
@offer_option("What a local run has for `requests`")
@click.option("--pull", is_flag=True, help="At the end, write its files into the graph's folder.")
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="MODULE",
    help="Load a module or .py file that registers rules, sorters or filters (local only).",
)
@click.option("--cancel-on-exit", is_flag=True, help="Cancel the run if this command ends first.")
@_output_option
@_detach_option
@json_option
@server_options
def submit(
    file: str,
    slots: int | None,
    params: tuple[str, ...],
    plugins: tuple[str, ...],
    external: bool,
    pull: bool,
    cancel_on_exit: bool,
    output: str,
    detach: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
    **settings: Any,
) -> None:
    """Run the graph in FILE, and exit with its outcome.

    FILE is YAML, JSON, FILE.py or FILE.py:NAME. With no --redis-url it starts all that it needs on
    this machine, and Ctrl-C cancels the run. On a shared server Ctrl-C only stops watching.

    \b
    Examples:
      dagdispatch submit graph.yaml -j 8 -p day=2027-01-02
      run=$(dagdispatch submit graph.yaml --detach --redis-url redis://localhost:6379)
    """
    _check_detach(detach, output, cancel_on_exit=cancel_on_exit)
    if not url:
        from dagdispatch.local.spawning import start_ahead

        start_ahead(namespace)
    with importing():
        from dagdispatch.cli.progress import see_through
        from dagdispatch.client.client import Client
        from dagdispatch.manifest.checker import load
        from dagdispatch.manifest.prepare import parse_params, with_external
        from dagdispatch.queries.following import Events
        from dagdispatch.submission.shipping import folder_of
        from dagdispatch.submission.submit import plugin_files

    with Client(url, namespace) as client:
        client.session.check_options(slots, plugins)
        given = parse_params(params)
        plugins = plugin_files(plugins)  # The file may name the rules that they register.
        graph = load(file)
        graph = with_external(graph, settings["exec"]) if external else graph
        shipped = client.session.server.shared and (settings["ship"] or graph.settings.ship)
        if pull and (detach or (client.session.server.shared and not shipped)):
            raise UsageError("--pull waits for a shipped run: it needs `ship`, and no --detach.")
        finish = partial(_pull, folder_of(graph)) if pull and shipped else None
        run = client.submit(
            graph,
            params=given,
            slots=slots,
            plugins=plugins,
            detach=detach,
            cancel_on_exit=cancel_on_exit,
            say=partial(say, err=True),
            **settings,
        )
        del graph
        tied = cancel_on_exit and not run.joined
        if settings["resume"] is not None:
            from dagdispatch.submission.resume import what_was_kept

            say(what_was_kept(run.session, run.id), err=True)
        events = Events(run.session, run.id)
        if run.joined:
            events.skip()
            say(_earlier(run.status()), err=True)
        elif not detach:
            say(f"Run {run.id} submitted.", err=True)
        if detach:
            _hand_over(run, as_json)
        else:
            echo = _echo(run, output, as_json)
            see_through(run, events, as_json=as_json, finish=finish, echo=echo, tied=tied)


def _check_detach(detach: bool, output: str, *, cancel_on_exit: bool = False) -> None:
    if detach and cancel_on_exit:
        raise UsageError("--cancel-on-exit would end the run at once with --detach. Give one.")
    if detach and output != "failed":
        raise UsageError("--detach prints no output. Give --output to `wait`.")


def _echo(run: RunHandle, output: str, as_json: bool, *, earlier: bool = True) -> Echo | None:
    from dagdispatch.cli.progress import Echo

    return None if output == "failed" else Echo(run, output, err=as_json, earlier=earlier)


def _pull(folder: str, run: RunHandle) -> bool:
    from dagdispatch.cli.pull import tell

    try:
        return tell(run.pull(to=folder), folder, err=True)
    except RefusedError as error:
        again = run.session.command("pull", "--run", run.id, "--to", folder, "--force")
        say([str(error), f"To replace them: {again}"], err=True)
        return False


def _earlier(status: Status) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(status.ended or status.created))
    what = f"ran before, and ended at {when}" if status.ended else f"was submitted at {when}"
    return f"Nothing was submitted: run {status.run} has this key. It {what}."


@click.command()
@steered_run_option
@click.option(
    "--from",
    "from_",
    multiple=True,
    metavar="TASK",
    help="Also redo this task and its descendants, even if it succeeded.",
)
@_slots_option
@current_env_option
@_output_option
@_detach_option
@json_option
@server_options
def retry(
    run_id: str,
    from_: tuple[str, ...],
    slots: int | None,
    current_env: bool,
    output: str,
    detach: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Run again what failed, and wait as `submit` does.

    Cancelled and blocked tasks run too, and successes are kept. A failure that `allowFailure`
    tolerated is redone only by --from.

    \b
    Examples:
      dagdispatch retry --run 3f2a
      dagdispatch retry --run 3f2a --from build
    """
    from dagdispatch.cli.progress import see_through
    from dagdispatch.queries.following import Events

    _check_detach(detach, output)
    run = open_run(url, namespace, run_id)
    events, echo = Events(run.session, run.id), _echo(run, output, as_json, earlier=False)
    events.skip()
    if reset := run.retry(from_, slots=slots, detach=detach, current_env=current_env):
        say(f"Retrying {counted(reset, 'task')} of run {run.id}.", err=True)
    else:
        hint = "To redo a success or a tolerated failure, name it with --from."
        say(f"Nothing to retry in run {run.id}. {hint}", err=True)
    if detach:
        _hand_over(run, as_json)
    else:
        see_through(run, events, as_json=as_json, echo=echo)


@click.command()
@run_option
@click.option(
    "--timeout", type=Duration(), help="Give up after this long, with exit code 1: 90, 10m, 2h."
)
@_output_option
@json_option
@server_options
def wait(
    run_id: str | None,
    timeout: float | None,
    output: str,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Wait for a run to end, and exit with its outcome.

    On a shared server --run is required, since the latest run may be someone else's. Ctrl-C only
    stops watching.

    \b
    Example:
      dagdispatch wait --run 3f2a --timeout 1h
    """
    from dagdispatch.cli.progress import see_through
    from dagdispatch.queries.following import Events

    if url and run_id is None:
        raise UsageError("On a shared server, wait needs --run ID. `dagdispatch runs` lists them.")
    run = open_run(url, namespace, run_id)
    events = Events(run.session, run.id)
    events.skip()
    see_through(run, events, as_json=as_json, timeout=timeout, echo=_echo(run, output, as_json))


def _hand_over(run: RunHandle, as_json: bool) -> None:
    if not run.session.on_demand:
        say([reason.text for reason in run.overview().missing], err=True)
    if as_json:
        say_json(run.status().as_json())
    else:
        say(run.id)
