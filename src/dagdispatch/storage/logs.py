"""Reading an attempt's whole output, from storage and from what Redis has of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from dagdispatch.errors import StorageAwayError, StorageError
from dagdispatch.state.logs import Output

if TYPE_CHECKING:
    from dagdispatch.storage.blobs import Storage

_UNSTORED = "its worker has not stored them"


class Gap(NamedTuple):
    """A part of the output that was cut, or is gone."""

    size: int
    cause: str

    def __str__(self) -> str:
        return f"{self.size:,} bytes cut: {self.cause.rstrip('.')}"


def length_of(part: bytes | Gap) -> int:
    return part.size if isinstance(part, Gap) else len(part)


def read_log(storage: Storage, output: Output, offset: int = 0) -> Iterator[bytes | Gap]:
    """What was written after the first `offset` bytes."""
    tail_at, cause = output.total - len(output.end), output.cause or _UNSTORED
    if offset < len(output.head) and offset < tail_at:
        yield output.head[offset:]
        offset = len(output.head)
    end, wanted = 0, list[tuple[str, int]]()
    for name, size in output.chunks:
        if end + size > offset and max(end, offset) < tail_at:
            wanted.append((name, end))
        end += size
    try:
        blobs = storage.fetch([name for name, _ in wanted]) if wanted else ()
        for (_, start), data in zip(wanted, blobs, strict=True):
            yield data[offset - start :]
            offset = start + len(data)
    except (StorageError, StorageAwayError) as error:
        cause = str(error)
    if offset < tail_at:
        yield Gap(tail_at - offset, cause)
    if rest := output.end[max(0, offset - tail_at) :]:
        yield rest
