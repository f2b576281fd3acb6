"""Working out which files a view holds, and where its writers conflict."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from posixpath import join, normpath
from typing import Final

from dagdispatch.model.views import Layer, heads
from dagdispatch.phrases import quoted, some
from dagdispatch.state.inputs import Reader
from dagdispatch.storage.blobs import Storage
from dagdispatch.storage.patterns import Patterns
from dagdispatch.storage.trees import (
    FOLDER,
    GONE,
    LINK,
    RUN_DIR,
    SLOT_PATH,
    WORK,
    Entry,
    Tree,
    parent,
    parents,
    read_trees,
)

_REMEMBERED: Final = 500_000
_CACHE_TAG: Final = "CACHEDIR.TAG"
_MOST_NAMES: Final = 50
"""Links in a circle give a path any number of them."""
_A_SLOTS_PATH: Final = re.compile(f"{SLOT_PATH.pattern}/")
_PLAIN_FOLDER: Final = Entry(FOLDER, 0o755)

Wanted = Callable[[Collection[str], Mapping[str, str]], set[str]]
"""Chooses among paths, given each link's target."""
Versions = Mapping[str, Mapping[str, Entry]]


class Memory:
    """The layers and trees that were lately read. Neither ever changes, so threads can share it."""

    def __init__(self) -> None:
        self._layers: dict[str, Layer] = {}
        self._trees: dict[str, Tree] = {}
        self._size = 0

    def layers(self, storage: Storage, run: str, ids: Sequence[str]) -> dict[str, Layer]:
        known = self._layers
        if unread := [id for id in ids if id not in known]:
            read = partial(Reader(storage.server, storage.ledger.channel).layers, run, unread)
            known.update(zip(unread, storage.persist(read), strict=True))
            self._grow(len(unread))
        return {id: known[id] for id in ids}

    def trees(self, storage: Storage, handles: Sequence[str]) -> list[Tree]:
        known = self._trees
        if unread := [*{handle for handle in handles if handle not in known}]:
            known.update(zip(unread, read_trees(storage, unread), strict=True))
            self._grow(sum(len(known[handle].entries) for handle in unread))
        return [known[handle] for handle in handles]

    def remember(
        self, layers: Mapping[str, Layer] | None = None, trees: Mapping[str, Tree] | None = None
    ) -> None:
        """Add layers and trees that were never stored, as `plan --cached` makes them."""
        self._layers |= layers or {}
        self._trees |= trees or {}

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _REMEMBERED and self._size > size:
            self._layers, self._trees, self._size = {}, {}, 0


class Changes:
    """The latest versions of each path that a view's writers changed."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._clear()

    def _clear(self) -> None:
        self.versions: dict[str, dict[str, Entry]] = {}
        """By path and then by layer. Where a path has two, neither writer saw the other."""
        self.layers: dict[str, Layer] = {}
        self.time = 0
        self._heads: list[str] = []
        self._drops: set[str] = set()
        """A dropped layer may be reached only after the layer that drops it."""
        self._left_out: set[str] = set()
        self._trees: dict[str, Tree] = {}

    def move_to(
        self, storage: Storage, run: str, view: str, only: Collection[str] | None = None
    ) -> None:
        """Become the changes of `view`. If that builds on the last view, only new layers are read.

        With `only`, the changes of all other layers are left out.
        """
        new = self._read(storage, run, view)
        reached = {
            head for below in (view, *(e.seen for e in new.values())) for head in heads(below)
        }
        drops = any(layer.drops for layer in new.values())
        if self.layers and (drops or not reached.issuperset(self._heads)):
            self._clear()
            new = self._read(storage, run, view)
        self._drops.update(id for layer in new.values() for id in layer.drops)
        writers = [id for id in _lowest_first(new) if new[id].changes]
        trees = self._memory.trees(storage, [new[id].changes or "" for id in writers])
        self._trees.update(zip(writers, trees, strict=True))
        built_on = self._built_on(writers)
        if self.layers and not built_on.isdisjoint(self._left_out):
            self._clear()
            self.move_to(storage, run, view, only)
            return
        for id, tree in zip(writers, trees, strict=True):
            if (id in self._drops and id not in built_on) or (only is not None and id not in only):
                self._left_out.add(id)
            else:
                self._add(id, tree)
        self.layers |= new
        self._heads = heads(view)

    def writers(self, *paths: str) -> list[str]:
        ids = (id for path in paths for id in self.versions.get(path, ()))
        return sorted({self.layers[id].task or "" for id in ids})

    def _read(self, storage: Storage, run: str, view: str) -> dict[str, Layer]:
        new, level = dict[str, Layer](), set(heads(view))
        while ids := [id for id in level if id not in new and id not in self.layers]:
            layers = self._memory.layers(storage, run, ids)
            new |= layers
            level = {head for layer in layers.values() for head in heads(layer.seen)}
        return new

    def _built_on(self, writers: Iterable[str]) -> set[str]:
        """The dropped layers with a file that one of these went on to edit.

        They count after all: that file may be an index of their others, as in a git repository.
        """
        found = set[tuple[str, str]]()
        edits = [
            (path, entry)
            for id in writers
            if self._drops and id not in self._drops
            for path, entry in self._trees[id].entries.items()
            if entry.kind not in (FOLDER, GONE)
        ]
        for path, entry in edits:
            for id in self._drops.intersection(entry.replaces):
                if (id, path) not in found and id in self._trees:
                    found.add((id, path))
                    edits.append((path, self._trees[id].entries[path]))
        return {id for id, _ in found}

    def _add(self, id: str, tree: Tree) -> None:
        self.time = max(self.time, tree.time)
        for path, entry in tree.entries.items():
            versions, replaced = self.versions.setdefault(path, {}), [*entry.replaces]
            for layer in replaced:
                versions.pop(layer, None)
                if layer in self._left_out and (between := self._trees[layer].entries.get(path)):
                    replaced += between.replaces
            versions[id] = entry
            if len(versions) > 1 and not self._drops.issuperset(versions):
                for layer in self._drops.intersection(versions):  # These give way to any other.
                    del versions[layer]


def _lowest_first(layers: Mapping[str, Layer]) -> Iterable[str]:
    below = {id: [h for h in heads(layer.seen) if h in layers] for id, layer in layers.items()}
    return TopologicalSorter(below).static_order()


@dataclass
class Contents:
    """What a folder is to hold."""

    entries: dict[str, Entry]
    conflicts: dict[str, list[str]] = field(default_factory=dict)
    """Each path that is left out for a conflict, with the tasks that wrote it."""
    caches: dict[str, list[str]] = field(default_factory=dict)
    """The same for folders with a `CACHEDIR.TAG`, whose conflicts harm nothing."""
    unseen: set[str] = field(default_factory=set)
    """Paths of the view that are not among the entries."""
    unfetched: Collection[str] = ()
    """Those of them that `inputs` left out."""
    mentions: set[str] = field(default_factory=set)
    time: int = 0
    """The latest at which one of its trees was made."""

    def replaced(self, path: str, entry: Entry, seen: Changes) -> list[str]:
        """The layers whose versions of `path` a change replaces.

        None, if `inputs` kept the path from its writer, unless the change deletes it.
        """
        blind = path in self.unfetched and entry.kind != GONE
        return [] if blind else sorted(seen.versions.get(path, ()))


def fetched_with(inputs: Patterns, cwd: str) -> Wanted:
    """Which of others' changes a task gets that has `inputs`."""

    def wanted(paths: Collection[str], links: Mapping[str, str]) -> set[str]:
        always = {path for path in paths if path.startswith(RUN_DIR)}
        return always | through_links(inputs, paths, links, cwd)

    return wanted


def within_view(path: str) -> str | None:
    """A view's path for an absolute one by which some attempt knew it."""
    return path[found.end() :] if (found := _A_SLOTS_PATH.match(path)) else None


def through_links(
    patterns: Patterns, paths: Iterable[str], links: Mapping[str, str], also: str | None = None
) -> set[str]:
    """The paths that match, or are `also`, by their own name or through a link.

    The links on the way to them are included.
    """
    leading_to = defaultdict[str, list[str]](list)
    for link, target in links.items():
        leading_to[normpath(within_view(target) or join(parent(link), target))].append(link)
    found = set[str]()
    for path in paths:
        names = [(path, tuple[str, ...]())]
        for name, way in names if leading_to else ():
            for target in (name, *parents(name)) if len(names) < _MOST_NAMES else ():
                new = (link for link in leading_to.get(target, ()) if link not in way)
                names += ((link + name[len(target) :], (*way, link)) for link in new)
        ways = [way for name, way in names if name == also or patterns.matches(name)]
        if ways and not any(name != also and patterns.excludes(name) for name, _ in names):
            found.update((path, *ways[0]))
    return found


def contents(snapshot: Tree, changes: Changes, wanted: Wanted | None = None) -> Contents:
    """The snapshot with those changes whose paths are `wanted`, and the folders that hold them."""
    found, versions = Contents(dict(snapshot.entries)), changes.versions
    found.time = max(snapshot.time, changes.time)
    entries, conflicts = found.entries, found.conflicts
    paths: Collection[str] = versions
    if wanted:
        links = {p: e.content for p, e in entries.items() if e.kind == LINK}
        links |= {p: e.content for p in versions for e in versions[p].values() if e.kind == LINK}
        paths = wanted(versions, links) & versions.keys()
        for path in (versions.keys() & entries.keys()) - paths:  # The snapshot's is out of date.
            entry, *others = versions[path].values()
            if all(map(entry.is_like, others)):
                paths.add(path)
            elif entries[path].kind != FOLDER:
                del entries[path]
        paths |= {folder for path in paths for folder in parents(path) if folder in versions}
        found.unfetched = versions.keys() - paths
        found.unseen = {*found.unfetched}
    cleared = set[str]()
    for path in sorted(paths):
        entry, *others = sorted(versions[path].values(), key=lambda each: -each.time)
        if not all(map(entry.is_like, others)):
            conflicts[path] = changes.writers(path)
        elif entry.kind != GONE and (above := _obstacle(path, entries, versions)):
            if above not in conflicts:
                conflicts[path] = changes.writers(path, above)
        elif entry.kind != GONE:
            if path in entries and entries[path].kind == FOLDER != entry.kind:
                cleared.add(path)
            entries[path] = entry
            found.mentions.update(entry.mentions)
            _date_folder(entries, versions, path, entry.time)
            continue
        if path in entries and entries.pop(path).kind == FOLDER:
            cleared.add(path)
        if entry.kind == GONE:
            _date_folder(entries, versions, path, entry.time)
        found.unseen.add(path)
    _excuse_caches(found, versions)
    if cleared := cleared | found.caches.keys():
        gone = [p for p in entries if p in found.caches or not cleared.isdisjoint(parents(p))]
        found.unseen.update(gone)
        for path in gone:
            del entries[path]
    return found


def _obstacle(path: str, entries: dict[str, Entry], versions: Versions) -> str | None:
    """The path above `path` that should be a folder and is not, if any.

    A folder that is missing only because its maker's layer was dropped is added to `entries`.
    """
    missing = []
    for folder in parents(path):
        if folder in entries or folder in versions:
            if folder not in entries or entries[folder].kind != FOLDER:
                return folder
            break
        missing.append(folder)
    entries.update(dict.fromkeys(missing, _PLAIN_FOLDER))
    return None


def _date_folder(entries: dict[str, Entry], versions: Versions, path: str, time: int) -> None:
    """Give a folder the time of a change in it, unless that writer recorded the folder itself."""
    entry = entries.get(folder := parent(path))
    by_others = versions.get(folder, {}).keys().isdisjoint(versions[path])
    if entry and entry.kind == FOLDER and entry.time < time and by_others:
        entries[folder] = entry._replace(time=time)


def _excuse_caches(found: Contents, versions: Versions) -> None:
    def is_cache(folder: str) -> bool:
        tag = f"{folder}/{_CACHE_TAG}"
        written = any(each.kind != GONE for each in versions.get(tag, {}).values())
        return "/" in folder and (written or tag in found.entries)

    for path, writers in [*found.conflicts.items()]:
        if folder := next(filter(is_cache, (path, *parents(path))), None):
            found.caches[folder] = sorted({*found.caches.get(folder, ()), *writers})
            del found.conflicts[path]


def shown(path: str) -> str:
    """A tree's path, as its user knows it."""
    top, _, rest = path.partition("/")
    return rest if top == WORK else f"$DAGDISPATCH_RUN_DIR/{rest}"


def told(conflicts: Mapping[str, Sequence[str]], most: int = 3) -> str:
    """`"a.txt" (by x, y), ...`"""
    listed = [f"{quoted(shown(path))} (by {some(by, most=3)})" for path, by in conflicts.items()]
    return some(listed, most=most)
