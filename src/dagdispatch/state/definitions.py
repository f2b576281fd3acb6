"""A run's `definitions`: its child graphs, in pages, and the values that its tasks share."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

from msgspec import Raw, json

from dagdispatch.model.expansion import Child
from dagdispatch.model.graph import Graph
from dagdispatch.model.records import Row
from dagdispatch.state.channel import Channel, pages_by_size
from dagdispatch.state.codec import SharedValues, encode
from dagdispatch.state.keys import RunKeys

_decode_page = json.Decoder(list[Raw]).decode


def child_fields(
    children: Mapping[str, Graph], values: SharedValues
) -> Iterator[tuple[str, bytes]]:
    for key, graph in children.items():
        child, number = Child.of(graph), 0
        rows = ((stored,) for stored in map(values.encode, child.rows()))
        for number, page in enumerate(pages_by_size(rows), 1):
            yield f"{number}:{key}", b"[%b]" % b",".join(page)
        yield f"0:{key}", encode((child.params, child.matrices, child.size, number))


class Definitions:
    def __init__(self, channel: Channel, keys: RunKeys) -> None:
        self._read: Callable[[str], bytes] = partial(channel.one, "HGET", keys.definitions)
        self.values = SharedValues(self._read)
        self.child = cache(self._child)

    def _child(self, key: str) -> Child:
        params, matrices, size, pages = json.decode(self._read(f"0:{key}"))
        if pages == 1:  # A small child may be expanded many times.
            rows = [*self._rows(key, pages)]
            return Child(params, matrices, size, lambda: rows)
        return Child(params, matrices, size, partial(self._rows, key, pages))

    def _rows(self, key: str, pages: int) -> Iterator[Row]:
        for number in range(1, pages + 1):
            yield from map(self.values.decode, _decode_page(self._read(f"{number}:{key}")))
