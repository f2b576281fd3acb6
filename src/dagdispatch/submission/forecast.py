"""`plan --cached`: the real engine and the real keys, on the cache as it stands. Nothing is run."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import join, normpath
from typing import Any, Final

from dagdispatch.caching import outputs
from dagdispatch.caching.digests import Digests
from dagdispatch.caching.disks import A_FOLDER, Files, Index, View, described
from dagdispatch.caching.entries import NO_LONGER, Entries, Success
from dagdispatch.caching.keys import UPSTREAM, Key, Surroundings
from dagdispatch.caching.matching import obstacle
from dagdispatch.caching.project import project_of
from dagdispatch.engine.changes import NewJob, RunChanges
from dagdispatch.errors import DagDispatchError
from dagdispatch.model.expansion import lookup_for
from dagdispatch.model.graph import Graph
from dagdispatch.model.records import Record, member_ids
from dagdispatch.model.references import expand_patterns
from dagdispatch.model.results import Packed, gathered, loaded, read_result
from dagdispatch.model.states import Detail
from dagdispatch.model.task import Task
from dagdispatch.phrases import some
from dagdispatch.planning.progress import no_result
from dagdispatch.planning.rehearsal import Rehearsal
from dagdispatch.queries.results import json_or_null
from dagdispatch.session import Session
from dagdispatch.state.inputs import Input
from dagdispatch.state.messages import RunContext
from dagdispatch.storage.patterns import Pattern
from dagdispatch.storage.trees import WORK, Entry, Tree, parents, read_file
from dagdispatch.storage.views import Changes, Memory, contents, fetched_with
from dagdispatch.submission import shipping
from dagdispatch.worker.paths import folder_in_view, patterns_in_view

RUNS, MAY_RUN, CACHED = "runs", "may run", "cached"
_PENDING: Final = Record()


@dataclass(frozen=True)
class Forecast:
    outcome: str
    """`runs`, `cached`, or `may run` if that depends on what an earlier task makes."""
    reason: str | None = None


_HIT: Final = Forecast(CACHED)


def forecast(session: Session, graph: Graph) -> dict[str, Forecast]:
    """For each task that has an action, in an order in which they could start."""
    return _Forecaster(session, graph).found


class _Forecaster(Rehearsal):
    def __init__(self, session: Session, graph: Graph) -> None:
        self.found: dict[str, Forecast] = {}
        self._session = session
        self._entries = None if session.is_unused() else Entries(session.storage)
        self._settings, self._root = graph.settings, shipping.folder_of(graph)
        shipment, self._snapshot = shipping.without_sending(session, graph)
        project = project_of(graph.settings)
        self._context = RunContext(
            graph.settings.name, {**graph.settings.params}, False, (), shipment, project
        )
        self._digests, self._memory = Digests(), Memory()
        self._results: dict[str, str | None] = {}
        self._restored: dict[str, Entry] = {}
        """What hits would have put on disk, by absolute path."""
        self._disks: dict[object, Files] = {}
        self._behind: dict[str, list[str]] = {}
        super().__init__(graph, range(len(graph)), None)

    def note(self, changes: RunChanges) -> None:
        self._memory.remember(layers=changes.layers)

    def result(self, task: str) -> Generator[None, None, Any]:
        yield from ()
        return loaded(self._result(task), self._load)

    def attempt(self, new: NewJob) -> Detail:
        task = self.rows[new.job.tasks[0]].task
        unknown = Detail(fingerprint=secrets.token_hex(8))
        if task.cache is None or task.expands:
            why = "its items are not known yet" if task.expands else "it is not cached"
            self.found[task.id] = Forecast(
                MAY_RUN if task.expands and task.cache is not None else RUNS, why
            )
            return unknown
        earlier = self._running_before(task.id)
        try:
            success, why = self._look(task, new, certain=not earlier)
        except (DagDispatchError, OSError) as error:
            success, why = None, "" if earlier else f"it would fail: {error}"
        if not success:
            after = f"unless what {some(earlier, most=3)} makes is unchanged"
            self.found[task.id] = Forecast(RUNS, why) if why else Forecast(MAY_RUN, after)
            return unknown
        self.found[task.id], self._results[task.id] = Forecast(CACHED), success.result
        changes = self._pretend_to_restore(task, new, success)
        return Detail(success.result, cached=True, fingerprint=success.fingerprint, changes=changes)

    def _simulate(self, ranks: Sequence[int], slots: int | None) -> bool:
        return False

    def _look(self, task: Task, new: NewJob, *, certain: bool) -> tuple[Success | None, str]:
        """The entry, or why there is none. That is empty if only earlier tasks could say."""
        if not self._entries:
            return None, "no earlier success is stored"
        lookup = lookup_for(task, self._settings.params, self._result, os.environ, self._load)

        def results() -> dict[str, Input]:
            prefix, states = task.scope.get("prefix", ""), self.records
            return {
                id.removeprefix(prefix): Input(states[id].state, self._result(id), None)
                for id in task.depends_on
            }

        files = self._disk(task, new, task.inputs and expand_patterns(task.inputs, lookup))
        key = Key(
            task,
            Surroundings("", self._context, files, lookup, new.upstream[task.id], results, dict),
        )
        (found,) = self._entries.find([key])
        if found.success:
            present = {} if self._snapshot else outputs.present(key.outputs, key.files)
            why = obstacle(key, found, outputs.descriptions(key.files, present), self._entries)
            return (None, why) if why else (found.success, "")
        before = self._entries.last_parts(key)
        unsure = [name for name in before if name.startswith("dependency ")]
        if not certain:  # An earlier task may yet make or change any file that is not there.
            unsure += [UPSTREAM, *(n.lstrip("?") for n in before if n.lstrip("?") not in key.parts)]
        why = self._entries.why_missed(key, {}, unsure)
        return None, why if certain or why != NO_LONGER else ""

    def _disk(self, task: Task, new: NewJob, inputs: Sequence[str] | None) -> Files:
        folder = normpath(join(self._root, task.cwd or "."))
        if not self._snapshot:
            if folder not in self._disks:
                self._disks[folder] = _AfterHits(folder, self._digests, self._restored, self._read)
            return self._disks[folder]
        cwd, view = folder_in_view(task), new.views.get(task.id, "")
        key = view, cwd, inputs is not None and (*inputs,)
        if key not in self._disks:
            wanted = None if inputs is None else fetched_with(patterns_in_view(inputs, cwd), cwd)
            index = Index(contents(self._snapshot, self._changes(view), wanted).entries)
            self._disks = {key: View(index, cwd, self._read, Files(folder, self._digests))}
        return self._disks[key]

    def _changes(self, view: str) -> Changes:
        changes = Changes(self._memory)
        changes.move_to(self._session.storage, "", view)
        return changes

    def _pretend_to_restore(self, task: Task, new: NewJob, success: Success) -> str | None:
        if not self._snapshot:
            folder = normpath(join(self._root, task.cwd or "."))
            files = self._disks[folder]
            for path, entry in success.outputs.items():
                if files.describe(path) != described(entry):
                    self._restored[normpath(join(folder, path))] = entry
                    self._disks.clear()
            return None
        if not success.outputs:
            return None
        versions = self._changes(new.views.get(task.id, "")).versions
        entries = {
            p: e._replace(replaces=[*versions.get(p, ())]) for p, e in success.outputs.items()
        }
        self._memory.remember(trees={task.id: Tree(entries)})
        return task.id

    def _read(self, path: str, entry: Entry) -> bytes:
        if entry.blobs:
            return read_file(self._session.storage, entry)
        return Path(self._root + path.removeprefix(WORK)).read_bytes() if entry.size else b""

    def _load(self, packed: Packed) -> Any:
        return json_or_null(self._session.storage, packed)

    def _result(self, task: str) -> Any:
        if instances := self._settings.matrices.get(task):
            return gathered([*map(self._result, instances)])
        if (members := self.records[task].notes.members) is not None:
            own = [*map(self._result, member_ids(task, members))]
            return gathered(
                own if isinstance(members, int) else dict(zip(members, own, strict=True))
            )
        if task in self.found and task not in self._results:
            no_result(task)
        return read_result(self._results.get(task) or "null")

    def _running_before(self, task: str) -> list[str]:
        """Some of the nearest tasks before this one that are not hits."""
        stack = [task]
        while stack:
            row = self.rows[stack[-1]]
            members = self.records.get(row.task.id, _PENDING).notes.members
            inner = member_ids(row.task.id, members) if row.task.id != task else []
            outer, group = list[str](), row.group
            while group and row.task.id == task:
                outer, group = [*outer, *self.rows[group].needs], self.rows[group].group
            before = [*row.needs, *inner, *outer]
            passing = {id for id in before if self.found.get(id, _HIT) == _HIT}
            if unread := [id for id in passing if id not in self._behind]:
                stack += unread
                continue
            found = [id for id in before if id not in passing]
            found += (each for id in before if id in passing for each in self._behind[id])
            self._behind[stack.pop()] = [*dict.fromkeys(found)][:4]
        return self._behind[task]


class _AfterHits(Files):
    """The disk as it would be once earlier hits had been restored."""

    def __init__(
        self,
        root: str,
        digests: Digests,
        restored: Mapping[str, Entry],
        read: Callable[[str, Entry], bytes],
    ) -> None:
        super().__init__(root, digests)
        self._restored = restored
        self._read = read
        self._children = defaultdict[str, set[str]](set)
        for path in restored:
            for each in (path, *parents(path)):
                self._children[os.path.dirname(each)].add(os.path.basename(each))

    def describe(self, path: str) -> str | None:
        place = normpath(self.place(path))
        if entry := self._restored.get(place):
            return described(entry)
        return A_FOLDER if place in self._children else super().describe(path)

    def exists(self, path: str) -> bool:
        return self.describe(path) is not None

    def is_folder(self, path: str) -> bool:
        return (self.describe(path) or "").endswith(A_FOLDER)

    def listing(self, folder: str, pattern: Pattern | None) -> Iterable[tuple[str, bool]]:
        added = self._children.get(normpath(self.place(folder)), ())
        found = {name: self.is_folder(join(folder, name)) for name in added}
        return (dict(super().listing(folder, pattern)) | found).items()

    def read(self, path: str, most: int) -> bytes:
        entry = self._restored.get(normpath(self.place(path)))
        return self._read(path, entry)[:most] if entry else super().read(path, most)
