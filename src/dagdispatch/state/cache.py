"""The cache's records, by the names that `caching` gives them, and when each was last used."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from dagdispatch.state.channel import Call, Channel, pages
from dagdispatch.state.keys import Keys

CACHE_SECONDS: Final = 30 * 86400
"""How long a record lasts after its last use."""


class Cache:
    def __init__(self, keys: Keys, channel: Channel) -> None:
        self._used = keys.cache_used
        self._channel = channel
        self.owner = keys.cache
        """Gives a record's key, which is the owner of its blobs."""

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return [
            v for page in pages(names) for v in self._channel.one("MGET", *map(self.owner, page))
        ]

    def put(self, records: Mapping[str, str], used: Sequence[str]) -> None:
        now = time.time()
        calls: list[Call] = [("ZADD", self._used, *(w for name in used for w in (now, name)))]
        if records:
            calls.append(
                ("MSET", *(w for name, text in records.items() for w in (self.owner(name), text)))
            )
        self._channel.call(*calls)

    def delete(self, names: Sequence[str]) -> None:
        for page in pages(names):
            self._channel.call(("UNLINK", *map(self.owner, page)), ("ZREM", self._used, *page))

    def unused_since(self, when: float | str = "+inf") -> Iterator[str]:
        """The least lately used first."""
        yield from map(bytes.decode, self._channel.one("ZRANGEBYSCORE", self._used, "-inf", when))
