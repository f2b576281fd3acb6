"""One attempt's output, masked: a head and a tail for Redis, and the whole for storage."""

import os
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Final

from dagdispatch.errors import ServerError, StorageError
from dagdispatch.phrases import amount_of_bytes
from dagdispatch.state.logs import SHORT_TAIL, Output
from dagdispatch.storage.blobs import CHUNK, Storage
from dagdispatch.storage.writer import Pins, Writer
from dagdispatch.worker.masking import Masker, Secrets

HEAD: Final = 64 << 10
TAIL: Final = 192 << 10
MAX_LOG: Final = 2 << 30
_SHARE_OF_REDIS: Final = 16


class Capture:
    """The output of one attempt. One thread adds to it, and another may `store` meanwhile.

    It is cut into chunks. A full chunk is *sealed*: written to a file, where it waits for storage.
    """

    def __init__(self, hidden: Secrets, spool: str, *, brief: bool = False) -> None:
        """What is not stored yet waits in the folder `spool`. If `brief`, Redis gets little."""
        self._masker = Masker(hidden)
        self._spool = spool
        self._head_size, self._tail_size = (0, SHORT_TAIL) if brief else (HEAD, TAIL)
        self._head = b""
        self._tail = bytearray()
        self.total = 0
        self._unsealed = bytearray()
        self._sealed: deque[Path] = deque()
        self._chunks: list[tuple[str, int]] = []
        self._cause: str | None = None
        self._broken = False
        """A chunk could not be stored, so later ones would leave a hole and are dropped."""

    def add(self, data: bytes, *, last: bool = False) -> None:
        data = self._masker.feed(data, last=last)
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._tail_size]
        if not self._cause:
            self._unsealed += data[: max(0, MAX_LOG - self.total)]
            if len(self._unsealed) >= CHUNK or self.total + len(data) > MAX_LOG:
                self._seal()
        self.total += len(data)
        if self.total > MAX_LOG + self._tail_size:
            self._cause = self._cause or f"an attempt keeps {amount_of_bytes(MAX_LOG)} at most"

    def snapshot(self) -> Callable[[], Output]:
        """Gives the output as it is now, with what `store` has stored of it by then."""
        in_redis = len(self._head) + len(self._tail) == self.total
        if not in_redis and len(self._unsealed) > self._tail_size:
            self._seal()
        head, tail, total = self._head, bytes(self._tail), self.total

        def output() -> Output:
            ends = accumulate(size for _, size in self._chunks)
            chunks = tuple(
                each for each, end in zip(self._chunks, ends, strict=True) if end <= total
            )
            return Output(head, tail, total, chunks, self._cause)

        return output

    @property
    def has_unstored(self) -> bool:
        return bool(self._sealed)

    def store(self, storage: Storage, owner: str) -> Pins | None:
        """Send the sealed chunks to storage.

        After a `ServerError` it can be tried again. Any other trouble cuts the log.
        """
        if self._broken:
            self.cut("")
            return None
        files = [*self._sealed]
        try:
            with Writer(storage) as writer:
                most = writer.budget // _SHARE_OF_REDIS if writer.location.in_redis else MAX_LOG
                room, chunks = most - sum(size for _, size in self._chunks), []
                for file in files:
                    data = file.read_bytes()
                    if room > 0:
                        chunks.append((writer.add(data[:room]), min(len(data), room)))
                    room -= len(data)
                pins = writer.keep(owner)
        except (StorageError, OSError) as error:
            self.cut(str(error))
            return None
        self._chunks = [*self._chunks, *chunks]
        for _ in files:
            self._sealed.popleft().unlink(missing_ok=True)
        if room < 0:
            self.cut(
                f"in Redis an attempt keeps {amount_of_bytes(most)}. For more, start the "
                "dispatchers with --storage"
            )
        return pins

    def cut(self, cause: str | ServerError) -> None:
        """Store no more of it."""
        self._cause = self._cause or str(cause)
        self._broken = True
        while self._sealed:
            self._sealed.popleft().unlink(missing_ok=True)

    def _seal(self) -> None:
        while self._unsealed and not self._cause:
            file = Path(self._spool, f"log-{secrets.token_hex(8)}")
            try:
                file.write_bytes(self._unsealed[:CHUNK])
            except OSError as error:
                self._cause = f"its worker could not keep them: {error.strerror}"
                with suppress(OSError):
                    os.unlink(file)
            else:
                self._sealed.append(file)
                del self._unsealed[:CHUNK]
        self._unsealed.clear()
