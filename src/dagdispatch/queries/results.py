"""Loading what a run has in storage, in a client."""

from __future__ import annotations

import json
from base64 import b64decode
from typing import TYPE_CHECKING, Any

from dagdispatch.errors import RefusedError
from dagdispatch.model.results import Packed, loaded

if TYPE_CHECKING:
    from dagdispatch.session import Session
    from dagdispatch.storage.blobs import Storage


def json_or_null(storage: Storage, packed: Packed) -> Any:
    return json.loads(storage.read(packed.json_in) if packed.json_in else packed.json or "null")


def whole(storage: Storage, packed: Packed, *, unpickle: bool) -> Any:
    if unpickle and (packed.pickle or packed.pickle_in):
        import pickle

        stored = storage.read(packed.pickle_in) if packed.pickle_in else None
        return pickle.loads(stored or b64decode(packed.pickle or ""))
    if not packed.has_json:
        raise RefusedError(
            f"That result ({packed}) has no JSON form. If you trust the run, pass unpickle=True."
        )
    return json_or_null(storage, packed)


def has_json(result: Any) -> bool:
    """Whether `whole` gives all of it without unpickling."""
    parts: list[Packed] = []
    loaded(result, parts.append)
    return all(each.has_json for each in parts)


def preview(packed: Packed) -> Any:
    """For a list of tasks, which reads nothing from storage."""
    return json.loads(packed.json) if packed.json else f"<{packed}>"


def require_bytes(session: Session, run: str) -> None:
    if session.storage.ledger.was_evicted(run):
        raise RefusedError(
            f"The files of run {run} are gone: storage was over its budget, and dropped the oldest "
            "finished runs' bytes. Submit it again."
        )
