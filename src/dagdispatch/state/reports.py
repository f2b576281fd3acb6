"""The call that takes a worker's message to the inbox, with its tasks' output."""

from collections.abc import Sequence

from dagdispatch.state import logs
from dagdispatch.state.channel import Call, script
from dagdispatch.state.codec import encode
from dagdispatch.state.keys import Keys
from dagdispatch.state.messages import JobPayload, Report

Outputs = Sequence[tuple[str, int, logs.Output]]


def report_call(
    keys: Keys,
    worker: str,
    turn: tuple[int, int | str, str],
    job: Report | JobPayload | None,
    message: bytes | str,
    outputs: Outputs = (),
) -> Call:
    """`turn` is the slot, its next turn or "" if it keeps its job, and the server's id."""
    involved = [keys.meta, keys.inbox, keys.held(worker), keys.workers, keys.jobs]
    words: list[str | bytes | int] = []
    if job and outputs:
        run = keys.run(job.run)
        involved += run.meta, run.logs
        words += logs.RUN_BYTES, logs.SHORT_TAIL
        for task, attempt, (head, tail, total, chunks, cause) in outputs:
            rest = encode((chunks, cause)) if chunks or cause else ""
            words += logs.field(task, attempt), total, len(head), head + tail, rest
    return script("report", involved, worker, *turn, job.token if job else "", message, *words)
