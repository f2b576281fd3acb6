"""`logs` and `events`: what tasks wrote, and what happened to them."""

from __future__ import annotations

import json
from codecs import IncrementalDecoder
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_run, run_option, server_options
from dagdispatch.cli.terminal import Relay, say, say_json, utf8_decoder
from dagdispatch.errors import UsageError
from dagdispatch.phrases import some

if TYPE_CHECKING:
    from dagdispatch.client.handle import RunHandle
    from dagdispatch.model.records import Event
    from dagdispatch.storage.logs import Gap


@click.command()
@click.argument("tasks", metavar="[TASK]...", nargs=-1)
@run_option
@click.option("--attempt", type=int, metavar="N", help="Show this attempt. Default: the latest.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the tasks end.")
@click.option(
    "--output",
    type=click.Choice(["grouped", "prefixed"]),
    help="How to tell several tasks apart. Default: grouped, and prefixed with --follow.",
)
@json_option
@server_options
def logs(
    tasks: tuple[str, ...],
    run_id: str | None,
    attempt: int | None,
    follow: bool,
    output: str | None,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Print what tasks wrote to their standard output and error.

    With no TASK it prints all, and for a matrix, a fan-out or a child graph its members. Of one
    task, a pipe or file gets the exact bytes.

    \b
    Examples:
      dagdispatch logs build --follow
      dagdispatch logs build --run 3f2a --attempt 1
      dagdispatch logs --output prefixed | grep -i warning
    """
    from dagdispatch.queries.output import stands_for_others

    run = open_run(url, namespace, run_id)
    if len(tasks) == 1 and not (output or stands_for_others(run.session, run.id, tasks[0])):
        _of_one(run, tasks[0], attempt, follow=follow, as_json=as_json)
    elif attempt is not None:
        raise UsageError("--attempt is for one task, alone and with no --output.")
    else:
        mode = output or ("prefixed" if follow else "grouped")
        _of_many(run, tasks, mode, follow=follow, as_json=as_json)


def _of_one(run: RunHandle, task: str, attempt: int | None, *, follow: bool, as_json: bool) -> None:
    from dagdispatch.queries.following import follow_output, whole_output

    silent = not follow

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
    else:
        relay = Relay()
        for chunk in chunks:
            relay.write([chunk])
        relay.write((), final=True)
    if silent:
        say(f"{task} has no output. {run.why(task).reasons[0].text}", err=True)


def _of_many(
    run: RunHandle, tasks: Sequence[str], mode: str, *, follow: bool, as_json: bool
) -> None:
    from dagdispatch.queries.output import PREFIXED, Layout, Outputs

    outputs = Outputs(run.session, run.id, tasks, live=mode == PREFIXED)
    turns = outputs.until_the_end() if follow else [outputs.latest()]
    if not as_json:
        layout, relay = Layout(mode), Relay()
        for pieces in turns:
            relay.write(layout.text(pieces))
        if not (relay.has_written or follow):
            say(f"There is no output of {some(tasks) or f'run {run.id}'}.", err=True)
        return
    decoders = defaultdict[str, IncrementalDecoder](utf8_decoder)
    whole = defaultdict[str, list[str]](list)
    for task, _, data in (piece for pieces in turns for piece in pieces):
        if (text := decoders[task].decode(data, final=not data)) and follow:
            say_json({"run": run.id, "task": task, "output": text})
        elif text:
            whole[task].append(text)
    if not follow:
        say_json({"run": run.id, "tasks": {task: "".join(each) for task, each in whole.items()}})


def _decoded(chunks: Iterable[bytes]) -> Iterable[str]:
    decoder = utf8_decoder()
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
