"""Whose process is at the other end of a connection on loopback."""

import os
import sys
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

Address = tuple[str, int]


def is_this_user(peer: Address, own_port: int) -> bool:
    if sys.platform == "linux":
        return by_the_kernels_table(peer, own_port)
    return by_own_processes(peer, own_port)


def by_the_kernels_table(peer: Address, own_port: int) -> bool:
    address, users = ip_address(peer[0]).packed, set[int]()
    forms = {"tcp": address, "tcp6": (bytes(10) + b"\xff\xff" + address)[-16:]}
    for table, packed in forms.items():
        words = (packed[at : at + 4] for at in range(0, len(packed), 4))
        theirs = "".join(f"{int.from_bytes(word, sys.byteorder):08X}" for word in words)
        theirs += f":{peer[1]:04X}"
        with suppress(FileNotFoundError):
            for line in Path("/proc/net", table).read_text().splitlines():
                if f" {theirs} " in line:
                    _, local, remote, _, _, _, _, user, _, inode, *_ = line.split()
                    if local == theirs and remote.endswith(f":{own_port:04X}"):
                        # A socket that its process has closed is listed as root's.
                        users.add(int(user) if inode != "0" else -1)
        if users:
            break
    return users == {os.geteuid()}


def by_own_processes(peer: Address, own_port: int) -> bool:
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for each in process.net_connections("tcp") if process.uids()[1] == os.geteuid() else ():
                if each.raddr and (each.laddr, each.raddr.port) == (peer, own_port):
                    return True
    return False
