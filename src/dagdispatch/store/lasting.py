"""A channel for a client, which may leave it idle for days."""

from contextlib import suppress
from typing import Any

import redis

from dagdispatch.store.channel import Call, Channel


class LastingChannel(Channel):
    """A restart, an idle `timeout` or a proxy closes connections, and a new one would work.

    So it looks before it sends, as redis-py's pool does. Nothing is sent twice.
    """

    def call(self, *calls: Call, blocks: float = 0) -> list[Any]:
        if self._connection and not _is_open(self._connection):
            self.close()
        return super().call(*calls, blocks=blocks)


def _is_open(connection: redis.Connection) -> bool:
    with suppress(redis.RedisError, OSError):
        return not connection.can_read()  # No reply is outstanding, so anything is a hang-up.
    return False
