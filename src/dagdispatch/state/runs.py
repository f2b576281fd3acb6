"""Reads runs, and sends commands about them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from msgspec import json

from dagdispatch.errors import NotFoundError, ServerError, UsageError
from dagdispatch.model.graph import Graph
from dagdispatch.model.records import Counts, Digest, Event, Header, Record, Row
from dagdispatch.state import stored
from dagdispatch.state.channel import Call, Channel, pairs, script
from dagdispatch.state.codec import (
    decode_children,
    decode_record,
    decode_row,
    encode,
    encode_row,
)
from dagdispatch.state.inputs import Reader
from dagdispatch.state.logs import Output, read_output
from dagdispatch.state.messages import Command, Reply
from dagdispatch.state.server import Server
from dagdispatch.state.stored import GATE_CLOSED, GATE_STOPPING, RunInfo, graph_identity

_FIELDS = ("info", "header", "counts", "digest", "cursor")


class Summary(NamedTuple):
    """All that is stored about a run besides its tasks, as of one moment."""

    info: RunInfo
    header: Header
    counts: Counts
    digest: Digest
    cursor: bytes
    """The last command that was applied to it."""


class Runs:
    def __init__(self, server: Server, channel: Channel) -> None:
        self._server = server
        self._keys = server.keys
        self._channel = channel
        self.reader = Reader(server, channel)

    def find(self, prefix: str | None) -> str:
        """The run with this id or unique prefix; with none, the latest."""
        keys, channel = self._keys, self._channel
        format_, latest, exact = channel.call(
            ("HGET", keys.meta, "format"),
            ("ZRANGE", keys.runs, -1, -1),
            ("ZSCORE", keys.runs, prefix or ""),
        )
        self._server.check_format(format_)
        if prefix is None and not latest:
            raise NotFoundError(f"There is no run yet on {self._server}.")
        if prefix is None or exact:
            return prefix or latest[0].decode()
        found = self._starting_with(prefix) if re.fullmatch(r"[0-9a-f]+", prefix) else []
        if not found:
            raise self._missing(prefix)
        if len(found) > 1:
            raise UsageError(f'"{prefix}" fits {len(found)} runs: {", ".join(found[:5])}.')
        return found[0]

    def _starting_with(self, prefix: str) -> list[str]:
        cursor, found = b"0", set[str]()
        while True:
            scan = ("ZSCAN", self._keys.runs, cursor, "MATCH", f"{prefix}*", "COUNT", 5000)
            cursor, flat = self._channel.one(*scan)
            found.update(run.decode() for run in flat[::2])
            if cursor == b"0":
                return sorted(found)

    def _missing(self, run: str) -> NotFoundError:
        return NotFoundError(f"No such run on {self._server}: {run!r}.")

    def latest(self, limit: int) -> list[str]:
        runs = self._channel.one("ZREVRANGE", self._keys.runs, 0, limit - 1)
        return [run.decode() for run in runs]

    def has_key(self, key: str) -> bool:
        return bool(self._channel.one("HEXISTS", self._keys.run_keys, key))

    def active(self) -> list[str]:
        return sorted(run.decode() for run in self._channel.one("SMEMBERS", self._keys.active))

    def earlier(self, name: str, path: str | None) -> list[str]:
        """The last few runs of a graph, the latest first."""
        runs = self._channel.one("LRANGE", self._keys.history(graph_identity(name, path)), 0, -1)
        return [run.decode() for run in runs]

    def summaries(self, runs: Sequence[str]) -> list[Summary]:
        """Those of `runs` that still exist."""
        calls = [("HMGET", self._keys.run(run).meta, *_FIELDS) for run in runs]
        return [
            Summary(
                stored.decode_info(info),
                stored.decode_header(header),
                stored.decode_counts(counts),
                stored.decode_digest(digest or b"{}"),
                cursor or b"0-0",
            )
            for info, header, counts, digest, cursor in (
                self._channel.call(*calls) if calls else ()
            )
            if info
        ]

    def summary(self, run: str) -> Summary:
        if found := self.summaries([run]):
            return found[0]
        raise self._missing(run)

    def await_ending(self, run: str, seconds: float) -> Summary:
        """The run as it is once it has ended, or after `seconds`."""
        endings = self._keys.run(run).endings
        last = self._channel.one("XREVRANGE", endings, "+", "-", "COUNT", 1)
        summary = self.summary(run)
        if summary.header.ended is not None or seconds <= 0:
            return summary
        after, block = last[0][0] if last else "0-0", max(1, round(seconds * 1000))
        self._channel.call(("XREAD", "BLOCK", block, "STREAMS", endings, after), blocks=seconds)
        return self.summary(run)

    def row_pages(self, run: str) -> Iterator[list[bytes]]:
        """The stored tasks, in no order. One may come twice."""
        return (flat[1::2] for flat in self._channel.scan(self._keys.run(run).rows))

    def record_pages(self, run: str) -> Iterator[dict[str, Record]]:
        """The records of the tasks that have ever left `pending`."""
        for flat in self._channel.scan(self._keys.run(run).records):
            yield {task.decode(): decode_record(record) for task, record in pairs(flat)}

    def all_rows(self, run: str) -> dict[str, Row]:
        """Every stored task, in no order."""
        rows = (decode_row(row) for page in self.row_pages(run) for row in page)
        return {row.task.id: row for row in rows}

    def all_records(self, run: str) -> dict[str, Record]:
        return {task: record for page in self.record_pages(run) for task, record in page.items()}

    def rows(self, run: str, tasks: Sequence[str]) -> dict[str, Row]:
        found = self._channel.fields(self._keys.run(run).rows, tasks)
        return {task: decode_row(row) for task, row in zip(tasks, found, strict=True) if row}

    def raw_results(self, run: str, tasks: Sequence[str]) -> list[bytes | None]:
        return self._channel.fields(self._keys.run(run).results, tasks)

    def children(self, run: str) -> dict[str, Graph]:
        return decode_children(
            self._channel.one("HGET", self._keys.run(run).meta, "children") or b"{}"
        )

    def output(self, run: str, task: str, attempt: int) -> Output:
        return read_output(self._channel, self._keys.run(run), task, attempt)

    def events(self, run: str, after: bytes, wait: float = 0) -> tuple[list[Event], bytes]:
        """The next events after the cursor `after`, and the cursor to go on from."""
        block = ("BLOCK", max(1, round(wait * 1000))) if wait else ()
        read: Call = ("XREAD", "COUNT", 100, *block, "STREAMS", self._keys.run(run).events, after)
        streams = self._channel.call(read, blocks=wait)[0]
        entries = streams[0][1] if streams else []
        events = [event for _, fields in entries for event in stored.decode_events(fields[1])]
        return events, entries[-1][0] if entries else after

    def last_event(self, run: str) -> bytes:
        """The cursor after every event so far."""
        last = self._channel.one("XREVRANGE", self._keys.run(run).events, "+", "-", "COUNT", 1)
        return bytes(last[0][0]) if last else b"0-0"

    def send(self, command: Command) -> None:
        keys = self._keys
        gate = {"pause": GATE_CLOSED, "cancel": GATE_STOPPING}.get(command.action, "")
        involved = [keys.inbox, keys.active, keys.run(command.run).meta, keys.sent(command.id)]
        self._channel.call(script("command", involved, command.run, encode(command), gate))

    def reply(self, command: Command, seconds: float) -> Reply | None:
        key = self._keys.reply(command.id)
        read = ("XREAD", "BLOCK", round(seconds * 1000), "STREAMS", key, 0)
        streams = self._channel.call(read, blocks=seconds)[0]
        if not streams:
            return None
        with suppress(ServerError):  # It would expire, but a stream takes 4 kB until then.
            self._channel.one("DEL", key)
        return json.decode(streams[0][1][0][1][1], type=Reply)


class RunSource:
    """One stored run, as the engine reads it."""

    def __init__(self, runs: Runs, run: str) -> None:
        self.row_pages = partial(runs.row_pages, run)
        self.record_pages = partial(runs.record_pages, run)
        self.children = cache(partial(runs.children, run))
        self.result = partial(runs.reader.result, run)
        self.decode = decode_row

    @staticmethod
    def encode(row: Row) -> bytes:
        try:
            return encode_row(row)
        except (UnicodeEncodeError, RecursionError):
            raise UsageError(
                "an item or parameter is not valid text, or is nested too deeply"
            ) from None
