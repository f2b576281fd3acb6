"""What becomes of a pending task: it waits, ends without running, expands, or goes to admission."""

from collections.abc import Callable, Iterator
from typing import Any, Final

from dagdispatch.engine import jobs, polls
from dagdispatch.engine.nodes import ANY, MOVE_BYTES, RANK_SHIFT, Group, Node, with_rank
from dagdispatch.engine.run import PAGE, Run, Slices, pages
from dagdispatch.errors import DagDispatchError, ServerError
from dagdispatch.model.errors import ExpansionError, UnknownResultError
from dagdispatch.model.expansion import MAX_TASKS, lookup_for, members, when_is_per_item
from dagdispatch.model.plugins import BUILT_IN_SORTERS
from dagdispatch.model.records import Record, Row, amended, members_note
from dagdispatch.model.references import holds
from dagdispatch.model.rules import RUN, decide
from dagdispatch.model.states import BLOCKED, CANCELLED, FAILED, PENDING, SKIPPED, SUCCESS
from dagdispatch.phrases import counted

FILTER_PERIOD: Final = 1.0
"""Seconds until the filters are asked again about a task that they held back."""


class PluginError(DagDispatchError):
    """A registered function misbehaved. That fails its own run and no other."""


def consider(run: Run, node: Node) -> None:
    """Move a pending task on, if its rule allows. Raises `PluginError`."""
    task, notes = node.policy.task, node.notes
    if node.members is not None:
        _join(run, node)
    elif task.completed and not notes.redo:
        run.settle(node, SUCCESS, notes._replace(how="completed"))
    elif run.header.stopping and run.halts(node):
        run.settle(node, CANCELLED, amended(notes, note=run.header.reason or "cancelled"))
    elif node.decided:
        return
    elif (verdict := verdict_on(run, node)) == RUN:
        node.decided = True
        if node.unfinished:
            node.inputs = ANY
        if (node.unfinished or task.finally_) and notes.ready_at is None:
            run.annotate(node, notes._replace(ready_at=run.context.now))
        if notes.retry_at > run.context.now:
            _wait(run, node, run.retrying, notes.retry_at)
        elif node.policy.resolved:
            run.unresolved.append(node)
        else:
            make_ready(run, node)
    elif verdict is None:
        if notes.ready_at is not None:  # A reset has put back something that it waits for.
            run.annotate(node, notes._replace(ready_at=None))
    elif verdict == BLOCKED and node.cause:
        run.settle(node, BLOCKED, amended(notes, cause=node.cause))
    else:
        note = f"its trigger rule {task.trigger} did not hold"
        run.settle(node, verdict, amended(notes, note=note))


def verdict_on(run: Run, node: Node) -> str | None:
    """What its trigger rule says, or None while it has to wait. Raises `PluginError`."""
    task = node.policy.task
    if task.finally_ and node.group.ordinary:
        return None
    trigger = task.trigger
    if trigger == "all_success" and node.others is None:
        return None if node.unfinished else RUN
    patient = run.policies.patient or task.finally_
    try:
        verdict = decide(trigger, node.policy.rule, node.tally(), node.unfinished, patient=patient)
    except (Exception, SystemExit) as error:
        raise PluginError(f'trigger rule "{trigger}" raised {error!r}') from error
    if verdict not in (RUN, SKIPPED, BLOCKED) and not (verdict is None and node.unfinished):
        raise PluginError(f'trigger rule "{trigger}" gave {verdict!r}, not run, skipped or blocked')
    return verdict


def resolve(run: Run, node: Node, result: Callable[[str], Any]) -> Slices | None:
    """Test the `when` of a task whose rule holds. Give the work of expanding it, if any.

    In a plan no result is known. A `when` that reads one then holds, and such a group is one task.
    """
    row = run.row(node)
    lookup = lookup_for(row.task, run.spec.params, result)
    try:
        try:
            wanted = when_is_per_item(row.task) or holds(row.task.when, lookup)
        except UnknownResultError:
            wanted = True
        if not wanted:
            run.settle(node, SKIPPED, node.notes._replace(note=f"when is false: {row.task.when}"))
            return None
        if _has_to_wait(run, node):
            return None
        if node.policy.expands:
            size, rows = members(row, lookup, run.source.child, run.positions)
            if len(run.nodes) + size > MAX_TASKS:
                raise ExpansionError(f"it would take the run past the limit of {MAX_TASKS:,} tasks")
            return _expand(run, node, rows)
    except UnknownResultError:
        pass
    except ServerError:
        raise
    except DagDispatchError as error:
        run.settle(node, FAILED, node.notes._replace(error=str(error)))
        return None
    make_ready(run, node)
    return None


def _has_to_wait(run: Run, node: Node) -> bool:
    """Whether it must wait for its `delay`, or then for its turn. It holds nothing meanwhile."""
    task, notes, now = node.policy.task, node.notes, run.context.now
    ready = now if notes.ready_at is None else notes.ready_at
    if task.delay and (until := ready + task.delay) > now:
        run.annotate(node, notes._replace(ready_at=ready, retry_at=until))
        _wait(run, node, run.retrying, until)
        return True
    if task.in_order and run.spec.follows_a_tick and node not in run.in_turn:
        run.behind[node] = None
        run.context.changes.order_moved = True
        return True
    return False


def _expand(run: Run, owner: Node, rows: Iterator[Row]) -> Slices:
    """Add the members of `owner`, a page at a time.

    Its own note is stored last. If this is cut off, members without that note are dropped.
    """
    owner.members = group = Group(run.id, owner)
    try:
        for page in _encoded(run, rows):
            if group.nodes:
                yield
            if run.policies.problem:
                raise ExpansionError(run.policies.problem)
            new = run.context.changes_of(run.id).rows
            for row, stored in page:
                new[row.task.id] = stored
                run.enrol(run.add(row, stored))
            run.context.changes.moves += len(page)
    except ServerError:
        raise
    except DagDispatchError as error:
        owner.members = None
        run.settle(owner, FAILED, owner.notes._replace(error=str(error)))
        if group.nodes:
            yield from run.survey()
    else:
        yield from sort(run, group)
        group.reopen()
        run.unexpanded -= 1
        note = members_note(run.row(owner).task, [node.id for node in group.nodes])
        record = Record(PENDING, owner.attempts, notes=owner.notes._replace(members=note))
        run.move(owner, record, f"expanded into {counted(len(group.nodes), 'task')}")
        run.agenda.append(owner)
    run.stop_for_problem()


def _encoded(run: Run, rows: Iterator[Row]) -> Iterator[list[tuple[Row, Any]]]:
    """Each row with its stored form, in pages that are bounded in bytes too."""
    page, size = list[tuple[Row, Any]](), 0
    for row in rows:
        page.append((row, stored := run.source.encode(row)))
        size += len(stored)
        if len(page) == PAGE or size > PAGE * MOVE_BYTES:
            yield page
            page, size = [], 0
    if page:
        yield page


def sort(run: Run, group: Group) -> Slices:
    """Order a group by the run's registered sorter, if it has one. Ties keep their order."""
    name, keyed = run.spec.sorter, list[tuple[Any, int, Node]]()
    if name is None or name in BUILT_IN_SORTERS or run.policies.problem:
        return
    try:
        sorter = run.policies.plugins.sorters[name]
        for page in pages(group.nodes):
            if keyed:
                yield
            keyed += [(sorter(run.row(node).task), node.order, node) for node in page]
        keyed.sort()
    except Exception as error:
        known = name in run.policies.plugins.sorters
        run.policies.problem = f'sorter "{name}" raised {error!r}' if known else str(error)
        return
    for place, (_, order, node) in enumerate(keyed):
        within = with_rank(place << 32 | order & 0xFFFFFFFF, order >> RANK_SHIFT)
        node.order = within if group.owner else with_rank(order, place)


def make_ready(run: Run, node: Node) -> None:
    """Hand a task whose rule and `when` hold to admission. Raises `PluginError`."""
    policy, context = node.policy, run.context
    if run.header.forgotten and node.attempts < run.header.forgotten.get(node.id, 0):
        node.attempts = run.header.forgotten[node.id]
        error = "the server forgot an attempt that had begun, and onLost is fail"
        run.settle(node, FAILED, node.notes._replace(error=error))
        return
    if run.spec.filters:
        if (held := not _passes_filters(run, node)) != node.notes.filtered:
            run.annotate(node, node.notes._replace(filtered=held))
        if held:
            _wait(run, node, run.filtered, context.now + FILTER_PERIOD)
            return
    if not policy.acts:
        run.settle(node, SUCCESS, node.notes)
        return
    node.ready = context.now
    if policy.task.ready_timeout:
        if policy.task.external:
            due = node.notes.due or context.now + policy.task.ready_timeout
            run.annotate(node, node.notes._replace(due=due))
        elif polls.is_overdue(node, context.now):
            jobs.fail_unanswered(run, node)
            return
        if node.notes.due:
            context.timers.set(("time out", node), node.notes.due)
    context.admission.add(run.queues, policy.demand, node, node.order, policy.task.weight)


def wake(run: Run, node: Node) -> None:
    """Its delay is over, its turn has come, or the filters are to be asked again."""
    run.stop_waiting(node)
    node.decided = False
    run.agenda.append(node)
    run.stir()


def fail_run(run: Run, node: Node, error: PluginError) -> None:
    run.stop(FAILED, str(error))
    run.settle(node, FAILED, node.notes._replace(error=str(error)))


def _join(run: Run, node: Node) -> None:
    """An expanded task ends when its members have."""
    if (group := node.members) and not group.unfinished:
        notes = node.notes
        if group.failed:
            cause = group.failed.notes.cause or group.failed.id
            notes = notes._replace(cause=cause, error=f"{cause} failed")
        elif group.cancelled:
            notes = notes._replace(note=run.header.reason)
        run.settle(node, group.outcome, notes)


def _passes_filters(run: Run, node: Node) -> bool:
    task = run.row(node).task
    for name in run.spec.filters:
        try:
            if not run.policies.plugins.filters[name](task):
                return False
        except (Exception, SystemExit) as error:
            raise PluginError(f'filter "{name}" raised {error!r}') from error
    return True


def _wait(run: Run, node: Node, among: dict[Node, None], until: float) -> None:
    among[node] = None
    run.context.changes_of(run.id)
    run.context.timers.set(("wake", node), until)
