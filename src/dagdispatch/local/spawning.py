"""Starting a home's host and pools. It imports little, so that they can start early."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from dagdispatch.clocks import Clocks
from dagdispatch.disk import try_lock
from dagdispatch.errors import UnfitServerError
from dagdispatch.local.home import Home

_PACKAGE_ROOT: Final = str(Path(__file__).parents[2])
_HOST_VARIABLES: Final = (
    *("HOME", "PATH", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "PYTHONUTF8", "SSL_CERT_DIR", "SSL_CERT_FILE"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("DAGDISPATCH_HEARTBEAT", "DAGDISPATCH_RETENTION"),
)
"""The host serves every submitter, so it gets no more from the first than it needs to run."""
_waiting: dict[Path, socket.socket] = {}


def _spawn(
    module: str, home: Home, descriptors: Sequence[int], env: Mapping[str, str] | None = None
) -> None:
    """Run `main(home, *descriptors)` of a module here, away from our terminal and our pipes."""
    code = (
        "from dagdispatch.collector import importing\n"
        f"with importing(): from dagdispatch.local.{module} import Home, main\n"
        "main(Home(sys.argv[2]), *map(int, sys.argv[3:]))"
    )
    start = f"import sys; sys.path.append(sys.argv[1]); {code}"
    with home.log.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, _PACKAGE_ROOT, home.root, *map(str, descriptors)],
            env=env,
            cwd=os.sep,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name=f"reap-{module}", daemon=True).start()


def start_pool(home: Home) -> socket.socket:
    """The socket on which it awaits its lock and its orders."""
    if ours := _waiting.pop(home.root, None):
        return ours
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    with theirs:
        _spawn("pool", home, [theirs.fileno()])
    return ours


def start_host(home: Home, program: str) -> bool:
    """False if another holds the lock. The socket is made here, so users can queue at once."""
    Clocks.from_env()  # A bad setting is the user's to hear of, not the log's.
    with home.lock.open("w") as lock, socket.socket(socket.AF_UNIX) as listener:
        if not try_lock(lock.fileno()):
            return False
        try:
            home.program.unlink(missing_ok=True)
            home.program.symlink_to(program)
            Path(home.host_socket).unlink(missing_ok=True)
            listener.bind(home.host_socket)
            listener.listen(socket.SOMAXCONN)
            env = {name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ}
            env |= {k: v for k, v in os.environ.items() if k.startswith("DAGDISPATCH_WEBHOOK_")}
            _spawn("host", home, [lock.fileno(), listener.fileno()], env)
        except OSError as error:
            raise UnfitServerError(f"Cannot start {home}: {error}.") from error
    return True


def start_ahead(namespace: str) -> None:
    """What a run will need starts while its graph is read, and leaves again if none comes."""
    home = Home.from_env()
    if home.writer.exists():
        home.prepare()
        with suppress(OSError), socket.socket(socket.AF_UNIX) as host:
            if start_host(home, os.readlink(home.writer)) and namespace == "default":
                host.connect(home.host_socket)
                host.sendall(f"0 {namespace}".encode())
            _waiting[home.root] = start_pool(home)
