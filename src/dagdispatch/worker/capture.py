"""Keeping the head and the tail of an attempt's output, in bounded memory."""

from dagdispatch.store.logs import Output

HEAD = 64 * 1024
TAIL = 192 * 1024


class Capture:
    def __init__(self, data: bytes = b"") -> None:
        self._head = b""
        self._tail = bytearray()
        self.total = 0
        self.add(data)

    def add(self, data: bytes) -> None:
        room = HEAD - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL]
        self.total += len(data)

    def output(self) -> Output:
        return Output(self._head, bytes(self._tail), self.total)
