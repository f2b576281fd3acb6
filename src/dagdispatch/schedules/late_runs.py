"""Tells a late run's webhooks what it is waiting for."""

from collections.abc import Iterator
from typing import Any

from dagdispatch.errors import NotFoundError
from dagdispatch.model.states import LATE, RUNNING, phrase_for
from dagdispatch.phrases import elapsed, some
from dagdispatch.queries.overview import overview
from dagdispatch.queries.views import Overview
from dagdispatch.session import Session
from dagdispatch.state.notices import late_notice, waiting_entry
from dagdispatch.state.webhooks import Deadlines, queueing, wanted


def tell_of_late_runs(session: Session) -> None:
    keys, now = session.keys, session.channel.now()
    deadlines = Deadlines(keys, session.channel)
    for run in deadlines.passed(now):
        try:
            summary, seen = session.runs.summary(run), overview(session, run)
        except NotFoundError:
            deadlines.settle(run)
            continue
        waiting = [*_waiting(seen)]
        said = [
            ": ".join(filter(None, [some(e["tasks"], e["count"], 3), e["text"]])) for e in waiting
        ]
        why = ". ".join(said[:3]) or f"It {phrase_for(seen.status.state)}"
        hooks = wanted(summary.info.webhook, LATE) if summary.late else []
        deadlines.settle(
            run, [*queueing(keys, hooks, late_notice(keys, summary, why, waiting), now)]
        )


def _waiting(seen: Overview) -> Iterator[dict[str, Any]]:
    """The causes first, and then the tasks that only wait for those."""
    yield from (waiting_entry([], 0, reason.kind, reason.text) for reason in seen.missing)
    for for_others in (False, True):
        for each in seen.waiting:
            for reason in each.reasons if each.for_other_tasks == for_others else ():
                yield waiting_entry(each.tasks, each.count, reason.kind, reason.text)
        for task in () if for_others else seen.running:
            yield waiting_entry(
                [task.task], 1, RUNNING, f"Running for {elapsed(task.seconds)} on {task.host}"
            )
