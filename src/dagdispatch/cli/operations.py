"""`workers`, `locks`, `cap` and `doctor`: the fleet as an operator sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from dagdispatch.cli.options import json_option, open_client, server_options
from dagdispatch.cli.terminal import say, say_json, table
from dagdispatch.errors import UsageError
from dagdispatch.phrases import amount_of_bytes, duration, some

if TYPE_CHECKING:
    from dagdispatch.queries.fleet import CapView, LockView

_NAMED = 3


@click.command()
@server_options
@json_option
def workers(url: str | None, namespace: str, as_json: bool) -> None:
    """Show the workers, what they run, each queue's backlog, and storage's use.

    \b
    Example:
      dagdispatch workers --redis-url redis://localhost:6379
    """
    from dagdispatch.model.offers import shown, size_of

    with open_client(url, namespace) as client:
        views, queues, leader = client.workers(), client.queues(), client.session.fleet().leader
        storage = client.storage()
    if as_json:
        dispatcher = leader and {"host": leader.host, "pid": leader.pid}
        say_json({"dispatcher": dispatcher, "workers": views, "queues": queues, "storage": storage})
        return
    rows = [
        (
            *(each.name, each.host, each.pid, each.state, each.slots, ",".join(each.queues)),
            ", ".join(
                f"{name} {shown(name, each.held.get(name, 0))}/{shown(name, size_of(offered))}"
                for name, offered in each.offer.items()
            )
            or "-",
            some([holder.task for holder in each.running], most=_NAMED) or "-",
        )
        for each in views
    ]
    heads = "WORKER", "HOST", "PID", "STATE", "SLOTS", "QUEUES", "HELD/OFFERED", "RUNNING"
    click.echo(table(heads, rows) if rows else "No worker is up.")
    say([f"{each.name} is unfit: {each.trouble}" for each in views if each.trouble])
    say([f"{w.name} takes no jobs of shipped runs. {w.no_storage}" for w in views if w.no_storage])
    if queues:
        loads = [(q.name, q.workers, q.slots, q.in_flight, q.backlog) for q in queues]
        click.echo("\n" + table(("QUEUE", "WORKERS", "SLOTS", "IN FLIGHT", "READY"), loads))
    limit = f" of {amount_of_bytes(storage.limit)}" if storage.limit else ""
    say(["", f"Storage in {storage.location} holds {amount_of_bytes(storage.used)}{limit}."])
    if not url:
        click.echo("Each local run brings its own workers.")
        return
    leads = f"The dispatcher on {leader.host} (pid {leader.pid})" if leader else "No dispatcher"
    click.echo(f"{leads} leads.")


@click.command()
@server_options
@json_option
def locks(url: str | None, namespace: str, as_json: bool) -> None:
    """Show who holds each mutex, and who waits for it.

    \b
    Example:
      dagdispatch locks --json
    """

    with open_client(url, namespace) as client:
        views, now = client.locks(), client.session.channel.now()
    if as_json:
        say_json({"locks": views})
    elif views:
        heads = "MUTEX", "HELD BY", "RUN", "HOST", "FOR", "WAITING"
        click.echo(table(heads, (_lock_row(lock, now) for lock in views)))
    else:
        click.echo("No mutex is held or waited for.")


def _lock_row(lock: LockView, now: float) -> tuple[str, ...]:

    names = [f"{waiter.task} ({waiter.run})" for waiter in lock.waiters]
    waiting = some(names, sum(waiter.count for waiter in lock.waiters), _NAMED) or "-"
    if holder := lock.holder:
        host, held = holder.host or holder.worker or holder.state, max(0, now - holder.since)
        return lock.mutex, holder.task, holder.run, host, duration(held), waiting
    free = f"free, kept for {lock.reserved_for[1]}" if lock.reserved_for else "free"
    return lock.mutex, free, "-", "-", "-", waiting


@click.command()
@click.argument("name", required=False)
@click.argument("limit", metavar="[N]", type=float, required=False)
@click.option("--clear", is_flag=True, help="Lift the operator's limit on NAME.")
@click.option("--budget", is_flag=True, help="NAME is a budget, not a category.")
@server_options
@json_option
def cap(
    name: str | None,
    limit: float | None,
    clear: bool,
    budget: bool,
    url: str | None,
    namespace: str,
    as_json: bool,
) -> None:
    """Show the caps, budgets and rates in force, or limit NAME to N across all runs.

    A change applies at once and stays until it is cleared. It stops nothing that is in flight,
    and a smaller limit in a graph still holds.

    \b
    Examples:
      dagdispatch cap
      dagdispatch cap deploy 0        # hold the category back
      dagdispatch cap deploy --clear
      dagdispatch cap --budget memory_gb 48
    """

    if clear and (name is None or limit is not None):
        raise UsageError("--clear takes a NAME and no number: dagdispatch cap NAME --clear.")
    with open_client(url, namespace) as client:
        if name is not None and (clear or limit is not None):
            client.set_cap(name, limit, budget=budget)
        views = [view for view in client.caps() if name in (None, view.name)]
    if as_json:
        say_json({"caps": views})
    elif views:
        heads = "NAME", "KIND", "LIMIT", "USED", "READY", "OPERATOR'S LIMIT", "HELD BY"
        click.echo(table(heads, map(_cap_row, views)))
    else:
        click.echo("No limit is in force" + ("." if name is None else " for that name."))


def _cap_row(view: CapView) -> tuple[object, ...]:
    limit = f"{view.limit:.12g}" + (f"/{view.period:g}s" if view.period else "")
    operator = "-" if view.operator is None else f"{view.operator:.12g}"
    held = some([f"{each.task} ({each.run})" for each in view.holders], most=_NAMED) or "-"
    return view.name, view.kind, limit, f"{view.used:.12g}", view.waiting, operator, held


@click.command()
@click.option("--all", "every", is_flag=True, help="Audit every finished run, not the latest 100.")
@server_options
@json_option
def doctor(every: bool, url: str | None, namespace: str, as_json: bool) -> None:
    """Audit the stored state, and warn of what endangers it or its storage.

    It changes nothing, and is safe while runs are going. It exits with 0 when the audit holds,
    whatever the warnings, and with 1 when it does not. Confirming a stall takes about 15 seconds.

    \b
    Example:
      dagdispatch doctor --redis-url redis://localhost:6379
    """

    with open_client(url, namespace) as client:
        checkup = client.doctor(finished=None if every else 100)
    if as_json:
        say_json({"ok": checkup.ok, **vars(checkup)})
    else:
        for label, lines in (("warning", checkup.warnings), ("violation", checkup.violations)):
            say(f"{label}: {line}" for line in lines)
        click.echo("The audit holds." if checkup.ok else "The audit does not hold.")
    raise SystemExit(0 if checkup.ok else 1)
