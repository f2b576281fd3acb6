"""Brings a namespace from format 1 to format 2, in place.

Each step may be repeated, by several processes at once, so a migration that was cut off is simply
begun again. Its first step makes the released version refuse to start.
"""

import re
from contextlib import suppress
from itertools import chain

from msgspec import DecodeError, json
from msgspec.structs import replace

from dagdispatch.state.channel import Call, Channel, pages_by_size, pairs
from dagdispatch.state.codec import (
    DamageError,
    SharedValues,
    decode_children,
    decode_record,
    encode,
)
from dagdispatch.state.definitions import child_fields
from dagdispatch.state.endings import remembering
from dagdispatch.state.fleet import read_fleet
from dagdispatch.state.index import index_fields
from dagdispatch.state.keys import FORMAT, MIGRATING, OUTDATED, Keys
from dagdispatch.state.past import KEPT_TASKS
from dagdispatch.state.stored import Origin, RunInfo, decode_header, decode_info
from dagdispatch.state.ticks import Begun, noting

_DAMAGE = (DecodeError, LookupError, TypeError, AttributeError)


def migrate(channel: Channel, keys: Keys) -> list[str]:
    """Do it if it is due. Give the earlier version's processes that it has to wait for, if any."""
    stored = channel.one("HGET", keys.meta, "format")
    if stored not in OUTDATED:
        return []
    if stored != MIGRATING:
        if holders := _lease_holders(channel, keys):
            return holders
        channel.one("HSET", keys.meta, "format", MIGRATING)
    for runs in channel.search("ZSCAN", keys.runs):
        ids = [run.decode() for run in runs[::2]]
        asks = (("HEXISTS", keys.run(run).meta, "children") for run in ids)
        for run, has_children in zip(ids, channel.call(*asks), strict=True):
            if has_children:
                _page_children(channel, keys, run)
        _list_runs(channel, keys, ids)
    for graphs in channel.search("SCAN", match=keys.scheduled_graph("*")):
        for graph in graphs:
            with suppress(*_DAMAGE):
                _reshape_children(channel, graph)
    # Format 1 made cache keys that could stand for different work.
    for found in channel.search("SCAN", match=f"{keys.base}cache*"):
        channel.one("UNLINK", *found)
    channel.one("HSET", keys.meta, "format", FORMAT)
    return []


def _lease_holders(channel: Channel, keys: Keys) -> list[str]:
    """This version takes no lease on an earlier format, so each is the earlier version's."""
    fleet = read_fleet(channel, keys)
    leader = [f"the dispatcher on {each.host} (pid {each.pid})" for each in [fleet.leader] if each]
    return leader + [
        f"the worker {name} on {each.host} (pid {each.pid})"
        for name, each in sorted(fleet.workers.items())
        if fleet.leases.get(name, 0) > fleet.now
    ]


def _list_runs(channel: Channel, keys: Keys, runs: list[str]) -> None:
    """Give runs their ticks, and their places in the index and in history."""
    reads = [("HMGET", keys.run(run).meta, "info", "header") for run in runs]
    scans = [("HSCAN", keys.run(run).records, 0, "COUNT", 4 * KEPT_TASKS) for run in runs]
    found, calls = channel.call(*reads, *scans), list[Call]()
    for run, (stored, header), (_, records) in zip(runs, found, found[len(runs) :], strict=False):
        with suppress(*_DAMAGE, DamageError):
            info = _with_origin(decode_info(stored))
            fields = index_fields(info)
            calls.append(
                ("HSET", keys.run(run).meta, "info", encode(info), *chain(*fields.items()))
            )
            calls += (
                ("ZADD", keys.index, 0, f"{t}:{fields['place']}") for t in fields["terms"].split()
            )
            if origin := info.origin:
                calls += noting(keys, origin.schedule, [Begun(origin.tick, 1, run, origin.text)])
            if (decoded := decode_header(header)).ended is not None:
                read = {task.decode(): decode_record(each) for task, each in pairs(records)}
                calls += remembering(keys, info, decoded, read)
    if calls:
        channel.call(*calls)


def _with_origin(info: RunInfo) -> RunInfo:
    """A schedule's run was known only by its key."""
    found, text = (
        re.fullmatch(r"schedule:([^:]+):([0-9]+)", info.key or ""),
        info.params.get("tick"),
    )
    if not (found and isinstance(text, str)):
        return info
    return replace(info, origin=Origin(found[1], int(found[2]), text))


def _page_children(channel: Channel, keys: Keys, run: str) -> None:
    own, values = keys.run(run), SharedValues()
    try:
        children = decode_children(channel.one("HGET", own.meta, "children") or b"{}")
    except _DAMAGE:
        return  # It stays as it is, and that run alone fails if it needs them.
    for fields in (child_fields(children, values), values.unstored.items()):
        for page in pages_by_size(fields):
            channel.one("HSET", own.definitions, *page)
    channel.one("HDEL", own.meta, "children")


def _reshape_children(channel: Channel, key: bytes) -> None:
    """A schedule's child was a pair: its settings, and its tasks."""
    if stored := channel.one("HGET", key, 0):
        settings = json.decode(stored)
        settings["children"] = {
            name: child[0] | {"tasks": child[1]} if isinstance(child, list) else child
            for name, child in settings["children"].items()
        }
        channel.one("HSET", key, 0, encode(settings))
