"""From any graph to the one that a run executes: parameters, goals and `--exec`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dagdispatch.errors import UsageError
from dagdispatch.manifest import actions
from dagdispatch.manifest.cache_marks import with_cache_marks
from dagdispatch.manifest.checker import check, unshippable
from dagdispatch.manifest.combinations import check_combination
from dagdispatch.manifest.draft import Draft
from dagdispatch.manifest.listers import with_listers
from dagdispatch.manifest.params import bind
from dagdispatch.manifest.problems import ProblemReport, did_you_mean
from dagdispatch.manifest.values import BadValueError
from dagdispatch.model.errors import ExpansionError, UnknownTaskError
from dagdispatch.model.expansion import bind_names
from dagdispatch.model.graph import Graph, changed_throughout, with_childrens_tasks
from dagdispatch.model.references import OPENING
from dagdispatch.model.task import KEYS
from dagdispatch.phrases import quoted

ONLY_WALKS = (
    "No task has an action, so a run only walks the graph. Give each a command with --exec CMD."
)


def parse_params(pairs: Iterable[str]) -> dict[str, str]:
    """The values of `-p NAME=VALUE` options. The last one of a name counts."""
    params = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise UsageError(f"-p takes NAME=VALUE, not {quoted(pair)}.")
        params[name] = value
    return params


def with_param_defaults(graph: Graph, given: Mapping[str, Any]) -> Graph:
    """A checked graph with other defaults for some of its parameters."""
    settings, report = graph.settings, ProblemReport(None)
    bound = bind(
        {name: settings.params[name] for name in given}, given, report, settings.param_types
    )
    if report.problems:
        raise report.error()
    return graph.with_settings(replace(settings, params={**settings.params, **bound}))


def prepare(
    graph: Graph,
    params: Mapping[str, Any] | None = None,
    goal: str | Iterable[str] = (),
    exec: str | Sequence[str] | None = None,
    *,
    ship: bool = False,
) -> Graph:
    """`graph` checked, with its parameters bound, cut down to `goal`, and with `exec` as the
    command of its tasks that have no action. Raises `InvalidGraphError` or `UnknownTaskError`."""
    if not graph.checked:
        graph = check(graph)
    report = ProblemReport(None)
    bound = bind(graph.settings.params, params or {}, report, graph.settings.param_types)
    command = None if exec is None else _command(exec, report)
    if exec is None:
        report.problems += graph.settings.without_exec
    if report.problems:
        raise report.error()
    if goals := [goal] if isinstance(goal, str) else list(goal or ()):
        graph = _toward(graph, goals)
    if command:
        graph = changed_throughout(graph, partial(_with_exec, command=command))
    if bound:
        graph = _with_names(graph, bound, report)
    if ship or graph.settings.ship:
        graph = _shipped(graph, report)
    graph = with_cache_marks(with_listers(graph, report))
    notes = [note for note in graph.settings.notes if note != ONLY_WALKS]
    if len(graph) and not any(task.has_action for task in graph.tasks.values()):
        notes.append(ONLY_WALKS)
    return graph.with_settings(
        replace(graph.settings, params=bound, notes=tuple(notes), without_exec=())
    )


def with_external(graph: Graph, exec: object = None) -> Graph:
    """`graph`, checked, in which each task with no action is external. So are its children's."""
    if exec is not None:
        raise UsageError("Tasks with no action are either --external or run by --exec, not both.")
    graph = graph if graph.checked else check(graph)
    draft = Draft(ProblemReport(None))
    graph = changed_throughout(graph, partial(_external, draft=draft))
    if draft.report.problems:
        raise draft.report.error()
    return graph.with_settings(replace(graph.settings, without_exec=()))


def _external(graph: Graph, draft: Draft) -> Graph:
    defaults = graph.settings.exec_defaults.items()
    keys = {k: v for k, v in defaults if "external" in KEYS[k].actions and k != "timeout"}
    tasks = [*graph.tasks.values()]
    for at, task in enumerate(tasks):
        if not task.has_action:
            tasks[at] = task.of(keys | vars(task) | {"external": True})
            check_combination(draft, tasks[at])
    return Graph.of(tasks, graph.settings, checked=True)


def _shipped(graph: Graph, report: ProblemReport) -> Graph:
    for task in with_childrens_tasks(graph):
        if fault := unshippable(task):
            raise report.fatal("conflict", f"task {quoted(task.id)} {fault[1]}", fault[2])
    return graph.with_settings(replace(graph.settings, ship=graph.settings.ship or True))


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
