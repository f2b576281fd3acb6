"""Writes to the user. Text that users and tasks wrote reaches a terminal only as text."""

import codecs
import json
import os
import re
import select
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from io import FileIO, TextIOWrapper
from itertools import islice

import click

from dagdispatch.disk import write_all
from dagdispatch.phrases import printable

Draw = Callable[[Iterable[str]], None]
INTERRUPTED = 130
"""The exit code after Ctrl-C, as a shell gives it."""
_HARMLESS = re.compile(r"([\n\r\t]|\x1b\[[0-9;]*[mK])")
"""Layout and colours. Any other control sequence could retitle, query or clear a terminal."""
_GATHERED = 1 << 16


def _write_whole(file: FileIO, data: bytes) -> int:
    write_all(file.fileno(), view := memoryview(data).cast("B"))
    return len(view)


def prepare_streams() -> None:
    """Under PYTHONUNBUFFERED, Python would drop the rest of a write that a signal cuts short.

    The streams stay the same objects, since a worker's calls inherit them.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and isinstance(file := stream.buffer, FileIO):
            vars(file)["write"] = partial(_write_whole, file)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(lines: str | Iterable[str], *, err: bool = False) -> None:
    rest = iter([lines] if isinstance(lines, str) else lines)
    while page := list(islice(rest, 1000)):
        click.echo("\n".join(map(printable, page)), err=err)


class Relay:
    """Passes on what tasks wrote: exactly to a pipe or file, and to a terminal only as text."""

    def __init__(self, *, err: bool = False) -> None:
        self.has_written = False
        self._err = err
        self._decoder = utf8_decoder() if is_terminal(err=err) else None

    def write(self, chunks: Iterable[bytes], *, final: bool = False) -> None:
        """Small chunks are gathered, so they are out only when this returns."""
        gathered = bytearray()
        for chunk in chunks:
            gathered += chunk
            if len(gathered) > _GATHERED:
                self._put(bytes(gathered), final=False)
                gathered.clear()
        self._put(bytes(gathered), final=final)

    def _put(self, data: bytes, *, final: bool) -> None:
        self.has_written |= bool(data)
        if self._decoder:
            parts = enumerate(_HARMLESS.split(self._decoder.decode(data, final)))
            text = "".join(part if at % 2 else printable(part) for at, part in parts)
            click.echo(text, nl=False, err=self._err)
        elif data:
            click.echo(data, nl=False, err=self._err)


def utf8_decoder() -> codecs.IncrementalDecoder:
    """A decoder that copes with a character which is split between two chunks."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


def say_json(value: object) -> None:
    """`value` may hold dataclasses at any depth."""
    click.echo(json.dumps(value, default=asdict))


def exit_cleanly_on(*signals: signal.Signals) -> None:
    """Make these signals exit as `sys.exit` does, with clean-ups. An ignored one stays so."""
    for each in signals:
        if signal.getsignal(each) == signal.SIG_DFL:
            signal.signal(each, lambda number, _: sys.exit(128 + number))


def discard_unread_output() -> bool:
    """From now on, what goes to a pipe whose reader has left is dropped. Tell if there is one."""
    pipes = select.poll()
    for descriptor in (1, 2):
        pipes.register(descriptor, 0)
    for descriptor, _ in (closed := pipes.poll(0)):
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
    return bool(closed)


def is_terminal(*, err: bool) -> bool:
    stream = sys.stderr if err else sys.stdout
    return bool(stream) and stream.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def live(*, err: bool) -> Iterator[tuple[Draw, Draw]]:
    """One function that redraws the bottom of the terminal, and one that prints above it."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=err)
    area = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def redraw(lines: Iterable[str]) -> None:
        text = Text("\n".join(map(printable, lines)), no_wrap=True, overflow="ellipsis")
        text.stylize("bold", 0, len(text.plain.partition("\n")[0]))
        area.update(text, refresh=True)

    def above(lines: Iterable[str]) -> None:
        if text := "\n".join(map(printable, lines)):
            console.print(Text(text))

    with area:
        yield redraw, above


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
