"""The `report` command."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import nlargest
from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_run, run_option, server_options
from dagdispatch.cli.terminal import say_json, table
from dagdispatch.phrases import amount_of_bytes, duration

if TYPE_CHECKING:
    from dagdispatch.queries.report import TimeReport

_STEPS = 20
_LABELS = {
    "running": "running",
    "paused": "paused",
    "dispatch": "in the dispatcher",
    "maxParallel": "waiting for maxParallel",
    "order": "waiting for the previous tick",
    "requests": "waiting for room on a worker",
}


@click.command()
@run_option
@server_options
@json_option
def report(run_id: str | None, url: str | None, namespace: str, as_json: bool) -> None:
    """Show where a run's time went: the path that bounded it, the slowest tasks, slot use.

    \b
    Example:
      dagdispatch report --run 3f2a
    """
    made = open_run(url, namespace, run_id).report()
    if as_json:
        say_json(made)
    else:
        click.echo("\n\n".join(_sections(made)))


def _label(kind: str) -> str:
    return _LABELS.get(kind, f"waiting for a {kind}")


def _sections(made: TimeReport) -> Iterator[str]:

    def short(seconds: float) -> str:
        return duration(round(seconds, 3))

    yield f"Run {made.run}: {made.state} after {short(made.seconds)}."
    if not made.path:
        return
    shares = ((_label(kind), short(s), f"{s / made.seconds:.0%}") for kind, s in made.split.items())
    yield table(("THE TIME WENT TO", "TIME", "SHARE"), shares)
    longest = {step.task for step in nlargest(_STEPS, made.path, key=lambda s: s.ended - s.ready)}
    rows = []
    for step in made.path:
        if step.task in longest:
            waits = [(k, s) for k, s in step.seconds.items() if k != "running" and s >= 0.001]
            waited = ", ".join(f"{kind} {short(seconds)}" for kind, seconds in waits) or "-"
            rows.append((step.task, step.state, short(step.seconds.get("running", 0)), waited))
    cut = f"\nThe {_STEPS} longest of {len(made.path):,} steps; --json gives them all."
    heads = "PATH THAT BOUNDED IT", "STATE", "RAN", "WAITED FOR"
    yield table(heads, rows) + (cut if len(made.path) > _STEPS else "")
    if made.slowest:
        slowest = ((t.task, t.state, short(t.seconds), t.attempts) for t in made.slowest)
        yield table(("SLOWEST TASKS", "STATE", "RAN", "ATTEMPTS"), slowest)
    if made.misjudged:
        sizes = ((m.task, *map(amount_of_bytes, (m.requested, m.peak))) for m in made.misjudged)
        yield table(("MEMORY FAR FROM ITS REQUEST", "REQUESTED", "PEAK"), sizes)
    slots = made.slots
    yield (
        f"Slots in use: {slots.mean:.1f} on average, {slots.peak} at most, "
        f"for {short(slots.busy_seconds)} of work."
    )
