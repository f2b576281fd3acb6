"""Checks that the stored state keeps the promise. It only reads, and is safe on a live system."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Final

from msgspec import DecodeError

from dagdispatch.audit.invariants import Finding, check_fleet, check_run
from dagdispatch.audit.reading import AuditReader, RunReading
from dagdispatch.audit.stalls import find_stalls
from dagdispatch.clocks import Clocks
from dagdispatch.state.codec import DamageError
from dagdispatch.state.server import Server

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
        server.check_format(channel.one("HGET", server.keys.meta, "format"), channel)
        reader = AuditReader(server, channel)
        runs = [] if finished == 0 else reader.runs.latest(finished or 0)
        suspects = {finding.key: finding for finding in _inspect(reader, runs)}
        until = time.monotonic() + (_patience(reader) if patience is None else patience)
        while suspects:
            time.sleep(_PAUSE)
            last_pass = time.monotonic() >= until
            runs = sorted({key[0] for key in suspects if isinstance(key[0], str)})
            suspects = {f.key: f for f in _inspect(reader, runs) if f.key in suspects}
            if last_pass or not any(finding.may_pass for finding in suspects.values()):
                break
        return list(_sentences(suspects.values()))


def _patience(reader: AuditReader) -> float:
    clocks, active = Clocks.from_env(), reader.runs.summaries(reader.runs.active())
    tasks = sum(summary.counts.total for summary in active)
    return clocks.lease + clocks.leader_lease + tasks * _LOADING


def _inspect(reader: AuditReader, others: Sequence[str]) -> Iterator[Finding]:
    """One pass over the unfinished runs, the fleet, and `others`."""
    active = reader.runs.active()
    for other in [*sorted(set(others).difference(active)), None]:
        try:
            for run in reader.runs_at([other]) if other else ():
                yield from check_run(run)
            yield from () if other else _inspect_live(reader, active)
        except (DamageError, DecodeError) as error:
            what = f"Run {other}" if other else "An unfinished run"
            yield Finding((other, "damage"), f"{what} is damaged. {error}")


def _inspect_live(reader: AuditReader, active: list[str]) -> Iterator[Finding]:
    runs: list[RunReading] = reader.runs_at(active)
    at = reader.fleet()
    runs += reader.runs_at(sorted(at.active.difference(active)))
    for run in runs:
        yield from check_run(run)
    yield from check_fleet(at, runs)
    # With no dispatcher nothing is expected to move, and its successor will tidy up.
    if at.settled:
        for job in reader.abandoned(at):
            text = f"Job {job.token} of run {job.run} is on no queue and with no live worker."
            yield Finding((None, "abandoned", job.token), text, may_pass=True)
        for token in reader.unlisted(at):
            text = f"Job {token} is on a queue, but stands for no task in flight."
            yield Finding((None, "unlisted", token), text, may_pass=True)
        if not reader.server_is_full():
            yield from find_stalls(at, runs)


def _sentences(findings: Iterable[Finding]) -> Iterator[str]:
    seen: Counter[tuple[object, ...]] = Counter()
    for finding in findings:
        seen[finding.key[:2]] += 1
        if seen[finding.key[:2]] <= LISTED:
            yield finding.text
    if more := sum(count - LISTED for count in seen.values() if count > LISTED):
        yield f"There are {more:,} more like these."
