"""A slot's use of the cache: hits before an attempt, and its fingerprint and entry after it."""

import os
import socket
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from posixpath import join, normpath, relpath
from typing import Any, Final, NamedTuple

from msgspec import structs

from dagdispatch.caching import outputs
from dagdispatch.caching.disks import A_FOLDER, Files, View, described
from dagdispatch.caching.entries import Entries, Found, Success
from dagdispatch.caching.keys import (
    ALL_FILES,
    INPUT,
    MODULE,
    NAMED,
    OUTPUT,
    PLACE,
    RESULTS,
    RUN_FOLDER,
    RUN_ID,
    TASK_ID,
    VARIABLE,
    Key,
    Surroundings,
    digest,
    machine,
    shown,
)
from dagdispatch.caching.matching import obstacle
from dagdispatch.caching.shortcuts import Shortcut, shortcut_for
from dagdispatch.caching.sources import Sources, digest_of_outputs
from dagdispatch.disk import FileStamp, file_stamp
from dagdispatch.errors import DagDispatchError, ServerError, StorageAwayError, StorageError
from dagdispatch.model.states import FAILED, FATAL, SUCCESS, Detail, Outcome
from dagdispatch.model.task import Task
from dagdispatch.state.codec import decode_task, encode
from dagdispatch.state.logs import Output
from dagdispatch.state.messages import Attempt, JobPayload
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.trees import (
    FOLDER,
    GONE,
    RUN_DIR,
    Entry,
    read_file,
    store_files,
    store_tree,
)
from dagdispatch.storage.writer import Writer
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.files import JobFiles
from dagdispatch.worker.wire import Reads

_MOST_AHEAD: Final = 64
_USE_NOTED_EVERY: Final = 3600
_UNKNOWN: Final = "unknown"
_MOST_DEPENDENCIES: Final = 200
"""Of more, a miss does not say which one changed."""
_CHECK_FOR: Final = {"run_dir": RUN_FOLDER, "task_id": TASK_ID, "inputs": RESULTS, "run_id": RUN_ID}


class _Before(NamedTuple):
    """What is noted as an attempt begins, to be compared at its end."""

    key: Key
    found: Found | None
    note: str | None
    stamps: Mapping[str, FileStamp]
    outputs: Mapping[str, FileStamp]
    run_folder: Mapping[str, FileStamp]
    named: Mapping[str, Mapping[str, FileStamp]]
    """In a run that is not shipped: by a word of its command, the unlisted files that it names."""


class Reuse:
    """One job's. It acts only on tasks that are cached, or have one after them."""

    def __init__(self, files: JobFiles, job: JobPayload) -> None:
        self._files = files
        self._job = job
        self._running = files.running
        self._context = files.running.context
        self._shipped = bool(self._context.shipment.snapshot)
        self._entries = Entries(files.storage_for_the_cache())
        self._disks: dict[object, Files] = {}
        self._missed: tuple[Key, Found, str] | None = None
        self._before: _Before | None = None
        self._ahead = _MOST_AHEAD // 16

    def hits(
        self, attempts: Sequence[Attempt]
    ) -> Generator[tuple[Detail, Output | None], None, None]:
        """Restore the first of them, and then the next, for as long as the cache has them."""
        self._disks.clear()
        self._missed, hits, noted, done = None, list[tuple[Key, Found]](), list[Shortcut](), 0
        try:
            while True:
                for detail, log in self._shortcuts(attempts[done:], noted):
                    done += 1
                    yield detail, log
                if not (keys := self._keys(attempts[done : done + self._ahead])):
                    return
                self._ahead = min(4 * self._ahead, _MOST_AHEAD)
                for key, found in zip(keys, self._entries.find(keys), strict=True):
                    hit = self._restore(key, found)
                    if not isinstance(hit, Detail):
                        self._missed, self._ahead = (key, found, hit), 1
                        return
                    hits.append((key, found))
                    if not self._shipped:
                        premises = self._premises(key.task)
                        noted += filter(
                            None, [shortcut_for(key, found, premises, hit.sources or "")]
                        )
                    done += 1
                    yield hit, found.success and found.success.log
        except OSError as error:
            raise TaskError(f"the cache cannot read {error.filename}: {error.strerror}") from None
        finally:
            with suppress(ServerError):
                self._entries.note_hits(hits, [name for each in noted for name in each.records])
            if noted:
                self._files.shortcuts.add(self._project, noted)

    def _shortcuts(
        self, attempts: Sequence[Attempt], noted: list[Shortcut]
    ) -> Iterator[tuple[Detail, Output | None]]:
        """The leading hits that have one. Those that are due to count as used again are `noted`."""
        if self._shipped or self._context.no_cache or self._job.fresh:
            return
        known, held, now = self._files.shortcuts.of(self._project), list[Shortcut](), time.time()
        for attempt in attempts:
            if not (shortcut := known.get(attempt.task)) or attempt.task not in self._job.upstream:
                break
            task = decode_task(attempt.row)
            if shortcut.premises != self._premises(task):
                break
            if not shortcut.holds(self._disk(task), self._files.variables):
                break
            held.append(shortcut)
        successes = self._entries.unchanged([(each.records, each.entry) for each in held])
        for shortcut, success in zip(held, successes, strict=False):
            try:
                self._bring(None, success)
            except (StorageError, StorageAwayError):
                return
            if shortcut.noted < now - _USE_NOTED_EVERY:
                noted.append(structs.replace(shortcut, noted=now))
            yield _hit(success, None, shortcut.sources), success.log

    def _premises(self, task: Task) -> str:
        whole = encode((self._settings, self._job.upstream[task.id], vars(task)))
        return sha256(whole).hexdigest()[:32]

    @cached_property
    def _settings(self) -> str:
        return digest([self._context.params, encode(self._context.shipment).hex(), machine()])

    @cached_property
    def _project(self) -> str:
        return digest([self._context.project, self._files.folder_of(None), socket.gethostname()])

    def begin(self, attempt: Attempt) -> None:
        """After `hits`, for the attempt that it stopped at."""
        self._before = None
        if attempt.task not in self._job.upstream:
            return
        try:
            key, found, note = self._missed or (self._key(attempt), None, None)
            if found:
                note = f"cache miss: {note or self._entries.why_missed(key, self._about(key))}"
                self._entries.forget(key, None)
            stamps = {path: key.files.stamps.get(path, ()) for path in (*key.inputs, *key.scripts)}
            on_disk = found and not self._shipped
            present = outputs.present(key.outputs, key.files) if on_disk else {}
            self._files.updates.begin(key.files, present)
            run_folder = self._run_stamps() if on_disk else {}
            matters = not self._shipped and (found or key.written_outputs is None)
            named = {w: was for w in key.words() if (was := _stamps_of(key, w))} if matters else {}
            self._before = _Before(
                key, found, note, stamps, outputs.stamps(present), run_folder, named
            )
        except OSError as error:
            raise TaskError(f"the cache cannot read {error.filename}: {error.strerror}") from None

    def end(self, outcome: Outcome, reads: Reads | None, log: Output | None) -> Outcome:
        """What cannot be found out or stored fails no task."""
        if (before := self._before) is None:
            return outcome
        self._disks.clear()
        key, detail = before.key, outcome.detail or Detail()
        note = detail.note or before.note
        try:
            if before.found and outcome.ending in (FAILED, FATAL):
                self._entries.forget(key, before.found.name)
            if outcome.ending == SUCCESS or reads or key.task.run:
                detail, problem = self._conclude(before, outcome.ending, detail, reads, log)
            else:
                problem = None
        except (DagDispatchError, OSError) as error:
            problem = str(error)
        if problem and before.found and outcome.ending == SUCCESS:
            note = f"{note}; not stored: {problem}"
        return outcome._replace(detail=detail._replace(note=note))

    def _keys(self, attempts: Sequence[Attempt]) -> list[Key]:
        """Of the leading ones that are cached. Only the first one's fault is raised."""
        keys = list[Key]()
        for attempt in attempts:
            if (task := decode_task(attempt.row)).cache is None:
                break
            if keys and self._job.views.get(attempt.task) != self._job.views.get(attempts[0].task):
                break
            try:
                keys.append(self._key(attempt, task))
            except (DagDispatchError, OSError):
                if not keys:
                    raise
                break
        return keys

    def _key(self, attempt: Attempt, task: Task | None = None) -> Key:
        running, own = self._running, task or decode_task(attempt.row)
        lookup = running.lookup(own, self._files.variables)
        around = Surroundings(
            self._job.run,
            self._context,
            self._disk(own),
            lookup,
            self._job.upstream[attempt.task],
            lambda: running.inputs(attempt, own),
            self._run_folder,
        )
        return Key(own, around)

    def _disk(self, task: Task) -> Files:
        """Tasks that are ready together share it, and so what it has found."""
        files = self._files
        view = self._shipped and (task.inputs is not None and task.id, self._job.views.get(task.id))
        where = task.cwd, view
        if where not in self._disks:
            disk = Files(files.folder_of(task), files.digests, files.meanwhile)
            if self._shipped:
                index, storage = files.index_for(task), self._entries.storage
                cwd = files.cwd_of(task)
                disk = View(index, cwd, lambda _, entry: read_file(storage, entry), disk)
            self._disks[where] = disk
        return self._disks[where]

    def _restore(self, key: Key, found: Found) -> Detail | str:
        """Or else why not. That is empty if the key tells."""
        if key.task.id in self._job.fresh:
            return "it was named in retry --from"
        if self._context.no_cache:
            return "the run was submitted with --no-cache"
        if not (success := found.success):
            return ""
        present = {} if self._shipped else outputs.present(key.outputs, key.files)
        there = outputs.descriptions(key.files, present)
        if why := obstacle(key, found, there, self._entries):
            return why
        try:
            changes = self._bring(key.task if self._shipped else None, success)
            if not self._shipped:
                outputs.restore(self._entries.storage, key.files, success.outputs, present, there)
        except (StorageError, StorageAwayError, OSError) as error:
            return f"its stored success could not be restored: {error}"
        made = digest_of_outputs({path: described(each) for path, each in success.outputs.items()})
        noted = self._sources(key, success.modules, found.checks)
        sources = noted._replace(digest=success.sources, made=made).text
        return _hit(success, changes, sources)

    def _bring(self, shipped: Task | None, success: Success) -> str | None:
        """Make its blobs the run's. For the task of a shipped run, give the tree of its changes."""
        if not (success.log or success.result or shipped):
            return None
        (own, of_files), handle = success.blobs, None
        if own or (shipped and success.outputs):
            with Writer(self._entries.storage) as writer:
                writer.adopt(own | of_files if shipped else own)
                if shipped and success.outputs:
                    handle = store_tree(writer, self._files.as_changes(shipped, success.outputs))
                self._files.keep(writer)
        return handle

    def _conclude(
        self, before: _Before, ending: str, detail: Detail, reads: Reads | None, log: Output | None
    ) -> tuple[Detail, str | None]:
        """With its fingerprint. Also why it was not stored, if it should have been."""
        key, storage = before.key, self._entries.storage
        files = key.files if self._shipped else self._disk(key.task)
        updated = self._files.updates.end(files)
        modules = {
            self._from_its_folder(key, path): stamp
            for path, stamp in (reads or Reads()).files.items()
        }
        names = key.checks | key.checks_for_modules([p for p in modules if not key.makes(p)])
        # A call that only logs its run's id can be reused. What it made is searched for that.
        names |= {_CHECK_FOR[each] for each in (reads or Reads()).context} - {RUN_ID}
        if self._shipped:
            made = self._files.last_changes if detail.changes else {}
            uses_it = RUN_FOLDER in names or any(path.startswith(RUN_DIR) for path in made)
            # The run folder of a child's instance is named after its place.
            names |= {TASK_ID} if uses_it and "instances" in key.task.scope else set()
            names.discard(RUN_FOLDER)
            known = {path: described(entry) for path, entry in made.items()}
            names |= {RUN_ID} if made and reads and "run_id" in reads.context else set()
            if key.written_outputs is not None:
                known = self._declared(key, made)
            unlisted = self._unlisted(key)
            others = {INPUT + path for path in unlisted or () if path not in modules}
            names |= {ALL_FILES} if unlisted is None else others
            if unlisted is not None and before.found and key.written_inputs is not None:
                names |= {NAMED + word for word in key.words() if key.named_by(word)}
            modules = dict.fromkeys(unlisted or ()) | modules
        else:
            present = outputs.present(key.outputs, key.files)
            known = {path: files.describe(path) or "" for path in present}
            # Of one that is not cached, a result tells what came of them.
            for word, was in before.named.items() if before.found or not detail.result else ():
                # What changed is what it writes. If it removed one, a hit needs that to be gone.
                if (now := _stamps_of(key, word)) == was or was.keys() - now.keys():
                    names.add(NAMED + word)
        checks = {name: key.check(name) for name in names}
        told = key.written_outputs is not None and not key.outputs.only_excludes
        detail = detail._replace(
            fingerprint=digest(known if told or known else key.variant(checks))
        )
        if not (before.found and ending == SUCCESS):
            return detail, None
        problem = self._doubt(before, files, modules, detail)
        sources = self._sources(key, modules, checks)
        if not self._shipped:
            # A module that has changed since it was loaded is to count as changed.
            code = {p: _if_as_loaded(files, p, stamp) for p, stamp in modules.items()}
            left = outputs.descriptions(files, present)
            named = {path: files.describe(path) or "" for path in _named_files(key, checks)}
            read = sources.digest_of(key.inputs | named, key.scripts | code)
            sources = sources._replace(digest=read, made=digest_of_outputs(left))
        detail = detail._replace(sources=sources.text)
        if problem:
            return detail, problem
        with Writer(storage) as writer:
            if not self._shipped:
                made = self._take(writer, before, present, checks, detail)
            else:
                checks |= self._replaced(key, made)
            untouched = [name.removeprefix(OUTPUT) for name in checks if name.startswith(OUTPUT)]
            success = Success(
                detail.fingerprint or "",
                detail.result,
                made,
                updated | key.rewritten,
                untouched,
                [*modules],
                sources.digest,
                log,
            )
            self._entries.store(writer, key, checks, success, self._about(key))
        return detail, None

    def _unlisted(self, key: Key) -> list[str] | None:
        """In a shipped run: the files that it opened though they are not its inputs, if known."""
        assert isinstance(key.files, View)
        if (opened := self._files.last_opened) is None:
            return None
        listed, used = Patterns(key.written_inputs or ()), opened and key.files.with_links(opened)
        paths = sorted(relpath(path, key.files.cwd) for path in used)
        return [
            path
            for path in paths
            if not (path in key.inputs or path in key.scripts)
            and not (key.makes(path) or listed.excludes(path))
        ]

    def _declared(self, key: Key, made: Mapping[str, Entry]) -> dict[str, str]:
        """In a shipped run: its changes, and those of its outputs that were there already."""
        assert isinstance(key.files, View)
        there = {
            normpath(join(key.files.cwd, path)): each
            for pattern in key.outputs.wanted
            for path, each in key.files.matching(key.outputs, pattern).items()
        }
        there |= {path: described(entry) for path, entry in made.items()}
        return {
            path: each
            for path, each in there.items()
            if not each.startswith((f"{GONE} ", A_FOLDER))
        }

    def _replaced(self, key: Key, made: Mapping[str, Entry]) -> dict[str, str | None]:
        """In a shipped run: checks on what it changed besides outputs, and on outputs it left."""
        assert isinstance(key.files, View)
        changed = {relpath(path, key.files.cwd): entry for path, entry in made.items()}
        left = (p for each in key.outputs.wanted for p in key.files.matching(key.outputs, each))
        paths = [path for path in left if path not in changed]
        if key.written_inputs is not None:
            paths += (
                p for p, entry in changed.items() if entry.kind != FOLDER and not key.makes(p)
            )
        found = ((path, key.files.describe(path)) for path in paths)
        return {OUTPUT + path: each for path, each in found if each != A_FOLDER}

    def _take(
        self,
        writer: Writer,
        before: _Before,
        present: dict[str, os.stat_result],
        checks: dict[str, str | None],
        detail: Detail,
    ) -> dict[str, Entry]:
        """An output that it left untouched may be a leftover, so that becomes a check."""
        files, now = before.key.files, outputs.stamps(present)
        for path in [path for path in present if before.outputs.get(path) == now[path]]:
            if (description := files.describe(path)) != A_FOLDER:
                checks[OUTPUT + path] = description
        places = {self._files.folder_of(None), os.path.realpath(self._files.folder_of(None))}
        made = store_files(writer, present, files.place, [*places, self._job.run])
        if any(self._job.run in each.mentions for each in made.values()):
            raise TaskError("an output names its run")
        if any(e.mentions for e in made.values()) or any(
            p in (detail.result or "") for p in places
        ):
            checks[PLACE] = before.key.check(PLACE)
        if outputs.stamps(outputs.present(before.key.outputs, before.key.files)) != now:
            raise TaskError("an output changed after it had ended")
        return {path: entry._replace(mentions=()) for path, entry in made.items()}

    def _doubt(
        self,
        before: _Before,
        files: Files,
        modules: Mapping[str, Sequence[int] | None],
        detail: Detail,
    ) -> str | None:
        key = before.key
        if self._job.run in (detail.result or ""):
            return "its result names its run"
        if self._shipped:
            return None
        if self._run_stamps() != before.run_folder:
            return "files in its run's folder changed while it ran"
        again = Key(key.task, replace(key.around, files=files))
        for kind, was, now in (
            (INPUT, key.inputs, again.inputs),
            ("script ", key.scripts, again.scripts),
        ):
            for path in {**was, **now}:
                touched = files.stamps.get(path, ()) != before.stamps.get(path)
                if (touched or was.get(path) != now.get(path)) and not key.makes(path):
                    return f"{shown(kind + path)} changed while it ran"
        for path, stamp in modules.items():
            if _if_as_loaded(files, path, stamp) == _UNKNOWN and not key.makes(path):
                return f"{shown(MODULE + path)} changed while it ran"
        return None

    def _sources(self, key: Key, modules: Iterable[str], checks: Mapping[str, Any]) -> Sources:
        files, code = key.files, [*key.scripts, *modules]
        where = ("", files.cwd) if isinstance(files, View) else (socket.gethostname(), files.root)
        named = [] if self._shipped else [*key.parts.items(), *checks.items()]
        variables = {n.removeprefix(VARIABLE): each for n, each in named if n.startswith(VARIABLE)}
        inputs = None if ALL_FILES in checks else key.written_inputs
        if paths := _named_files(key, checks):
            inputs = [*(inputs or ()), *(join(".", path) for path in paths)]
        return Sources(
            *where, inputs, key.written_outputs or (), code, variables, in_place=key.in_place
        )

    def _from_its_folder(self, key: Key, path: str) -> str:
        """A module outside the project keeps its absolute path."""
        if isinstance(key.files, View):
            tops = [top for top in self._files.last_paths if path.startswith(f"{top}/")]
            return relpath(path.removeprefix(f"{tops[0]}/"), key.files.cwd) if tops else path
        inside = path.startswith(f"{self._files.folder_of(None)}/")
        return relpath(path, os.path.realpath(key.files.root)) if inside else path

    def _about(self, key: Key) -> dict[str, Any]:
        """Each dependency's fingerprint, so that a later miss can name the one that changed."""
        task, running = key.task, self._running
        if not 0 < len(task.depends_on) <= _MOST_DEPENDENCIES:
            return {}
        records = running.ask(running.reader.records, self._job.run, task.depends_on)
        names = (name.removeprefix(task.scope.get("prefix", "")) for name in task.depends_on)
        return {f"dependency {n}": r.notes.fingerprint for n, r in zip(names, records, strict=True)}

    def _run_files(self) -> tuple[Files, list[str]]:
        files = Files(self._running.root_dir(), self._files.digests, self._files.meanwhile)
        everything = Patterns(["."])
        found = everything.find(everything.wanted[0], files)
        return files, [path for path, is_folder in found if not is_folder]

    def _run_folder(self) -> dict[str, str]:
        files, paths = self._run_files()
        return {path: files.describe(path) or "" for path in paths}

    def _run_stamps(self) -> dict[str, FileStamp]:
        files, paths = self._run_files()
        found = {}
        for path in paths:
            with suppress(FileNotFoundError):
                found[path] = os.lstat(files.place(path))
        return outputs.stamps(found)


def _named_files(key: Key, checks: Iterable[str]) -> list[str]:
    if Patterns(key.written_inputs or ()).only_excludes:  # Those stand for its whole folder.
        return []
    words = (name.removeprefix(NAMED) for name in checks if name.startswith(NAMED))
    return sorted({path for word in words for path in key.named_by(word)})


def _stamps_of(key: Key, word: str) -> dict[str, FileStamp]:
    with suppress(OSError, ValueError):  # It only looks like a path.
        return {path: file_stamp(os.stat(key.files.place(path))) for path in key.named_by(word)}
    return {}


def _hit(success: Success, changes: str | None, sources: str) -> Detail:
    return Detail(success.result, None, None, True, success.fingerprint, None, changes, sources)


def _if_as_loaded(files: Files, path: str, stamp: Sequence[int] | None) -> str | None:
    """A module's description, or `_UNKNOWN` if it has changed since it was loaded with `stamp`.

    That is None if the file was not there, and empty if it was being written.
    """
    description = files.describe(path)
    now = files.stamps.get(path)
    return description if now == (stamp and (*stamp,)) else _UNKNOWN
