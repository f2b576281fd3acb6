"""What a task may read while it runs: the states and results of others."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from dagdispatch.model.records import Record, member_ids
from dagdispatch.model.states import SUCCESS
from dagdispatch.state.channel import Channel
from dagdispatch.state.codec import decode_record
from dagdispatch.state.server import Server


class Input(NamedTuple):
    state: str
    result: Any
    error: str | None
    cache_key: str | None

    def as_json(self) -> dict[str, Any]:
        """As the task that depends on it is told."""
        return {"state": self.state, "result": self.result, "error": self.error}


class Reader:
    def __init__(self, server: Server, channel: Channel | None = None) -> None:
        self._keys = server.keys
        self._channel = channel or server.channel()
        self._matrices: tuple[str, dict[str, list[str]]] = "", {}

    def records(self, run: str, tasks: Sequence[str]) -> list[Record]:
        stored = self._channel.fields(self._keys.run(run).records, tasks)
        return [decode_record(record) if record else Record() for record in stored]

    def inputs(self, run: str, tasks: Sequence[str]) -> dict[str, Input]:
        records = dict(zip(tasks, self.records(run, tasks), strict=True))
        results = self.results(run, records)
        inputs = {}
        for task, record in records.items():
            notes = record.notes
            inputs[task] = Input(record.state, results.get(task), notes.error, notes.cache_key)
        return inputs

    def result(self, run: str, task: str) -> Any:
        """A task's result; for a matrix, the list of its instances' results."""
        instances = self.matrices(run).get(task)
        inputs = self.inputs(run, instances or [task])
        return [each.result for each in inputs.values()] if instances else inputs[task].result

    def matrices(self, run: str) -> dict[str, list[str]]:
        if self._matrices[0] != run:
            stored = self._channel.one("HGET", self._keys.run(run).meta, "matrices")
            self._matrices = run, json.loads(stored or "{}")
        return self._matrices[1]

    def results(self, run: str, records: dict[str, Record]) -> dict[str, Any]:
        """The results that are not null. An expanded task's is made of its members'."""
        stored, results = [], dict[str, Any]()
        for task, record in records.items():
            notes = record.notes
            if record.state == SUCCESS and notes.has_result:
                stored.append(task)
            elif (members := notes.members) is not None and record.ended:
                results[task] = self._result_of_members(run, task, members)
        texts = self._channel.fields(self._keys.run(run).results, stored)
        return results | {
            task: json.loads(text or "null") for task, text in zip(stored, texts, strict=True)
        }

    def _result_of_members(self, run: str, task: str, members: int | Sequence[str]) -> Any:
        results = [each.result for each in self.inputs(run, member_ids(task, members)).values()]
        return results if isinstance(members, int) else dict(zip(members, results, strict=True))

    def run_exists(self, run: str) -> bool:
        return bool(self._channel.one("EXISTS", self._keys.run(run).meta))
