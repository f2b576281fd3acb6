"""`pull`: the files that a shipped run has changed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_run, run_option, server_options
from dagdispatch.cli.terminal import say, say_json
from dagdispatch.phrases import counted, quoted, some

if TYPE_CHECKING:
    from dagdispatch.storage.pull import Pulled


@click.command()
@click.argument("tasks", metavar="[TASK]...", nargs=-1)
@run_option
@click.option(
    "--to",
    type=click.Path(file_okay=False),
    default=".",
    metavar="DIR",
    help="The folder to write into. Default: this one.",
)
@click.option("--force", is_flag=True, help="Also replace files that differ from those sent.")
@click.option("--run-dir", is_flag=True, help="Take the files in DAGDISPATCH_RUN_DIR instead.")
@json_option
@server_options
def pull(
    tasks: tuple[str, ...],
    run_id: str | None,
    to: str,
    force: bool,
    run_dir: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Write the files that a shipped run, or some of its tasks, changed.

    It exits with 1 if a file was left out because tasks wrote different things there.

    \b
    Examples:
      dagdispatch pull --run 3f2a
      dagdispatch pull test --run 3f2a --to reports
    """
    run = open_run(url, namespace, run_id)
    pulled = run.pull(tasks, to=to, force=force, run_dir=run_dir)
    if as_json:
        say_json({"run": run.id, **vars(pulled)})
    raise SystemExit(
        0 if tell(pulled, "the current folder" if to == "." else to, err=as_json) else 1
    )


def tell(pulled: Pulled, folder: str, *, err: bool) -> bool:
    """False if some files were left out."""
    deleted = f", and deleted {len(pulled.deleted):,}" if pulled.deleted else ""
    say(f"Pulled {counted(len(pulled.written), 'file')} into {folder}{deleted}.", err=err)
    if pulled.conflicts:
        listed = [
            f"{quoted(path)} (by {some(by, most=3)})" for path, by in pulled.conflicts.items()
        ]
        hint = "To take one task's, name it: dagdispatch pull TASK"
        say(f"Left out, since tasks wrote different things: {some(listed)}. {hint}", err=True)
    return not pulled.conflicts
