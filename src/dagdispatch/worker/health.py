"""Whether this worker can run tasks at all. While it cannot, it takes none."""

import logging
import os
import subprocess
import tempfile
from pathlib import Path
from time import monotonic

from dagdispatch.errors import UsageError
from dagdispatch.worker.folders import RunFolders, make_private

log = logging.getLogger("dagdispatch.worker")

_PROBE = bytes(4096)
_PAUSE = 0.05


def _write_in(folder: str) -> None:
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=folder) as own:
        Path(own, "file").write_bytes(_PROBE)


class Health:
    """One worker's ability to run tasks. `trouble` says what is wrong, if anything is."""

    def __init__(self, scratch: str, folders: RunFolders) -> None:
        self.trouble: str | None = None
        self._scratch = scratch
        self._folders = folders
        self._thorough = False
        self._next_glance = 0.0

    def glance(self) -> None:
        """A quick check after a task has failed: a full disk would fail the next ones too."""
        if monotonic() >= self._next_glance:
            self.check(thorough=False)
            self._next_glance = monotonic() + _PAUSE

    def check(self, *, thorough: bool) -> bool:
        """Tell whether all is well.

        `thorough` also tries the runs' folder and starting a process. Once that has failed, every
        check is thorough until it passes.
        """
        trouble, doing = None, f"write in {os.path.dirname(self._scratch)}"
        thorough = thorough or self._thorough
        try:
            make_private(self._scratch)
            _write_in(self._scratch)
            if thorough:
                doing = f"write in {self._folders.root}"
                self._folders.make_root()
                _write_in(self._folders.root)
                doing = "start a process"
                subprocess.run(["/bin/sh", "-c", ":"], check=False)
        except (OSError, UsageError) as error:
            trouble = f"it cannot {doing}: {getattr(error, 'strerror', None) or error}"
        if trouble and trouble != self.trouble:
            log.error("taking no jobs, since %s", trouble)
        elif self.trouble and not trouble:
            log.info("taking jobs again")
        self.trouble, self._thorough = trouble, thorough and bool(trouble)
        return not trouble
