"""The pages of the manual, and the examples in them."""

import re
from typing import NamedTuple

from tests.support.fleet import ROOT

PAGES = sorted(
    page
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md", "workers/README.md")
    for page in ROOT.glob(pattern)
)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    file: str | None
    """The name in the "as `NAME`:" that introduces it."""


def name_of(page):
    return str(page.relative_to(ROOT))


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    text = read(page)
    for match in FENCED.finditer(text):
        named = re.search(r"as `(\S+)`:\s*\Z", text[: match.start()])
        if not languages or match[1] in languages:
            yield Block(match[1], match[2], named and named[1])
