"""What the supervisor, the keeper and a slot's process say to each other."""

import mmap
import os
import struct
from typing import NamedTuple

from msgspec import json

from dagdispatch.readiness.states import Outcome

JOB_HEADER = struct.Struct("dI")
"""Before a raw assignment: the server's clock minus the monotonic one, and the length."""
PID = struct.Struct("i")
FATE = struct.Struct("i?")
"""A slot's exit code (minus the signal, if one killed it), and whether it was cut off."""
PIPE_READ = 16 * mmap.PAGESIZE
"""What a pipe holds."""
NOT_STARTED = b"\n"
RETIRING = b"!"
"""Before a last record: the job left processes behind, so the slot's process ends, to end them."""
RETIRED = 0
"""The exit code that follows."""

StepRecord = tuple[Outcome, bytes]
"""A finished step and its last output, as one line of JSON."""
decode_records = json.Decoder(StepRecord).decode_lines


class Ends(NamedTuple):
    """One side's file descriptors for a slot."""

    jobs: int
    done: int
    """Carries the record of a job's last step, or NOT_STARTED."""
    output: int
    """Read by both sides, without blocking."""
    permits: int
    """One byte for each step of a batch after the first. Whoever reads it decides the step."""
    journal: int
    """A file with the records of a batch, so that a step wakes nobody and survives a crash."""
    fate: int
    """Carries PID once the process is ready, and FATE once its whole tree is gone."""
    feed: int
    """The writing end of `output` for the slot's process, and of `permits` for the supervisor."""
    own_lifeline: int
    command_lifeline: int
    """Pipes that carry nothing; the keeper has the supervisor's ends too. See `tethers`."""

    @property
    def lifelines(self) -> tuple[int, int]:
        return self.own_lifeline, self.command_lifeline


def write_all(descriptor: int, data: bytes) -> None:
    while data := data[os.write(descriptor, data) :]:
        pass


def take(descriptor: int) -> bytes:
    """Empty a pipe that does not block."""
    try:
        return os.read(descriptor, PIPE_READ)
    except BlockingIOError:
        return b""
