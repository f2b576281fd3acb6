"""Short forms of long names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from dagdispatch.phrases import printable

_WORDS: Final = re.compile(r"[^\W_]+(?:\.\d+)*")


def short(text: str, most: int) -> str:
    """Cut in the middle: ids tend to differ at their end."""
    text, tail = printable(text), most // 3
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[-tail:]}"


def told_apart(names: Sequence[str], most: int) -> list[str]:
    """Short labels, no two alike. Long names that begin alike keep the words that differ."""
    labels, alike = [short(name, most) for name in names], defaultdict(list)
    words = [_WORDS.findall(name) or [""] for name in names]
    for at, name in enumerate(names):
        if labels[at] != name:
            alike[words[at][0], len(words[at])].append(at)
    for (first, _), places in alike.items():
        differs = [len(set(each)) > 1 for each in zip(*(words[at] for at in places), strict=True)]
        for at in places if any(differs) else ():
            own = " ".join(word for word, kept in zip(words[at], differs, strict=True) if kept)
            labels[at] = short(f"{first[: max(4, most - len(own) - 1)]}…{own}", most)
    same = defaultdict(list)
    for at, label in enumerate(labels):
        same[label].append(at)
    for label, places in same.items():
        for count, at in enumerate(places if len(places) > 1 else (), 1):
            labels[at] = f"{short(label, most - 4)} #{count}"
    return labels
