"""Loads a local run's plugin files, so that what they register is that run's alone."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from runpy import run_path

from dagdispatch.errors import UsageError
from dagdispatch.model.plugins import SHARED, Registries

_loading = threading.Lock()
"""The dispatchers of all local namespaces are threads of one process."""


def load_own(paths: Sequence[str]) -> Registries:
    with _loading:
        try:
            for path in paths:
                with _neighbours_importable(os.path.dirname(path)):
                    run_path(path)
        except (Exception, SystemExit) as error:
            raise UsageError(f"The plugin {path} raised {error!r}.") from error
        finally:
            own = Registries(SHARED.rules.take(), SHARED.sorters.take(), SHARED.filters.take())
    return own


@contextmanager
def _neighbours_importable(folder: str) -> Iterator[None]:
    """They are forgotten afterwards, since another run may have modules of the same names."""
    before = set(sys.modules)
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules.get(name), "__file__", None) or ""
            if file.startswith(os.path.join(folder, name.partition(".")[0])):
                del sys.modules[name]
