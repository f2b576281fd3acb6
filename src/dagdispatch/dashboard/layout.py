"""Places boxes from left to right, and routes the edges between them."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from itertools import pairwise
from math import inf
from statistics import fmean
from typing import Final, NamedTuple

WIDTH: Final = 148
HEIGHT: Final = 42
_COLUMN: Final = WIDTH + 38
_ROW: Final = HEIGHT + 12
_BEND: Final = 6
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
    """Boxes are numbered from 0. Those with no edge go below the others."""
    column = _columns(edges)
    routes, bends = [], itertools.count(count)
    for start, end in edges:  # A long edge gets a bend in each column that it crosses.
        between = {next(bends): at for at in range(column[start] + 1, column[end])}
        routes.append([start, *between, end])
        column |= between
    tops = _tops(column, [link for route in routes for link in pairwise(route)], count)
    points = {node: (_MARGIN + column[node] * _COLUMN, _MARGIN + tops[node]) for node in column}
    paths = {(route[0], route[-1]): _path([points[node] for node in route]) for route in routes}
    corners = {box: points[box] for box in range(count) if box in points}
    top = max((y + _ROW + _MARGIN for _, y in points.values()), default=_MARGIN)
    for at, box in enumerate([box for box in range(count) if box not in points]):
        row, place = divmod(at, _LOOSE_COLUMNS)
        corners[box] = _MARGIN + place * _COLUMN, top + row * _ROW
    right, bottom = map(max, zip((0, 0), *corners.values(), *points.values(), strict=True))
    return Layout(corners, paths, right + WIDTH + _MARGIN, bottom + HEIGHT + _MARGIN)


def _columns(edges: Sequence[Edge]) -> dict[int, int]:
    needs: defaultdict[int, list[int]] = defaultdict(list)
    for start, end in edges:
        needs[end].append(start)
    column: dict[int, int] = {}
    for box in TopologicalSorter(needs).static_order():
        column[box] = max((column[each] + 1 for each in needs.get(box, ())), default=0)
    return column


def _tops(column: Mapping[int, int], links: Sequence[Edge], boxes: int) -> dict[int, int]:
    """Sweep to and fro, putting each node as near the mean of its neighbours as there is room."""
    layers: list[list[int]] = [[] for _ in range(max(column.values(), default=-1) + 1)]
    for node in sorted(column):
        layers[column[node]].append(node)
    before, after = defaultdict(list), defaultdict(list)
    for start, end in links:
        before[end].append(start)
        after[start].append(end)
    tops = dict.fromkeys(column, 0.0)
    for order, neighbours in [(layers, before), (layers[::-1], after)] * 2 + [(layers, before)]:
        for layer in order:
            wish = {n: fmean(map(tops.__getitem__, neighbours[n] or [n])) for n in layer}
            layer.sort(key=wish.__getitem__)
            free = -inf
            for node in layer:
                half = (_ROW if node < boxes else _BEND) / 2
                tops[node] = max(wish[node], free + half)
                free = tops[node] + half
            pushed = fmean(tops[node] - wish[node] for node in layer)
            tops |= {node: tops[node] - pushed for node in layer}
    highest = min(tops.values(), default=0)
    return {node: round(top - highest) for node, top in tops.items()}


def _path(corners: Sequence[Point]) -> str:
    points = [(x, y + HEIGHT // 2) for x, y in corners]
    words = [f"M{points[0][0] + WIDTH} {points[0][1]}"]
    for (_, from_y), (x, y) in pairwise(points):
        middle = x - (_COLUMN - WIDTH) // 2
        words += f"C{middle} {from_y} {middle} {y} {x} {y}", f"h{WIDTH}"
    return "".join(words[:-1])
