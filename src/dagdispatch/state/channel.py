"""One connection to the server, and the scripts in `lua/`. Every command goes through `call`."""

import os
import select
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha1
from math import ceil
from pathlib import Path
from typing import Any, Final

import hiredis
import redis

from dagdispatch.errors import ServerError, UsageError
from dagdispatch.state.sentinel import Master

_FOLDER = Path(__file__).with_name("lua")
Call = tuple[str | bytes | int | float, ...]
"""One Redis command."""

PAGE: Final = 1000
"""Fields to a command, so that none holds the server for long."""
PAGE_BYTES: Final = 4 << 20
_BLOCKING: Final = ("BLPOP", "XREAD")


@cache
def source(name: str) -> str:
    return "".join((_FOLDER / f"{part}.lua").read_text("utf-8") for part in ("common", name))


@cache
def sha(name: str) -> str:
    return sha1(source(name).encode(), usedforsecurity=False).hexdigest()


def sources() -> list[str]:
    return [source(path.stem) for path in _FOLDER.glob("*.lua") if path.stem != "common"]


class StaleError(ServerError):
    """A script refused a dispatcher: another leads, or the stored state is not what it thinks."""


class FullError(ServerError):
    """The server is out of memory, and takes no write until some is freed."""


class BusyError(ServerError):
    """The server is running a script, and answers nothing else."""


def pages(items: Sequence[Any], size: int = PAGE) -> Iterable[Sequence[Any]]:
    if len(items) <= size:
        return (items,) if items else ()
    return (items[at : at + size] for at in range(0, len(items), size))


def pages_by_size(fields: Iterable[tuple[Any, ...]]) -> Iterator[list[Any]]:
    """The words of `fields`, in pages that are bounded in bytes too. Each ends with its value."""
    page, count, size = list[Any](), 0, 0
    for field in fields:
        page += field
        count, size = count + 1, size + len(field[-1])
        if count == PAGE or size > PAGE_BYTES:
            yield page
            page, count, size = [], 0, 0
    if page:
        yield page


def pairs(flat: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(flat[::2], flat[1::2], strict=True)


def script(name: str, keys: Sequence[str], *args: str | bytes | int | float) -> Call:
    return ("EVALSHA", sha(name), len(keys), *keys, *args)


class Channel:
    """Belongs to one thread. It never resends by itself, except to load a script.

    It uses redis-py's connection directly: the client class above it costs more for a command
    than the server does.
    """

    def __init__(
        self,
        connect: Callable[[], redis.Connection],
        label: str,
        timeout: float,
        master: Master | None = None,
    ) -> None:
        self._master = master
        self._connect = connect
        self._label = label
        self._timeout = timeout
        self._connection: redis.Connection | None = None
        self._server_id: str | None = None
        self.last_call = time.monotonic()
        """When its thread last tried the server, whatever came of it."""
        self.stay_awake = 0.0
        """Seconds for which a call looks for its replies before it goes to sleep on them."""

    def call(self, *calls: Call, blocks: float = 0) -> list[Any]:
        """Send commands in one round trip; one may block for `blocks` seconds.

        Each must be safe to repeat. After any error the connection is dropped, since replies may
        be outstanding.
        """
        self.last_call = time.monotonic()
        try:
            try:
                return self._exchange(calls, blocks)
            except redis.exceptions.NoScriptError:
                self._load_scripts()
                return self._exchange(calls, blocks)
        except BaseException as error:
            self.close()
            if isinstance(error, redis.RedisError | OSError):
                raise self._explain(error) from error
            if isinstance(error, UnicodeEncodeError):
                raise UsageError(f"{error.object!a} is not valid text.") from error
            raise

    def one(self, *call: str | bytes | int | float) -> Any:
        return self.call(call)[0]

    def optional(self, *call: str | bytes | int | float) -> Any:
        """For a command that the server may lack or forbid: None if it does."""
        try:
            return self.one(*call)
        except ServerError as error:
            if isinstance(error.__cause__, redis.ResponseError) and type(error) is not BusyError:
                return None
            raise

    def info(self, section: str) -> dict[str, str]:
        lines = (self.optional("INFO", section) or b"").decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def scan(self, key: str) -> Iterator[list[bytes]]:
        """A hash's fields and values, a page at a time. A field may come twice."""
        cursor, count = b"0", PAGE // 4
        while True:
            cursor, flat = self.one("HSCAN", key, cursor, "COUNT", count)
            count = min(PAGE, 10 + PAGE_BYTES * len(flat) // (2 * sum(map(len, flat)) + 1))
            yield flat
            if cursor == b"0":
                return

    def search(self, *command: str, match: str = "*") -> Iterator[list[bytes]]:
        """The pages of a SCAN or a ZSCAN that are not empty."""
        cursor = None
        while cursor != b"0":
            cursor, found = self.one(*command, cursor or 0, "MATCH", match, "COUNT", PAGE)
            if found:
                yield found

    def last_id(self, stream: str) -> bytes:
        """The id of a stream's latest entry, or one before any."""
        last = self.one("XREVRANGE", stream, "+", "-", "COUNT", 1)
        return bytes(last[0][0]) if last else b"0-0"

    def entries(self, stream: str, after: bytes, wait: float = 0) -> list[tuple[bytes, bytes]]:
        """The next ids and values of a stream. With none, it waits for up to `wait` seconds."""
        block = ("BLOCK", ceil(wait * 1000)) if wait > 0 else ()
        read: Call = "XREAD", "COUNT", 100, *block, "STREAMS", stream, after
        found = self.call(read, blocks=max(wait, 0))[0]
        return [(id, fields[1]) for id, fields in found[0][1]] if found else []

    def fields(self, key: str, names: Sequence[str]) -> list[bytes | None]:
        return [value for page in pages(names) for value in self.one("HMGET", key, *page)]

    def now(self) -> float:
        seconds, microseconds = self.one("TIME")
        return int(seconds) + int(microseconds) / 1e6

    @property
    def server_id(self) -> str:
        """Changes when the server restarts or another takes its place."""
        if self._server_id is None:
            # A server that is still loading its data answers INFO, but not PING.
            info, _ = self.call(("INFO", "server"), ("PING",))
            self._server_id = info.partition(b"run_id:")[2][:40].decode()
        return self._server_id

    def abort(self) -> None:
        """From another thread: make a call that is waiting fail now."""
        with suppress(OSError, AttributeError):
            self._connection._sock.shutdown(socket.SHUT_RDWR)  # type: ignore[union-attr]

    def close(self) -> None:
        connection, self._connection, self._server_id = self._connection, None, None
        if connection:
            connection.disconnect()

    def _load_scripts(self) -> None:
        """On a new connection, which must lead to the server that the calls were made for."""
        meant = self._server_id
        self.close()
        self._exchange([("SCRIPT", "LOAD", text) for text in sources()], 0)
        if meant and meant != self.server_id:
            raise redis.ConnectionError("another server has taken its place")

    def _exchange(self, calls: Sequence[Call], blocks: float) -> list[Any]:
        if self._connection is None:
            self._connection = self._connect()
        elif self._master:
            self._master.confirm(self._connection, self._timeout)
        connection = self._connection
        packed = b"".join(map(hiredis.pack_command, calls))  # type: ignore[arg-type]
        connection.send_packed_command([packed], check_health=False)
        replies, awake_until = [], self.last_call + self.stay_awake
        for call in calls:
            if self.stay_awake and not connection.can_read():
                _spin(connection, awake_until)
            # The replies before a blocking call come at once, and show a dead connection early.
            if blocks and call[0] in _BLOCKING:
                replies.append(connection.read_response(timeout=self._timeout + blocks))
            else:
                replies.append(connection.read_response())
        return replies

    def _explain(self, error: Exception) -> ServerError:
        cause = " ".join(str(error).split()).rstrip(".")
        if "STALE " in cause:
            return StaleError(cause.partition("STALE ")[2].split(" script:")[0])
        if cause.startswith("BUSY "):
            return BusyError(f"The server at {self._label} is busy with a script.")
        if isinstance(error, redis.OutOfMemoryError) or "OOM command not allowed" in cause:
            return FullError(f"The server at {self._label} is out of memory: raise its maxmemory.")
        if isinstance(error, redis.AuthenticationError | redis.ResponseError):
            return ServerError(f"The server at {self._label} refused: {cause}.")
        return ServerError(f"Cannot reach the server at {self._label}: {cause}.")


class ReconnectingChannel(Channel):
    """For a connection that may be idle for long, and be closed by a restart or a proxy.

    It checks the connection before it sends, as redis-py's pool does. Nothing is sent twice.
    """

    def call(self, *calls: Call, blocks: float = 0) -> list[Any]:
        if self._connection and not _is_open(self._connection):
            self.close()
        return super().call(*calls, blocks=blocks)


def _spin(connection: redis.Connection, until: float) -> None:
    """Wait for a reply without sleeping. `can_read` would be far slower to notice it."""
    poll = select.poll()
    poll.register(connection._sock, select.POLLIN)  # type: ignore[arg-type]
    while not poll.poll(0) and time.monotonic() < until:
        os.sched_yield()


def _is_open(connection: redis.Connection) -> bool:
    with suppress(redis.RedisError, OSError):
        return not connection.can_read()  # No reply is outstanding, so anything is a hang-up.
    return False
