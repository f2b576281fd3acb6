"""The loop of a slot's process: take a job, run its steps, say how they ended."""

import faulthandler
import os
import select
import sys
from time import monotonic

from dagdispatch.readiness.states import SUCCESS
from dagdispatch.store.cache import Cache
from dagdispatch.store.inputs import Reader
from dagdispatch.store.messages import decode_assignment, encode
from dagdispatch.worker import tethers, wire
from dagdispatch.worker.attempt import Attempts
from dagdispatch.worker.deadlines import Deadlines
from dagdispatch.worker.job import Job, Setup
from dagdispatch.worker.surroundings import open_streams


def _redirect_streams(output: int) -> None:
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(nothing)
    os.close(output)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    open_streams()
    faulthandler.enable(2, all_threads=False)


class Runner:
    def __init__(self, setup: Setup, deadlines: Deadlines, index: int, ends: wire.Ends) -> None:
        _redirect_streams(ends.feed)
        tethers.adopt_orphans()
        for lifeline in ends.lifelines:
            tethers.arm(lifeline)
        tethers.tie(ends.own_lifeline, os.getpid())
        self._setup = setup
        self._deadlines = deadlines
        self._index = index
        self._ends = ends
        channel = setup.server.channel()
        self._reader = Reader(setup.server, channel)
        self._cache = Cache(setup.server.keys, channel)
        self._attempts = Attempts(f"{setup.scratch}/{index}", ends.command_lifeline)
        self._output = select.poll()
        self._output.register(ends.output, select.POLLIN)

    def serve(self) -> None:
        with open(self._ends.jobs, "rb") as jobs:
            while header := jobs.read(wire.JOB_HEADER.size):
                clock_offset, length = wire.JOB_HEADER.unpack(header)
                record = self._run(jobs.read(length), clock_offset)
                if tethers.has_children():
                    wire.write_all(self._ends.done, wire.RETIRING + record)
                    os._exit(wire.RETIRED)
                wire.write_all(self._ends.done, record)

    def _run(self, raw: bytes, clock_offset: float) -> bytes:
        """Give the record of the last step that ran."""
        assignment = decode_assignment(raw)
        if assignment.guarded and not self._deadlines.guard(self._index):
            return wire.NOT_STARTED
        job = Job(assignment, raw, self._setup, self._reader, self._cache)
        ends, record = self._ends, b""
        for step in assignment.steps:
            if record:
                wire.write_all(ends.journal, record)
                try:
                    os.read(ends.permits, 1)
                except BlockingIOError:
                    break
            started = monotonic() + clock_offset
            ending, detail = self._attempts.run(job, step)
            outcome = (step.task, ending, started, monotonic() + clock_offset, detail)
            output = wire.take(ends.output) if self._output.poll(0) else b""
            record = encode((outcome, output)) + b"\n"
            if ending != SUCCESS:
                break
        self._deadlines.release(self._index)
        return record
