"""Finding the graph in `FILE.py` or `FILE.py:NAME`."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from dagdispatch.disk import graph_folder, module_name
from dagdispatch.manifest.misuse import is_users, shown_path
from dagdispatch.manifest.problems import ProblemReport, did_you_mean
from dagdispatch.manifest.tracing import Traceable
from dagdispatch.model.errors import InvalidGraphError
from dagdispatch.model.graph import Graph
from dagdispatch.phrases import quoted, some_quoted


def split_name(source: str) -> tuple[str, str | None]:
    """The file and, if it is Python, the name in it. That is empty if none is given."""
    found = re.fullmatch(r"(.*\.py)(?::([^/:]*))?", source, re.DOTALL)
    return (found[1], found[2] or "") if found else (source, None)


@contextmanager
def graph_in(file: str, name: str, report: ProblemReport) -> Iterator[Graph]:
    """Import the file and give its graph. Its modules stay loaded until the block ends."""
    path = os.path.abspath(file)
    stem, dotted = os.path.basename(path).removesuffix(".py"), module_name(path)
    top = dotted.partition(".")[0]
    try:
        with open(file, "rb") as opened:
            text = opened.read()
    except (OSError, ValueError) as error:
        message = f"the file cannot be read: {getattr(error, 'strerror', None) or error}"
        raise report.fatal("unreadable", message, "Check the path.") from None
    if not re.fullmatch(r"[\w-]+", stem) or top in ("dagdispatch", "__main__"):
        message = f"a worker could not import a module called {quoted(dotted)}"
        raise report.fatal("unreadable", message, "Rename the file.")
    with _own_modules(graph_folder(path), top):
        with _as_problems(report), redirect_stdout(sys.stderr):
            module = _run(dotted, path, text)
            graph = _chosen(module, name, report)
            graph = graph.trace() if isinstance(graph, Traceable) else graph
        yield graph


def _run(name: str, path: str, text: bytes) -> ModuleType:
    """Run the file as a module. `submit` refuses while a function of this name is on the stack."""
    if "." in name:
        return import_module(name)
    spec = spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


def _chosen(module: ModuleType, name: str, report: ProblemReport) -> Graph:
    graphs = {key: each for key, each in vars(module).items() if isinstance(each, Graph)}
    if name in graphs:
        return graphs[name]
    own = {
        id(each): key
        for key, each in graphs.items()
        if not key.startswith("_")
        and vars(each).get("__module__", module.__name__) == module.__name__
    }
    names = [*own.values()] or [*graphs]
    if not name and len(names) == 1:
        return graphs[names[0]]
    if not names:
        hint = "Put @graph above a function, or keep a Graph in a variable."
        raise report.fatal("invalid_value", "the file has no graph", hint)
    if name:
        hint = did_you_mean(name, names) or f"It has {some_quoted(names)}."
        raise report.fatal("invalid_value", f"the file has no graph {quoted(name)}", hint)
    hint = f"Name one, as in {report.file}:{names[-1]}."
    raise report.fatal("invalid_value", f"the file has the graphs {some_quoted(names)}", hint)


@contextmanager
def _as_problems(report: ProblemReport) -> Iterator[None]:
    """What the user's code raises becomes a problem at its line."""
    try:
        yield
    except InvalidGraphError as error:
        report.problems += error.problems
        raise report.error() from None
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        frames = [f for f in frames if "-packages/" not in f.filename] or frames
        file, line = (frames[-1].filename, frames[-1].lineno) if frames else (None, None)
        text = str(error)
        if isinstance(error, SyntaxError):
            file, line, text = error.filename, error.lineno, error.msg
        where = ProblemReport(shown_path(file) if file else report.file, report)
        message = f"{type(error).__name__}: {text}".rstrip(":. ")
        hint = "The file is imported to read its graph."
        raise where.fatal("syntax", message, hint, line) from error


@contextmanager
def _own_modules(folder: str, stem: str) -> Iterator[None]:
    """Import the folder's modules first, and forget them afterwards.

    Another graph's folder may have modules of the same names.
    """

    def is_from_here(name: str) -> bool:
        found: Any = vars(sys.modules[name]).get("__spec__") if sys.modules[name] else None
        places = found and (found.submodule_search_locations or [found.origin or ""])
        return any(os.path.dirname(place) == folder for place in places or ())

    def is_hidden(name: str) -> bool:
        if name in sys.stdlib_module_names or name in ("dagdispatch", "__main__"):
            return False
        found = PathFinder.find_spec(name, [folder])
        return bool(found and not is_from_here(name) and (found.origin or _is_namespace(name)))

    def take(tops: set[str]) -> dict[str, ModuleType]:
        return {n: sys.modules.pop(n) for n in [*sys.modules] if n.partition(".")[0] in tops}

    invalidate_caches()
    names: set[str] = set()
    with suppress(OSError):
        names = {name.removesuffix(".py") for name in os.listdir(folder)}
    hidden = take({stem, *filter(is_hidden, names & sys.modules.keys())})
    known, bytecode = {*sys.modules}, sys.dont_write_bytecode
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        take({stem, *filter(is_from_here, (names & sys.modules.keys()) - known)})
        sys.modules.update(hidden)
        sys.dont_write_bytecode = bytecode
        with suppress(ValueError):
            sys.path.remove(folder)


def _is_namespace(name: str) -> bool:
    return not getattr(sys.modules[name], "__file__", None)
