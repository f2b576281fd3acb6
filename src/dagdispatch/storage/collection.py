"""Deleting the blobs that nothing names any more."""

import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.errors import StorageAwayError
from dagdispatch.storage.blobs import Storage, Transfers, is_a_name

ORPHAN_SECONDS: Final = 86400.0
"""A blob of which Redis knows nothing stays for so long: the server may be behind."""
DELETING_BEATS: Final = 60


def release_lapsed(storage: Storage, cursor: int) -> int:
    """Take the pins from one page of the owners that are gone. Give the next cursor, or 0."""
    cursor, owners = storage.ledger.lapsed(cursor)
    for owner in owners:
        storage.ledger.release(owner, "lapsed")
    return cursor


def delete_unused(storage: Storage, unused_for: float) -> None:
    """`unused_for` is in seconds: a server that forgets its last moments may name one again."""
    ledger, seconds = storage.ledger, DELETING_BEATS * Clocks.from_env().heartbeat
    while True:
        # After its time is up, a writer may store a condemned blob anew.
        give_up = time.monotonic() + seconds / 2
        if not (names := ledger.condemn(unused_for, seconds)):
            return
        location = storage.locate()
        try:
            location.store.check()
            with Transfers[object](storage, location) as transfers:
                for name in () if location.in_redis else names:
                    transfers.start(_delete_in_time, location.store.delete, name, give_up)
                while transfers:
                    transfers.next()
        except StorageAwayError:
            return
        if time.monotonic() < give_up:
            ledger.forget(names)


def _delete_in_time(delete: Callable[[str], None], name: str, give_up: float) -> None:
    if time.monotonic() < give_up:
        delete(name)


def find_orphans(storage: Storage, after: float = ORPHAN_SECONDS) -> None:
    """Have the blobs deleted whose pins a server has forgotten, `after` so many seconds."""
    location = storage.locate()
    outside = () if location.in_redis else location.store.names()
    names: Iterator[str] = filter(is_a_name, chain(storage.redis.names(), outside))
    while page := [*islice(names, 1000)]:
        storage.ledger.suspect(page, after)
