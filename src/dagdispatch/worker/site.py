"""A slot's process in the folder of a shipped run, or with a run's requirements."""

import os
import site
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from dagdispatch.state.messages import Site
from dagdispatch.storage.trees import WORK
from dagdispatch.watch import Watch
from dagdispatch.worker import mounts
from dagdispatch.worker.endings import NotStartedError
from dagdispatch.worker.imports import count_as_library, prefer_own_modules
from dagdispatch.worker.requirements import WORK_VARIABLE, packages_in
from dagdispatch.worker.workspace import DAEMONS


def enter(where: Site, variables: Mapping[str, str]) -> dict[str, str]:
    """Go there, and give the variables that tasks then start with."""
    variables = dict(variables)
    if where.packages:
        usual = variables.get("PATH", os.defpath)
        variables["PATH"] = f"{where.packages}/bin{os.pathsep}{usual}"
    if where.paths:
        work = f"{where.paths[0]}/{WORK}"
        try:
            if where.mounted and where.folder:
                for path in where.paths:
                    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                mounts.mount_at(where.folder, where.paths)
            os.chdir(work)
        except OSError as error:
            raise NotStartedError(f"its folder could not be entered: {error}") from None
        ceilings = [where.paths[0], *filter(None, [variables.get("GIT_CEILING_DIRECTORIES")])]
        variables |= {"PWD": work, "GIT_CEILING_DIRECTORIES": os.pathsep.join(ceilings)}
        variables[WORK_VARIABLE] = work
    return variables


def import_path(where: Site, workers: Sequence[str], *, keep_workers: bool) -> list[str]:
    """The folders in which calls' modules are looked for first. It also sets up the rest."""
    if where.packages:
        _use_environment(where.packages)
    if not where.paths:
        return [*workers]
    own = [
        os.path.normpath(f"{where.paths[0]}/{WORK}/{each}") for each in (*where.import_path, ".")
    ]
    asked = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    unasked = {"", *workers} - {
        os.path.normpath(os.path.join(workers[-1], each)) for each in asked if each
    }
    sys.path[:] = [each for each in sys.path if each not in unasked]
    return [*own, *workers] if keep_workers else own


def _use_environment(environment: str) -> None:
    """Its packages come after the standard library, and before the worker's."""
    packages, before = packages_in(environment), sys.path[:]
    site.addsitedir(packages)
    added = [each for each in sys.path if each not in before]
    at = next((at for at, each in enumerate(before) if each.endswith("-packages")), len(before))
    sys.path[:] = [*before[:at], *added, *before[at:]]
    sys.executable, sys.prefix, sys.exec_prefix = f"{environment}/bin/python", *[environment] * 2
    count_as_library(packages)
    prefer_own_modules([packages])


class SlotFolder:
    """What the process can tell of its slot's folder, which is reset between attempts."""

    def __init__(self, path: str, watch: Watch) -> None:
        self._path = path
        self.watch = watch

    def exists(self) -> bool:
        return os.path.isdir(self._path)

    def mark_written(self) -> None:
        """Touch the folder, so that the slot sees a write whose event this process has used up."""
        with suppress(OSError):
            os.utime(self._path)

    def note_daemons(self) -> None:
        """List the daemons for the slot. Call it before this process ends: they are its
        children."""
        with suppress(OSError, psutil.Error):
            if daemons := psutil.Process().children(recursive=True):
                Path(self._path, DAEMONS).write_text(" ".join(str(each.pid) for each in daemons))

    def has_open_files(self) -> bool:
        """Whether this process has a file of the folder open.

        If so it must not go on, since the slot may replace that file.
        """
        with suppress(OSError):
            for name in os.listdir("/proc/self/fd"):
                with suppress(OSError):
                    inside = os.readlink(f"/proc/self/fd/{name}").startswith(f"{self._path}/")
                    if inside and stat.S_ISREG(os.fstat(int(name)).st_mode):
                        return True
        return False
