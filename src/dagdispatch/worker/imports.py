"""What the modules in a process rest on: their files, and the variables that they read."""

import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder, SourceFileLoader
from importlib.util import cache_from_source
from typing import Any, Final

from dagdispatch.disk import FileStamp, file_stamp, settled_by

READ_AT_START: Final = re.compile("PYTHON(?!PATH$|UNBUFFERED$).*|(DY)?LD_.*|LANG|LC_ALL|LC_CTYPE")
"""Variables that only a new Python obeys."""
_READ_BY_C: Final = re.compile("TZ|LANGUAGE|LC_.*|PYTHONPATH|.*_VISIBLE_DEVICES|.*_THREADS")
_libraries = (
    *(f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())),
    *(f"{site.getusersitepackages()}/", "/proc/", "/sys/", "/dev/"),
)
_Variables: Final[Any] = type(os.environ)


def _stamp(path: str) -> FileStamp | None:
    try:
        return file_stamp(os.stat(path))
    except OSError:
        return None


def count_as_library(folder: str) -> None:
    """Take the files in `folder` never to change, so that they are not watched."""
    global _libraries
    _libraries = (*_libraries, f"{folder}/")


def prefer_own_modules(folders: Sequence[str]) -> None:
    """Forget the modules that the worker loaded where these folders have others of the same name.

    The worker's code keeps the ones that it has.
    """
    names: set[str] = set()
    for folder in folders:
        with suppress(OSError):
            names.update(name.removesuffix(".py") for name in os.listdir(folder))
    for name in (names & sys.modules.keys()) - {"dagdispatch", "encodings", "__main__"}:
        loaded, own = sys.modules[name].__spec__, PathFinder.find_spec(name, folders)
        if (
            own
            and own.origin
            and loaded
            and loaded.origin not in ("built-in", "frozen", own.origin)
        ):
            for each in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                del sys.modules[each]


def _distrust_old_bytecode() -> None:
    """Delete bytecode that is not newer than its source.

    Python compares only size and whole seconds, so it would miss a quick edit.
    """
    get_code = SourceFileLoader.get_code

    def checked(loader: SourceFileLoader, name: str) -> Any:
        if not loader.path.startswith(_libraries):
            with suppress(OSError):
                compiled = cache_from_source(loader.path)
                if os.stat(compiled).st_mtime_ns <= os.stat(loader.path).st_ctime_ns:
                    os.unlink(compiled)
        return get_code(loader, name)

    SourceFileLoader.get_code = checked  # type: ignore[method-assign, assignment]


class Imports:
    def __init__(self) -> None:
        self.packages: set[str] = set()
        """The top packages that calls name. They count as the project's wherever they are."""
        self.importing = False
        self.files: dict[str, FileStamp | None] = {}
        self._opened: list[str] = []
        self.read_on_import: set[str] = set()
        self._read_by_calls: set[str] = set()
        self._read_all = self._native = False
        self._watch_variables()
        _distrust_old_bytecode()

    def depend_on(self, variables: Iterable[str]) -> bool:
        """Whether a module may have kept the value of one of these variables."""
        return any(
            self._read_all
            or name in self.read_on_import
            or READ_AT_START.fullmatch(name)
            or _READ_BY_C.fullmatch(name)
            # What compiled code reads cannot be seen, so assume that it reads what no Python does.
            or (self._native and name not in self._read_by_calls)
            for name in variables
        )

    def have_changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self.files.items())

    def note_opened(self, path: str) -> None:
        """Watch a file that a module reads on import, just as its code is watched."""
        if not (path := os.path.abspath(path)).startswith(_libraries):
            self._opened.append(path)

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Note the files that an import inside this block loads or reads.

        Afterwards the list that it gives has the new modules that are not Python's own.
        """
        known, began, new = set(sys.modules), time.time_ns(), list[str]()
        self.importing = True
        try:
            yield new
        finally:
            self.importing = False
            files, self._opened = self._opened, []
            for name in sys.modules.keys() - known:
                if (package := name.partition(".")[0]) not in sys.stdlib_module_names:
                    new.append(name)
                # `getattr` would make a lazy module load.
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if isinstance(file, str):
                    own = package in self.packages or not file.startswith(_libraries)
                    files += [file] * own
                    self._native |= name in new[-1:] and file.endswith(tuple(EXTENSION_SUFFIXES))
            for file in files:
                stamp = _stamp(file)
                unsure = stamp and not settled_by(stamp[0], began) and stamp[0] <= time.time_ns()
                self.files.setdefault(file, () if unsure else stamp)

    def _watch_variables(self) -> None:
        get, names = _Variables.__getitem__, _Variables.__iter__

        def noted_get(variables: Any, name: Any) -> Any:
            read = self.read_on_import if self.importing else self._read_by_calls
            read.add(os.fsdecode(name))
            return get(variables, name)

        def noted_names(variables: Any) -> Any:
            self._read_all |= self.importing
            return names(variables)

        _Variables.__getitem__, _Variables.__iter__ = noted_get, noted_names
