"""Checking a graph and its children, from files or from code, in one pass."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from dagdispatch.collector import collector_paused
from dagdispatch.disk import graph_folder, module_name
from dagdispatch.manifest.actions import is_outside
from dagdispatch.manifest.built import read_built
from dagdispatch.manifest.combinations import idle_keys
from dagdispatch.manifest.draft import Draft, field_line
from dagdispatch.manifest.fields import TOP, FieldReader
from dagdispatch.manifest.limits import MAX_CHILD_DEPTH, MAX_PROBLEMS
from dagdispatch.manifest.matrix import expand_matrices
from dagdispatch.manifest.modules import graph_in, split_name
from dagdispatch.manifest.names import (
    attribute_note,
    check_demands,
    check_names,
    check_spellings,
    merged_limits,
    note_idle_limits,
)
from dagdispatch.manifest.params import check_passed
from dagdispatch.manifest.problems import ProblemReport
from dagdispatch.manifest.structure import check_structure
from dagdispatch.manifest.templates import check_templates
from dagdispatch.manifest.tracing import Trace, Traceable
from dagdispatch.model.errors import InvalidGraphError
from dagdispatch.model.expansion import MAX_TASKS, under_folder
from dagdispatch.model.graph import Graph, Settings
from dagdispatch.model.task import Task, spelling
from dagdispatch.phrases import quoted

_ONLY_AT_THE_TOP = (
    "max_parallel", "webhook", "deadline", "sorter", "filters", "ship", "requirements",
)  # fmt: skip


def check(source: str | Graph) -> Graph:
    """A file's graph or one built in code, with every value in its stored form."""
    with collector_paused():
        return _Family(source.trace() if isinstance(source, Traceable) else source).graph()


class _Place(NamedTuple):
    """What a graph inherits from the one that names it."""

    folder: str
    """Where its paths start, as the user would type it."""
    chain: tuple[object, ...] = ()
    known: Mapping[str, Graph] = {}
    """The children that an earlier check has read already."""


class _Family:
    """A top graph and its children, each read once."""

    def __init__(self, source: str | Graph) -> None:
        self._source = source
        self._path = _home(source)
        self._folder = graph_folder(self._path) if self._path else os.getcwd()
        self._report = ProblemReport(_label(source))
        self._drafts: list[Draft] = []
        self._keys: dict[object, str] = {}
        self._children: dict[str, Graph] = {}
        self._sizes: dict[str, int] = {}

    def graph(self) -> Graph:
        draft = Draft(self._report)
        self._check(draft, self._source, _Place(""))
        limits = merged_limits(self._drafts, draft.top.get("max_parallel"))
        for each in self._drafts:
            check_demands(each, limits)
        check_spellings(self._drafts, limits)
        for each in self._drafts if draft.top.get("ship") else ():
            for task in each.special:
                if fault := unshippable(task):
                    each.refuse(task, fault[0], "conflict", *fault[1:])
        if self._size(draft) > MAX_TASKS:
            message = f"with its children the graph has more than {MAX_TASKS:,} tasks"
            self._report.add("limit", message, "Split the graph.")
        if self._report.problems:
            raise self._report.error()
        note_idle_limits(self._drafts, limits)
        if note := attribute_note(self._drafts):
            self._report.note(note)
        name = os.path.splitext(os.path.basename(self._path))[0] if self._path else Settings.name
        settings = replace(
            _settings(draft, name),
            limits=limits,
            children=self._children,
            without_exec=tuple(fault for each in self._drafts for fault in idle_keys(each)),
            path=self._path,
            notes=tuple(self._report.notes),
        )
        return Graph.of(draft.tasks.values(), settings, checked=True)

    def _check(self, draft: Draft, source: str | Graph, place: _Place) -> str:
        """Fill and check `draft`. Returns the folder that its paths start from."""
        self._drafts.append(draft)
        folder, known = place.folder, place.known
        with _opened(source, draft.report) as content:
            if isinstance(source, str):
                folder = graph_folder(split_name(source)[0]) if _home(source) else ""
            _read(draft, content)
            if isinstance(content, Graph):
                folder = graph_folder(content.settings.path or "") or folder
                known = content.settings.children or known
                draft.param_types = content.settings.param_types
                if draft is self._drafts[0]:
                    self._path = content.settings.path or self._path
                    self._folder = graph_folder(self._path or "") or self._folder
            expand_matrices(draft)
            check_structure(draft)
            check_templates(draft)
            check_names(draft)
            place = _Place(folder, (*place.chain, _identity(source)), known)
            for task in draft.special:
                if task.graph is not None:
                    self._adopt(draft, task, place)
        return folder

    def _adopt(self, draft: Draft, task: Task, place: _Place) -> None:
        """Read the task's child, and leave its key in `task.graph`."""
        source: str | Graph = vars(task)["graph"]
        if isinstance(source, str):
            joined = os.path.join(place.folder, source)
            source = place.known.get(source, joined)
        elif isinstance(source, Traceable):
            source = source.trace()
        if fault := _why_not(source, place):
            draft.refuse(task, "graph", "child", *fault)
            return
        identity = _identity(source)
        if identity not in self._keys:
            self._keys[identity] = key = self._key(source, place)
            with self._past_a_broken_child():
                self._add_child(key, source, place)
        vars(task)["graph"] = key = self._keys[identity]
        if key in self._children:
            check_passed(draft, task, self._children[key].settings)

    @contextmanager
    def _past_a_broken_child(self) -> Iterator[None]:
        with suppress(InvalidGraphError):
            yield
        if len(self._report.problems) >= MAX_PROBLEMS:
            raise self._report.error()

    def _key(self, source: str | Graph, place: _Place) -> str:
        """A path from the top graph's folder, which tells a worker where the child's code is."""
        if isinstance(source, Graph):
            folder = graph_folder(source.settings.path or "") or place.folder
            name = f"{source.settings.name}#{len(self._keys)}"
            return os.path.relpath(os.path.join(folder, name), self._folder)
        if (file := split_name(source)[0]).endswith(".py"):  # It may be in a package.
            source = os.path.join(graph_folder(file), module_name(file) + source[len(file) - 3 :])
        return os.path.relpath(os.path.realpath(source), os.path.realpath(self._folder))

    def _add_child(self, key: str, source: str | Graph, place: _Place) -> None:
        draft = Draft(ProblemReport(_label(source), self._report))
        offset = os.path.relpath(self._check(draft, source, place) or ".", self._folder)
        for field in _ONLY_AT_THE_TOP:
            if draft.top.get(field):
                message = f"a child graph cannot set {spelling(field)}"
                line = field_line(draft.top_source, field, TOP)
                draft.report.add("child", message, "Set it in the top graph.", line)
        for task in draft.tasks.values() if offset != "." else ():
            if task.graph is None:
                vars(task)["cwd"] = under_folder(offset, task.cwd)
        self._sizes[key] = self._size(draft)
        self._children[key] = Graph.of(draft.tasks.values(), _settings(draft, key), checked=True)

    def _size(self, draft: Draft) -> int:
        keys = (task.graph for task in draft.special if isinstance(task.graph, str))
        return len(draft.tasks) + sum(self._sizes.get(key, 0) for key in keys)


def _opened(source: str | Graph, report: ProblemReport) -> AbstractContextManager[str | Graph]:
    file, name = split_name(source) if isinstance(source, str) else ("", None)
    return nullcontext(source) if name is None else graph_in(file, name, report)


def _read(draft: Draft, content: str | Graph) -> None:
    if isinstance(content, Graph) and not isinstance(content, Trace):
        read_built(draft, content)
        return
    from dagdispatch.manifest.files import read_file, read_tasks  # Only files need yaml.

    if isinstance(content, Trace):
        draft.report.file, draft.top_source = content.file, content.top
        draft.top = FieldReader(TOP, draft.report, "").read(content.top)
        read_tasks(draft)
    else:
        read_file(draft, content)


def unshippable(task: Task) -> tuple[str, str, str] | None:
    """The key, the fault and the hint, if a task needs what lies outside the top graph's folder."""
    for key, path in (("graph", task.graph), ("cwd", task.cwd)):
        if isinstance(path, str) and is_outside(path):
            hint = "Only that folder is sent. Move it inside, or move the graph's file up."
            return key, f"has the {key} {quoted(path)}, which is outside the graph's folder", hint
    return None


def _settings(draft: Draft, name: str) -> Settings:
    top = draft.top
    return Settings(
        name=top.get("name") or name,
        named=bool(top.get("name")),
        params=top.get("params") or {},
        sorter=top.get("sorter"),
        filters=tuple(top.get("filters") or ()),
        webhook=top.get("webhook"),
        deadline=top.get("deadline"),
        ship=top.get("ship") or False,
        requirements=top.get("requirements") or (),
        attrs=top.get("attrs", {}),
        param_types=draft.param_types,
        matrices=draft.matrices,
        exec_defaults=draft.exec_defaults,
    )


def _home(source: str | Graph) -> str | None:
    """The absolute path of a graph's file. A pipe has none."""
    if isinstance(source, Graph):
        return source.settings.path
    piped = source == "-" or source.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/"))
    file = split_name(source)[0]
    return os.path.abspath(file) if not piped and os.path.isfile(file) else None


def _label(source: str | Graph) -> str | None:
    if isinstance(source, Graph):
        return None
    return "<stdin>" if source == "-" else split_name(source)[0]


def _identity(source: str | Graph) -> object:
    if isinstance(source, Graph):
        return id(source)
    return os.path.realpath(_home(source) or ""), split_name(source)[1]


def _why_not(child: str | Graph, place: _Place) -> tuple[str, str] | None:
    """The fault and the hint, if `child` cannot be a child here."""
    if isinstance(child, str) and not _home(child):
        hint = "The path starts at the folder of the file that names it."
        return f"runs the graph {quoted(child)}, which is not a file", hint
    if _identity(child) in place.chain:
        return f"runs {quoted(child)}, which it is itself a part of", "A graph cannot recurse."
    if len(place.chain) > MAX_CHILD_DEPTH:
        return f"nests graphs more than {MAX_CHILD_DEPTH} deep", "Flatten them."
    return None


def load(path: str | os.PathLike[str]) -> Graph:
    """The checked graph in a YAML or JSON file, `FILE.py` or `FILE.py:NAME`; `-` is standard input.

    Raises `InvalidGraphError`, whose `problems` are all the faults that the file has.
    """
    return check(os.fspath(path))
