"""Storing blobs, so that all of them come to belong to an owner or none does."""

import secrets
import tempfile
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import IO, Final, Self

from dagdispatch.clocks import Clocks
from dagdispatch.errors import MissingBlobError, ServerError, StorageAwayError, StorageError
from dagdispatch.phrases import amount_of_bytes
from dagdispatch.state.channel import Channel
from dagdispatch.state.ledger import AGAIN
from dagdispatch.storage.blobs import CHUNK, Storage, Transfers, name_of
from dagdispatch.storage.collection import evict
from dagdispatch.storage.stores import InRedis

PIN_BEATS: Final = 120
"""For how long pins outlast their writer's last sign of life."""


class PinsLostError(StorageAwayError):
    """The server has forgotten blobs while they were being written. Write them again."""


class Pins:
    """Blobs that were stored for an owner."""

    def __init__(self, storage: Storage, owner: str, sizes: dict[str, int], on: str) -> None:
        self._server = storage.server
        self._owner = owner
        self._sizes = sizes
        self._confirmed = {on: True}

    def renew(self, channel: Channel) -> bool:
        """Like `confirm`, for blobs that their attempt can do without."""
        self.confirm(channel)
        return True

    def confirm(self, channel: Channel, seconds: float | None = None) -> bool:
        """Pin them on that channel's server, unless that is done. Tell whether all are there."""
        if (server_id := channel.server_id) not in self._confirmed:
            storage = Storage(self._server, channel)
            location, seconds = storage.locate(), seconds or PIN_BEATS * Clocks.from_env().heartbeat
            there = not storage.ledger.pin(self._owner, self._sizes, seconds, location.account.id)
            try:
                there &= all(location.store.has(n) or storage.redis.has(n) for n in self._sizes)
            except StorageAwayError:
                there = False
            self._confirmed[server_id] = there
        return self._confirmed[server_id]


class Writer:
    """Use it in a `with`. What it has stored is let go at the end, unless `keep` was called."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._ledger = storage.ledger
        self._id = f"{storage.server.keys.base}upload:{secrets.token_hex(8)}"
        self._seconds = PIN_BEATS * Clocks.from_env().heartbeat
        self._sizes: dict[str, int] = {}
        self._waiting: dict[str, int] = {}
        """Blobs that the budget had no room for. They wait in `_spill`."""
        self._spill: IO[bytes] | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        storage = self._storage
        self._began_on = storage.persist(lambda: self._ledger.channel.server_id)
        self.location = location = storage.persist(storage.locate)
        if storage.server.storage_folder:
            location.store.mark()
        self._exits.callback(self._let_go)
        self._transfers = self._exits.enter_context(Transfers[None](storage, location))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @cached_property
    def budget(self) -> int:
        return self._storage.persist(self._storage.budget, self.location.account)

    def add(self, data: bytes) -> str:
        """Store one blob, and give its name."""
        name = name_of(data)
        if name in self._sizes or name in self._waiting:
            return name
        stored = InRedis.compressed(data) if self.location.in_redis else data
        if self._pin({name: len(stored)}):
            self._set_aside(name, stored)
        else:
            self._put(name, stored)
        return name

    def add_all(self, chunks: Iterable[bytes]) -> str:
        """Give the handle of these blobs together."""
        return "+".join(map(self.add, chunks))

    def add_bytes(self, data: bytes) -> str:
        return self.add_all(data[at : at + CHUNK] for at in range(0, len(data), CHUNK))

    def adopt(self, names: Collection[str]) -> None:
        """Take over blobs that others have stored. Raises `MissingBlobError`."""
        storage = self._storage
        new = [name for name in names if name not in self._sizes and name not in self._waiting]
        sizes = dict(zip(new, storage.persist(self._ledger.sizes, new), strict=True))
        if not all(sizes.values()) or self._pin(sizes):
            raise MissingBlobError("Some of its blobs are gone from storage.")
        with Transfers[bool](storage, self.location) as looks:
            for name in new:
                looks.start(self.location.store.has, name)
            if not all(looks.next() or storage.persist(storage.redis.has, name) for name in new):
                raise MissingBlobError("Some of its blobs are gone from storage.")
        self._sizes |= sizes

    def keep(self, owner: str, seconds: float = 0) -> Pins:
        """Wait until all is stored, and give it to `owner`, which counts as alive for `seconds`."""
        if self._spill:
            self._make_room()
            self._spill.seek(0)
            for name, size in self._waiting.items():
                self._put(name, self._spill.read(size))
            self._waiting, self._spill = {}, None
        while self._transfers:
            self._transfers.next()
        return self._storage.persist(self._hand_over, owner, seconds) or _raise_lost()

    def _hand_over(self, owner: str, seconds: float) -> Pins | None:
        ledger, sizes = self._ledger, self._sizes
        intact = not sizes or (
            not ledger.pin(owner, sizes, seconds, self.location.account.id)
            and ledger.pin_count(self._id) == len(sizes)
        )
        pins = Pins(self._storage, owner, sizes, self._began_on if intact else "")
        return pins if pins.confirm(ledger.channel, seconds) else None

    def _pin(self, sizes: dict[str, int]) -> int:
        """Pin these blobs. Give the bytes that the budget lacks for them, or 0 if they are
        pinned."""
        storage, id = self._storage, self.location.account.id
        pin = partial(self._ledger.pin, self._id, sizes, self._seconds, id, self.budget)
        while (lack := storage.persist(pin)) == AGAIN:
            if storage.persist(self._ledger.account).id != id:
                _raise_lost()
            time.sleep(0.02)
        return lack

    def _put(self, name: str, stored: bytes) -> None:
        store, self._sizes[name] = self.location.store, len(stored)
        self._transfers.start(lambda: None if store.has(name) else store.put(name, stored))
        while self._transfers.is_full:
            self._transfers.next()

    def _set_aside(self, name: str, stored: bytes) -> None:
        """Keep a blob that is over budget in a file. Nothing is evicted until all is known to
        fit."""
        self._waiting[name] = len(stored)
        if sum(self._waiting.values()) + sum(self._sizes.values()) > self.budget:
            raise self._no_room()
        self._spill = self._spill or self._exits.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._spill.write(stored)

    def _make_room(self) -> None:
        storage = self._storage
        while True:
            used = storage.persist(self._ledger.account).used
            lack = used + sum(self._waiting.values()) - self.budget
            if lack > 0 and not storage.persist(evict, self._ledger, lack):
                raise self._no_room()
            if not self._pin(self._waiting):
                return

    def _no_room(self) -> StorageError:
        larger = "--storage, a folder or an object store" if self.location.in_redis else ""
        return StorageError(
            f"Storage in {self.location.label} has no room for it within its budget of "
            f"{amount_of_bytes(self.budget)}, even without finished runs. Start the dispatchers "
            f"with {larger or 'a higher --storage-limit'}."
        )

    def _let_go(self) -> None:
        with suppress(ServerError):  # Then they lapse.
            if self._sizes or self._waiting:
                self._ledger.release(self._id)


def _raise_lost() -> Pins:
    raise PinsLostError("The server restarted, or storage moved, during an upload. Try again.")


def share(storage: Storage, giver: str, taker: str, seconds: float) -> bool:
    """Pin for one owner all that another has. False if that one has lost some meanwhile."""
    ledger = storage.ledger
    sizes = ledger.pins(giver)
    refused = ledger.pin(taker, sizes, seconds, ledger.account().id)
    return not refused and ledger.pin_count(giver) >= len(sizes)
