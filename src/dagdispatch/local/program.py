"""Finds a server program, and installs one for a user who has none."""

import os
import shutil
import sys
from pathlib import Path
from typing import Final

from dagdispatch.errors import UnfitServerError
from dagdispatch.local.home import user_folder

_PACKAGE: Final = "valkey-server"


def _cache() -> Path:
    return user_folder("XDG_CACHE_HOME", "~/.cache", "~/Library/Caches")


def find_program() -> str | None:
    found = shutil.which(_PACKAGE) or shutil.which("redis-server")
    found = found or shutil.which(_cache() / _PACKAGE)
    return found and os.path.abspath(found)


def server_program() -> str:
    """The one on PATH, else conda-forge's, which is installed once into the user's cache."""
    return find_program() or _install()


def _install() -> str:
    import asyncio
    import fcntl
    from concurrent.futures import ThreadPoolExecutor

    cache = _cache()
    link, prefix = cache / _PACKAGE, cache / "valkey"
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (cache / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not link.exists():
                print(
                    f"Installing {_PACKAGE} from conda-forge into {cache}, once.", file=sys.stderr
                )
                shutil.rmtree(prefix, ignore_errors=True)
                with ThreadPoolExecutor(1) as thread:  # The caller's may run an event loop.
                    thread.submit(asyncio.run, _fetch(prefix, cache / "downloads")).result()
                # The link comes last, so that half an installation is never found.
                link.unlink(missing_ok=True)
                link.symlink_to(prefix / "bin" / _PACKAGE)
    except Exception as error:  # py-rattler's errors share no root.
        raise UnfitServerError(
            f"The local server needs valkey-server or redis-server. Neither is on PATH, and "
            f"installing one from conda-forge failed: {' '.join(str(error).split())}. Install one "
            "with your package manager, or name a shared server with --redis-url."
        ) from error
    return str(link)


async def _fetch(prefix: Path, downloads: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    try:
        records = await solve(
            ["conda-forge"],
            [_PACKAGE],
            gateway=Gateway(cache_dir=downloads / "index"),
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    finally:
        shutil.rmtree(downloads, ignore_errors=True)
