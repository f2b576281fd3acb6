"""The calls that give a `forEach` its items: see `manifest/listers.py`."""

import os
from collections.abc import Iterable
from itertools import islice
from typing import Any

from dagdispatch.errors import UsageError
from dagdispatch.model.expansion import MAX_ITEMS
from dagdispatch.model.references import as_text
from dagdispatch.phrases import quoted
from dagdispatch.storage.patterns import Patterns
from dagdispatch.worker.endings import TaskError


def glob(written: list[Any]) -> list[str]:
    """A reference to a list stands for its items."""
    texts = [as_text(v) for each in written for v in (each if isinstance(each, list) else [each])]
    try:
        patterns = Patterns(texts)
    except UsageError as error:
        raise TaskError(str(error)) from None
    for each in patterns.wanted:
        if each.wild and not os.path.isdir(each.stem):
            raise TaskError(f"there is no folder {quoted(each.stem)} for {quoted(each.written)}")
    return sorted(_limited(patterns.outright(), "files"))


def lines(path: Any) -> list[str]:
    """Blank ones are left out."""
    try:
        with open(as_text(path), encoding="utf-8-sig") as file:
            return _limited((line.removesuffix("\n") for line in file if line.strip()), "lines")
    except OSError as error:
        raise TaskError(f"cannot read the lines of {quoted(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TaskError(f"cannot read the lines of {quoted(path)}: save it as UTF-8") from None


def _limited(items: Iterable[str], what: str) -> list[str]:
    if len(found := [*islice(items, MAX_ITEMS + 1)]) > MAX_ITEMS:
        raise TaskError(f"there are more than {MAX_ITEMS:,} {what}, the limit of a forEach")
    return found
