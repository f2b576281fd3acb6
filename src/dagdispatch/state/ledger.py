"""Where storage is, and who names which of its blobs.

An *owner* is a key, such as a run's. Its pins last while that key exists, and for at least as long
as was asked for when they were made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, Literal, NamedTuple

from dagdispatch.state.channel import PAGE, Channel, pages, pairs, script
from dagdispatch.state.keys import Keys

AGAIN: Final = -1


class Account(NamedTuple):
    """What is recorded of a namespace's storage."""

    url: str
    """Empty for Redis itself."""
    id: str
    """Tells this namespace's blobs from those of any other at that address."""
    limit: int
    """The operator's budget, or 0."""
    used: int
    """The bytes of the blobs that are pinned."""


class Ledger:
    def __init__(self, keys: Keys, channel: Channel) -> None:
        self.keys = keys
        self.channel = channel

    def account(self) -> Account:
        url, id, limit, used = self.channel.one("HMGET", self.keys.storage, *Account._fields)
        return Account((url or b"").decode(), (id or b"").decode(), int(limit or 0), int(used or 0))

    def relocate(self, old: str, url: str, id: str) -> bool:
        keys = self.keys
        return bool(self.channel.one(*script("relocate", [keys.storage, keys.blobs], old, url, id)))

    def set_limit(self, limit: int) -> None:
        self.channel.one("HSET", self.keys.storage, "limit", limit)

    def count(self) -> int:
        return int(self.channel.one("HLEN", self.keys.blobs))

    def pin(
        self, owner: str, sizes: Mapping[str, int], seconds: float, id: str, budget: int = 0
    ) -> int:
        """Pin blobs for `owner`. Give 0 if that is done, `AGAIN`, or the bytes that the budget
        lacks."""
        keys = self.keys
        lists = [keys.storage, keys.blobs, keys.owners, keys.unused, keys.condemned]
        for page in pages([word for pair in sizes.items() for word in pair]):
            call = script("pin", [*lists, keys.pins(owner)], owner, seconds, id, budget, *page)
            if refusal := int(self.channel.one(*call)):
                return refusal
        return 0

    def end_wait(self, owner: str) -> None:
        """End the time that an owner was given. From now on its pins last only while its key
        exists."""
        if self.channel.one("ZSCORE", self.keys.owners, owner):
            self.channel.one("ZADD", self.keys.owners, "XX", 0, owner)
            self.release(owner, "lapsed")

    def pins(self, owner: str) -> dict[str, int]:
        found = (pair for flat in self.channel.scan(self.keys.pins(owner)) for pair in pairs(flat))
        return {name.decode(): int(size) for name, size in found}

    def pin_count(self, owner: str) -> int:
        return int(self.channel.one("HLEN", self.keys.pins(owner)))

    def release(self, owner: str, when: Literal["now", "lapsed"] | str = "now") -> bool:
        """Remove an owner's pins. False if they stay.

        With `lapsed`, they go only if the owner is gone. With a run's id, only if that has ended.
        """
        keys = self.keys
        lists = [keys.storage, keys.blobs, keys.owners, keys.unused, keys.active]
        call = script("release", [*lists, owner, keys.pins(owner)], owner, keys.blob(""), when)
        while (left := self.channel.one(*call)) > 0:
            pass
        return bool(left == 0)

    def owner_counts(self, names: Sequence[str]) -> list[int]:
        found = self.channel.fields(self.keys.blobs, names)
        return [int((each or b"0").partition(b":")[0]) for each in found]

    def sizes(self, names: Sequence[str]) -> list[int]:
        """0 for one that nobody pins."""
        found = self.channel.fields(self.keys.blobs, names)
        return [int((each or b"0").rpartition(b":")[2]) for each in found]

    def sample(self, owners: int) -> list[str]:
        """One blob from each of some random owners. Blobs that are being uploaded are passed
        over."""
        keys, names = self.keys, set[str]()
        for owner in map(bytes.decode, self.channel.one("ZRANDMEMBER", keys.owners, owners)):
            exists, name = self.channel.call(("EXISTS", owner), ("HRANDFIELD", keys.pins(owner)))
            names.update([name.decode()] if exists and name else ())
        return sorted(names)

    def was_evicted(self, run: str) -> bool:
        return bool(self.channel.one("HEXISTS", self.keys.run(run).meta, "evicted"))

    def lapsed(self, cursor: int) -> tuple[int, list[str]]:
        """One page of the owners whose keys are gone, and where to go on. At 0 all were seen."""
        after, flat = self.channel.one("ZSCAN", self.keys.owners, cursor, "COUNT", PAGE)
        return int(after), self._gone(flat[::2])

    def all_lapsed(self) -> Iterator[str]:
        """The owners whose pins the next collection would take."""
        due = self.channel.one("ZRANGEBYSCORE", self.keys.owners, 0, self.channel.now())
        for page in pages(due):
            yield from self._gone(page)

    def _gone(self, owners: Sequence[bytes]) -> list[str]:
        found = self.channel.call(*(("EXISTS", owner) for owner in owners)) if owners else ()
        return [owner.decode() for owner, exists in zip(owners, found, strict=True) if not exists]

    def with_pins(self, names: Sequence[str], owner: Callable[[str], str]) -> Iterator[str]:
        for page in pages(names):
            owns = self.channel.one("ZMSCORE", self.keys.owners, *map(owner, page))
            yield from (name for name, since in zip(page, owns, strict=True) if since)

    def finished_runs(self) -> Iterator[str]:
        """The runs that have ended and have pins, in the order in which they ended."""
        runs = [run.decode() for run in self.channel.one("ZRANGE", self.keys.expiry, 0, -1)]
        return self.with_pins(runs, lambda run: self.keys.run(run).meta)

    def condemn(self, unused_for: float, seconds: float) -> list[str]:
        """Blobs that the caller is to delete within `seconds`, and then `forget`."""
        lists = [self.keys.blobs, self.keys.unused, self.keys.condemned]
        call = script("condemn", lists, unused_for, seconds, self.keys.blob(""))
        return [name.decode() for name in self.channel.one(*call)]

    def forget(self, names: Sequence[str]) -> None:
        self.channel.call(("ZREM", self.keys.unused, *names), ("ZREM", self.keys.condemned, *names))

    def suspect(self, names: Sequence[str], after: float) -> None:
        """Have those of these blobs that nobody pins count as unused, `after` so many seconds."""
        due, found = self.channel.now() + after, self.channel.fields(self.keys.blobs, names)
        for page in pages([name for name, pins in zip(names, found, strict=True) if not pins]):
            self.channel.one("ZADD", self.keys.unused, "LT", *(w for n in page for w in (due, n)))

    def seconds_since_change(self) -> float:
        """The time since this server was first seen in place of another.

        Seeing a new one also makes the search for orphans due.
        """
        key, now = self.keys.storage, self.channel.now()
        known, since = self.channel.one("HMGET", key, "server", "since")
        if known != self.channel.server_id.encode():
            since = now if known else 0
            self.channel.one(
                "HSET", key, "server", self.channel.server_id, "since", since, "swept", 0
            )
        return abs(now - float(since))

    def is_due(self, chore: str, period: float) -> bool:
        """True once a period, whoever asks."""
        last, now = self.channel.one("HGET", self.keys.storage, chore), self.channel.now()
        if last and abs(now - float(last)) < period:
            return False
        self.channel.one("HSET", self.keys.storage, chore, now)
        return True


class BlobKeys:
    """Blobs that are kept in Redis itself."""

    def __init__(self, keys: Keys, channel: Channel) -> None:
        self._keys = keys
        self._channel = channel

    def get(self, name: str) -> bytes | None:
        data: bytes | None = self._channel.one("GET", self._keys.blob(name))
        return data

    def has(self, name: str) -> bool:
        return bool(self._channel.one("EXISTS", self._keys.blob(name)))

    def put(self, name: str, data: bytes) -> None:
        self._channel.one("SET", self._keys.blob(name), data)

    def delete(self, name: str) -> None:
        self._channel.one("UNLINK", self._keys.blob(name))

    def names(self) -> Iterator[str]:
        for found in self._channel.search("SCAN", match=self._keys.blob("*")):
            yield from (key.decode().rpartition(":")[2] for key in found)
