"""Starts the local processes, so that they can outlive whoever needed them first."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from dagdispatch.local.home import Home

_PACKAGE_ROOT = str(Path(__file__).parents[2])


def spawn(
    module: str, home: Home, descriptors: Sequence[int], env: Mapping[str, str] | None = None
) -> None:
    """Run `main(home, *descriptors)` of a module here, away from our terminal and our pipes."""
    code = (
        f"from dagdispatch.local.{module} import Home, main; "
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
