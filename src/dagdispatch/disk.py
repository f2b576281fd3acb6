"""Small things to do with files and folders, which several packages need."""

import errno
import fcntl
import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

_real = cache(os.path.realpath)
CLOCK_TICK: Final = 20_000_000
"""Nanoseconds by which a file's time may lag behind the clock."""
_SECOND: Final = 10**9

FileStamp = tuple[int, ...]
"""Differs once a file has been changed. It begins with the time of that, and ends with the file's
inode and device."""


def graph_folder(file: str) -> str:
    """The one that a graph's file is in or, for a module of a package, the one that holds that."""
    folder = os.path.dirname(file)
    while file.endswith(".py") and os.path.isfile(os.path.join(folder, "__init__.py")):
        above, name = os.path.split(os.path.abspath(folder))
        if not name.isidentifier():
            break
        folder = above
    return folder


def module_name(file: str) -> str:
    """Of a Python file, as it is imported from its `graph_folder`."""
    path = os.path.relpath(file, graph_folder(file) or ".")
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def try_lock(descriptor: int) -> bool:
    """The lock lasts until every process that inherited the descriptor has closed it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_tree(path: str) -> None:
    """Remove a file, link or folder, even a read-only one. No link is followed."""
    stack, folders = [path], []
    while stack:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(each := stack.pop()).st_mode):
                os.chmod(each, stat.S_IRWXU)
                folders.append(each)
                stack += (f"{each}/{name}" for name in os.listdir(each))
            else:
                os.unlink(each)
    for folder in reversed(folders):
        os.rmdir(folder)


def machine_path() -> Path:
    """The path of the temporary folder that all of a user's processes on a machine share."""
    return Path(_real(tempfile.gettempdir()), f"dagdispatch-worker-{os.getuid()}")


def machine_folder() -> Path:
    """Make the folder at `machine_path`. Raises OSError if another user has made it."""
    folder = machine_path()
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(errno.EACCES, "it is not private to this user", str(folder))
    return folder


def is_private(folder: str | Path) -> bool:
    found = os.lstat(folder)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    while data := data[os.write(descriptor, data) :]:
        pass


def file_stamp(found: os.stat_result) -> FileStamp:
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino, found.st_dev


def settled_by(changed: int, then: int) -> bool:
    """Whether any write after `then` gives a new stamp to a file that was last `changed` so.

    A write within the same tick would not. Some file systems tick in whole seconds, or in two.
    """
    return changed + (CLOCK_TICK if changed % _SECOND else 2 * _SECOND) < then
