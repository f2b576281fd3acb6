"""`debug`: one task of a run, again, in this terminal."""

import json
import signal
import sys

import click

from dagdispatch.cli.options import json_option, open_run, run_option, server_options
from dagdispatch.cli.terminal import exit_cleanly_on, say, say_json

_LONGEST_RESULT = 2000


@click.command()
@click.argument("task")
@run_option
@click.option("--pdb", is_flag=True, help="Stop in pdb where a call raises.")
@click.option("--shell", is_flag=True, help="Open a shell in the task's place.")
@click.option(
    "--code",
    metavar="DIR",
    help="The project's folder. Default: this one if it is that, or the one that was submitted.",
)
@json_option
@server_options
def debug(
    task: str,
    run_id: str | None,
    pdb: bool,
    shell: bool,
    code: str | None,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Run TASK here, with the inputs and files that it had, and today's code.

    It records nothing and holds no limit. It exits with 1 if the task fails.

    \b
    Examples:
      dagdispatch debug load --run 3f2a --pdb
      dagdispatch debug 'build[2]' --run 3f2a --shell
    """
    exit_cleanly_on(signal.SIGTERM, signal.SIGHUP)
    ended = open_run(url, namespace, run_id).debug(
        task,
        pdb=pdb,
        shell=shell,
        code=code,
        stdout=sys.stderr.fileno() if as_json else None,
        say=lambda text: say(text.split("\n"), err=True),
    )
    if as_json:
        say_json(ended)
    elif not shell:
        why = ended.error or ended.note
        say(f"{ended.state:<9} {task}" + (f" ({why})" if why else ""), err=True)
        if ended.result is not None:
            text = json.dumps(ended.result, ensure_ascii=False)
            say(
                f"Its result: {text[:_LONGEST_RESULT]}{'...' * (len(text) > _LONGEST_RESULT)}",
                err=True,
            )
    raise SystemExit(1 if ended.state == "failed" else 0)
