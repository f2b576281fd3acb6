"""Times, counts and lists, as people read them."""

import json
from collections.abc import Iterable, Sequence
from typing import Final

NAMED: Final = 10
DEADLOCK: Final = "DEADLOCK: No progress possible"

_LONGEST_QUOTE = 120


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return " ".join(f"{amount}{unit}" for amount, unit in parts if amount)


def no_progress(*, failed: bool) -> str:
    """The heading for what a run's tasks need and cannot get: a success, or else room."""
    return f"{DEADLOCK} until {'what failed is retried' if failed else 'a limit is raised'}"


def elapsed(seconds: float) -> str:
    """A measured time, with no more digits than mean something."""
    return duration(round(max(seconds, 0), 3 if seconds < 0.1 else 2 if seconds < 1 else 1))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], count: int | None = None, most: int = NAMED) -> str:
    """The first `most` of `names`, and how many more of `count` there are."""
    shown = names[:most]
    more = (len(names) if count is None else count) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")


def some_quoted(names: Iterable[object], most: int = NAMED) -> str:
    """Like `some`, with each name in quotes."""
    every = list(names)
    return some([*map(quoted, every[:most])], len(every), most)


def printable(text: str) -> str:
    """`text` with control characters and escape sequences spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """A user's text as a message shows it: in quotes, on one line, of bounded length."""
    text = str(value)
    cut = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
    return printable(json.dumps(cut, ensure_ascii=False))


def amount_of_bytes(count: float) -> str:
    """`512 B`, `1.5 KiB`, `256 MiB`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    scaled = f"{count / 1024**power:,.1f}".removesuffix(".0")
    return f"{scaled} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
