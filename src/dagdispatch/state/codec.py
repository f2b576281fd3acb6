"""The stored form of tasks, their records and whole graphs. All of it is JSON."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from msgspec import Struct, convert, json

from dagdispatch.model.graph import Graph, Limits, Settings
from dagdispatch.model.records import NO_NOTES, Notes, Record, Row
from dagdispatch.model.task import Task

encode: Final = json.Encoder(enc_hook=dict).encode
_Time = float | None
_decode_row: Final = json.Decoder(list[Any]).decode
_decode_record: Final = json.Decoder(
    tuple[str, int, _Time, _Time, _Time, str | None, dict[str, Any] | None]
).decode
_new: Final = tuple.__new__
"""Makes a named tuple in a third of the time."""


def encode_row(row: tuple[Task, int, int, str | None, int]) -> bytes:
    """`[position, rank, keys]`, or for a member `[position, -path_ms, keys, group]`."""
    task, position, rank, group, path_ms = row
    keys = task.__dict__
    return encode((position, rank, keys) if group is None else (position, -path_ms, keys, group))


def decode_row(stored: Any) -> Row:
    position, number, keys, *group = _decode_row(stored)
    if group and group[0] is not None:
        return _new(Row, (Task.of(keys), position, 0, group[0], max(-number, 0)))
    return _new(Row, (Task.of(keys), position, number, None, 0))


def decode_task(stored: Any) -> Task:
    return Task.of(_decode_row(stored)[2])


def encode_record(record: Record) -> bytes:
    """An array, whose last item has those notes that are set, or is null."""
    state, attempts, queued, started, ended, worker, notes = record
    given = None if notes is NO_NOTES else _given(notes)
    return encode((state, attempts, queued, started, ended, worker, given))


def decode_record(stored: bytes) -> Record:
    state, attempts, queued, started, ended, worker, given = _decode_record(stored)
    notes = _notes(given) if given else NO_NOTES
    return _new(Record, (state, attempts, queued, started, ended, worker, notes))


def _given(notes: Notes) -> dict[str, Any] | None:
    fields = zip(Notes._fields, notes, NO_NOTES, strict=False)
    return {name: value for name, value, default in fields if value != default} or None


def _notes(given: Mapping[str, Any]) -> Notes:
    fields: dict[str, Any] = {name: tuple(v) if type(v) is list else v for name, v in given.items()}
    return Notes(**fields)


class _Child(Struct):
    tasks: list[dict[str, Any]]
    params: Mapping[str, Any]
    matrices: Mapping[str, Any]


def encode_children(children: Mapping[str, Graph]) -> bytes:
    """The graphs that `graph:` tasks expand into."""
    return encode(_plain_children(children))


def decode_children(stored: bytes) -> dict[str, Graph]:
    return _children(json.decode(stored))


def encode_settings(settings: Settings) -> bytes:
    kept = {name: v for name, v in vars(settings).items() if name not in ("attrs", "without_exec")}
    return encode(kept | {"children": _plain_children(settings.children)})


def decode_graph(settings: bytes, task_pages: Iterable[bytes]) -> Graph:
    given = json.decode(settings)
    given |= {"limits": convert(given["limits"], Limits), "children": _children(given["children"])}
    tasks = (Task.of(keys) for page in task_pages for keys in json.decode(page))
    return Graph.of(tasks, Settings(**given), checked=True)


def _plain_children(children: Mapping[str, Graph]) -> dict[str, _Child]:
    return {
        key: _Child(
            [*map(vars, child.tasks.values())], child.settings.params, child.settings.matrices
        )
        for key, child in children.items()
    }


def _children(stored: Mapping[str, Any]) -> dict[str, Graph]:
    graphs = {}
    for key, child in stored.items():
        if isinstance(child, list):  # As 0.1.0 stored a schedule's: its settings, then its tasks.
            child = child[0] | {"tasks": child[1]}
        settings = Settings(key, child["params"], matrices=child["matrices"])
        graphs[key] = Graph.of(map(Task.of, child["tasks"]), settings, checked=True)
    return graphs
