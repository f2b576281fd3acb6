"""How a slot's process uses storage: through its supervisor, which has the client and the keys.

For each request the process makes a pair of sockets, and sends one over the worker's relay. Bytes
then go in frames. An empty frame ends them, and one of negative length is an error's text.
"""

import io
import json
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import IO, Any, Final, Protocol

from dagdispatch.errors import DagDispatchError, MissingBlobError, StorageError
from dagdispatch.storage.blobs import CHUNK, Storage
from dagdispatch.storage.writer import Pins, PinsLostError, Writer
from dagdispatch.worker.depot import Depot, OutOfReachError, WorkersPatience

_LENGTH: Final = struct.Struct("q")
_LONGEST_REQUEST: Final = 1 << 16
_QUIETLY: Final = getattr(socket, "MSG_NOSIGNAL", 0)
_ERRORS: Final = {
    each.__name__: each for each in (MissingBlobError, OutOfReachError, PinsLostError)
}


class Frames(io.RawIOBase):
    def __init__(self, line: socket.socket) -> None:
        self._line = line
        line.setblocking(True)
        self._left = 0
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (self._left or self._ended):
            (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
            if length < 0:
                kind, text = json.loads(self._exactly(-length))
                raise _ERRORS.get(kind, StorageError)(text)
            self._left, self._ended = length, not length
        if self._ended:
            return 0
        if not (size := self._line.recv_into(buffer, min(len(buffer), self._left))):
            raise ConnectionError("the other end has gone")
        self._left -= size
        return size

    def send(self, data: bytes | memoryview) -> None:
        self._line.sendall(_LENGTH.pack(len(data)), _QUIETLY)
        if data:
            self._line.sendall(data, _QUIETLY)

    def fail(self, error: Exception) -> None:
        text = json.dumps([type(error).__name__, str(error)]).encode()
        self._line.sendall(_LENGTH.pack(-len(text)) + text, _QUIETLY)

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._line.recv(size - len(data))):
                raise ConnectionError("the other end has gone")
            data += more
        return data


class Requests:
    """The end of the relay that a slot's process has."""

    def __init__(self, relay: int, slot: int) -> None:
        self._relay = relay
        self._slot = slot

    @contextmanager
    def get(self, handle: str, *, hands_back: bool) -> Iterator[IO[bytes]]:
        with self._ask("get", handle, hands_back) as line:
            yield io.BufferedReader(Frames(line))

    def put(self, run: str, write: Callable[[Callable[[bytes | memoryview], None]], None]) -> str:
        """Store what `write` gives to its argument, none of it empty. Give the handle."""
        while True:
            with self._ask("put", run) as line, suppress(PinsLostError):
                frames = Frames(line)
                with suppress(BrokenPipeError, ConnectionResetError):  # The answer says why.
                    write(frames.send)
                    frames.send(b"")
                return frames.readall().decode()

    def watch(self) -> int:
        """The descriptor of the slot's `Watch`, or -1."""
        with self._ask("watch") as line:
            line.setblocking(True)
            for descriptor in socket.recv_fds(line, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                return descriptor
        return -1

    def _ask(self, *request: object) -> socket.socket:
        line, theirs = socket.socketpair()
        relay = socket.socket(fileno=os.dup(self._relay))
        with relay, theirs:
            relay.setblocking(True)
            socket.send_fds(relay, [json.dumps([self._slot, *request]).encode()], [theirs.fileno()])
        return line


class Served(Protocol):
    """A slot, as the relay needs it."""

    def note_pins(self, pins: Pins) -> None: ...
    def watch_descriptor(self) -> int: ...


class Relay:
    """The supervisor's end. Make it before the fork server, which passes `descriptor` on."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in (self._ours, self._theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _LONGEST_REQUEST)
            end.setblocking(True)
        self.descriptor = self._theirs.fileno()

    def serve(self, depot: Depot, slots: Callable[[int], Served]) -> None:
        """Until `close`."""
        with self._ours:
            while (received := socket.recv_fds(self._ours, _LONGEST_REQUEST, 1))[1]:
                index, *request = json.loads(received[0])
                os.set_inheritable(received[1][0], False)
                line = socket.socket(fileno=received[1][0])
                arguments = depot, slots(index), line, *request
                threading.Thread(target=_answer, args=arguments, daemon=True).start()

    def close(self) -> None:
        with self._theirs, suppress(OSError):
            self._theirs.send(b"end")


def _answer(depot: Depot, slot: Served, line: socket.socket, what: str, *args: Any) -> None:
    frames, hang_up = Frames(line), select.poll()
    hang_up.register(line, 0)

    def check_peer() -> None:
        if hang_up.poll(0):
            raise ConnectionError("the other end has gone")

    with line, closing(depot.server.channel()) as channel, suppress(ConnectionError):
        patience = WorkersPatience(depot, check_peer, hands_back=what == "get" and args[1])
        try:
            if what == "watch":
                descriptor = slot.watch_descriptor()
                socket.send_fds(line, [b"."], [descriptor] if descriptor >= 0 else [])
                return
            storage = depot.storage(channel, patience)
            for data in (
                storage.stream(args[0]) if what == "get" else _put(storage, slot, frames, *args)
            ):
                frames.send(data)
            frames.send(b"")
        except (DagDispatchError, OSError) as error:
            frames.fail(error)


def _put(storage: Storage, slot: Served, frames: Frames, run: str) -> list[bytes]:
    reader = io.BufferedReader(frames)
    with Writer(storage) as writer:
        handle = writer.add_all(iter(partial(reader.read, CHUNK), b""))
        slot.note_pins(writer.keep(storage.server.keys.run(run).meta))
    reader.detach()
    return [handle.encode()]
