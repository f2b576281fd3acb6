"""From any graph to the one that a run executes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dagdispatch.graph.dag import Graph
from dagdispatch.graph.errors import ExpansionError, UnknownTaskError
from dagdispatch.graph.expansion import bind_names
from dagdispatch.graph.references import OPENING
from dagdispatch.manifest import actions
from dagdispatch.manifest.checker import check
from dagdispatch.manifest.kinds import BadValueError
from dagdispatch.manifest.params import bind
from dagdispatch.manifest.report import ProblemReport, did_you_mean

ONLY_WALKS = (
    "No task has an action, so a run only walks the graph. Give each a command with --exec CMD."
)


def prepare(
    graph: Graph,
    params: Mapping[str, Any] | None = None,
    goal: str | Iterable[str] = (),
    exec: str | Sequence[str] | None = None,
) -> Graph:
    """`graph` checked, with its parameters bound, cut down to `goal`, and with `exec` as the
    command of its tasks that have no action. Raises `InvalidGraphError` or `UnknownTaskError`."""
    if not graph.checked:
        graph = check(graph)
    report = ProblemReport(None)
    bound = bind(graph.settings.params, params or {}, report)
    command = None if exec is None else _command(exec, report)
    if exec is None:
        report.problems += graph.settings.without_exec
    if report.problems:
        raise report.error()
    if goals := [goal] if isinstance(goal, str) else list(goal or ()):
        graph = _toward(graph, goals)
    if command:
        children = {k: _with_exec(child, command) for k, child in graph.settings.children.items()}
        graph = _with_exec(graph, command)
        graph = graph.with_settings(replace(graph.settings, children=children))
    if bound:
        graph = _with_names(graph, bound, report)
    notes = [note for note in graph.settings.notes if note != ONLY_WALKS]
    if len(graph) and not any(task.has_action for task in graph.tasks.values()):
        notes.append(ONLY_WALKS)
    return graph.with_settings(
        replace(graph.settings, params=bound, notes=tuple(notes), without_exec=())
    )


def _command(given: str | Sequence[str], report: ProblemReport) -> str | list[str] | None:
    try:
        command = actions.command(given)
    except BadValueError as error:
        report.add("invalid_value", f"--exec {error}", error.hint)
        return None
    if not command:
        report.add("invalid_value", "--exec is empty", "Give a command, or leave it out.")
    elif OPENING in str(command):
        hint = 'Values reach it as variables, such as "$DAGDISPATCH_TASK_ID".'
        report.add("reference", "--exec cannot hold a reference", hint)
    return command


def _toward(graph: Graph, goals: list[str]) -> Graph:
    matrices = graph.settings.matrices
    for goal in goals:
        if goal not in graph and goal not in matrices:
            raise UnknownTaskError(goal, did_you_mean(str(goal), [*graph, *matrices]) or "")
    return graph.subgraph_for(goals)


def _with_exec(graph: Graph, command: str | list[str]) -> Graph:
    keys = {**graph.settings.exec_defaults, "run": command}
    tasks = (
        task if task.has_action else task.of(keys | vars(task)) for task in graph.tasks.values()
    )
    return Graph.of(tasks, graph.settings, checked=True)


def _with_names(graph: Graph, params: Mapping[str, Any], report: ProblemReport) -> Graph:
    try:
        tasks = [bind_names(task, params) for task in graph.tasks.values()]
    except ExpansionError as error:
        raise report.fatal("param", str(error), "Change the parameter.") from None
    return Graph.of(tasks, graph.settings, checked=True)
