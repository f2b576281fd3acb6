"""Installing a run's `requirements`, once on each machine."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Final

from dagdispatch.disk import remove_tree, try_lock
from dagdispatch.state.messages import Shipment
from dagdispatch.worker.endings import TaskError

_KEPT_SECONDS: Final = 7 * 86400
_COMPLETE: Final = "complete"
_FROM_PIP: Final = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")
_FAILURE_SECONDS: Final = 5.0
"""For so long after a failure, other tasks of the run fail without another try."""


class InstallError(TaskError):
    def __init__(self, output: str) -> None:
        super().__init__(f"its requirements could not be installed: {output}")
        self.output = output


def packages_in(environment: str) -> str:
    return sysconfig.get_path("purelib", "venv", {"base": environment})


class Environments:
    """A worker's slots share it."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        self._folder = folder
        from_pip = {f"UV_{n}": variables[f"PIP_{n}"] for n in _FROM_PIP if f"PIP_{n}" in variables}
        if "UV_DEFAULT_INDEX" in variables:
            from_pip.pop("UV_INDEX_URL", None)
        if links := from_pip.get("UV_FIND_LINKS"):
            from_pip["UV_FIND_LINKS"] = ",".join(links.split())
        self._variables = from_pip | dict(variables)
        self._failure = "", 0.0, ""

    def path(self, shipment: Shipment) -> Path:
        what = shipment.requirements, shipment.builds, sys.executable, sys.version
        return self._folder / sha256(json.dumps(what).encode()).hexdigest()[:16]

    def has(self, shipment: Shipment) -> bool:
        """It counts as used now."""
        with suppress(FileNotFoundError):
            os.utime(self.path(shipment) / _COMPLETE)
            return True
        return False

    def install(self, shipment: Shipment, folder: str, meanwhile: Callable[[], None]) -> None:
        """Paths in the requirements start at `folder`. `meanwhile` may raise."""
        path = self.path(shipment)
        self._folder.mkdir(exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            while not try_lock(lock.fileno()):
                meanwhile()
                time.sleep(0.02)
            if self.has(shipment):
                return
            if self._failure[0] == path.name and time.monotonic() < self._failure[1]:
                raise InstallError(self._failure[2])
            self._remove_unused()
            try:
                self._make(
                    path, shipment, folder if shipment.builds else str(self._folder), meanwhile
                )
            except BaseException as error:
                if isinstance(error, InstallError):
                    self._failure = path.name, time.monotonic() + _FAILURE_SECONDS, error.output
                remove_tree(str(path))
                raise

    def _make(
        self, path: Path, shipment: Shipment, cwd: str, meanwhile: Callable[[], None]
    ) -> None:
        remove_tree(str(path))
        self._uv(["venv", "--no-project", "--python", sys.executable, str(path)], cwd, meanwhile)
        # What the run does not ask for, dagdispatch among it, comes from the worker.
        added = "; ".join(f"site.addsitedir({each!a})" for each in site.getsitepackages())
        Path(packages_in(str(path)), "zz-worker.pth").write_text(f"import site; {added}\n")
        listed = "".join(f"{line}\n" for line in shipment.requirements).encode()
        words = ["pip", "install", "--python", str(path), "--requirement", "-"]
        self._uv(words, cwd, meanwhile, listed)
        (path / _COMPLETE).touch()

    def _uv(
        self, words: list[str], cwd: str, meanwhile: Callable[[], None], given: bytes = b""
    ) -> None:
        from uv import find_uv_bin

        with tempfile.TemporaryFile() as listed, tempfile.TemporaryFile() as output:
            listed.write(given)
            listed.seek(0)
            process = subprocess.Popen(
                [find_uv_bin(), "--quiet", "--color", "never", *words],
                cwd=cwd,
                env=self._variables,
                stdin=listed,
                stdout=output,
                stderr=output,
            )
            try:
                while process.poll() is None:
                    meanwhile()
                    time.sleep(0.01)
            finally:
                process.kill()
                process.wait()
            if process.returncode:
                output.seek(0)
                raise InstallError(output.read().decode(errors="replace").strip())

    def _remove_unused(self) -> None:
        for mark in self._folder.glob(f"*/{_COMPLETE}"):
            with suppress(OSError):
                if mark.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    mark.unlink()
                    remove_tree(str(mark.parent))
