"""The states of tasks and runs, and how an attempt can end."""

from typing import Final, NamedTuple

PENDING: Final = "pending"
QUEUED: Final = "queued"
RUNNING: Final = "running"
SUCCESS: Final = "success"
FAILED: Final = "failed"
SKIPPED: Final = "skipped"
BLOCKED: Final = "blocked"
CANCELLED: Final = "cancelled"
PAUSED: Final = "paused"

TASK_STATES: Final = (PENDING, QUEUED, RUNNING, SUCCESS, FAILED, SKIPPED, BLOCKED, CANCELLED)
IN_FLIGHT: Final = frozenset({QUEUED, RUNNING})
FINISHED: Final = frozenset({SUCCESS, FAILED, SKIPPED, BLOCKED, CANCELLED})
MARKS: Final = (SUCCESS, FAILED, SKIPPED)
"""What someone may mark a task as."""
RUN_ENDED: Final = frozenset({SUCCESS, FAILED, CANCELLED})
LATE: Final = "late"
USUAL_EVENTS: Final = (SUCCESS, FAILED, CANCELLED, LATE)
"""What a webhook is told of, unless it names others."""
EVENTS: Final = (*USUAL_EVENTS, SKIPPED)

MOVES: Final = {
    PENDING: {PENDING, QUEUED, *FINISHED},
    QUEUED: {PENDING, QUEUED, RUNNING, *MARKS, CANCELLED},
    RUNNING: {PENDING, RUNNING, *MARKS, CANCELLED},
    **{state: {PENDING, *MARKS} for state in FINISHED},
}
"""Every legal move of a task. One that has finished moves only by `retry` or `mark`."""

# Endings of an attempt that are not task states.
FATAL: Final = "fatal"
"""It failed, and must not be retried."""
STOPPED: Final = "stopped"
"""Its worker stopped it, on request or to hand it back."""
LOST: Final = "lost"
"""Its worker died, or was cut off and killed it."""

NOT_YET_EXIT_CODE: Final = 1
"""With this, a task that has `poll` asks to be run again later."""


class Detail(NamedTuple):
    """What an attempt has to say beyond a plain success."""

    result: str | None = None
    """JSON text or that of a `Packed`, never parsed on its way. None stands for `null`."""
    error: str | None = None
    """One line for people: `exit code 3`, `ValueError: no rows`, `timed out after 5s`."""
    exit_code: int | None = None
    cached: bool = False
    fingerprint: str | None = None
    """Of what it made, if a cached task may need that."""
    note: str | None = None
    """Why it skipped itself, or what changed on a cache miss."""
    changes: str | None = None
    """The tree of what it changed in a shipped run's folder."""
    sources: str | None = None
    """Of a cached task: how to tell later whether its files have changed."""
    usage: tuple[int, float | None] | None = None
    """Its peak memory and its processor seconds, unless it was taken for tiny."""


class Outcome(NamedTuple):
    """How one attempt ended. Times are seconds on the server's clock."""

    task: str
    ending: str
    """SUCCESS, FAILED, SKIPPED, FATAL, STOPPED or LOST."""
    started: float
    ended: float
    detail: Detail | None = None


def phrase_for(state: str) -> str:
    """What a run or a task in this state has done, to follow its name in a sentence."""
    ended = {SUCCESS: "succeeded", FAILED: "failed", BLOCKED: "was blocked by a failure"}
    return ended.get(state) or f"{'was' if state in FINISHED else 'is'} {state}"
