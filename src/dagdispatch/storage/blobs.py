"""Finding a namespace's storage, and reading blobs from it.

A blob has at most `CHUNK` bytes. Anything that may be longer is known by a *handle*: the names of
its blobs, joined by `+`.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from hashlib import sha256
from typing import Any, Final, Generic, NamedTuple, Self, TypeVar

from dagdispatch.errors import MissingBlobError, ServerError, StorageAwayError, StorageError
from dagdispatch.state.channel import Channel
from dagdispatch.state.fleet import read_memory
from dagdispatch.state.ledger import Account, Ledger
from dagdispatch.state.server import Server
from dagdispatch.storage.copies import Copies
from dagdispatch.storage.stores import Folder, InRedis, Store, store_at

CHUNK: Final = 4 << 20
REDIS_BUDGET: Final = 256 << 20
_AT_ONCE: Final = 6
_GLANCE: Final = 0.05
_NAME: Final = re.compile("[0-9a-f]{40}")
T = TypeVar("T")


def name_of(data: bytes | bytearray) -> str:
    return sha256(data).hexdigest()[:40]


def is_a_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


class Patience:
    """How a transfer waits. This one gives up at the first trouble."""

    def meanwhile(self) -> None:
        """Called now and then, in the caller's thread. It may raise to end the transfer."""

    def after(self, error: ServerError) -> None:
        """Return when it is time to try again, or raise."""
        raise error


class Location(NamedTuple):
    store: Store
    account: Account
    label: str

    @property
    def in_redis(self) -> bool:
        return isinstance(self.store, InRedis)


def address_of(url: str, namespace: str, id: str) -> str:
    return f"{url.rstrip('/')}/{namespace}-{id}"


class Storage:
    """One thread's way to a namespace's storage."""

    def __init__(
        self,
        server: Server,
        channel: Channel,
        patience: Patience | None = None,
        copies: Copies | None = None,
    ) -> None:
        self.server = server
        self.ledger = Ledger(server.keys, channel)
        self.redis = InRedis(server.keys, channel)
        self.patience = patience or Patience()
        self._copies = copies

    def persist(self, call: Callable[..., T], *args: Any) -> T:
        while True:
            self.patience.meanwhile()
            try:
                return call(*args)
            except ServerError as error:
                self.patience.after(error)

    def locate(self) -> Location:
        account, server = self.ledger.account(), self.server
        if server.storage_folder:
            return Location(store_at(server.storage_folder), account, server.storage_folder)
        if not account.url:
            return Location(self.redis, account, "Redis")
        address = address_of(account.url, server.namespace, account.id)
        return Location(store_at(address), account, account.url)

    def budget(self, account: Account) -> int:
        """The most bytes that storage may hold, or 0 if there is no limit."""
        if account.limit or account.url or self.server.storage_folder:
            return account.limit
        return min(REDIS_BUDGET, read_memory(self.ledger.channel).most // 4 or REDIS_BUDGET)

    def read(self, handle: str) -> bytes:
        return b"".join(self.stream(handle))

    def stream(self, handle: str) -> Iterator[bytes]:
        return self.fetch(handle.split("+") if handle else ())

    def fetch(self, names: Iterable[str]) -> Iterator[bytes]:
        """Each blob in turn, checked against its name. A few are fetched ahead."""
        location = self.persist(self.locate)
        with Transfers[tuple[str, bytes | None]](self, location) as transfers:
            for name in names:
                transfers.start(self._get, location.store, name)
                while transfers.is_full:
                    yield self._or_from_redis(location, *transfers.next())
            while transfers:
                yield self._or_from_redis(location, *transfers.next())

    def _get(self, store: Store, name: str) -> tuple[str, bytes | None]:
        if not is_a_name(name):
            return name, None
        copies = None if isinstance(store, Folder) else self._copies
        if copies and (data := copies.get(name)) is not None and name_of(data) == name:
            return name, data
        for _ in range(2):  # The first read may have been damaged on its way.
            if (data := store.get(name)) is None:
                store.check()
                return name, None
            if name_of(data) == name:
                if copies:
                    copies.put(name, data)
                return name, data
        store.delete(name)  # Or else a writer that has the same bytes would count on it.
        raise StorageError(
            f"The blob {name} in storage is damaged, and was removed. Submit again, or redo the "
            "task that made it with `retry --from`."
        )

    def _or_from_redis(self, location: Location, name: str, data: bytes | None) -> bytes:
        """What was stored before storage moved away from Redis stays there."""
        if data is None and not location.in_redis:
            data = self.persist(self._get, self.redis, name)[1]
        if data is None:
            raise MissingBlobError(
                f"The blob {name} is gone from storage in {location.label}. It was damaged, "
                "or removed, as the oldest finished runs' are when storage is over a budget. "
                "Submit again."
            )
        return data


class Transfers(Generic[T]):
    """A few calls at once, whose results come in order.

    With storage in Redis they run one by one in the caller's thread, which has the connection.
    """

    def __init__(self, storage: Storage, location: Location) -> None:
        self._patience = storage.patience
        self._threads = None if location.in_redis else ThreadPoolExecutor(_AT_ONCE, "transfer")
        self._going: deque[tuple[Future[T], Callable[[], T]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            wait([future for future, _ in self._going if not future.cancelled()], timeout=2)

    def __len__(self) -> int:
        return len(self._going)

    @property
    def is_full(self) -> bool:
        return len(self._going) >= (_AT_ONCE if self._threads else 1)

    def start(self, call: Callable[..., T], *args: Any) -> None:
        self._going.append((self._submit(lambda: call(*args)), lambda: call(*args)))

    def next(self) -> T:
        future, again = self._going[0]
        while True:
            self._patience.meanwhile()
            if wait([future], timeout=_GLANCE).done:
                if not isinstance(error := future.exception(), ServerError):
                    self._going.popleft()
                    return future.result()
                self._patience.after(error)
                future = self._submit(again)

    def _submit(self, call: Callable[[], T]) -> Future[T]:
        if self._threads:
            return self._threads.submit(call)
        future = Future[T]()
        try:
            future.set_result(call())
        except ServerError as error:
            future.set_exception(error)
        return future


def trouble_with(storage: Storage) -> str | None:
    """Why this process cannot reach it. Raises `ServerError` if it cannot reach Redis either."""
    try:
        storage.locate().store.check()
    except StorageAwayError as error:
        return str(error)
    return None
