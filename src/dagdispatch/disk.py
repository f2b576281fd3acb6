"""Small things to do with files and folders, which several packages need."""

import fcntl
import os
import stat
from contextlib import suppress


def try_lock(descriptor: int) -> bool:
    """The lock lasts until every process that inherited the descriptor has closed it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_tree(path: str) -> None:
    """Whatever is there, also folders that forbid it. No link is followed."""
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
