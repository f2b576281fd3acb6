"""The stored form of tasks, their records and whole graphs. All of it is JSON."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from itertools import chain
from typing import Any, Final

from msgspec import DecodeError, Raw, Struct, convert, json

from dagdispatch.errors import DagDispatchError
from dagdispatch.model.graph import Graph, Limits, Settings
from dagdispatch.model.records import NO_NOTES, Notes, Record, Row
from dagdispatch.model.task import Task

encode: Final = json.Encoder(enc_hook=dict).encode
_WORTH_SHARING: Final = 200
_REMEMBERED: Final = 10_000
_Time = float | None
_decode_row: Final = json.Decoder(list[Any]).decode
_decode_record: Final = json.Decoder(tuple[str, int, _Time, _Time, _Time, str | None, Raw]).decode
_new: Final = tuple.__new__
"""Makes a named tuple in a third of the time."""


class DamageError(DagDispatchError, ValueError):
    """Something that is stored makes no sense."""


def encode_row(row: tuple[Task, int, int, str | None, int]) -> bytes:
    """`[position, rank, keys]`, or for a member `[position, -path_ms, keys, group]`."""
    task, position, rank, group, path_ms = row
    keys = task.__dict__
    return encode((position, rank, keys) if group is None else (position, -path_ms, keys, group))


def decode_row(stored: Any, value: Callable[[str], Any] | None = None) -> Row:
    """Without `value`, which gives a shared value by its digest, the task lacks those."""
    try:
        position, number, keys, *more = _decode_row(stored)
    except ValueError as error:
        raise DamageError(f"A stored task cannot be read: {error}.") from None
    if not more:
        return _new(Row, (Task.of(keys), position, number, None, 0))
    for name, digest in more[1].items() if value and len(more) > 1 else ():
        within, _, key = name.rpartition(".")
        (keys[within] if within else keys)[key] = value and value(digest)
    if more[0] is None:
        return _new(Row, (Task.of(keys), position, number, None, 0))
    return _new(Row, (Task.of(keys), position, 0, more[0], max(-number, 0)))


def whole_size(stored: bytes) -> int:
    """The bytes of a row together with the values that it shares."""
    return len(stored) if stored[-2] in b'}"' else int(stored[stored.rindex(b",") + 1 : -1])


class SharedValues:
    """Encodes one run's rows so that a large value that many tasks have is stored once.

    Such a row is `[position, number, keys, group, {key: digest}, whole size]`.
    """

    def __init__(self, fetch: Callable[[str], bytes] | None = None) -> None:
        """`fetch` reads a field of the run's definitions."""
        self.unstored: dict[str, bytes] = {}
        """Fields to store along with the rows that were lately encoded."""
        self._fetch = fetch
        self._values: dict[str, Any] = {}
        self._met_once: set[str] = set()
        self._measured: dict[int, tuple[Any, str, int]] = {}
        self._sharing = False

    def __len__(self) -> int:
        """How many it has met."""
        return len(self._values)

    def encode(self, row: tuple[Task, int, int, str | None, int]) -> bytes:
        if not self._sharing and len(plain := encode_row(row)) < 2 * _WORTH_SHARING:
            return plain
        task, position, rank, group, path_ms = row
        shared: dict[str, str] = {}
        keys, size = self._split(vars(task), "", shared)
        if "scope" in keys:
            keys["scope"], more = self._split(keys["scope"], "scope.", shared)
            size += more
        self._sharing = bool(shared)
        if not shared:
            return encode_row(row)
        number = rank if group is None else -path_ms
        return encode((position, number, keys, group, shared, size + len(encode(keys))))

    def decode(self, stored: Any) -> Row:
        return decode_row(stored, self._value)

    def whole(self, stored: bytes) -> bytes:
        """The row as a worker gets it."""
        return stored if stored[-2] in b'}"' else encode_row(self.decode(stored))

    def _value(self, digest: str) -> Any:
        if digest not in self._values and self._fetch:
            self._values[digest] = json.decode(self._fetch(digest))
        return self._values[digest]

    def _split(
        self, keys: Mapping[str, Any], prefix: str, shared: dict[str, str]
    ) -> tuple[dict[str, Any], int]:
        """The keys that stay in the row, and the size of the others, which go into `shared`."""
        own, total = dict(keys), 0
        for name, value in keys.items():
            if name in ("id", "scope") or (type(value) is str and len(value) < _WORTH_SHARING):
                continue
            _, digest, size = self._measured.get(id(value)) or self._measure(value)
            if digest in self._met_once and digest not in self._values:
                self._values[digest], self.unstored[digest] = value, encode(value)
            if digest in self._values:
                shared[prefix + name], total = digest, total + size
                del own[name]
            elif digest:
                self._met_once.add(digest)
        return own, total

    def _measure(self, value: Any) -> tuple[Any, str, int]:
        """Tasks mostly share the very object, so it is encoded once. Small ones get no digest."""
        if len(self._measured) > _REMEMBERED:
            self._measured.clear()
        text = encode(value)
        digest = sha256(text).hexdigest()[:32] if len(text) >= _WORTH_SHARING else ""
        measured = self._measured[id(value)] = value, digest, len(text)
        return measured


def decode_task(stored: Any) -> Task:
    return Task.of(_decode_row(stored)[2])


def encode_record(record: Record) -> bytes:
    """An array, whose last item has those notes that are set, or is null."""
    state, attempts, queued, started, ended, worker, notes = record
    given = None if notes is NO_NOTES else (_given if notes.members else _given_again)(notes)
    return encode((state, attempts, queued, started, ended, worker, given))


def decode_record(stored: bytes) -> Record:
    try:
        state, attempts, queued, started, ended, worker, given = _decode_record(stored)
    except DecodeError as error:
        raise DamageError(f"A task's stored record cannot be read: {error}.") from None
    notes = (_notes if len(given) > 1000 else _notes_again)(bytes(given))
    return _new(Record, (state, attempts, queued, started, ended, worker, notes))


def _given(notes: Notes) -> dict[str, Any] | None:
    fields = zip(Notes._fields, notes, NO_NOTES, strict=False)
    return {name: value for name, value, default in fields if value != default} or None


def _notes(stored: bytes) -> Notes:
    given = json.decode(stored) or {}
    given.pop("cache_key", None)  # Of format 1.
    fields: dict[str, Any] = {name: tuple(v) if type(v) is list else v for name, v in given.items()}
    return Notes(**fields) if fields else NO_NOTES


# Thousands of tasks have the same notes: one cause, one reason, or just a result.
_given_again: Final = lru_cache(256)(_given)
_notes_again: Final = lru_cache(256)(_notes)


_KeysOf = Callable[[Task], dict[str, Any]]


class _Child(Struct):
    tasks: list[dict[str, Any]]
    params: Mapping[str, Any]
    matrices: Mapping[str, Any]


def encode_children(children: Mapping[str, Graph], keys_of: _KeysOf = vars) -> bytes:
    """The graphs that `graph:` tasks expand into, in one piece."""
    return encode(_plain_children(children, keys_of))


def decode_children(stored: bytes) -> dict[str, Graph]:
    return _children(json.decode(stored))


def encode_settings(settings: Settings) -> bytes:
    kept = {name: v for name, v in vars(settings).items() if name not in ("attrs", "without_exec")}
    return encode(kept | {"children": _plain_children(settings.children)})


def decode_graph(settings: bytes, task_pages: Iterable[bytes]) -> Graph:
    given = json.decode(settings)
    tasks = [keys for page in task_pages for keys in json.decode(page)]
    if "named" not in given:  # Format 1 has an empty list where the file had none.
        for keys in chain(tasks, *(child["tasks"] for child in given["children"].values())):
            if keys.get("cache"):
                keys["cache"] = {name: each for name, each in keys["cache"].items() if each}
    given |= {"limits": convert(given["limits"], Limits), "children": _children(given["children"])}
    return Graph.of(map(Task.of, tasks), Settings(**given), checked=True)


def _plain_children(children: Mapping[str, Graph], keys_of: _KeysOf = vars) -> dict[str, _Child]:
    return {
        key: _Child(
            [*map(keys_of, child.tasks.values())], child.settings.params, child.settings.matrices
        )
        for key, child in children.items()
    }


def _children(stored: Mapping[str, Any]) -> dict[str, Graph]:
    graphs = {}
    for key, child in stored.items():
        settings = Settings(key, child["params"], matrices=child["matrices"])
        graphs[key] = Graph.of(map(Task.of, child["tasks"]), settings, checked=True)
    return graphs
