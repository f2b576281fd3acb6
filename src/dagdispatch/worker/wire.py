"""What the supervisor, the fork server and a slot's process say to each other."""

import mmap
import os
import struct
import tempfile
from typing import BinaryIO, NamedTuple

from msgspec import json

from dagdispatch.model.states import Outcome

JOB_HEADER = struct.Struct("dI")
"""Precedes each job: the server's clock minus the monotonic one, and the job's length."""
PID = struct.Struct("i")
STATUS = struct.Struct("i?")
"""A slot's exit code (minus the signal, if one killed it), and whether it was cut off."""
PIPE_READ = 16 * mmap.PAGESIZE
"""What a pipe holds."""
LARGEST_PIPE = 1 << 20

# What a slot's process answers to a job, as one line, if not the record of its last attempt.
NOT_STARTED = b"late"
"""The worker's lease may have ended."""
READY = b"ready"
"""It was new, and has prepared for this job. Send the job again."""
PASSED = b"passed"
"""The next attempt needs another process."""
STALE = b"stale"
"""Code that it has loaded has changed."""
NOT_RUN = (NOT_STARTED, READY, PASSED, STALE)
RETIRING = b"!"
"""Before an answer: the process ends now."""
RETIRED = 0
"""The exit code that follows."""


class Reads(NamedTuple):
    """What a call that needs a fingerprint has used."""

    files: dict[str, tuple[int, ...] | None] = {}  # noqa: RUF012
    """The project's modules and what they read on import, each with its stamp of that time."""
    context: tuple[str, ...] = ()
    """The parts of its `context()` that no key covers by itself."""


AttemptRecord = tuple[Outcome, bytes, Reads | None]
"""A finished attempt and its last output, as one line of JSON."""
decode_records = json.Decoder(AttemptRecord).decode_lines


class Ends(NamedTuple):
    """One side's file descriptors for a slot."""

    jobs: int
    done: int
    """Carries the answer to each job."""
    output: int
    """Read by both sides, without blocking."""
    permits: int
    """One byte for each attempt of a batch but the first. The slot's process reads one to start an
    attempt, and the supervisor reads the rest to end the batch."""
    journal: int
    """A file with the records of a batch. Writing one there wakes nobody, and outlasts a crash."""
    status: int
    """Carries PID once the process is ready, and STATUS once its whole tree is gone."""
    feed: int
    """The writing end of `output` for the slot's process, and of `permits` for the supervisor."""
    own_lifeline: int
    command_lifeline: int
    """Empty pipes. When their last writer dies, the kernel kills: see `process_tree.arm`."""

    @property
    def lifelines(self) -> tuple[int, int]:
        return self.own_lifeline, self.command_lifeline

    @property
    def open(self) -> list[int]:
        """Those that a slot's process has. Only the fork server writes `status`."""
        return [descriptor for descriptor in self if descriptor != self.status]


def take(descriptor: int) -> bytes:
    """Empty a pipe that does not block."""
    try:
        return os.read(descriptor, PIPE_READ)
    except BlockingIOError:
        return b""


def read_job(jobs: BinaryIO) -> tuple[float, bytes]:
    """The clock's offset and the job, which is empty if the process is to end."""
    if not (header := jobs.read(JOB_HEADER.size)):
        return 0.0, b""
    clock_offset, length = JOB_HEADER.unpack(header)
    return clock_offset, jobs.read(length)


def scratch_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("dagdispatch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
