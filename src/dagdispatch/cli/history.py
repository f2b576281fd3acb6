"""The `history` command."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_client, server_options
from dagdispatch.cli.terminal import say, say_json, table
from dagdispatch.phrases import counted, elapsed

if TYPE_CHECKING:
    from dagdispatch.schedules.history import TaskHistory, TickView


@click.command()
@click.argument("name")
@click.option("--since", metavar="WHEN", help="Only from then on: 30d, 2027-01-02.")
@json_option
@server_options
def history(name: str, since: str | None, as_json: bool, url: str | None, namespace: str) -> None:
    """Show how the tasks and ticks of a graph or schedule have fared.

    It outlives the runs.

    \b
    Example:
      dagdispatch history nightly --since 30d
    """

    with open_client(url, namespace) as client:
        found = client.history(name, since=since)
    if as_json:
        say_json(found)
        return
    redone = f", {found.redone:,} of them redone" if found.redone else ""
    older = "" if found.complete else " Older ones are forgotten."
    say(f"{name}: {counted(found.counted, 'run')} ended{redone}.{older}")
    if executed := [each for each in found.tasks if each.runs]:
        heads = "TASK", "RUNS", "FAILED", "RETRIED", "MEDIAN", "P95", "SLOWED"
        click.echo("\n" + table(heads, map(_task_row, executed)))
    if found.ticks:
        click.echo(
            "\n" + table(("TICK", "OUTCOME", "RUN", "TOOK", "NOTE"), _tick_rows(found.ticks))
        )
    if found.more_ticks:
        say("Older ticks are left out." + ("" if since else " --since lists more."), err=True)


def _task_row(task: TaskHistory) -> Sequence[object]:
    counts = (task.failures, task.failure_rate), (task.retries, task.retry_rate)
    rates = (f"{count:,} ({rate:.0%})" if count else "-" for count, rate in counts)
    times = ("-" if each is None else elapsed(each) for each in (task.median, task.p95))
    return task.task, task.runs, *rates, *times, f"{task.slowed:g}x" if task.slowed else ""


def _tick_rows(ticks: list[TickView]) -> Iterator[Sequence[object]]:
    """Neighbours that have no run, for the same reason, share a row."""
    for _, alike in groupby(ticks, lambda each: (each.state, each.run, each.note, each.late)):
        tick, *older = alike
        notes = (
            tick.note,
            tick.late and "late",
            tick.redone and f"redone {counted(tick.redone, 'time')}",
            older and f"{len(older):,} more like it, back to {older[-1].tick}",
        )
        took = "" if tick.seconds is None else elapsed(tick.seconds)
        yield tick.tick, tick.state, tick.run or "", took, "; ".join(map(str, filter(None, notes)))
