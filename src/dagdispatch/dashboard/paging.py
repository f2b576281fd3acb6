"""A long list, a page at a time."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from flask import request

from dagdispatch.dashboard.selection import number

PAGE_SIZE: Final = 100


class Paged(NamedTuple):
    shown: Sequence[Any]
    total: int
    page: int
    pages: int
    name: str
    """The part of the query that chooses the page."""


def paged(items: Sequence[Any], name: str = "page") -> Paged:
    pages = max(1, -(-len(items) // PAGE_SIZE))
    page = min(number(request.args, name) or 1, pages)
    return Paged(items[(page - 1) * PAGE_SIZE : page * PAGE_SIZE], len(items), page, pages, name)
