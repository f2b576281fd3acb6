"""The three forms of storage: a folder, an object store, and Redis itself."""

import errno
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Final, Protocol

from dagdispatch.errors import StorageAwayError, StorageError
from dagdispatch.state.ledger import BlobKeys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SCHEMES: Final = ("s3://", "gs://", "az://")
_MARKER: Final = "marker"
_LASTING: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_ABANDONED: Final = 3600
"""Seconds after which a file that is half written has no writer."""


class Store(Protocol):
    def get(self, name: str) -> bytes | None: ...
    def has(self, name: str) -> bool: ...
    def put(self, name: str, data: bytes) -> None:
        """It is whole and synced when this returns."""

    def delete(self, name: str) -> None: ...
    def names(self) -> Iterator[str]: ...
    def mark(self) -> None:
        """Make it, so that `check` passes wherever it can be seen."""

    def check(self) -> None:
        """Raises `StorageAwayError` if this process does not see it."""


@cache
def store_at(address: str) -> Store:
    return Bucket(address) if address.startswith(SCHEMES) else Folder(address)


class Folder:
    def __init__(self, path: str) -> None:
        self._root = Path(path)

    def get(self, name: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError):
            return self._path(name).read_bytes()
        return None

    def has(self, name: str) -> bool:
        with self._explained():
            return self._path(name).exists()

    def put(self, name: str, data: bytes) -> None:
        path, partial = self._path(name), self._root / "partial" / secrets.token_hex(8)
        with self._explained(writing=True):
            try:
                with partial.open("xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                with suppress(FileExistsError):
                    path.parent.mkdir()
                    _sync(self._root)
                partial.rename(path)
            except OSError:
                partial.unlink(missing_ok=True)
                raise
            _sync(path.parent)

    def delete(self, name: str) -> None:
        with self._explained():
            self._path(name).unlink(missing_ok=True)

    def names(self) -> Iterator[str]:
        """Also clears away what writers that were killed have left."""
        with self._explained():
            for partial in (self._root / "partial").iterdir():
                with suppress(FileNotFoundError):
                    if partial.stat().st_mtime < time.time() - _ABANDONED:
                        partial.unlink()
            yield from (path.name for path in self._root.glob("?/*"))

    def mark(self) -> None:
        with self._explained(writing=True):
            (self._root / "partial").mkdir(parents=True, exist_ok=True)
            (self._root / _MARKER).touch()

    def check(self) -> None:
        with self._explained():
            (self._root / _MARKER).stat()

    def _path(self, name: str) -> Path:
        return self._root / name[0] / name

    @contextmanager
    def _explained(self, *, writing: bool = False) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if writing and error.errno in _LASTING:
                raise StorageError(
                    f"Storage in {self._root} cannot be written: {error.strerror}. Free space "
                    "there, as `dagdispatch delete` does, or mend its permissions."
                ) from None
            raise StorageAwayError(
                f"Storage in {self._root} cannot be seen from here: {error.strerror}. Mount it."
            ) from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Bucket:
    """Credentials, region and endpoint come from the process's environment."""

    _process: int | None = None
    """The first process that used a bucket. Its client has threads, so a fork would hang."""

    def __init__(self, url: str) -> None:
        from obstore import exceptions, store  # It is large, and most runs need none of it.

        self._url = url
        self._errors = exceptions
        # Only an endpoint that the operator names can be plain HTTP.
        client: Any = {"allow_http": True, "connect_timeout": "5s", "timeout": "2m"}
        with self._explained():
            self._store = store.from_url(
                url, client_options=client, retry_config={"max_retries": 2}
            )

    def get(self, name: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError, self._errors.NotFoundError):
            return bytes(self._store.get(f"blobs/{name}").bytes())
        return None

    def has(self, name: str) -> bool:
        with self._explained(), suppress(FileNotFoundError, self._errors.NotFoundError):
            return bool(self._store.head(f"blobs/{name}"))
        return False

    def put(self, name: str, data: bytes) -> None:
        with self._explained(writing=True):
            self._store.put(f"blobs/{name}", data, use_multipart=False)

    def delete(self, name: str) -> None:
        with self._explained(), suppress(FileNotFoundError, self._errors.NotFoundError):
            self._store.delete(f"blobs/{name}")

    def names(self) -> Iterator[str]:
        with self._explained():
            for page in self._store.list("blobs"):
                yield from (each["path"].rpartition("/")[2] for each in page)

    def mark(self) -> None:
        with self._explained(writing=True):
            self._store.put(_MARKER, b"dagdispatch\n")

    def check(self) -> None:
        with self._explained():
            self._store.head(_MARKER)

    @contextmanager
    def _explained(self, *, writing: bool = False) -> Iterator[None]:
        errors, Bucket._process = self._errors, Bucket._process or os.getpid()
        if Bucket._process != os.getpid():
            raise StorageError(
                f"Storage at {self._url} cannot be used in a fork of a process that has used it. "
                'Start this one anew, as multiprocessing\'s "spawn" does.'
            )
        try:
            yield
        except (errors.BaseError, OSError) as error:
            # A server's answer may quote a key, and a URL a signature.
            line = str(error).partition("\n")[0].partition("<")[0]
            server = re.search(r"https?://(?:[^/@\s]*@)?([^/\s]+)", line)
            cause = re.sub(r"\?\S+", "", line.rpartition(" - ")[2]).rstrip(" :.")
            cause += f" ({server[1]})" if server else ""
            if writing and isinstance(error, errors.PermissionDeniedError):
                raise StorageError(
                    f"Storage at {self._url} cannot be written: {cause}. Check the credentials."
                ) from None
            raise StorageAwayError(
                f"Storage at {self._url} cannot be reached from here: {cause}. Check the "
                "endpoint and the credentials in this process's environment."
            ) from None


class InRedis(BlobKeys):
    """Storage in Redis itself. `put` takes `compressed` bytes, since the budget counts those."""

    def get(self, name: str) -> bytes | None:
        data = super().get(name)
        with suppress(zstd.ZstdError):  # It is damaged, which its name shows.
            return data and zstd.decompress(data)
        return data

    @staticmethod
    def compressed(data: bytes) -> bytes:
        return zstd.compress(data, 1)

    def mark(self) -> None:
        """Nothing to do: whoever reaches the server sees this storage."""

    check = mark
