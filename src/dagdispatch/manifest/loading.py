"""From a path to a checked graph."""

import os

from dagdispatch.manifest.checker import check
from dagdispatch.model.graph import Graph


def load(path: str | os.PathLike[str]) -> Graph:
    """The checked graph in a YAML or JSON file, `FILE.py` or `FILE.py:NAME`; `-` is standard input.

    Raises `InvalidGraphError`, whose `problems` are all the faults that the file has.
    """
    return check(os.fspath(path))
