"""Items and params that a call gets as themselves, since they come from pickled results."""

import pickle
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Final

from dagdispatch.model.references import Lookup, expand, references
from dagdispatch.model.task import Task

_MOST_LISTS: Final = 3
_lists: dict[Hashable, list[bytes]] = {}
"""The last list, with each item pickled. So it is loaded once, and each task gets a copy."""


def own_values(
    task: Task, written: Any, plain: Callable[[Task], Lookup], where: Hashable
) -> Lookup:
    """For what `written` reads. Results may hold paths, which depend on `where`."""
    lookup, source, passed = plain(task), task.scope.get("source"), task.scope.get("passed", ())
    read = references(written) if source or passed else ()
    if names := [str(path[0]) for root, path in read if root == "params" and path[0] in passed]:
        caller = Task.of(task.scope["caller"])
        given = {name: caller.params[name] for name in names}
        own = expand(given, own_values(caller, given, plain, where))
        lookup = replace(lookup, params={**lookup.params, **own})
    if source and any(root == "item" for root, _ in read):
        whole, place, digest, _ = source
        if (items := _lists.pop(key := (where, digest, repr(whole)), None)) is None:
            items = [*map(pickle.dumps, expand(whole, own_values(task, whole, plain, where)))]
        _lists[key] = items
        if len(_lists) > _MOST_LISTS:
            del _lists[next(iter(_lists))]
        lookup = replace(lookup, item=pickle.loads(items[place]))
    return lookup
