"""The calls that give a `forEach` its items: see `manifest/listers.py`."""

import os
from collections.abc import Iterable
from itertools import islice
from typing import Any

from dagdispatch.errors import UsageError
from dagdispatch.model.expansion import MAX_ITEMS
from dagdispatch.model.references import as_text, texts_of
from dagdispatch.phrases import quoted
from dagdispatch.storage.patterns import Patterns
from dagdispatch.worker.endings import TaskError


def glob(written: list[Any], folder: str = ".") -> list[str]:
    try:
        patterns = Patterns(texts_of(written))
        if not patterns.wanted:
            raise TaskError("its glob only has patterns of what to leave out")
        if (missing := patterns.missing_start(folder)) is not None:
            raise TaskError(f"there is no file or folder {quoted(missing)} for its glob")
    except UsageError as error:
        raise TaskError(str(error)) from None
    paths = sorted(_limited(patterns.outright(folder), "files"))
    for path in paths:
        if (name := os.fsencode(path).decode(errors="backslashreplace")) != path:
            raise TaskError(f"the name of {quoted(name)} is not UTF-8: rename it, or leave it out")
    return paths


def lines(path: Any, folder: str = ".") -> list[str]:
    """Blank ones are left out."""
    try:
        with open(os.path.join(folder, as_text(path)), encoding="utf-8-sig") as file:
            return _limited((line.removesuffix("\n") for line in file if line.strip()), "lines")
    except OSError as error:
        raise TaskError(f"cannot read the lines of {quoted(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TaskError(f"cannot read the lines of {quoted(path)}: save it as UTF-8") from None


def _limited(items: Iterable[str], what: str) -> list[str]:
    if len(found := [*islice(items, MAX_ITEMS + 1)]) > MAX_ITEMS:
        raise TaskError(f"there are more than {MAX_ITEMS:,} {what}, the limit of a forEach")
    return found
