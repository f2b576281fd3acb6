"""What tells a command about its attempt: `$DAGDISPATCH_INPUTS` and `$DAGDISPATCH_TASK`."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Final

from dagdispatch.disk import FileStamp, file_stamp, write_all
from dagdispatch.model.results import Packed, needs_storage
from dagdispatch.model.states import FINISHED
from dagdispatch.state.codec import encode
from dagdispatch.worker.current import Context
from dagdispatch.worker.folders import make_private
from dagdispatch.worker.on_demand_file import OnDemandFile

_LONG: Final = 16 << 10


class ReusedFile:
    """One path that is written for attempt after attempt. A task may change or remove it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._head = b""
        self._stamp: FileStamp = ()
        with suppress(OSError):  # A process that was killed may have left a pipe there.
            os.unlink(path)

    def write(self, head: bytes, tail: bytes = b"") -> None:
        """Make the file hold `head + tail`. What is there already is not written again.

        A short file is read back to check that. A long one is judged by its stamp.
        """
        # Truncating to nothing first would make ext4 write the file to disk on close.
        try:
            descriptor = os.open(self.path, os.O_RDWR)
        except FileNotFoundError:
            make_private(os.path.dirname(self.path))
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o700)
        try:
            same, is_long = head == self._head, len(head) > _LONG
            if same and not (tail or is_long) and os.pread(descriptor, len(head) + 1, 0) == head:
                return
            size = os.lseek(descriptor, 0, os.SEEK_END)
            kept = same and is_long and self._stamp == file_stamp(os.fstat(descriptor))
            os.lseek(descriptor, len(head) if kept else 0, os.SEEK_SET)
            write_all(descriptor, tail if kept else head + tail)
            if size > len(head) + len(tail):
                os.ftruncate(descriptor, len(head) + len(tail))
            self._head, self._stamp = head, file_stamp(os.fstat(descriptor)) if is_long else ()
        finally:
            os.close(descriptor)


class CommandFiles:
    def __init__(self, prefix: str) -> None:
        self.inputs = ReusedFile(f"{prefix}-inputs.json")
        self.task = ReusedFile(f"{prefix}-task.json")
        self._known: tuple[object, bytes, bytes] = None, b"", b""
        """The text of the last inputs, if they had all ended. The items of a `forEach` share it."""

    @contextmanager
    def written(self, context: Context) -> Iterator[None]:
        """Inputs that are in storage are fetched only if the command opens one of the files."""
        job, task = context.job, context.task
        tail = b", " + encode(_description(context))[1:]
        version = job.run, context.basis, task.depends_on, task.scope.get("prefix")
        if self._known[0] != version:
            given = context.given

            def load(packed: Packed) -> Any:
                return job.load(packed, unpickle=False) if packed.has_json else None

            def inputs() -> bytes:
                return json.dumps({id: each.as_json(load) for id, each in given.items()}).encode()

            if any(needs_storage(each.result) for each in given.values()):
                with ExitStack() as pipes:
                    _serve_on_demand(pipes, self.inputs, inputs)
                    _serve_on_demand(pipes, self.task, lambda: _with_key(inputs()) + tail)
                    yield
                return
            final = context.basis is not None
            final &= all(each.state in FINISHED for each in given.values())
            self._known = version if final else None, (text := inputs()), _with_key(text)
        self.inputs.write(self._known[1])
        self.task.write(self._known[2], tail)
        yield


def _with_key(inputs: bytes) -> bytes:
    return b'{"inputs": ' + inputs


def _serve_on_demand(pipes: ExitStack, file: ReusedFile, content: Callable[[], bytes]) -> None:
    pipes.callback(OnDemandFile(file.path, content).close)


def _description(context: Context) -> dict[str, Any]:
    """The attempt as `claim` would describe it, apart from `inputs`. It has no token."""
    task = context.task
    return {
        "task": task.id,
        "token": None,
        "attempt": context.attempt,
        "fence": context.fence,
        "expires": None,
        "title": task.title,
        "attributes": task.attrs,
        "params": context.params,
        "matrix": task.matrix,
        "item": context.item,
    }
