"""Keeping the head and the tail of an attempt's output, in bounded memory."""

from dagdispatch.store.logs import Output
from dagdispatch.worker.masking import Masker, Secrets

HEAD = 64 * 1024
TAIL = 192 * 1024


class Capture:
    def __init__(self, secrets: Secrets) -> None:
        self._masker = Masker(secrets)
        self._head = b""
        self._tail = bytearray()
        self.total = 0

    def add(self, data: bytes, *, last: bool = False) -> None:
        data = self._masker.feed(data, last=last)
        room = HEAD - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL]
        self.total += len(data)

    def output(self) -> Output:
        return Output(self._head, bytes(self._tail), self.total)
