"""Phrases that the client's explanations share."""

import os
import shlex
from collections.abc import Sequence
from typing import Final

from dagdispatch.client.session import Session
from dagdispatch.planning.durations import duration
from dagdispatch.store.keys import DEFAULT_NAMESPACE

NAMED: Final = 10
DEADLOCK: Final = "DEADLOCK: No progress possible"


def some(names: Sequence[str], count: int | None = None) -> str:
    """The first few of `names`, and how many more of `count` there are."""
    shown = names[:NAMED]
    more = (len(names) if count is None else count) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")


def elapsed(seconds: float) -> str:
    """A measured time, with no more digits than mean something."""
    return duration(round(max(seconds, 0), 3 if seconds < 0.1 else 2 if seconds < 1 else 1))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def command(session: Session, *words: str) -> str:
    """A command to paste into this shell. It reaches the same server, and shows no password."""
    server, line = session.server, ["dagdispatch", *words]
    if session.local is None and server.url != os.environ.get("DAGDISPATCH_REDIS_URL"):
        line += "--redis-url", server.url if server.url == server.label else "URL"
    if server.namespace != (os.environ.get("DAGDISPATCH_NAMESPACE") or DEFAULT_NAMESPACE):
        line += "--namespace", server.namespace
    return shlex.join(line)
