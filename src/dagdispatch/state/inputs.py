"""What a task may read while it runs: the states and results of others."""

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Final, NamedTuple, TypeVar, cast

from dagdispatch.errors import ServerError
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.records import Record, member_ids
from dagdispatch.model.results import Load, Packed, gathered, loaded, read_result
from dagdispatch.model.states import SUCCESS
from dagdispatch.model.views import Layer
from dagdispatch.phrases import quoted
from dagdispatch.state.channel import PAGE, Channel, pages
from dagdispatch.state.codec import DamageError, decode_record
from dagdispatch.state.server import Server

T = TypeVar("T")
_READ_COST: Final = 50
"""A round trip takes as long as reading this many more records."""


class Input(NamedTuple):
    state: str
    result: Any
    error: str | None

    def as_json(self, load: Load) -> dict[str, Any]:
        """As the task that depends on it is told."""
        return {"state": self.state, "result": loaded(self.result, load), "error": self.error}


@dataclass
class _Allowance:
    task: str
    left: float
    reads: int = 0
    """Since the last yield."""

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise ExpansionError(
                f"the results of {quoted(self.task)} are too large for forEach, when or params to "
                "read; have a task reduce them first"
            )


def _finish(work: Generator[None, None, T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as done:
        return cast(T, done.value)


class Reader:
    """Reads tasks' records and results. A result that it gives may have yet to be `loaded`."""

    def __init__(self, server: Server, channel: Channel | None = None) -> None:
        self._keys = server.keys
        self.channel = channel or server.channel()
        self.fetch: Callable[[str], Generator[None, None, bytes]] | None = None
        """If set, it is used for the JSON of large results, which then need no loading."""
        self.rewrite: Callable[[bytes], bytes] = bytes
        """Each result's text goes through it."""
        self._trusted = ""
        self._matrices: tuple[str, dict[str, list[str]]] = "", {}

    def confirm(self, token: str) -> None:
        """Raise if the server has changed and has not adopted the job: its inputs may be gone."""
        if (server_id := self.channel.server_id) != self._trusted:
            accepted, in_flight = self.channel.call(
                ("HGET", self._keys.meta, "server"), ("HEXISTS", self._keys.jobs, token)
            )
            if accepted != server_id.encode() or not in_flight:
                raise ServerError("The server has changed, and the job has not been adopted.")
            self._trusted = server_id

    def records(self, run: str, tasks: Sequence[str]) -> list[Record]:
        stored = self.channel.fields(self._keys.run(run).records, tasks)
        return [decode_record(record) if record else Record() for record in stored]

    def inputs(self, run: str, tasks: Sequence[str]) -> dict[str, Input]:
        records = dict(zip(tasks, self.records(run, tasks), strict=True))
        results = self.results(run, records)
        inputs = {}
        for task, record in records.items():
            notes = record.notes
            inputs[task] = Input(record.state, results.get(task), notes.error)
        return inputs

    def texts(self, run: str, tasks: Sequence[str]) -> dict[str, bytes]:
        """The stored results of tasks that are known to have succeeded by themselves."""
        stored = self.channel.fields(self._keys.run(run).results, tasks)
        return {
            task: self.rewrite(text or b"null") for task, text in zip(tasks, stored, strict=True)
        }

    def result(self, run: str, task: str) -> Any:
        """A task's result; for a matrix, the list of its instances' results."""
        return _finish(self.result_in_pages(run, task))

    def result_in_pages(self, run: str, task: str, most: float = inf) -> Generator[None, None, Any]:
        """It yields between pages. It refuses results that take more than `most` bytes in all."""
        instances = self.matrices(run).get(task)
        results = yield from self._listed(run, instances or [task], _Allowance(task, most))
        return gathered(results) if instances else results[0]

    def matrices(self, run: str) -> dict[str, list[str]]:
        if self._matrices[0] != run:
            stored = self.channel.one("HGET", self._keys.run(run).meta, "matrices")
            self._matrices = run, json.loads(stored or "{}")
        return self._matrices[1]

    def results(self, run: str, records: dict[str, Record]) -> dict[str, Any]:
        """The results that are not null. An expanded task's is made of its members'."""
        return _finish(self._results(run, records, _Allowance("", inf)))

    def _results(
        self, run: str, records: dict[str, Record], allowance: _Allowance
    ) -> Generator[None, None, dict[str, Any]]:
        stored, results, key = [], dict[str, Any](), self._keys.run(run).results
        for task, record in records.items():
            notes = record.notes
            if record.state == SUCCESS and notes.has_result:
                stored.append(task)
            elif (members := notes.members) is not None and record.ended:
                own = yield from self._listed(run, member_ids(task, members), allowance)
                named = not isinstance(members, int) and dict(zip(members, own, strict=True))
                results[task] = gathered(own if isinstance(named, bool) else named)
        if len(stored) > 1 and allowance.left < inf:
            allowance.spend(sum(self.channel.call(*(("HSTRLEN", key, task) for task in stored))))
        texts = self.channel.fields(key, stored)
        if len(stored) == 1:
            allowance.spend(len(texts[0] or b""))
        for task, text in zip(stored, texts, strict=True):
            results[task] = value = read_result(self.rewrite(text or b"null"))
            if self.fetch and type(value) is Packed and value.json_in:
                allowance.spend(value.size)
                whole = (yield from self.fetch(value.json_in)).decode()
                pickled = value.pickle or value.pickle_in
                results[task] = (
                    replace(value, json=whole, json_in=None) if pickled else json.loads(whole)
                )
        return results

    def _listed(
        self, run: str, tasks: Sequence[str], allowance: _Allowance
    ) -> Generator[None, None, list[Any]]:
        listed: list[Any] = []
        for page in pages(tasks):
            allowance.reads += _READ_COST + len(page)
            if allowance.reads > 2 * PAGE:
                allowance.reads = 0
                yield
            records = dict(zip(page, self.records(run, page), strict=True))
            listed += map((yield from self._results(run, records, allowance)).get, page)
        return listed

    def layers(self, run: str, ids: Sequence[str]) -> list[Layer]:
        stored = self.channel.fields(self._keys.run(run).layers, ids)
        if None in stored:
            raise DamageError(f"The record of the files of run {run} is gone.")
        return [Layer(*json.loads(text or "")) for text in stored]

    def was_deleted(self, run: str) -> bool | None:
        """Whether its folder may go: a run that resumes it may yet copy that.

        None if the server knows nothing of the run, as one that is empty or behind would.
        """
        keys = self._keys
        resumers, deleted = self.channel.call(
            ("SMEMBERS", keys.resumers(run)), ("ZSCORE", keys.deleted, run)
        )
        users = [keys.run(each).meta for each in (run, *map(bytes.decode, resumers))]
        return False if self.channel.one("EXISTS", *users) else True if deleted else None
