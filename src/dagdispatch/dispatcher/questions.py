"""Answers what takes results to know: does `when` hold, and what does a task expand into?"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Final

from dagdispatch.dispatcher.chores import SLICE
from dagdispatch.errors import DagDispatchError, ServerError, UsageError
from dagdispatch.graph.dag import Graph
from dagdispatch.graph.expansion import lookup_for, members, when_is_per_item
from dagdispatch.graph.references import holds
from dagdispatch.graph.task import Task
from dagdispatch.planning.order import minus_remaining_path
from dagdispatch.planning.workload import SECOND, durations
from dagdispatch.readiness.deciding import PluginError, fail_run, offer
from dagdispatch.readiness.engine import MOVES
from dagdispatch.readiness.members import expand
from dagdispatch.readiness.nodes import Node
from dagdispatch.readiness.ordering import path_of
from dagdispatch.readiness.run import PAGE, Run
from dagdispatch.readiness.states import FAILED, PENDING, SKIPPED
from dagdispatch.store.messages import encode

if TYPE_CHECKING:
    from dagdispatch.dispatcher.term import Term

MOST_TASKS: Final = 2_000_000
"""In one run, with all that it expands into."""
_MILLISECOND: Final = SECOND / 1000


def answer_questions(term: Term) -> None:
    engine = term.engine
    deadline = time.monotonic() + SLICE
    for run in tuple(engine.asking):
        result = cache(partial(term.runs.reader.result, run.id))
        while run.questions and not run.busy:
            node = run.questions.popleft()
            if node.state == PENDING and not run.halts(node):
                _answer(term, run, node, result)
            if time.monotonic() > deadline or engine.decisions.moves > MOVES:
                break
        if not run.questions:
            del engine.asking[run]
        engine.decisions.of(run)
        engine.attend(run)


def _answer(term: Term, run: Run, node: Node, result: Callable[[str], Any]) -> None:
    task = run.parse(node.row)
    lookup = lookup_for(task, term.loader.infos[run.id].params, result)
    try:
        if not when_is_per_item(task) and not holds(task.when, lookup):
            run.settle(node, SKIPPED, {"note": f"when is false: {task.when}"})
        elif node.policy.expands:
            children = term.loader.children(run)
            tasks = members(task, lookup, children)
            _expand(term, run, node, tasks, _ranks(node, task, len(tasks), children))
        else:
            offer(run, node)
    except ServerError:
        raise
    except PluginError as error:
        fail_run(run, node, error)
    except DagDispatchError as error:
        run.settle(node, FAILED, {"error": str(error)})


def _ranks(owner: Node, task: Task, size: int, children: Mapping[str, Graph]) -> list[int]:
    """For each member, minus the milliseconds from its start to the end of its outermost group."""
    own = durations(Graph.of([task]))[0] / _MILLISECOND
    after = max(path_of(owner.order) - own, 0) if owner.group.owner else 0
    if task.for_each is not None or task.graph is None:
        return [-round(own + after)] * size
    child = children[task.graph]
    paths = minus_remaining_path(child.edges, durations(child))
    return [round(path / _MILLISECOND - after) for path in paths]


def _expand(term: Term, run: Run, owner: Node, tasks: list[Task], ranks: list[int]) -> None:
    if len(run.nodes) + len(tasks) > MOST_TASKS:
        raise UsageError(f"it would take the run past the limit of {MOST_TASKS:,} tasks")
    try:
        encode([dict(task.scope) for task in tasks])
    except (UnicodeEncodeError, RecursionError):
        raise UsageError(
            "an item or parameter is not valid text, or is nested too deeply"
        ) from None
    chore = expand(run, owner, tasks, ranks, _row)
    if len(tasks) > PAGE:
        term.chores.start(run, chore, len(run.nodes) + len(tasks))
    else:
        next(chore, None)


def _row(position: int, rank: int, task: Task, group: str) -> bytes:
    return encode((position, rank, vars(task), group))
