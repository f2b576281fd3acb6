"""The runs that need a person."""

from typing import Final, NamedTuple

from dagdispatch.model.states import FAILED, LATE
from dagdispatch.queries.runs import APPROVAL, find_runs
from dagdispatch.queries.views import Status
from dagdispatch.session import Session

LISTED: Final = 3
LATELY: Final = 86400
_FAILURES_READ: Final = 50


class Need(NamedTuple):
    state: str
    """The filter of `find_runs` that lists them all."""
    runs: list[Status]
    """The newest few. One that an earlier need lists is left out."""
    more: bool


def unfinished(session: Session) -> list[Status]:
    """The newest first."""
    summaries = session.runs.summaries(session.runs.active())
    return sorted(map(Status.of, summaries), key=lambda run: -run.created)


def needs(session: Session, going: list[Status]) -> list[Need]:
    """Unfinished runs that wait for approval or are late, and those that failed in the last day."""
    since = session.channel.now() - LATELY
    failed = find_runs(session, state=FAILED, limit=_FAILURES_READ).runs
    found = {
        FAILED: [run for run in failed if (run.ended or 0) > since],
        LATE: [run for run in going if run.late],
        APPROVAL: [run for run in going if run.approvals],
    }
    shown, listed = set[str](), []
    for state, runs in found.items():
        if runs := [run for run in runs if run.run not in shown]:
            listed.append(Need(state, runs[:LISTED], len(runs) > LISTED))
            shown.update(run.run for run in runs[:LISTED])
    return listed
