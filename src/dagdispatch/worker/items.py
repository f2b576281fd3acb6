"""Items that a call gets as themselves, since the results that they come from were pickled."""

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from dagdispatch.model.references import Lookup, expand

_latest: tuple[Hashable, list[bytes]] = None, []
"""So that a process loads a long list once, and yet no two tasks share an item."""


def with_own_item(lookup: Lookup, source: Sequence[Any], where: Hashable) -> Lookup:
    """`source` is as in a member's scope. Results may hold paths, which depend on `where`."""
    global _latest
    written, place, digest = source
    if _latest[0] != (key := (where, digest, repr(written))):
        _latest = key, [*map(pickle.dumps, expand(written, lookup))]
    return replace(lookup, item=pickle.loads(_latest[1][place]))
