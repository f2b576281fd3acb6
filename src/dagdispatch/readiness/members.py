"""Adding to a live run the tasks that a `forEach` or `graph` task stands for."""

from collections.abc import Callable, Sequence

from dagdispatch.graph.task import Task
from dagdispatch.phrases import counted
from dagdispatch.readiness.nodes import Group, Node
from dagdispatch.readiness.records import Record, members_note
from dagdispatch.readiness.run import Chore, Run, pages
from dagdispatch.readiness.states import FAILED, PENDING

Encoder = Callable[[int, int, Task, str], bytes]
"""Makes the stored row of a member from its position, rank, definition and group."""


def expand(
    run: Run, owner: Node, members: Sequence[Task], ranks: Sequence[int], row: Encoder
) -> Chore:
    """Add what `owner` stands for. Its note comes last: without that, they are orphans."""
    engine = run.engine
    owner.members = group = Group(run, owner)
    for page in pages(zip(members, ranks, strict=True)):
        if group.nodes:
            yield
        rows = engine.decisions.of(run).rows
        for task, rank in page:
            rows[task.id] = stored = row(run.positions, rank, task, owner.id)
            run.enrol(run.add(task, run.positions, rank, owner.id, stored))
        engine.decisions.moves += len(page)
    group.reopen()
    run.unexpanded -= 1
    notes = owner.notes.copy()
    notes["members"] = members_note(run.parse(owner.row), members)
    text = f"expanded into {counted(len(members), 'task')}"
    run.move(owner, Record(PENDING, owner.attempts, notes=notes), text)
    run.agenda.append(owner)
    if run.policies.problem:
        engine.stop(run, FAILED, run.policies.problem, force=True)
