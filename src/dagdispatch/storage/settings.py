"""What a dispatcher records of storage when it starts, and the check that `doctor` makes."""

import os
import secrets
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from dagdispatch.errors import StorageAwayError, StorageError, UsageError
from dagdispatch.phrases import amount_of_bytes, counted, quoted
from dagdispatch.storage.blobs import Storage, address_of, name_of
from dagdispatch.storage.collection import delete_unused
from dagdispatch.storage.stores import SCHEMES, store_at

_FORMS = "Give a path, file:///path, s3://bucket/prefix, gs://..., az://..., or redis."
_NEARLY_FULL = 0.9
_SAMPLE = 50


def read_address(given: str) -> str:
    """As it is recorded: a URL, an absolute path, or nothing for Redis."""
    if given == "redis":
        return ""
    if "://" not in given:
        return os.path.abspath(os.path.expanduser(given))
    try:
        parts = urlsplit(given)
    except ValueError:
        raise UsageError(f"The address of storage cannot be read. {_FORMS}") from None
    if "@" in given or parts.query or parts.fragment:
        raise UsageError(
            "The address of storage is stored, so it takes no credentials or options. Each "
            "process reads those from its environment, as in AWS_ACCESS_KEY_ID."
        )
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path:
        return os.path.abspath(unquote(parts.path))
    if not (given.startswith(SCHEMES) and parts.netloc):
        raise UsageError(f"{quoted(given)} is not an address of storage. {_FORMS}")
    return given.rstrip("/")


def record(storage: Storage, url: str | None, limit: int | None) -> None:
    """None keeps what the namespace has."""
    ledger = storage.ledger
    while url is not None and (old := ledger.account()).url != url:
        if old.url and (count := ledger.count()):
            raise UsageError(
                f"The storage of {storage.server} is {old.url}, where runs, schedules or the cache "
                f"name {counted(count, 'blob')}. Keep that address, or first delete the runs and "
                "schedules, and the cache with `delete --cache`."
            )
        id = secrets.token_hex(4) if url else ""
        if url:
            store_at(address_of(url, storage.server.namespace, id)).mark()
        delete_unused(storage, 0)
        ledger.relocate(old.url, url, id)
    if limit is not None:
        ledger.set_limit(limit)


def warnings(storage: Storage) -> Iterator[str]:
    ledger = storage.ledger
    try:
        location = storage.locate()
        used, budget = location.account.used, storage.budget(location.account)
        if budget and used > _NEARLY_FULL * budget:
            yield (
                f"Storage in {location.label} holds {amount_of_bytes(used)} of its "
                f"{amount_of_bytes(budget)}, so the oldest finished runs lose their files and "
                "logs. Give the dispatchers --storage, or a higher --storage-limit."
            )
        if location.account.url:
            location.store.check()
            probe = secrets.token_bytes(16)
            location.store.put(name_of(probe), probe)
            location.store.delete(name_of(probe))
        names = ledger.sample(_SAMPLE)
        gone = [name for name in names if not (location.store.has(name) or storage.redis.has(name))]
        if lacking := sum(map(bool, ledger.owner_counts(gone))):
            yield (
                f"Of {counted(len(names), 'blob')} that were looked for, storage in "
                f"{location.label} lacks {lacking}. Let nothing else delete there."
            )
    except (StorageAwayError, StorageError) as error:
        yield str(error)
