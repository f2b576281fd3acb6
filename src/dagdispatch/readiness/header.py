"""A run's own settings and state, apart from its tasks. Readers need these without the engine."""

from dataclasses import dataclass
from typing import NamedTuple

from dagdispatch.graph.settings import Limits
from dagdispatch.readiness.states import RUNNING


@dataclass(frozen=True)
class RunSpec:
    """What the engine needs of a run's settings."""

    id: str
    limits: Limits
    fail_fast: bool = False
    filters: tuple[str, ...] = ()
    pool: str | None = None


class Reset(NamedTuple):
    """A `retry` or `mark` under way. It may span commits, so a new dispatcher can finish it."""

    redo: list[str]
    failures: bool = False
    after: list[str] = []  # noqa: RUF012
    """Tasks that stay as they are while their descendants are reset."""


class Header(NamedTuple):
    """A run's own state, as stored."""

    state: str = RUNNING
    stopping: str | None = None
    """Why nothing more starts: CANCELLED or FAILED."""
    forced: bool = False
    """Not even `finally` tasks start."""
    reason: str | None = None
    reset: Reset | None = None
    started: float = 0.0
    """When it was submitted, or last retried."""
    ended: float | None = None
