"""The output of attempts, as stored: a head and a tail of each."""

from typing import Final, NamedTuple

from dagdispatch.state.channel import Channel
from dagdispatch.state.keys import RunKeys

RUN_BYTES: Final = 256 << 20
"""Once a run has stored this much output, it keeps only `SHORT_TAIL` bytes of each attempt."""
SHORT_TAIL: Final = 1024


class Output(NamedTuple):
    head: bytes = b""
    tail: bytes = b""
    total: int = 0

    @property
    def cut(self) -> int:
        """How many bytes between head and tail were not kept."""
        return self.total - len(self.head) - len(self.tail)

    def since(self, offset: int = 0) -> bytes:
        """What was written after the first `offset` bytes, with a line where some is missing."""
        tail_at = self.total - len(self.tail)
        missing = tail_at - max(offset, len(self.head))
        gap = f"\n[... {missing:,} bytes cut ...]\n".encode() if missing > 0 else b""
        return self.head[offset:] + gap + self.tail[max(0, offset - tail_at) :]


def field(task: str, attempt: int) -> str:
    return f"{attempt}:{task}"


def read_output(channel: Channel, keys: RunKeys, task: str, attempt: int) -> Output:
    stored = channel.one("HGET", keys.logs, field(task, attempt))
    if stored is None:
        return Output()
    total, head, data = stored.split(b":", 2)
    return Output(data[: int(head)], data[int(head) :], int(total))
