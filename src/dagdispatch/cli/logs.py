"""`logs` and `events`: what tasks wrote, and what happened to them."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_run, run_option, server_options
from dagdispatch.cli.terminal import is_terminal, say, say_json
from dagdispatch.phrases import printable

if TYPE_CHECKING:
    from dagdispatch.model.records import Event
    from dagdispatch.storage.logs import Gap

_HARMLESS = re.compile(r"([\n\r\t]|\x1b\[[0-9;]*[mK])")
"""Layout and colours. Any other control sequence could retitle, query or clear a terminal."""


@click.command()
@click.argument("task")
@run_option
@click.option("--attempt", type=int, metavar="N", help="Show this attempt. Default: the latest.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the task ends.")
@json_option
@server_options
def logs(
    task: str,
    run_id: str | None,
    attempt: int | None,
    follow: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Print what TASK wrote to its standard output and error.

    A pipe or file gets the exact bytes. Any part that is missing is named on standard error.

    \b
    Examples:
      dagdispatch logs build --follow
      dagdispatch logs build --run 3f2a --attempt 1
    """
    from dagdispatch.queries.following import follow_output, whole_output

    run, silent = open_run(url, namespace, run_id), not follow

    def written(parts: Iterable[bytes | Gap]) -> Iterable[bytes]:
        nonlocal silent
        for part in parts:
            silent = False
            if isinstance(part, bytes):
                yield part
            else:
                say(f"[... {part} ...]", err=True)

    chunks = written(
        (follow_output if follow else whole_output)(run.session, run.id, task, attempt)
    )
    if as_json:
        for text in _decoded(chunks) if follow else ["".join(_decoded(chunks))]:
            say_json({"run": run.id, "task": task, "output": text})
    elif is_terminal(err=False):
        for text in _decoded(chunks):
            parts = enumerate(_HARMLESS.split(text))
            click.echo("".join(part if at % 2 else printable(part) for at, part in parts), nl=False)
    else:
        for chunk in chunks:
            click.echo(chunk, nl=False)
    if silent:
        say(f"{task} has no output. {run.why(task).reasons[0].text}", err=True)


def _decoded(chunks: Iterable[bytes]) -> Iterable[str]:
    """A character may be split between two chunks."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    yield from map(decoder.decode, chunks)
    if rest := decoder.decode(b"", final=True):
        yield rest


@click.command()
@run_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@json_option
@server_options
def events(
    run_id: str | None, follow: bool, as_json: bool, url: str | None, namespace: str
) -> None:
    """Print every transition of a run and its tasks.

    With --json, each line is one object.

    \b
    Example:
      dagdispatch events --follow --json
    """
    run = open_run(url, namespace, run_id)
    happened = run.events(follow=follow)
    lines = (json.dumps(each._asdict()) if as_json else _line(each) for each in happened)
    if follow:
        for line in lines:
            say(line)
    else:
        say(lines)


def _line(event: Event) -> str:
    when = datetime.fromtimestamp(event.time).isoformat(" ", "milliseconds")
    attempt = f" (attempt {event.attempt})" if event.attempt > 1 else ""
    text = f": {event.text}" if event.text else ""
    return f"{when} {event.state:<9} {event.task or '(the run)'}{attempt}{text}"
