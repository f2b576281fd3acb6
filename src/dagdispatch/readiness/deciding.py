"""What becomes of a pending task: it waits, ends without running, or is offered a slot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from dagdispatch.errors import DagDispatchError
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.records import Notes
from dagdispatch.readiness.rules import RUN, decide
from dagdispatch.readiness.states import BLOCKED, CANCELLED, FAILED, SKIPPED, SUCCESS

if TYPE_CHECKING:
    from dagdispatch.readiness.run import Run

FILTER_PERIOD: Final = 1.0
"""Seconds until the filters are asked again about a task that they held back."""


class PluginError(DagDispatchError):
    """A registered function misbehaved. That fails its own run and no other."""


def consider(run: Run, node: Node) -> None:
    """Move a pending task on, if its rule allows."""
    task = node.policy.task
    if node.members is not None:
        _join(run, node)
    elif task.completed and "redo" not in node.notes:
        run.settle(node, SUCCESS, {"how": "completed"})
    elif run.header.stopping and run.halts(node):
        run.settle(node, CANCELLED, {"note": run.header.reason or "cancelled"})
    elif node.decided or (verdict := verdict_on(node)) is None:
        return
    elif verdict == RUN:
        node.decided = True
        if node.unfinished:
            node.plain_inputs = False
        if node.notes and node.notes.get("retry_at", 0) > run.engine.now:
            _wait(run, node, run.retrying, node.notes["retry_at"])
        elif node.policy.expands or task.when is not None:
            run.questions.append(node)
            run.engine.asking[run] = None
        else:
            offer(run, node)
    elif verdict == BLOCKED and node.cause:
        run.settle(node, BLOCKED, {"cause": node.cause})
    else:
        run.settle(node, verdict, {"note": f"its trigger rule {task.trigger} did not hold"})


def verdict_on(node: Node) -> str | None:
    """What its trigger rule says, or None while it has to wait. Raises `PluginError`."""
    task = node.policy.task
    if task.finally_ and node.group.ordinary:
        return None
    trigger = task.trigger
    if trigger == "all_success" and node.others is None:
        return None if node.unfinished else RUN
    try:
        verdict = decide(trigger, node.policy.rule, node.tally(), node.unfinished)
    except (Exception, SystemExit) as error:
        raise PluginError(f'trigger rule "{trigger}" raised {error!r}') from error
    if verdict not in (RUN, SKIPPED, BLOCKED) and not (verdict is None and node.unfinished):
        raise PluginError(f'trigger rule "{trigger}" gave {verdict!r}, not run, skipped or blocked')
    return verdict


def offer(run: Run, node: Node) -> None:
    """A task may go ahead: its rule and its `when` hold. Raises `PluginError`."""
    policy = node.policy
    if run.spec.filters and not _passes_filters(run, node):
        _wait(run, node, run.filtered, run.engine.now + FILTER_PERIOD)
    elif policy.acts:
        node.ready = run.engine.now
        if policy.task.ready_timeout:
            run.engine.start_timeout(node, policy.task.ready_timeout)
        run.engine.admission.offer(run.share, policy.demand, node, node.order, policy.task.weight)
    else:
        run.settle(node, SUCCESS, {})


def fail_run(run: Run, node: Node, error: PluginError) -> None:
    run.engine.stop(run, FAILED, str(error))
    run.settle(node, FAILED, {"error": str(error)})


def _join(run: Run, node: Node) -> None:
    """An expanded task ends when its members have."""
    members = node.members
    if members and not members.unfinished:
        notes: Notes = {}
        if members.failed:
            notes["cause"] = members.failed.notes.get("cause", members.failed.id)
            notes["error"] = f"{notes['cause']} failed"
        run.settle(node, members.outcome, notes)


def _passes_filters(run: Run, node: Node) -> bool:
    task = run.parse(node.row)
    for name in run.spec.filters:
        try:
            if not run.policies.plugins.filters[name](task):
                return False
        except (Exception, SystemExit) as error:
            raise PluginError(f'filter "{name}" raised {error!r}') from error
    return True


def _wait(run: Run, node: Node, among: dict[Node, None], until: float) -> None:
    engine = run.engine

    def wake() -> None:
        del among[node]
        node.decided = False
        run.agenda.append(node)
        engine.decisions.of(run)
        engine.attend(run)

    among[node] = None
    engine.decisions.of(run)
    engine.timers.set(node, until, wake)
