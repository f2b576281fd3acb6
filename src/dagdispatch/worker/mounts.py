"""Giving one process its own view of some paths, in a mount namespace.

Run as a script, it exits with 0 if that is allowed here. So it needs only the standard library.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any, Final

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_CAPABILITIES_VERSION: Final = 0x20080522


def _call(name: str, *args: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: bytes | None, flags: int, data: bytes = b"") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), data)


def mount_at(folder: str, paths: Sequence[str]) -> None:
    """Each path's parent must exist, and is hidden. The process must have only one thread."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
        borrowed = False
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        borrowed = True
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", None, _RECURSIVE | _SLAVE)
    for base in {os.path.dirname(path) for path in paths}:
        _mount("tmpfs", base, b"tmpfs", 0, b"mode=0700,size=1m")
    for path in paths:
        os.mkdir(path)
        _mount(folder, path, None, _BIND)
    if borrowed and user:  # A new user namespace gave it every capability.
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)())


if __name__ == "__main__":
    mount_at(sys.argv[1], sys.argv[2:])
