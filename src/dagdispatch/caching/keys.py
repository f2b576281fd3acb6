"""A task's key: all that is known before it runs, and could change what it does.

A key is made of *parts*, each under the name by which a miss tells of it. What is learnt only by
running it, such as the modules that a call loads, makes further parts: an entry's *checks*.
"""

import json
import platform
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from posixpath import relpath
from typing import Any, Final
from zlib import crc32

from dagdispatch.caching.disks import A_FOLDER, Files, View, is_a_file
from dagdispatch.caching.project import NO_REMOTE
from dagdispatch.caching.scripts import LONGEST, started_by, variables_in, words_of
from dagdispatch.errors import DagDispatchError
from dagdispatch.model.references import (
    WORKER_KEYS,
    Lookup,
    as_text,
    expand,
    expand_patterns,
    own_variables,
    task_references,
)
from dagdispatch.model.task import SET_FOR_EACH_TASK, Task, keys_with
from dagdispatch.phrases import some
from dagdispatch.state.messages import InPlace, RunContext
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.trees import RUN_DIR, parents

INPUT, SCRIPT, MODULE, OUTPUT, VARIABLE = "input ", "script ", "module ", "output ", "variable "
NAMED: Final = "file "
"""What a word of its command names."""
ALL_FILES: Final = "one of its files"
REQUESTS: Final = "what it requests"
RUN_FOLDER: Final = "the files in its run's folder"
RUN_ID: Final = "its run's id"
TASK_ID: Final = "its task's id"
RESULTS: Final = "its dependencies' results"
DESCRIPTION: Final = "its title or attributes"
PLACE: Final = "its folder's path"
UPSTREAM: Final = "a task before it"
ORIGIN: Final = "the Python values that it is given"
MACHINE: Final = "the platform or Python"

_DEFINITION: Final = sorted(keys_with(affects="work") - {"matrix"} | {"cache"})
_CHECK_FOR: Final = {
    "DAGDISPATCH_RUN_DIR": [RUN_FOLDER],
    "DAGDISPATCH_ROOT_DIR": [RUN_FOLDER],
    "DAGDISPATCH_RUN_ID": [RUN_ID],
    "DAGDISPATCH_TASK_ID": [TASK_ID],
    "DAGDISPATCH_INPUTS": [RESULTS],
    "DAGDISPATCH_TASK_TITLE": [DESCRIPTION],
    "DAGDISPATCH_TASK": [DESCRIPTION, TASK_ID, RESULTS],
}
_FROM_REQUESTS: Final = ("DAGDISPATCH_RESOURCE_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_OF_THE_MOMENT: Final = ("PWD", "OLDPWD", "_")
_ITS_PLACE: Final = re.compile(r"\[[0-9]+\](?=/|$)")
_PHRASES: Final = (
    ORIGIN,
    RUN_FOLDER,
    RUN_ID,
    TASK_ID,
    RESULTS,
    DESCRIPTION,
    PLACE,
    UPSTREAM,
    MACHINE,
)
_MOST_SHOWN: Final = 3
_encode: Final = json.JSONEncoder(sort_keys=True, default=vars, check_circular=False).encode


class NoInputError(DagDispatchError):
    """A pattern of a cached task's inputs matches nothing."""


def digest(value: Any) -> str:
    return sha256(_encode(value).encode()).hexdigest()[:32]


@cache
def machine() -> str:
    return f"{sys.platform} {platform.machine()} {platform.libc_ver()[0]} {sys.version.split()[0]}"


@dataclass
class Surroundings:
    """All but the task itself."""

    run: str
    context: RunContext
    files: Files
    lookup: Lookup
    upstream: str
    """The fingerprints of all that it depends on."""
    results: Callable[[], Any]
    """The states and results of its dependencies."""
    run_folder: Callable[[], Mapping[str, str]]
    """The descriptions of what is in it, in a run that is not shipped."""


class Key:
    def __init__(self, task: Task, around: Surroundings) -> None:
        self.task = task
        self.around = around
        self.files = files = around.files
        self.written_inputs, self.written_outputs = (
            _patterns(task, name, around.lookup) for name in ("inputs", "outputs")
        )
        self.outputs = Patterns(self.written_outputs or ())
        self.inputs, self.rewritten = self._read_inputs()
        """`rewritten` are the inputs that are outputs too, and so are not part of the key."""
        self.tried, named = dict[str, str | None](), set[str]()
        """Each path at which a script was looked for."""
        if task.run:
            self.tried, named = started_by(self._command(), files, task.env.get("PYTHONPATH", ""))
        self.scripts = {
            path: each
            for path, each in self.tried.items()
            if each and is_a_file(each) and not self.makes(path)
        }
        self.checks = self.checks_for(named)
        """The names of the checks that its command and scripts show it to need."""
        self.parts = self._definition() | {
            **{INPUT + path: each for path, each in self.inputs.items()},
            **{SCRIPT + path: each for path, each in self.scripts.items()},
        }
        self.digest = digest([self.identity, self.parts])

    @cached_property
    def identity(self) -> str:
        """The same for this task in every run of its project. An item is not known by its place."""
        task, scope = self.task, self.task.scope
        name = _ITS_PLACE.sub("[]", task.id) if scope else task.id
        instance = scope.get("params") if "instances" in scope else None
        return digest([self.around.context.project, name, scope.get("item"), instance])

    @property
    def only_latest(self) -> bool:
        """Of a command that does not say what it makes, only the latest success still holds."""
        return bool(self.task.run) and self.written_outputs is None

    @property
    def in_place(self) -> InPlace | None:
        """In a local run, what stands for the whole view of a cached task that lists no inputs."""
        whole = self.written_inputs is None and self.task.cache is not None
        return self.around.context.shipment.in_place if whole else None

    @property
    def has_references(self) -> bool:
        """Whether it reads a result, or a variable of the worker."""
        return any(name.startswith((VARIABLE, "result ")) for name in self.parts)

    def makes(self, path: str) -> bool:
        return bool(self.outputs.wanted) and self.outputs.matches(path)

    def words(self) -> list[str]:
        """The words of its command that may be paths, with its own variables filled in."""
        task, lookup = self.task, self.around.lookup
        if not task.run:
            return []
        own = own_variables(lookup.params, task) | {
            name: as_text(expand(value, lookup)) for name, value in task.env.items()
        }
        return words_of(self._command(), own)

    def named_by(self, word: str) -> list[str]:
        """The files that a word of its command names, unless its patterns speak of them."""
        listed = Patterns(self.written_inputs or ())
        return sorted(
            path
            for path in self.files.named(word)
            if not (path in self.inputs or path in self.scripts or self.makes(path))
            and not listed.excludes(path)
        )

    def _command(self) -> str | list[str]:
        run = self.task.run or ""
        return run if isinstance(run, str) else [*map(as_text, expand(run, self.around.lookup))]

    def checks_for(self, variables: Collection[str]) -> set[str]:
        """The checks for a task that names these variables. Those that other parts cover need
        none."""
        checks = {check for name in variables for check in _CHECK_FOR.get(name, ())}
        checks |= {REQUESTS for name in variables if name.startswith(_FROM_REQUESTS)}
        return checks | {
            VARIABLE + name
            for name in variables
            if not (
                name in self.task.env or name in _OF_THE_MOMENT or SET_FOR_EACH_TASK.fullmatch(name)
            )
        }

    def checks_for_modules(self, paths: Iterable[str]) -> set[str]:
        present = [path for path in paths if is_a_file(self.files.describe(path))]
        texts = (self.files.read(path, LONGEST) for path in present if path.endswith(".py"))
        named = {name for text in texts for name in variables_in(text.decode(errors="replace"))}
        return {MODULE + path for path in paths} | self.checks_for(named)

    def check(self, name: str) -> str | None:
        """The value that a check has now."""
        around = self.around
        if name.startswith(VARIABLE):
            return digest((around.lookup.env or {}).get(name.removeprefix(VARIABLE)))
        if name.startswith((MODULE, OUTPUT, INPUT)):
            return self.files.describe(name.partition(" ")[2])
        if name.startswith(NAMED):
            return digest({p: self.files.describe(p) for p in self.named_by(name[len(NAMED) :])})
        if name == ALL_FILES and isinstance(self.files, View):
            return digest(self.files.index.descriptions)
        if name == REQUESTS:
            return digest(dict(self.task.requests))
        if name in (RESULTS, RUN_FOLDER):
            return digest((around.results if name == RESULTS else around.run_folder)())
        if name == DESCRIPTION:
            return digest([self.task.title, dict(self.task.attrs)])
        return {RUN_ID: around.run, TASK_ID: self.task.id}.get(name) or self.files.real(".")

    def variant(self, checks: Mapping[str, str | None]) -> str:
        """The name of the entry that has these checks."""
        return digest([self.digest, checks]) if checks else self.digest

    def _definition(self) -> dict[str, Any]:
        task, around, given = self.task, self.around, vars(self.task)
        shipment, lookup = around.context.shipment, around.lookup
        parts: dict[str, Any] = {
            f"key {name}": given[name] for name in _DEFINITION if name in given
        }
        for kind, values in (("parameter", lookup.params), ("matrix value", task.matrix)):
            parts.update((f"{kind} {name}", value) for name, value in values.items())
        for root, path in task_references(task, WORKER_KEYS) if "${{" in str(given) else ():
            if root == "env":
                parts[f"{VARIABLE}{path[0]}"] = digest((lookup.env or {}).get(str(path[0])))
            elif root == "results" and lookup.result:
                parts[f"result {path[0]}"] = digest(lookup.result(str(path[0])))
        if task.call and ("source" in task.scope or "passed" in task.scope):
            parts[ORIGIN] = digest([task.scope.get("source", [])[-1:], task.scope.get("passed")])
        parts[UPSTREAM], parts[MACHINE] = around.upstream, machine()
        if shipment.requirements:
            parts["key requirements"] = shipment.requirements, shipment.builds
        if shipment.snapshot:
            parts["key ship"] = True
        elif self.only_latest and around.context.project.endswith(NO_REMOTE):
            parts[PLACE] = self.files.real(".")  # A name alone may be another project's too.
        return parts

    def _read_inputs(self) -> tuple[dict[str, str], dict[str, str]]:
        files, found, literal = self.files, dict[str, str](), set[str]()
        patterns = Patterns(self.written_inputs or ())
        for pattern in patterns.to_look_for:
            if not (matched := files.matching(patterns, pattern)) and self.task.cache is not None:
                raise NoInputError(f"its input {pattern.written!r} matches no file")
            found |= matched
            literal.add(pattern.literal)
        if isinstance(files, View):
            whole, within = self.written_inputs is None, f"{files.cwd}/"
            found |= {
                path.removeprefix(within)
                if path.startswith(within)
                else relpath(path, within): each
                for path, each in files.index.descriptions.items()
                if (whole or path.startswith(RUN_DIR)) and "/" in path
            }
        elif self.in_place:
            found |= files.sendable(*self.in_place)
        rewritten = {}
        for made in self.outputs.wanted:
            for above in (*parents(made.stem), made.stem):  # It makes these, if they are not there.
                if found.get(above) == A_FOLDER:
                    del found[above]
            near = (
                found
                if made.wild or made.stem == "."
                else [p for p in found if p.startswith(made.stem)]
            )
            for path in [path for path in near if self.makes(path)]:
                if path not in literal or found[path] == A_FOLDER:
                    rewritten[path] = found.pop(path)
            if isinstance(files, View):  # It may add to one that it finds there.
                there = files.matching(self.outputs, made).items()
                rewritten |= {p: each for p, each in there if p not in found and each != A_FOLDER}
        return found, rewritten


def _patterns(task: Task, name: str, lookup: Lookup) -> list[str] | None:
    own, cached = getattr(task, name), (task.cache or {}).get(name)
    if own is None and cached is None:
        return None
    return expand_patterns([*(own or ()), *(cached or ())], lookup)


def briefly(parts: Mapping[str, Any]) -> dict[str, str]:
    """Enough to tell later which of them changed."""
    return {
        name: f"{crc32(_encode(value).encode()):x}"
        for name, value in parts.items()
        if value is not None
    }


def differences(before: Mapping[str, str], now: Mapping[str, str], but: Sequence[str] = ()) -> str:
    changed = [
        name for name in {**now, **before} if before.get(name) != now.get(name) and name not in but
    ]
    if any(name.startswith("dependency ") for name in changed):
        changed = [name for name in changed if name != UPSTREAM and not name.startswith(NAMED)]

    def told(name: str) -> str:
        how = "is new" if name not in before else "changed" if name in now else "is gone"
        return f"{shown(name)} {how}"

    return some([*map(told, changed[:_MOST_SHOWN])], len(changed))


def shown(name: str) -> str:
    if name in (*_PHRASES, ALL_FILES, REQUESTS):
        return name
    kind = "matrix value" if name.startswith("matrix value ") else name.partition(" ")[0]
    return f"{kind} {json.dumps(name[len(kind) + 1 :], ensure_ascii=False)}"
