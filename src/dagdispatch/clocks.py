"""Every period of the fault protocol, in seconds, scaled by one setting."""

import os
from dataclasses import dataclass
from typing import Final, Self

from dagdispatch.errors import UsageError

SKEW: Final = 2.0
"""Seconds by which a worker's and the dispatcher's readings of the server's clock may differ."""


def seconds_from_env(name: str, default: float, least: float, most: float) -> float:
    """Read a number of seconds from the environment variable `name`."""
    text = os.environ.get(name) or str(default)
    try:
        if least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"{name} must be a number of seconds from {least:g} to {most:g}, not {text!r}")


def refine_offset(offset: float, told: float, asked: float, answered: float) -> float:
    """How far the server's clock is ahead of ours, after it `told` the time between two of ours.

    A slow reply proves little, so the estimate moves only as far as it must.
    """
    return min(max(offset, told - answered), told - asked)


@dataclass(frozen=True)
class Clocks:
    heartbeat: float = 1.0
    """How often a worker renews its lease."""

    @classmethod
    def from_env(cls) -> Self:
        return cls(seconds_from_env("DAGDISPATCH_HEARTBEAT", 1.0, 0.05, 60))

    @property
    def cutoff(self) -> float:
        """A worker that could not renew for this long kills its tasks that hold a limit."""
        return 9 * self.heartbeat

    @property
    def lease(self) -> float:
        """A worker that has not renewed for this long is lost."""
        return 12 * self.heartbeat

    @property
    def leader_lease(self) -> float:
        return 3 * self.heartbeat

    @property
    def stop_grace(self) -> float:
        """The time between SIGTERM and SIGKILL."""
        return 5 * self.heartbeat

    @property
    def reconnect(self) -> float:
        """The pause between two tries to reach the server."""
        return self.heartbeat / 5
