"""An attempt's output as lines, a bounded page at a time. A line is known by its first byte."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Final, NamedTuple

from dagdispatch.model.states import IN_FLIGHT
from dagdispatch.queries.following import attempt_of, output_from
from dagdispatch.session import Session
from dagdispatch.storage.logs import Gap, length_of

PAGE_BYTES: Final = 128 << 10
PAGE_LINES: Final = 400
PIECE: Final = 8 << 10
"""A longer line comes in pieces, which share its number."""
SEARCHED: Final = 256 << 20
"""How far one page of a search reads."""
_AROUND: Final = 300
_MOST_COUNTS: Final = 100_000
_PIECES: Final = re.compile(rb"[^\n]{0,%d}\n|[^\n]{1,%d}[\x80-\xbf]{0,3}" % (PIECE, PIECE))
_PART_OF_A_CHARACTER: Final = re.compile(rb"[\x80-\xbf]{0,3}")
_ESCAPES: Final = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_newlines: dict[str, int] = {}
"""How many line breaks each blob has. A blob never changes, so a log is counted once."""


class Line(NamedTuple):
    at: int
    number: int | None
    """None after a part that is gone."""
    text: str
    """Without colours. A carriage return is left in."""
    gap: bool = False
    """`text` says what is missing here."""


class Page(NamedTuple):
    lines: list[Line]
    next: int
    """Where to read on. A last line that may yet grow comes again from there."""
    number: int | None
    """The number of the line at `next`."""
    more: bool
    """There is more to read already."""


class Log:
    """One attempt's output, as it is at one moment."""

    def __init__(self, session: Session, run: str, task: str, attempt: int | None) -> None:
        self._session = session
        self._run = run
        self.attempt = attempt_of(session, run, task, attempt)
        # In this order, the output of an attempt that has ended is whole.
        (record,) = session.runs.reader.records(run, [task])
        self._output = session.runs.output(run, task, self.attempt)
        self._starts = [0, *accumulate(size for _, size in self._output.chunks)]
        self.size = self._output.total
        self.grows = record.state in IN_FLIGHT and record.attempts == self.attempt

    def last(self) -> Page:
        return self.before(self.size)

    def after(self, start: int, number: int | None = None) -> Page:
        """The lines from byte `start`. To know the `number` of the first saves counting."""
        start = min(start, self.size)
        return self._page(start, number, self._pieces(start, start + PAGE_BYTES))

    def before(self, end: int, most: int = PAGE_LINES) -> Page:
        end = min(end, self.size)
        start = max(0, end - PAGE_BYTES)
        pieces = list(self._pieces(start, end))
        first = max(0, len(pieces) - most)
        if pieces and isinstance(gap := pieces[0], Gap):
            head, stored = len(self._output.head), self._starts[-1]
            began = max(head, stored) if stored <= start else head
            start, pieces[0] = began, gap._replace(size=gap.size + start - began)
        elif start and len(pieces) > 1:
            first = first or 1  # It may be the rest of a line.
        start += sum(map(length_of, pieces[:first]))
        return self._page(start, None, iter(pieces[first:]), whole=True)

    def around(self, at: int) -> Page:
        """From a little before the line that holds byte `at`."""
        earlier = self.before(at, PAGE_LINES // 8).lines
        last = earlier.pop() if earlier else Line(0, 1, "")  # It may go on past `at`.
        later = self.after(last.at, last.number)
        return later._replace(lines=earlier + later.lines)

    def search(self, text: str, start: int = 0, number: int | None = None) -> Page:
        """Lines that hold `text`, whatever the case of its ASCII letters, cut around the match."""
        needle, lines, data = text.encode(errors="replace").lower(), list[Line](), b""
        at = min(start, self.size)
        number, stop = number or self._number_at(at), min(at + SEARCHED, self.size)
        for part in chain(self._read(at, stop), [None]):
            data += part if isinstance(part, bytes) else b""
            goes_on = isinstance(part, bytes) or (not part and (self.grows or stop < self.size))
            end = max(data.rfind(b"\n") + 1, len(data) - PIECE) if goes_on else len(data)
            counted = 0
            for first, last in _matches(data, needle, end):
                number = number and number + data.count(b"\n", counted, first)
                if len(lines) >= PAGE_LINES:
                    return Page(lines, at + first, number, True)
                lines.append(Line(at + first, number, _excerpt(data, first, last)))
                counted, end = first, max(end, last)
            number = number and number + data.count(b"\n", counted, end)
            at, data = at + end, data[end:]
            if isinstance(part, Gap):
                lines.append(Line(at, None, str(part), gap=True))
                at, number = at + part.size, None
        return Page(lines, at, number, stop < self.size)

    def _page(
        self, at: int, number: int | None, pieces: Iterator[bytes | Gap], *, whole: bool = False
    ) -> Page:
        """Unless they are `whole`, the last of `pieces` may end anywhere."""
        lines, number = list[Line](), number or self._number_at(at)
        limit = self.size if whole else min(self.size, at + PAGE_BYTES)
        for piece in pieces:
            end = at + length_of(piece)
            if len(lines) == PAGE_LINES:
                break
            if isinstance(piece, Gap):
                lines.append(Line(at, None, str(piece), gap=True))
                number = None
            elif piece.endswith(b"\n"):
                lines.append(Line(at, number, _text(piece)))
                number = number and number + 1
            elif end == limit < self.size:
                break
            else:
                lines.append(Line(at, number, _text(piece)))
                if end == self.size and self.grows:
                    return Page(lines, at, number, False)
            at = end
        return Page(lines, at, number, at < self.size)

    def _pieces(self, start: int, stop: int) -> Iterator[bytes | Gap]:
        """The lines between two bytes, with long ones in pieces. A gap comes whole, even past
        `stop`."""
        data = b""
        for part in chain(self._read(start, stop), [None]):
            if isinstance(part, bytes):
                data += part
                continue
            yield from _PIECES.findall(data)
            data = b""
            if part:
                yield part

    def _read(self, start: int, stop: int) -> Iterator[bytes | Gap]:
        needed = self._output.chunks[: bisect_left(self._starts, stop)]
        output = self._output._replace(chunks=needed)
        for part in output_from(self._session, self._run, output, start) if start < stop else ():
            yield part[: stop - start] if isinstance(part, bytes) else part
            start += length_of(part)
            if start >= stop:
                return

    def _number_at(self, at: int) -> int | None:
        number, start = 1, 0
        for name, size in self._output.chunks:
            if start + size > at:
                break
            if (count := _newlines.get(name)) is None:
                if (count := self._count(start, start + size)) is None:
                    return None
                if len(_newlines) >= _MOST_COUNTS:
                    _newlines.clear()
                _newlines[name] = count
            number, start = number + count, start + size
        rest = self._count(start, at)
        return None if rest is None else number + rest

    def _count(self, start: int, stop: int) -> int | None:
        count = 0
        for part in self._read(start, stop):
            if isinstance(part, Gap):
                return None
            count += part.count(b"\n")
        return count


def _text(data: bytes) -> str:
    return _ESCAPES.sub("", data.decode(errors="replace")).rstrip("\r\n").expandtabs()


def _matches(data: bytes, needle: bytes, end: int) -> Iterator[tuple[int, int]]:
    """The bounds of what to show of each match that begins before `end`."""
    lowered, last = data.lower(), 0
    while 0 <= (hit := lowered.find(needle, last)) < end:
        low, high = max(last, hit - _AROUND), hit + len(needle) + _AROUND
        first = data.rfind(b"\n", low, hit) + 1 or _at_a_character(data, low)
        last = data.find(b"\n", hit, high) + 1 or _at_a_character(data, min(high, len(data)))
        yield first, last


def _at_a_character(data: bytes, at: int) -> int:
    found = _PART_OF_A_CHARACTER.match(data, at)
    return found.end() if found else at


def _excerpt(data: bytes, first: int, last: int) -> str:
    cut_before = first and data[first - 1 : first] != b"\n"
    cut_after = last < len(data) and data[last - 1 : last] != b"\n"
    return f"{'…' if cut_before else ''}{_text(data[first:last])}{'…' if cut_after else ''}"
