"""A graph with every fan-out and child graph that is known before a run written out."""

from typing import Final, NamedTuple

from dagdispatch.graph.dag import Graph
from dagdispatch.graph.errors import ExpansionError
from dagdispatch.graph.expansion import lookup_for, members
from dagdispatch.graph.references import result_ids
from dagdispatch.graph.task import Task
from dagdispatch.planning.progress import condition_of, no_result

MOST_UNFOLDED: Final = 1_000_000


class Unfolded(NamedTuple):
    graph: Graph
    origins: list[int]
    """For each task, the number of the task in the original graph that it comes from."""
    groups: set[str]
    """Tasks that now only wait for their members."""
    open_ended: list[str]
    """Groups whose members depend on a result. They stay one task each."""


def unfold(graph: Graph) -> Unfolded:
    pending = list(enumerate(graph.tasks.values()))
    if not any(task.expands for _, task in pending):
        return Unfolded(graph, list(range(len(graph))), set(), [])
    pending.reverse()
    tasks, origins, groups, open_ended = [], [], set(), []
    while pending:
        origin, task = pending.pop()
        if _unfolds(task, graph):
            if (inner := _members(task, graph)) is None:
                open_ended.append(task.id)
            else:
                inner = [_attached(member, task) for member in _in_stages(inner)]
                pending += [(origin, member) for member in reversed(inner)]
                groups.add(task.id)
                task = _join(task, inner, graph)
        tasks.append(task)
        origins.append(origin)
        if groups and len(tasks) + len(pending) > len(graph) + MOST_UNFOLDED:
            raise ExpansionError(
                f"The fan-outs and child graphs add more than {MOST_UNFOLDED:,} tasks, which is "
                "too many to plan. Plan a part with --goal."
            )
    return Unfolded(Graph.of(tasks, graph.settings), origins, groups, open_ended)


def _unfolds(task: Task, graph: Graph) -> bool:
    return task.expands and not task.completed and condition_of(task, graph) is not False


def _members(group: Task, graph: Graph) -> list[Task] | None:
    """None if they depend on a result."""
    if result_ids(group, ("params" if group.for_each is None else "for_each",)):
        return None
    lookup = lookup_for(group, graph.settings.params, no_result)
    return members(group, lookup, graph.settings.children)


def _in_stages(inner: list[Task]) -> list[Task]:
    """A child graph's `finally` tasks wait for the rest of that graph, not of the run."""
    rest = [member.id for member in inner if not member.finally_]
    return [
        member.with_keys(finally_=False, trigger="all_done", depends_on=[*member.depends_on, *rest])
        if member.finally_
        else member
        for member in inner
    ]


def _attached(member: Task, group: Task) -> Task:
    """`member`, waiting for what its group waits for unless it waits for another member."""
    if group.finally_:
        member = member.with_keys(finally_=True)
    if group.for_each is None and member.depends_on:
        return member
    return member.with_keys(depends_on=group.depends_on, trigger=group.trigger)


def _join(group: Task, inner: list[Task], graph: Graph) -> Task:
    """A group whose members all skip themselves succeeds, like one that has none."""
    idle = all(condition_of(member, graph) is False for member in inner)
    rule = "none_failed" if idle else "none_failed_min_one_success"
    needs = [member.id for member in inner]
    return Task(
        group.id,
        title=group.title,
        depends_on=needs or group.depends_on,
        trigger=rule if needs else group.trigger,
        finally_=group.finally_,
        estimate=0,
    )
