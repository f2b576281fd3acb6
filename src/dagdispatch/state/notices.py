"""What a webhook is told: the body of its request, for a run or a tick."""

import re
from typing import Any, Final

from msgspec import Struct

from dagdispatch.model.labels import cut
from dagdispatch.model.states import LATE, QUEUED, SKIPPED, SUCCESS, phrase_for
from dagdispatch.phrases import elapsed, printable
from dagdispatch.state.keys import Keys
from dagdispatch.state.runs import Summary
from dagdispatch.state.schedules import Schedule

_LONGEST_TEXT: Final = 500

_MARKUP: Final = re.compile(r"<(?=\S)|(?<!\w)@(?=\w)|\](?=\()")
"""What begins a mention or a link in a chat."""


class Notice(Struct):
    """The body of the request."""

    id: str
    """The same in every delivery of one event. A retried run ends again, with another id."""
    namespace: str
    run: str | None
    name: str
    key: str | None
    state: str
    reason: str | None
    counts: dict[str, int]
    created: float
    ended: float | None
    event: str = ""
    text: str = ""
    params: dict[str, Any] = {}
    schedule: str | None = None
    tick: str | None = None
    late: bool = False
    failures: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []

    def __post_init__(self) -> None:
        if not self.event:  # It was owed in format 1.
            self.event = self.state
            self.text = _chat_line(f"{self.name} (run {self.run}) {phrase_for(self.state)}")


def ending_notice(keys: Keys, summary: Summary) -> Notice:
    info, header, failures = summary.info, summary.header, summary.digest.failures
    cause = f"{failures[0].task}: {failures[0].error}" if failures else header.reason
    text = f"{phrase_for(header.state)} after {elapsed((header.ended or 0) - header.started)}"
    text += f": {cause}" if cause and header.state != SUCCESS else ""
    id = f"{info.id}-{(header.started - info.created) * 1e6:.0f}-{header.state}"
    return _about_a_run(keys, summary, id, header.state, text)


def late_notice(keys: Keys, summary: Summary, why: str, waiting: list[dict[str, Any]]) -> Notice:
    notice = _about_a_run(keys, summary, f"{summary.info.id}-{LATE}", LATE, f"is late. {why}")
    notice.waiting = waiting
    return notice


def tick_notice(
    keys: Keys, schedule: Schedule, tick: str, event: str, note: str, now: float
) -> Notice:
    """Of one that has no run: it is SKIPPED, or LATE."""
    name, late, params = schedule.name, event == LATE, schedule.params | {"tick": tick}
    text = _chat_line(f"{name}@{tick} {'is late, and has' if late else 'got'} no run: {note}")
    about = keys.namespace, None, schedule.graph_name, None, QUEUED if late else SKIPPED, note
    id = f"{name}-{tick}-{event}".encode("ascii", "backslashreplace").decode()
    waiting = [waiting_entry([], 0, "schedule", note)] if late else []
    return Notice(id, *about, {}, now, None, event, text, params, name, tick, late, [], waiting)


def waiting_entry(tasks: list[str], count: int, kind: str, text: str) -> dict[str, Any]:
    return {"tasks": tasks, "count": count, "kind": kind, "text": text.rstrip(".")}


def _about_a_run(keys: Keys, summary: Summary, id: str, event: str, text: str) -> Notice:
    info, header, counts = summary.info, summary.header, summary.counts
    return Notice(
        id=id,
        namespace=keys.namespace,
        run=info.id,
        name=info.name,
        key=info.key,
        state=header.state,
        reason=header.reason,
        counts={"total": counts.total, **counts.states},
        created=info.created,
        ended=header.ended,
        event=event,
        text=_chat_line(f"{info.label} (run {info.id}) {text}"),
        params=info.params,
        schedule=info.origin.schedule if info.origin else None,
        tick=info.origin.text if info.origin else None,
        late=summary.late,
        failures=[
            {"task": each.task, "error": each.error, "blocked": each.blocked}
            for each in summary.digest.failures
        ],
    )


def _chat_line(text: str) -> str:
    """A space after each sign of markup keeps a task's error from paging a channel."""
    return cut(_MARKUP.sub(r"\g<0> ", printable(text)), _LONGEST_TEXT)
