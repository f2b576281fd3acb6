"""Reads runs, and sends commands about them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final, NamedTuple

from msgspec import DecodeError, json

from dagdispatch.errors import NotFoundError, ServerError, UsageError
from dagdispatch.model.graph import Limits
from dagdispatch.model.records import Counts, Digest, Event, Header, Record, Row
from dagdispatch.model.states import FAILED, TASK_STATES
from dagdispatch.model.views import Layer
from dagdispatch.phrases import some
from dagdispatch.state import stored
from dagdispatch.state.channel import Channel, pages, pairs, script
from dagdispatch.state.codec import decode_record, encode, whole_size
from dagdispatch.state.definitions import Definitions
from dagdispatch.state.inputs import Reader
from dagdispatch.state.keys import OUTDATED
from dagdispatch.state.logs import Output, read_output
from dagdispatch.state.messages import Command, Reply
from dagdispatch.state.server import Server
from dagdispatch.state.stored import GATE_CLOSED, GATE_STOPPING, RunInfo, graph_identity
from dagdispatch.state.submit import delete_call
from dagdispatch.state.ticks import TickLog

_FIELDS = ("info", "header", "counts", "digest", "cursor")
_DECODERS = (stored.decode_info, stored.decode_header, stored.decode_counts, stored.decode_digest)
MOST_RESULT_BYTES: Final = 64 << 20
"""Of one task's members, for a dispatcher to read."""


class Summary(NamedTuple):
    """All that is stored about a run besides its tasks, as of one moment."""

    info: RunInfo
    header: Header
    counts: Counts
    digest: Digest
    cursor: bytes
    """The last command that was applied to it."""
    damage: str | None = None
    late: bool = False


class Runs:
    def __init__(self, server: Server, channel: Channel) -> None:
        self._server = server
        self._keys = server.keys
        self._channel = channel
        self.reader = Reader(server, channel)

    def find(self, prefix: str | None) -> str:
        """The run with this id, key, `NAME@TICK` or unique prefix; with none, the latest."""
        keys, channel = self._keys, self._channel
        format_, latest, exact, keyed = channel.call(
            ("HGET", keys.meta, "format"),
            ("ZRANGE", keys.runs, -1, -1),
            ("ZSCORE", keys.runs, prefix or ""),
            ("HGET", keys.run_keys, prefix or ""),
        )
        self._server.check_format(format_, channel)
        if prefix is None and not latest:
            raise NotFoundError(f"There is no run yet on {self._server}.")
        if prefix is None or exact:
            return prefix or latest[0].decode()
        if keyed:
            return str(keyed.decode().partition(" ")[0])
        if tick := re.fullmatch(r"(.+)@([0-9][0-9T:+-]*)", prefix):
            return self._of_tick(*tick.groups())
        found = self._starting_with(prefix) if re.fullmatch(r"[0-9a-f]+", prefix) else []
        if not found:
            raise self._missing(prefix)
        if len(found) > 1:
            raise UsageError(f'"{prefix}" fits {len(found)} runs: {", ".join(found[:5])}.')
        return found[0]

    def _of_tick(self, schedule: str, prefix: str) -> str:
        found = TickLog(self._keys, self._channel, schedule).runs_starting(prefix)
        if not found:
            raise self._missing(f"{schedule}@{prefix}")
        if len(found) > 1:
            raise UsageError(f'"{prefix}" fits {len(found):,} ticks: {some([*found], most=3)}.')
        ((tick, run),) = found.items()
        if not self._channel.one("EXISTS", self._keys.run(run).meta):
            raise NotFoundError(
                f"Run {run}, of {tick}, has been deleted. `history` has its outcome."
            )
        return run

    def _starting_with(self, prefix: str) -> list[str]:
        found = self._channel.search("ZSCAN", self._keys.runs, match=f"{prefix}*")
        return sorted({run.decode() for flat in found for run in flat[::2]})

    def _missing(self, run: str) -> NotFoundError:
        return NotFoundError(f"No such run on {self._server}: {run!r}.")

    def latest(self, limit: int) -> list[str]:
        format_, runs = self._channel.call(
            ("HGET", self._keys.meta, "format"), ("ZREVRANGE", self._keys.runs, 0, limit - 1)
        )
        self._server.check_format(format_, self._channel)
        return [run.decode() for run in runs]

    def with_key(self, key: str) -> str | None:
        found = self._channel.one("HGET", self._keys.run_keys, key)
        return found.decode().partition(" ")[0] if found else None

    def is_indexed(self) -> bool:
        """False until runs of an earlier format have been migrated."""
        format_ = self._channel.one("HGET", self._keys.meta, "format")
        self._server.check_format(format_, self._channel)
        return format_ not in OUTDATED

    def active(self) -> list[str]:
        return sorted(run.decode() for run in self._channel.one("SMEMBERS", self._keys.active))

    def created(self, runs: Sequence[str]) -> dict[str, float]:
        """When each of those runs that still exist was submitted."""
        times = self._channel.one("ZMSCORE", self._keys.runs, *runs) if runs else ()
        return {run: float(time) for run, time in zip(runs, times, strict=True) if time}

    def earlier(self, name: str, path: str | None) -> list[str]:
        """The last few runs of a graph, the latest first."""
        runs = self._channel.one("LRANGE", self._keys.history(graph_identity(name, path)), 0, -1)
        return [run.decode() for run in runs]

    def summaries(self, runs: Sequence[str]) -> list[Summary]:
        """Those of `runs` that still exist."""
        calls = [("HMGET", self._keys.run(run).meta, *_FIELDS) for run in runs]
        found = zip(runs, self._channel.call(*calls) if calls else (), strict=True)
        summaries = [self._summary(run, *fields) for run, fields in found if fields[0]]
        if any(each.info.due is not None for each in summaries):
            now = self._channel.now()
            return [each._replace(late=each.info.is_late(each.header, now)) for each in summaries]
        return summaries

    def _summary(self, run: str, *fields: bytes) -> Summary:
        """A part that cannot be read gets a stand-in, so that the run can be shown and ended."""
        parts: list[Any] = []
        damage = None
        for name, decode, text in zip(_FIELDS, _DECODERS, fields, strict=False):
            try:
                parts.append(decode(text or b"{}"))
            except DecodeError as error:
                damage = damage or f"its stored {name} cannot be read: {error}"
                parts.append(getattr(self.stand_in(run), name))
        return Summary(*parts, fields[-1] or b"0-0", damage)  # type: ignore[call-arg]

    def stand_in(self, run: str) -> Summary:
        """For a run of which nothing can be read."""
        active = self._channel.one("SISMEMBER", self._keys.active, run)
        reason = "what is stored of it is damaged"
        header = Header() if active else Header(FAILED, FAILED, True, reason, ended=0.0)
        created = self.created([run]).get(run, 0.0)
        info, counts = RunInfo(run, "damaged", created, Limits()), dict.fromkeys(TASK_STATES, 0)
        return Summary(info, header, Counts(counts), Digest(), b"0-0", reason)

    def summary(self, run: str) -> Summary:
        if found := self.summaries([run]):
            return found[0]
        raise self._missing(run)

    def await_ending(self, run: str, seconds: float) -> Summary:
        """The run as it is once it has ended, or after `seconds`."""
        endings = self._keys.run(run).endings
        last = self._channel.last_id(endings)
        summary = self.summary(run)
        if summary.header.ended is not None or seconds <= 0:
            return summary
        self._channel.entries(endings, last, seconds)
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
        decode = self.definitions(run).values.decode
        rows = (decode(row) for page in self.row_pages(run) for row in page)
        return {row.task.id: row for row in rows}

    def all_records(self, run: str) -> dict[str, Record]:
        return {task: record for page in self.record_pages(run) for task, record in page.items()}

    def all_layers(self, run: str) -> dict[str, Layer]:
        found = (
            pair for flat in self._channel.scan(self._keys.run(run).layers) for pair in pairs(flat)
        )
        return {id.decode(): Layer(*json.decode(text)) for id, text in found}

    def rows(self, run: str, tasks: Sequence[str]) -> dict[str, Row]:
        found = self._channel.fields(self._keys.run(run).rows, tasks)
        decode = self.definitions(run).values.decode
        return {task: decode(row) for task, row in zip(tasks, found, strict=True) if row}

    def raw_results(self, run: str, tasks: Sequence[str]) -> list[bytes | None]:
        return self._channel.fields(self._keys.run(run).results, tasks)

    def delete(self, run: str) -> bool:
        """False if it has not ended, or is gone."""
        return bool(self._channel.one(*delete_call(self._keys, run, "now")))

    def ended_before(self, time: float) -> Iterator[str]:
        for page in pages(self._channel.one("ZRANGEBYSCORE", self._keys.runs, "-inf", time)):
            for summary in self.summaries([run.decode() for run in page]):
                if summary.header.ended is not None and summary.header.ended <= time:
                    yield summary.info.id

    def definitions(self, run: str) -> Definitions:
        return Definitions(self._channel, self._keys.run(run))

    def output(self, run: str, task: str, attempt: int) -> Output:
        return read_output(self._channel, self._keys.run(run), task, attempt)

    def events(self, run: str, after: bytes, wait: float = 0) -> tuple[list[Event], bytes]:
        """The next events after the cursor `after`, and the cursor to go on from."""
        entries = self._channel.entries(self._keys.run(run).events, after, wait)
        events = [event for _, text in entries for event in stored.decode_events(text)]
        return events, entries[-1][0] if entries else after

    def last_event(self, run: str) -> bytes:
        """The cursor after every event so far."""
        return self._channel.last_id(self._keys.run(run).events)

    def send(self, command: Command) -> None:
        keys = self._keys
        gate = {"pause": GATE_CLOSED, "cancel": GATE_STOPPING}.get(command.action, "")
        involved = [keys.inbox, keys.active, keys.run(command.run).meta, keys.sent(command.id)]
        self._channel.call(script("command", involved, command.run, encode(command), gate))

    def reply(self, command: Command, seconds: float) -> Reply | None:
        key = self._keys.reply(command.id)
        if not (entries := self._channel.entries(key, b"0-0", seconds)):
            return None
        with suppress(ServerError):  # It would expire, but a stream takes 4 kB until then.
            self._channel.one("DEL", key)
        return json.decode(entries[0][1], type=Reply)


class RunSource:
    """One stored run, as the engine reads it."""

    def __init__(self, runs: Runs, run: str) -> None:
        self.row_pages = partial(runs.row_pages, run)
        self.record_pages = partial(runs.record_pages, run)
        self.result = partial(runs.reader.result_in_pages, run, most=MOST_RESULT_BYTES)
        definitions = runs.definitions(run)
        self.child, self.values = definitions.child, definitions.values
        self.decode, self.size = self.values.decode, whole_size

    def encode(self, row: Row) -> bytes:
        try:
            return self.values.encode(row)
        except (UnicodeEncodeError, RecursionError):
            raise UsageError(
                "an item or parameter is not valid text, or is nested too deeply"
            ) from None
