"""Places boxes from left to right, and routes the edges between them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Final, NamedTuple

from fast_sugiyama import from_edges

WIDTH: Final = 148
HEIGHT: Final = 42
_COLUMN: Final = WIDTH + 38
_ROW: Final = HEIGHT + 12
_MARGIN: Final = 16
_LOOSE_COLUMNS: Final = 5

Point = tuple[int, int]
Edge = tuple[int, int]


class Layout(NamedTuple):
    corners: dict[int, Point]
    """Each box's top left."""
    paths: dict[Edge, str]
    """SVG path data."""
    width: int
    height: int


@lru_cache(maxsize=64)
def lay_out(count: int, edges: tuple[Edge, ...]) -> Layout:
    """Boxes are numbered from 0. Connected parts are stacked, and lone boxes go below them."""
    corners: dict[int, Point] = {}
    paths: dict[Edge, str] = {}
    top = _MARGIN
    # The library numbers the bends of long edges from 0 up, so our boxes go by negative numbers.
    flipped = [(~a, ~b) for a, b in edges]
    parts = from_edges(flipped, vertex_spacing=_ROW, dummy_size=0.1) if edges else []
    for places, _, _, links in sorted(parts, key=lambda part: -len(part[0])):
        left, first = min(x for _, (x, _) in places), max(y for _, (_, y) in places)
        points = {
            int(node): (_MARGIN + round((first - y) / _ROW) * _COLUMN, top + round(x - left))
            for node, (x, y) in places
        }
        corners |= {~node: point for node, point in points.items() if node < 0}
        for route in _routes([(int(a), int(b)) for a, b in links or ()]):
            paths[~route[0], ~route[-1]] = _path([points[node] for node in route])
        top = max(y for _, y in points.values()) + _ROW + _MARGIN
    for at, box in enumerate([box for box in range(count) if box not in corners]):
        row, column = divmod(at, _LOOSE_COLUMNS)
        corners[box] = _MARGIN + column * _COLUMN, top + row * _ROW
    right = max((x for x, _ in corners.values()), default=0)
    bottom = max([top - _ROW - _MARGIN, *(y for _, y in corners.values())])
    return Layout(corners, paths, right + WIDTH + _MARGIN, bottom + HEIGHT + _MARGIN)


def _routes(links: Sequence[Edge]) -> Iterator[list[int]]:
    """Each edge, from its box through its bends to the other box."""
    onward = dict(links)
    for start, step in links:
        if start < 0:
            route = [start, step]
            while route[-1] >= 0:
                route.append(onward[route[-1]])
            yield route


def _path(corners: Sequence[Point]) -> str:
    points = [(x, y + HEIGHT // 2) for x, y in corners]
    words = [f"M{points[0][0] + WIDTH} {points[0][1]}"]
    for (_, from_y), (x, y) in pairwise(points):
        middle = x - (_COLUMN - WIDTH) // 2
        words += f"C{middle} {from_y} {middle} {y} {x} {y}", f"h{WIDTH}"
    return "".join(words[:-1])
