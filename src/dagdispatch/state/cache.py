"""Earlier successes, by the key that `worker.cache` makes of a task."""

import json
from typing import Any, Final

from dagdispatch.state.channel import Channel, FullError
from dagdispatch.state.keys import Keys

CACHE_SECONDS: Final = 30 * 86400
"""How long a cache entry lasts after its last use."""


class Cache:
    def __init__(self, keys: Keys, channel: Channel) -> None:
        self._keys = keys
        self._channel = channel

    def get(self, key: str) -> dict[str, Any] | None:
        stored = self._channel.one("GETEX", self._keys.cache(key), "EX", CACHE_SECONDS)
        entry: dict[str, Any] | None = json.loads(stored) if stored else None
        return entry

    def last(self, graph: str, task: str) -> dict[str, Any] | None:
        key = self._channel.one("GETEX", self._keys.last_cached(graph, task), "EX", CACHE_SECONDS)
        return self.get(key.decode()) if key else None

    def put(self, key: str, graph: str, task: str, entry: dict[str, Any]) -> bool:
        """False if the server is full."""
        try:
            self._channel.call(
                ("SET", self._keys.cache(key), json.dumps(entry), "EX", CACHE_SECONDS),
                ("SET", self._keys.last_cached(graph, task), key, "EX", CACHE_SECONDS),
            )
        except FullError:
            return False
        return True
