"""Freeing storage: deleting the blobs that nothing names, and evicting what is over budget."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.errors import StorageAwayError
from dagdispatch.state.cache import CACHE_SECONDS, Cache
from dagdispatch.state.ledger import Ledger
from dagdispatch.storage.blobs import Storage, Transfers, is_a_name

ORPHAN_SECONDS: Final = 86400.0
"""A blob of which Redis knows nothing stays for so long: the server may be behind."""
DELETING_BEATS: Final = 60
CACHE_BYTES: Final = 20 << 30
"""What the cache may keep in storage that has no budget."""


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


def trim_cache(storage: Storage) -> None:
    """Drop the entries that have long been unused and, where there is no budget, the surplus."""
    ledger = storage.ledger
    cache, account = Cache(ledger.keys, ledger.channel), ledger.account()
    cache.delete([*cache.unused_since(time.time() - CACHE_SECONDS)])
    if account.used > CACHE_BYTES and not storage.budget(account):
        seen, size = set[str](), 0
        for name in ledger.with_pins([*cache.unused_since()][::-1], cache.owner):
            pins = ledger.pins(cache.owner(name))
            size += sum(each for blob, each in pins.items() if blob not in seen)
            seen.update(pins)
            if size > CACHE_BYTES:
                cache.delete([name])


def empty_cache(storage: Storage) -> None:
    cache = Cache(storage.ledger.keys, storage.ledger.channel)
    cache.delete(names := [*cache.unused_since()])
    for name in storage.ledger.with_pins(names, cache.owner):
        storage.ledger.release(cache.owner(name))


def evict(ledger: Ledger, lack: int) -> bool:
    """Free so many bytes, if that can be done. Otherwise free none."""
    chosen, counted = list[Callable[[], object]](), Counter[str]()
    for owner, give_up in _expendable(ledger):
        sizes = ledger.pins(owner)
        chosen.append(give_up)
        counted.update(sizes.keys())
        owners = zip(sizes, ledger.owner_counts([*sizes]), strict=True)
        lack -= sum(sizes[name] for name, count in owners if counted[name] == count)
        if lack <= 0:
            for each in chosen:
                each()
            return True
    return False


def _expendable(ledger: Ledger) -> Iterator[tuple[str, Callable[[], object]]]:
    """Owners in the order in which they lose their blobs, each with the call that does it."""
    cache = Cache(ledger.keys, ledger.channel)

    def drop(name: str) -> None:
        cache.delete([name])
        ledger.release(cache.owner(name))

    for owner in ledger.all_lapsed():
        yield owner, partial(ledger.release, owner, "lapsed")
    for name in ledger.with_pins([*cache.unused_since()], cache.owner):
        yield cache.owner(name), partial(drop, name)
    for run in ledger.finished_runs():
        owner = ledger.keys.run(run).meta
        yield owner, partial(ledger.release, owner, run)
