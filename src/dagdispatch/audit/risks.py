"""Settings of the server that endanger runs, or the promise about mutexes and caps."""

from collections.abc import Iterator
from typing import Final

from dagdispatch.state.channel import Channel

NEARLY_FULL: Final = 0.8


def risks(channel: Channel) -> list[str]:
    """Each says what is wrong and what to do."""
    info = channel.info("default")
    if "run_id" not in info:
        return [
            "INFO is forbidden, so a restart or failover goes unnoticed, and a mutex that the "
            "server forgot may be granted twice. Eviction, persistence and memory cannot be "
            "checked either. Allow INFO for this user."
        ]
    return [*_memory(info), *_persistence(channel, info)]


def _memory(info: dict[str, str]) -> Iterator[str]:
    used, most = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    policy = info.get("maxmemory_policy", "noeviction")
    if hidden := [name for name in ("maxmemory", "maxmemory_policy") if name not in info]:
        yield (
            f"The server does not show its {' or '.join(hidden)}, so whether it evicts keys could "
            "not be checked. See that its maxmemory-policy is noeviction."
        )
    if most and policy != "noeviction":
        lost = "any part of a run" if policy.startswith("allkeys") else "cache entries and replies"
        yield (
            f"When it is full the server evicts keys ({policy}), and so may drop {lost}. "
            "Set maxmemory-policy to noeviction."
        )
    if most and used > NEARLY_FULL * most:
        yield (
            f"Memory is at {used / most:.0%} of maxmemory, and on a full server no task starts. "
            "Raise maxmemory, delete runs, or lower DAGDISPATCH_RETENTION on the dispatchers."
        )


def _persistence(channel: Channel, info: dict[str, str]) -> Iterator[str]:
    if "aof_enabled" not in info:
        yield "The server does not show aof_enabled, so its persistence could not be checked."
    elif info["aof_enabled"] == "0":
        yield (
            "The append-only file is off, so a restart loses all since the last snapshot. "
            "Set appendonly to yes."
        )
    elif info.get("aof_last_write_status", "ok") != "ok":
        yield "The last write to the append-only file failed. Check the server's disk."
    elif (channel.optional("CONFIG", "GET", "appendfsync") or [b""])[-1] == b"no":
        yield (
            "appendfsync is no, so a power cut may lose half a minute of acknowledged work. "
            "Set it to everysec or always."
        )
