"""Reusing an earlier success of an identical task. Only digests and the result are stored."""

import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dagdispatch.model.states import SUCCESS, Detail
from dagdispatch.model.task import Task, keys_with
from dagdispatch.phrases import some
from dagdispatch.state.messages import Attempt
from dagdispatch.worker.calls import load
from dagdispatch.worker.endings import Ending, TaskError, one_line
from dagdispatch.worker.job import RunningJob

_WORK = keys_with(affects="work")
_MOST_NAMED = 1000
"""Beyond this many parts of one kind, a miss says only that one of them changed."""
_MOST_SHOWN = 3


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _files(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield os.path.normpath(path)
    for folder, _, names in os.walk(path):
        paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
        yield from filter(os.path.isfile, paths)


def _matches(pattern: str) -> list[str]:
    return [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)


def _files_of(pattern: str) -> set[str]:
    return {file for path in _matches(pattern) for file in _files(path)}


def _content(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _named(kind: str, values: Mapping[str, Any]) -> dict[str, str]:
    """Parts of a key, each under the name by which a miss tells of it."""
    if len(values) > _MOST_NAMED:
        return {f"some {kind}": _digest(values)}
    return {one_line(f"{kind} {json.dumps(name)}"): _digest(v) for name, v in values.items()}


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    changes = [
        f"{name} {'is new' if name not in before else 'changed' if name in now else 'is gone'}"
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]
    return some(changes, most=_MOST_SHOWN)


def reuse_or(
    execute: Callable[[], Ending], job: RunningJob, attempt: Attempt, task: Task
) -> Ending:
    """`task` has its references expanded."""
    task = task.with_keys(args=repr(job.arguments(task)))
    keys = _WORK - {"env", "matrix", "run" if task.call else "args"}
    definition = {name: getattr(task, name) for name in (*sorted(keys), "cache")}
    dependencies = {
        name: [given.state, repr(given.result), given.cache_key]
        for name, given in job.inputs(attempt, task).items()
    }
    parts = {
        **_named("key", definition | {"item": task.scope.get("item")}),
        **_named("the module of", {task.call: load(task.call).code} if task.call else {}),
        **_named("variable", task.env),
        **_named("parameter", job.lookup(task).params),
        **_named("matrix value", task.matrix),
        **_named("dependency", dependencies),
    }
    job.timing(on=False)
    try:
        return _CachedTask(job, task.id, task.cache or {}, parts).reuse_or(execute)
    finally:
        job.timing(on=True)


class _CachedTask:
    """One task's dealings with the cache. Paths are relative to the task's directory."""

    def __init__(
        self,
        job: RunningJob,
        task_id: str,
        files: Mapping[str, Sequence[str]],
        parts: dict[str, str],
    ) -> None:
        self._job = job
        self._id = task_id
        self._files = files
        self._inputs = self._read_inputs()
        self._parts = parts | _named("input", self._inputs)
        self._key = _digest([task_id, self._parts])

    def reuse_or(self, execute: Callable[[], Ending]) -> Ending:
        job = self._job
        entry = None if job.context.no_cache else job.ask(job.cache.get, self._key)
        if entry and entry["outputs"] == self._read_outputs():
            return SUCCESS, Detail(entry["result"], cached=True, cache_key=self._key)
        note = f"cache miss: {self._why_missed(entry)}"
        job.timing(on=True)
        try:
            ending, detail = execute()
        finally:
            job.timing(on=False)
        detail = detail or Detail()
        if ending != SUCCESS:
            return ending, detail._replace(note=detail.note or note)
        if obstacle := self._store(detail.result):
            note += f"; not stored: {obstacle}"
        return ending, detail._replace(cache_key=self._key, note=one_line(note))

    def _why_missed(self, entry: Mapping[str, Any] | None) -> str:
        job = self._job
        if job.context.no_cache:
            return "the run was submitted with --no-cache"
        if entry:
            return _changes(entry["outputs"], self._read_outputs())
        last = job.ask(job.cache.last, job.context.name, self._id)
        return (last and _changes(last["parts"], self._parts)) or "no earlier success is stored"

    def _store(self, result: str | None) -> str | None:
        """Store the success, or tell what prevents it."""
        for pattern in self._files["outputs"]:
            if not _matches(pattern):
                return f"it did not make its output {pattern!r}"
        if not all(
            os.path.isfile(path) and _content(path) == content
            for path, content in self._inputs.items()
        ):
            return "an input changed while it ran"
        entry = {"parts": self._parts, "outputs": self._read_outputs(), "result": result}
        job = self._job
        stored = job.ask(job.cache.put, self._key, job.context.name, self._id, entry)
        return None if stored else "the server is full"

    def _read_inputs(self) -> dict[str, str]:
        paths: set[str] = set()
        for pattern in self._files["inputs"]:
            if not (found := _files_of(pattern)):
                raise TaskError(f"its cache input {pattern!r} matches no file in {os.getcwd()}")
            paths |= found
        # A wide pattern may also match what the task makes, which is checked as an output.
        paths = paths.difference(*map(_files_of, self._files["outputs"]))
        return {path: _content(path) for path in sorted(paths)}

    def _read_outputs(self) -> dict[str, str]:
        found = {
            pattern: {path: _content(path) for path in _files_of(pattern)}
            for pattern in self._files["outputs"]
            if _matches(pattern)
        }
        return _named("output", found)
