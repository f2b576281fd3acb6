"""Rows as aligned columns, and views as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from dagdispatch.graph.errors import printable


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_json(view: Any) -> str:
    """`view` may hold dataclasses at any depth."""
    return json.dumps(view, default=asdict)
