"""What someone saw of a run before asking for a change, so that a stale request changes nothing."""

from dagdispatch.errors import RefusedError
from dagdispatch.model.records import Header


def seen_of(header: Header, task_state: str = "") -> str:
    """Only a reset moves a task that has ended, so counting those covers all but `task_state`."""
    stage = "forced" if header.forced else "stopping" if header.stopping else "going"
    return f"{header.resets}-{header.state}-{stage}-{task_state}".rstrip("-")


def require_seen(seen: str | None, header: Header, task_state: str = "") -> None:
    if seen is not None and seen != seen_of(header, task_state):
        raise stale("The task or its run" if task_state else "The run")


def stale(what: str) -> RefusedError:
    return RefusedError(f"{what} has changed since you saw it. Nothing was done. Look again.")
