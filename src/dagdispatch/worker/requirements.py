"""Installing a run's `requirements`, once on each machine."""

import json
import os
import re
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Final

from dagdispatch.disk import remove_tree, try_lock
from dagdispatch.phrases import some_quoted
from dagdispatch.state.messages import Shipment
from dagdispatch.storage.trees import BYTECODE
from dagdispatch.worker.endings import TaskError
from dagdispatch.worker.package_index import index_for_uv

WORK_VARIABLE: Final = "_DAGDISPATCH_WORK"
"""The top of an attempt's folder, where its editable requirements are."""
_EDITABLE: Final = re.compile("-e|--editable")
_BUILD_LITTER: Final = re.compile(r"\.egg-info/|(^|/)(build|\.pdm-build)/")
_KEPT_SECONDS: Final = 7 * 86400
_COMPLETE: Final = "complete"
_FAILURE_SECONDS: Final = 5.0
"""For so long after a failure, other tasks of the run fail without another try."""


class InstallError(TaskError):
    def __init__(self, output: str) -> None:
        super().__init__(f"its requirements could not be installed: {output}")
        self.output = output


def packages_in(environment: str) -> str:
    return sysconfig.get_path("purelib", "venv", {"base": environment})


def _name(shipment: Shipment) -> str:
    what = shipment.requirements, shipment.builds, sys.executable, sys.version
    return sha256(json.dumps(what).encode()).hexdigest()[:16]


def _seal(environment: Path) -> str:
    return str(os.stat(packages_in(str(environment))).st_mtime_ns)


def _is_folder(cwd: str, line: str) -> bool:
    path = line.partition("[")[0]
    return (path.startswith(".") or "/" in path) and os.path.isdir(os.path.join(cwd, path))


def _follow_the_attempt(environment: Path, folder: str, built: Sequence[str]) -> None:
    """Make what is editable in `folder` be imported from the folder of whichever attempt runs."""
    if needed := [path for path in built if not _BUILD_LITTER.search(path)]:
        raise InstallError(
            f"an editable requirement builds {some_quoted(needed, most=3)} among its "
            "sources, where no task would find that. List it without -e"
        )
    packages, own = Path(packages_in(str(environment))), re.escape(os.path.realpath(folder))
    variable = f"__import__('os').environ.get({WORK_VARIABLE!r}, '')"
    for file in (*packages.glob("*.pth"), *packages.glob("_*editable*.py")):
        text = re.sub(rf"(['\"]){own}", rf"{variable} + \1", file.read_text())
        text = re.sub(
            rf"(?m)^{own}(.*)", lambda m: f"import sys; sys.path += [{variable} + {m[1]!a}]", text
        )
        file.unlink()  # It may be a hard link into uv's cache.
        file.write_text(text)


class Environments:
    """The virtual environments on this machine, one for each set of requirements."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        self._folder = folder
        self._variables = dict(variables)
        self._failure = "", 0.0, ""

    def find(self, shipment: Shipment) -> Path | None:
        """The environment for these requirements, marked as used now.

        One in which a task has installed something is passed over.
        """
        for mark in self._folder.glob(f"{_name(shipment)}-*/{_COMPLETE}"):
            with suppress(OSError):
                if mark.read_text() == _seal(mark.parent):
                    os.utime(mark)
                    return mark.parent
        return None

    def install(
        self,
        shipment: Shipment,
        folder: str,
        meanwhile: Callable[[], None],
        built: Callable[[], list[str]],
    ) -> None:
        """Paths in the requirements start at `folder`. `meanwhile` may raise."""
        name = _name(shipment)
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"{name}.lock").open("w") as lock:
            while not try_lock(lock.fileno()):
                meanwhile()
                time.sleep(0.02)
            if self.find(shipment):
                return
            if self._failure[0] == name and time.monotonic() < self._failure[1]:
                raise InstallError(self._failure[2])
            self._remove_unused()
            paths = (self._folder / f"{name}-{number}" for number in count())
            path = next(each for each in paths if not (each / _COMPLETE).exists())
            try:
                cwd = folder if shipment.builds else str(self._folder)
                self._make(path, shipment, cwd, meanwhile)
                if shipment.snapshot and any(map(_EDITABLE.match, shipment.requirements)):
                    _follow_the_attempt(path, folder, built())
                Path(packages_in(str(path)), BYTECODE).mkdir(exist_ok=True)
                (path / _COMPLETE).write_text(_seal(path))
            except BaseException as error:
                if isinstance(error, InstallError):
                    self._failure = name, time.monotonic() + _FAILURE_SECONDS, error.output
                remove_tree(str(path))
                raise

    def _make(
        self, path: Path, shipment: Shipment, cwd: str, meanwhile: Callable[[], None]
    ) -> None:
        remove_tree(str(path))
        variables, flags = index_for_uv(self._variables)
        uv = partial(self._uv, cwd=cwd, variables=variables, meanwhile=meanwhile)
        uv(["venv", "--no-project", "--python", sys.executable, str(path)])
        # What the run does not ask for, dagdispatch among it, comes from the worker.
        added = "; ".join(f"site.addsitedir({each!a})" for each in site.getsitepackages())
        Path(packages_in(str(path)), "zz-worker.pth").write_text(f"import site; {added}\n")
        # uv reuses its build of a folder whose sources have changed, unless that is an argument.
        lines = shipment.requirements
        folders = [each for each in lines if shipment.builds and _is_folder(cwd, each)]
        listed = "".join(f"{line}\n" for line in lines if line not in folders).encode()
        words = ["pip", "install", *flags, "--python", str(path), "--requirement", "-"]
        uv([*words, "--", *folders], listed)

    def _uv(
        self,
        words: list[str],
        given: bytes = b"",
        *,
        cwd: str,
        variables: Mapping[str, str],
        meanwhile: Callable[[], None],
    ) -> None:
        from uv import find_uv_bin

        with tempfile.TemporaryFile() as listed, tempfile.TemporaryFile() as output:
            listed.write(given)
            listed.seek(0)
            process = subprocess.Popen(
                [find_uv_bin(), "--quiet", "--color", "never", *words],
                cwd=cwd,
                env=variables,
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
