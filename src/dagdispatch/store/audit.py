"""Checks that the store keeps the promise. It only reads, and is safe on a live system."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.store.invariants import Finding, check_fleet, check_run
from dagdispatch.store.server import Server
from dagdispatch.store.snapshot import Camera, RunAt
from dagdispatch.store.stalls import find_stalls

LISTED: Final = 20
"""Violations of one kind that are named for one run."""
_PAUSE: Final = 0.2
_LOADING: Final = 50e-6
"""Seconds for each task that a dispatcher may take to load a run, which stands still meanwhile."""


def audit(
    server: Server, *, finished: int | None = None, patience: float | None = None
) -> list[str]:
    """The violations, as sentences; empty if the audit holds.

    It covers every unfinished run, and the others among the latest `finished` runs (default: all).
    Each violation was seen in two passes at least. One that a healthy system shows in passing,
    such as a ready task beside a free slot, was seen in every pass for `patience` seconds: by
    default a little over a worker's lease, and more for large runs.
    """
    with closing(server.channel()) as channel:
        server.check_format(channel.one("HGET", server.keys.meta, "format"))
        camera = Camera(server, channel)
        runs = [] if finished == 0 else camera.runs.latest(finished or 0)
        suspects = {finding.key: finding for finding in _inspect(camera, runs)}
        until = time.monotonic() + (_patience(camera) if patience is None else patience)
        while suspects:
            time.sleep(_PAUSE)
            last_pass = time.monotonic() >= until
            runs = sorted({key[0] for key in suspects if isinstance(key[0], str)})
            suspects = {f.key: f for f in _inspect(camera, runs) if f.key in suspects}
            if last_pass or not any(finding.may_pass for finding in suspects.values()):
                break
        return list(_sentences(suspects.values()))


def _patience(camera: Camera) -> float:
    clocks, active = Clocks.from_env(), camera.runs.summaries(camera.runs.active())
    tasks = sum(summary.counts.total for summary in active)
    return clocks.lease + clocks.leader_lease + tasks * _LOADING


def _inspect(camera: Camera, others: Sequence[str]) -> Iterator[Finding]:
    """One pass over the unfinished runs, the fleet, and `others`."""
    active = camera.runs.active()
    for other in sorted(set(others).difference(active)):
        for run in camera.runs_at([other]):
            yield from check_run(run)
    runs: list[RunAt] = camera.runs_at(active)
    at = camera.fleet()
    runs += camera.runs_at(sorted(at.active.difference(active)))
    for run in runs:
        yield from check_run(run)
    yield from check_fleet(at, runs)
    # With no dispatcher nothing is expected to move, and its successor will tidy up.
    if at.settled:
        for ticket in camera.abandoned(at):
            text = f"Job {ticket.token} of run {ticket.run} is on no queue and with no live worker."
            yield Finding((None, "abandoned", ticket.token), text, may_pass=True)
        for token in camera.unticketed(at):
            text = f"Job {token} is on a queue, but stands for no task in flight."
            yield Finding((None, "unticketed", token), text, may_pass=True)
        yield from find_stalls(at, runs)


def _sentences(findings: Iterable[Finding]) -> Iterator[str]:
    seen: Counter[tuple[object, ...]] = Counter()
    for finding in findings:
        seen[finding.key[:2]] += 1
        if seen[finding.key[:2]] <= LISTED:
            yield finding.text
    if more := sum(count - LISTED for count in seen.values() if count > LISTED):
        yield f"There are {more:,} more like these."
