"""The `backfill` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import click

from dagdispatch.cli.options import json_option, open_client, server_options
from dagdispatch.cli.terminal import INTERRUPTED, say, say_json
from dagdispatch.errors import UsageError
from dagdispatch.model.states import CANCELLED, FAILED, QUEUED, RUNNING, SUCCESS
from dagdispatch.phrases import counted, elapsed

if TYPE_CHECKING:
    from dagdispatch.client.client import Client
    from dagdispatch.schedules.backfills import Backfill, Progress
    from dagdispatch.schedules.firing import Fired
    from dagdispatch.schedules.history import TickView

_QUIET_TURNS = 5
"""After about so many seconds in which no tick has moved, it says what the oldest waits for."""


@click.command()
@click.argument("name")
@click.option(
    "--from", "from_", metavar="TIME", help="The first day or time, in the schedule's zone."
)
@click.option("--to", metavar="TIME", help="The last. A date includes all of that day.")
@click.option("--max-runs", type=int, metavar="N", help="How many at a time. Default: 1.")
@click.option(
    "--redo", type=click.Choice(["failed", "all"]), help="Also ticks that have had a run."
)
@click.option("--dry-run", is_flag=True, help="List the ticks that would get a run.")
@click.option("--cancel", is_flag=True, help="Cancel its backfills, or their part in that range.")
@click.option("--detach", "-d", is_flag=True, help="Return at once.")
@json_option
@server_options
def backfill(
    name: str,
    from_: str | None,
    to: str | None,
    max_runs: int | None,
    redo: Literal["failed", "all"] | None,
    dry_run: bool,
    cancel: bool,
    detach: bool,
    as_json: bool,
    url: str | None,
    namespace: str,
) -> None:
    """Run the past ticks of the schedule NAME, the oldest first.

    It exits 0 if every tick of the range has succeeded. On a shared server Ctrl-C only stops
    watching, and the same command watches again.

    \b
    Examples:
      dagdispatch backfill nightly --from 2026-11-01 --to 2026-12-31 --max-runs 3
      dagdispatch backfill nightly --cancel
    """
    from dagdispatch.cli.schedule import say_who_fires

    if cancel and (max_runs is not None or redo or dry_run):
        raise UsageError("--cancel takes only --from and --to.")
    with open_client(url, namespace) as client:
        if cancel:
            ticks = client.cancel_backfills(name, from_, to)
            text = f"Cancelled {counted(ticks, 'tick')}." if ticks else "No backfill was going on."
            say_json({"cancelled": ticks}) if as_json else say(text)
            return
        if from_ is None or to is None:
            raise UsageError("A backfill needs --from and --to, such as --from 2026-11-01.")
        most = 1 if max_runs is None else max_runs
        begun = client.backfill(name, from_, to, max_runs=most, redo=redo, dry_run=dry_run)
        say(_plan(begun, dry_run=dry_run), err=True)
        if not dry_run and (detach or url):
            say_who_fires(client)
        plan = {"schedule": name, "planned": begun.planned, "left": begun.left}
        if not (dry_run or detach):
            progress = _see_through(client, begun)
            say_json(plan | vars(progress)) if as_json else say(_summary(progress))
            raise click.exceptions.Exit(not progress.succeeded)
        say_json(plan) if as_json else say(begun.planned if dry_run else [])


def _plan(begun: Backfill, *, dry_run: bool) -> str:
    planned, verb = begun.planned, "would get" if dry_run else "will get"
    span = f", from {planned[0]} to {planned[-1]}" if planned[1:] else ""
    left = f" Left alone: {begun.left:,} with a run, or about to have one." if begun.left else ""
    return f"{counted(len(planned), 'tick')} of {begun.schedule} {verb} a run{span}.{left}"


def _see_through(client: Client, begun: Backfill) -> Progress:
    """A line for each tick that starts or ends. Only a local one is cancelled by Ctrl-C."""

    def tell_of_others(fired: Fired) -> None:
        if fired.schedule != begun.schedule or fired.tick not in known:
            say(str(fired), err=True)

    known, quiet, told = {each.tick: each for each in begun.progress().ticks}, 0, set[object]()
    try:
        for progress in begun.watch(tell_of_others):
            moved = [each for each in progress.ticks if each != known[each.tick]]
            known |= {each.tick: each for each in moved}
            say((_line(each, progress) for each in moved), err=True)
            quiet = 0 if moved else quiet + 1
            if quiet and not quiet % _QUIET_TURNS:
                client.session.patiently(lambda: _explain(client, begun, told))
    except KeyboardInterrupt:
        if client.session.on_demand:
            say(f"Cancelled {counted(begun.cancel(), 'tick')}.", err=True)
        else:
            cancel = client.session.command("backfill", begun.schedule, "--cancel")
            say(f"The backfill goes on. To stop it: {cancel}", err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None
    return progress


def _line(tick: TickView, progress: Progress) -> str:
    total = len(progress.ticks)
    over = total - progress.counts.get(QUEUED, 0) - progress.counts.get(RUNNING, 0)
    took = f" in {elapsed(tick.seconds)}" if tick.seconds is not None else ""
    detail = f" (run {tick.run})" if tick.run else f" ({tick.note})" if tick.note else ""
    return f"[{over:,}/{total:,}] {tick.tick}: {tick.state}{took}{detail}"


def _explain(client: Client, begun: Backfill, told: set[object]) -> None:
    from dagdispatch.cli.rendering import waits

    if run := begun.oldest_run():
        seen = client.run(run).overview()
        causes = [each for each in seen.waiting if not each.for_other_tasks][:3]
        news: object = run, *(r.kind for each in causes for r in each.reasons), *seen.missing
        texts = [*(r.text for r in seen.missing), *(line for e in causes for line in waits(e))]
        lines = [f"{seen.status.label} waits. {text}" for text in texts]
    else:
        view = client.schedules.get(begun.schedule)
        resume = client.session.command("schedule", "resume", view.name)
        lines = [f"Queued ticks wait for `{resume}`."] if view.paused and view.queued else []
        news = (*lines,)
    if news not in told:
        told.add(news)
        say(lines, err=True)


def _summary(progress: Progress) -> list[str]:
    tally = ", ".join(f"{count:,} {state}" for state, count in progress.counts.items())
    bad = [each for each in progress.ticks if each.state != SUCCESS]
    lines = [f"{progress.schedule}, {counted(len(progress.ticks), 'tick')}: {tally}."]
    lines += (
        f"  {each.tick}: {each.state} {each.run or each.note or ''}".rstrip() for each in bad[:10]
    )
    if any(each.state in (FAILED, CANCELLED) for each in bad):
        lines.append("To give those new runs, repeat this with --redo failed.")
    return lines
