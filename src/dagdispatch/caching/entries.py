"""Finding the cache's entries, and storing them."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple
from zlib import crc32

from dagdispatch.caching.keys import Key, briefly, differences
from dagdispatch.errors import StorageAwayError, StorageError
from dagdispatch.model.results import PACKED, read_result
from dagdispatch.state.cache import Cache
from dagdispatch.state.logs import Output
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.trees import Entry
from dagdispatch.storage.writer import Writer

_IN_REDIS: Final = 4096
"""A longer record goes to storage."""
_MOST_VARIANTS: Final = 8
_MOST_NAMED: Final = 20_000
NO_LONGER: Final = "its last success is no longer stored"
_CHECKS, _LATEST, _PARTS = "checks:", "latest:", "parts:"


class Success(NamedTuple):
    """An entry: what one attempt left."""

    fingerprint: str
    result: str | None
    outputs: dict[str, Entry]
    """By their paths from the task's folder or, in a shipped run, from the view's."""
    before: dict[str, str]
    """What there was before, of the inputs that it rewrote and the outputs that it updated."""
    untouched: list[str]
    """Those of its outputs that were there already."""
    modules: list[str]
    sources: str
    """The digest of its `Sources`."""
    log: Output | None

    @property
    def blobs(self) -> tuple[set[str], set[str]]:
        """Those of its result and log, and those of its files."""
        handles = [name for name, _ in self.log.chunks] if self.log else []
        if self.result and self.result.startswith(PACKED):
            packed = read_result(self.result)
            handles += filter(None, (packed.json_in, packed.pickle_in))
        return _names(handles), _names(each.blobs for each in self.outputs.values() if each.size)


def _names(handles: Iterable[str]) -> set[str]:
    return {name for handle in handles for name in handle.split("+")}


class Found(NamedTuple):
    name: str
    """That of the entry whose key and checks hold."""
    success: Success | None
    latest: str
    """The name of this task's latest entry."""
    checks: Mapping[str, str | None]
    checksum: int
    """Of the entry's record."""


class Entries:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._cache = Cache(storage.server.keys, storage.ledger.channel)

    def find(self, keys: Sequence[Key]) -> list[Found]:
        """In one round trip, or two if some have checks."""
        names = [
            n for key in keys for n in (key.digest, _CHECKS + key.digest, _LATEST + key.identity)
        ]
        stored = self.storage.persist(self._cache.get, names)
        variants = [
            {key.variant(checks): checks for checks in self._checks(key, lists)}
            for key, lists in zip(keys, stored[1::3], strict=True)
        ]
        others = [name for each in variants for name in each]
        texts = dict(zip(others, self.storage.persist(self._cache.get, others), strict=True))
        texts.update(zip(names[::3], stored[::3], strict=True))
        found = []
        for key, own, last in zip(keys, variants, stored[2::3], strict=True):
            latest, present = (last or b"").decode(), [n for n in (*own, key.digest) if texts[n]]
            name = latest if latest in present else next(iter(present), "")
            text, checks = texts.get(name) or b"", own.get(name, {})
            found.append(Found(name, self._success(text), latest, checks, crc32(text)))
        return found

    def _checks(self, key: Key, lists: bytes | None) -> list[dict[str, str | None]]:
        return [{name: key.check(name) for name in each} for each in self._read(lists) or ()]

    def unchanged(self, known: Sequence[tuple[Sequence[str], int]]) -> Iterator[Success]:
        """The leading entries, given by records and checksum, that are still their tasks'
        latest."""
        stored = self.storage.persist(self._cache.get, [n for each in known for n in each[0][:2]])
        for (records, checksum), text, latest in zip(known, stored[::2], stored[1::2], strict=True):
            same = text and crc32(text) == checksum and latest == records[0].encode()
            if not (success := same and self._success(text)):
                return
            yield success

    def get(self, name: str | None) -> Success | None:
        return self._success(self.storage.persist(self._cache.get, [name])[0]) if name else None

    def note_hits(self, hits: Sequence[tuple[Key, Found]], others: Sequence[str]) -> None:
        used = [*others, *(n for key, found in hits for n in records_of(key, found.name))]
        latest = {_LATEST + k.identity: f.name for k, f in hits if f.name != f.latest}
        if used:
            self._cache.put(latest, used)

    def forget(self, key: Key, name: str | None) -> None:
        """Delete the entry `name`, and also the task's latest if only that one counts.

        It is for a task that has failed where it once succeeded, or is about to run again.
        """
        names = [*filter(None, [name]), *[_LATEST + key.identity] * key.only_latest]
        self.storage.persist(self._cache.delete, names)

    def store(
        self,
        writer: Writer,
        key: Key,
        checks: Mapping[str, str | None],
        success: Success,
        about: Mapping[str, Any],
    ) -> None:
        """Store a success. `writer` has its files, unless they are a run's.

        `about` has further parts, which only serve to explain a later miss.
        """
        name, log = key.variant(checks), success.log
        packed = log and [b64encode(log.head).decode(), b64encode(log.tail).decode(), *log[2:]]
        records = {name: [*success[:-1], packed], _PARTS + key.identity: _told(key, checks, about)}
        if checks:
            known = self._read(self._cache.get([_CHECKS + key.digest])[0]) or []
            lists = [sorted(checks), *(each for each in known if each != sorted(checks))]
            records[_CHECKS + key.digest] = lists[:_MOST_VARIANTS]
        writer.adopt(set().union(*success.blobs))
        texts = {name: self._text(writer, records.pop(name))}
        writer.keep(self._cache.owner(name), 60)
        for other, record in records.items():
            if len(text := json.dumps(record)) > _IN_REDIS:
                with Writer(self.storage) as own:
                    text = self._text(own, record)
                    self.storage.ledger.release(self._cache.owner(other))
                    own.keep(self._cache.owner(other), 60)
            texts[other] = text
        self._cache.put(texts | {_LATEST + key.identity: name}, records_of(key, name))

    def last_parts(self, key: Key) -> dict[str, str]:
        return self._read(self.storage.persist(self._cache.get, [_PARTS + key.identity])[0]) or {}

    def why_missed(self, key: Key, about: Mapping[str, Any], but: Sequence[str] = ()) -> str:
        """What differs from when the task last ran and was stored."""
        if not (before := self.last_parts(key)):
            return "no earlier success is stored"
        checks = {name[1:]: key.check(name[1:]) for name in before if name.startswith("?")}
        now = _told(key, checks, about)
        before, now = ({name.lstrip("?"): v for name, v in each.items()} for each in (before, now))
        return differences(before, now, but) or NO_LONGER

    def _text(self, writer: Writer, record: object) -> str:
        text = json.dumps(record, separators=(",", ":"))
        return text if len(text) <= _IN_REDIS else PACKED + writer.add_bytes(text.encode())

    def _read(self, stored: bytes | None) -> Any:
        """None if it is gone."""
        if stored and stored.startswith(PACKED.encode()):
            try:
                stored = self.storage.read(stored[1:].decode())
            except (StorageError, StorageAwayError):
                return None
        return stored and json.loads(stored.decode())

    def _success(self, stored: bytes | None) -> Success | None:
        if not (fields := self._read(stored)):
            return None
        fingerprint, result, outputs, before, untouched, modules, sources, log = fields
        if log:
            log = Output(
                b64decode(log[0]), b64decode(log[1]), log[2], (*map(tuple, log[3]),), log[4]
            )
        outputs = {path: Entry(*entry) for path, entry in outputs.items()}
        return Success(fingerprint, result, outputs, before, untouched, modules, sources, log)


def records_of(key: Key, name: str) -> list[str]:
    """The names of an entry's records: its own, its task's latest, and then the others."""
    checks = [_CHECKS + key.digest] * (name != key.digest)
    return [name, _LATEST + key.identity, _PARTS + key.identity, *checks]


def _told(key: Key, checks: Mapping[str, str | None], about: Mapping[str, Any]) -> dict[str, str]:
    parts = briefly({**key.parts, **about})
    if len(parts) > _MOST_NAMED:
        parts = briefly({"input (one of many)": key.digest})
    return parts | {f"?{name}": each for name, each in briefly(checks).items()}
