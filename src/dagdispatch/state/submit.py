"""Stores a new run. Its tasks go up in pages; one script then makes the run exist."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Final, Literal, NamedTuple

from msgspec.json import Encoder

from dagdispatch.errors import RefusedError, ServerError
from dagdispatch.model.graph import Graph
from dagdispatch.model.records import Counts, Header, Record, Row
from dagdispatch.model.states import LATE, PENDING, TASK_STATES
from dagdispatch.model.task import Task
from dagdispatch.model.views import Layer
from dagdispatch.state.cache import CACHE_SECONDS
from dagdispatch.state.channel import Call, Channel, FullError, pages_by_size, script
from dagdispatch.state.codec import SharedValues, encode, encode_children, encode_record
from dagdispatch.state.definitions import child_fields
from dagdispatch.state.index import index_fields
from dagdispatch.state.keys import Keys
from dagdispatch.state.stored import RunInfo, graph_identity, hooks_of

UPLOAD_SECONDS: Final = 60
"""An upload that has been silent for this long is deleted."""


class Kept(NamedTuple):
    """A success that a new run takes over from an earlier one."""

    record: Record
    result: bytes | None
    row: Row | None = None
    """For a member of an expansion, which is not among the graph's own tasks."""


class Resumed(NamedTuple):
    """All that a new run takes over."""

    kept: Mapping[str, Kept] = {}
    layers: Mapping[str, Layer] = {}
    dropped: str = ""


def new_run_id(seed: str | None = None) -> str:
    return sha256(seed.encode()).hexdigest()[:12] if seed else secrets.token_hex(6)


def delete_call(keys: Keys, run: str, when: Literal["due", "now", "upload"]) -> Call:
    own = keys.run(run)
    lists = keys.expiry, keys.runs, keys.run_keys, keys.deleted, keys.owners, keys.index
    return script("expire", [*lists, own.meta, *own.all()], run, when)


def store_run(
    channel: Channel,
    keys: Keys,
    info: RunInfo,
    graph: Graph,
    ranks: Sequence[int],
    resumed: Resumed,
) -> str:
    """Returns the run's id: `info.id`, or that of the run that already has `info.key`."""
    meta, kept = _meta(info, graph, resumed), resumed.kept
    if info.resumes:
        meta["resumes"] = "\n".join(map(keys.resumers, info.resumes))
    fingerprint = _fingerprint(info, graph) if info.key else ""
    run = keys.run(info.id)
    size = len(graph) + sum(1 for each in kept.values() if each.row)
    created = False
    try:
        lapse = channel.now() + UPLOAD_SECONDS - time.monotonic()
        for page in _uploads(keys, info.id, graph, ranks, resumed):
            lasts = script("upload", [keys.expiry, run.meta], info.id, time.monotonic() + lapse)
            channel.call(lasts, page)
        history = keys.history(graph_identity(info.name, info.path))
        involved = [keys.inbox, keys.runs, keys.active, keys.expiry, keys.run_keys]
        create = script(
            "submit",
            [*involved, run.meta, run.rows, history, keys.index, keys.deadlines],
            *(info.id, size, info.key or "", fingerprint, info.created, CACHE_SECONDS),
            *(word for pair in meta.items() for word in pair),
        )
        answer = _insist(channel, create, info.id)
        created = answer is not None and answer[0].decode() == info.id
    finally:
        if not created:
            # If this fails too, the dispatcher deletes the upload later.
            with suppress(ServerError):
                channel.call(delete_call(keys, info.id, "upload"))
    if answer is None:
        raise ServerError("The upload was interrupted and nothing was submitted. Submit again.")
    if answer[1].decode() != fingerprint:
        raise RefusedError(
            f'The key "{info.key}" belongs to run {answer[0].decode()}, which has another graph '
            "or other parameters. Use a new key."
        )
    return answer[0].decode()


def _insist(channel: Channel, create: Call, run: str) -> list[bytes] | None:
    """A lost reply must not leave the submitter unaware of a run, so ask once more."""
    try:
        answer: list[bytes] | None = channel.call(create)[0]
    except FullError:
        raise
    except ServerError:
        try:
            answer = channel.call(create)[0]
        except ServerError as error:
            raise ServerError(
                f"{error} Run {run} may have been submitted: look before you submit again."
            ) from error
    return answer


def _uploads(
    keys: Keys, run_id: str, graph: Graph, ranks: Sequence[int], resumed: Resumed
) -> Iterator[Call]:
    run, values, kept = keys.run(run_id), SharedValues(), resumed.kept
    rows = (
        (task.id, values.encode((task, position, ranks[position], None, 0)))
        for position, task in enumerate(graph.tasks.values())
    )
    members = ((task, values.encode(each.row)) for task, each in kept.items() if each.row)
    records = ((task, encode_record(each.record)) for task, each in kept.items())
    results = ((task, each.result) for task, each in kept.items() if each.result)
    for key, fields in (
        (run.rows, rows),
        (run.rows, members),
        (run.records, records),
        (run.results, results),
        (run.layers, ((id, encode(layer)) for id, layer in resumed.layers.items())),
        (run.definitions, child_fields(graph.settings.children, values)),
        (run.definitions, values.unstored.items()),
    ):
        for page in pages_by_size(fields):
            yield ("HSET", key, *page)


def _meta(info: RunInfo, graph: Graph, resumed: Resumed) -> dict[str, str | bytes]:
    states, kept = dict.fromkeys(TASK_STATES, 0), resumed.kept
    states[PENDING] = len(graph) - sum(1 for each in kept.values() if not each.row)
    for each in kept.values():
        states[each.record.state] += 1
    settings = graph.settings
    meta: dict[str, str | bytes] = {
        "info": encode(info),
        "header": encode(Header(started=info.created, dropped=resumed.dropped)),
        "counts": encode(Counts(states)),
    }
    meta |= index_fields(info)
    told = info.origin and info.origin.told_late
    if (
        info.due is not None
        and not told
        and any(LATE in hook.on for hook in hooks_of(info.webhook))
    ):
        meta["alarm"] = str(info.due)
    if info.key:
        meta["key"] = info.key
    if settings.matrices:
        meta["matrices"] = encode(dict(settings.matrices))
    return meta


def _fingerprint(info: RunInfo, graph: Graph) -> str:
    """What makes two submits the same, whatever the order of tasks and keys."""
    canonical = Encoder(order="sorted").encode
    children = encode_children(inner, _compared) if (inner := graph.settings.children) else None
    settings = info.limits, info.params, info.sorter, info.filters, children
    digest = sha256(canonical(settings))
    for task in sorted(graph.tasks):
        digest.update(canonical(_compared(graph.tasks[task])))
    return digest.hexdigest()


_ADDED: Final = ("feeds_cache", "shares_outputs")


def _compared(task: Task) -> dict[str, Any]:
    """Its keys as format 1 has them, whose fingerprints are stored."""
    keys = {key: value for key, value in vars(task).items() if key not in _ADDED}
    if task.cache is not None:
        keys["cache"] = {"inputs": [], "outputs": [], **task.cache}
    return keys
