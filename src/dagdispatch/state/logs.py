"""The output of attempts, as Redis has it: a head and a tail of each, and where the whole is."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec import json

from dagdispatch.state.channel import Channel
from dagdispatch.state.keys import RunKeys

RUN_BYTES: Final = 256 << 20
"""Once Redis has this much of a run's output, it keeps only `SHORT_TAIL` bytes of each attempt."""
SHORT_TAIL: Final = 1024

Chunks = tuple[tuple[str, int], ...]
_decode_rest: Final = json.Decoder(tuple[Chunks, str | None]).decode


class Output(NamedTuple):
    head: bytes = b""
    tail: bytes = b""
    total: int = 0
    chunks: Chunks = ()
    """The name and size of each blob that holds a part of it, from its start on."""
    cause: str | None = None
    """Why storage has no more of it."""

    @property
    def end(self) -> bytes:
        """The longest ending of it that is here."""
        whole = len(self.head) + len(self.tail) == self.total
        return self.head + self.tail if whole else self.tail


def field(task: str, attempt: int) -> str:
    return f"{attempt}:{task}"


def read_output(channel: Channel, keys: RunKeys, task: str, attempt: int) -> Output:
    return read_outputs(channel, keys, [(task, attempt)])[0]


def read_outputs(
    channel: Channel, keys: RunKeys, attempts: Sequence[tuple[str, int]]
) -> list[Output]:
    names = [mark + field(*each) for each in attempts for mark in ("", "+")]
    found = channel.one("HMGET", keys.logs, *names)
    return [*map(_output, found[::2], found[1::2])]


def _output(stored: bytes | None, rest: bytes | None) -> Output:
    if stored is None:
        return Output()
    total, head, data = stored.split(b":", 2)
    chunks, cause = _decode_rest(rest) if rest else ((), None)
    return Output(data[: int(head)], data[int(head) :], int(total), chunks, cause)
