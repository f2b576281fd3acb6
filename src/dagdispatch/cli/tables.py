"""Rows as aligned columns."""

from collections.abc import Iterable, Sequence

from dagdispatch.graph.errors import printable


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
