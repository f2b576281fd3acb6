"""The output of many tasks as one stream, in which their lines never mix."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Final, NamedTuple

from dagdispatch.engine.polls import NOT_YET
from dagdispatch.errors import UsageError
from dagdispatch.model.records import Record, member_ids
from dagdispatch.model.states import FINISHED, PENDING, RUNNING
from dagdispatch.phrases import printable, quoted
from dagdispatch.queries.following import Events, output_from
from dagdispatch.queries.tasks import Tasks
from dagdispatch.queries.views import TaskView
from dagdispatch.session import Session
from dagdispatch.state.logs import Output, read_outputs
from dagdispatch.storage.logs import Gap, length_of

GROUPED, PREFIXED = "grouped", "prefixed"
POLL: Final = 0.2
_PAGE: Final = 200
"""How many attempts' output is read at once."""
_LONGEST_LINE: Final = 1 << 20
"""A line that has not ended after so many bytes is broken there."""


class Piece(NamedTuple):
    task: str
    attempt: int
    data: bytes
    """Empty at the end of an attempt. A line stands in for what is missing."""


def as_bytes(part: bytes | Gap) -> bytes:
    return f"\n[... {part} ...]\n".encode(errors="replace") if isinstance(part, Gap) else part


def _named(tasks: Tasks, name: str) -> list[TaskView]:
    """A task, or the instances of a matrix, which may be a child graph's."""
    owners = [] if tasks.some([name]) else tasks.some([name.rpartition("/")[0]])
    members = [id for owner in owners for id in owner.members if id.startswith(f"{name}[")]
    return tasks.some(members) or tasks.named(name)


def stands_for_others(session: Session, run: str, name: str) -> bool:
    """Whether it names a matrix, a fan-out or a child graph."""
    view = _named(Tasks(session.runs, run), name)[0]
    return view.id != name or view.task.expands


class Selection:
    """Some tasks of a run, or all, with the members that they have or come to have."""

    def __init__(self, session: Session, run: str, names: Sequence[str]) -> None:
        self._runs, self._run = session.runs, run
        tasks = Tasks(session.runs, run)
        views = [view for name in names for view in _named(tasks, name)]
        self._tops = dict.fromkeys(view.id for view in views)
        marks = ((view.id, "/" if view.task.for_each is None else "[") for view in views)
        self._groups = tuple(id + mark for id, mark in marks if tasks.one(id).task.expands)

    def __contains__(self, task: str) -> bool:
        return not self._tops or task in self._tops or task.startswith(self._groups)

    def has_ended(self) -> bool:
        if not self._tops:
            return self._runs.summary(self._run).header.ended is not None
        records = self._runs.reader.records(self._run, [*self._tops])
        return all(record.state in FINISHED for record in records)

    def records(self) -> dict[str, Record]:
        """In the file's order, with members in the place of their group."""
        runs, run, tops = self._runs, self._run, [*self._tops]
        if not tops:
            rows = sorted(runs.all_rows(run).values(), key=lambda row: row.position)
            tops = [row.task.id for row in rows if row.group is None]

        def within(ids: Sequence[str]) -> Iterator[tuple[str, Record]]:
            for id, record in zip(ids, runs.reader.records(run, ids), strict=True):
                yield id, record
                if members := record.notes.members:
                    yield from within(member_ids(id, members))

        return dict(within(tops))


class Outputs:
    """A place in the output of a run's tasks, which moves on as that is read.

    Unless `live`, each attempt comes whole, once it has ended.
    """

    def __init__(
        self, session: Session, run: str, names: Sequence[str] = (), *, live: bool = False
    ) -> None:
        self.live = live
        self._session = session
        self._run = run
        self._chosen = Selection(session, run, names)
        self._events = Events(session, run)
        self._events.skip()
        self._since = session.channel.now()
        self._read: dict[str, int] = {}
        """Each task's last attempt that has been read to its end, or is not wanted."""
        self._open: dict[str, tuple[int, int]] = {}
        """The number of each attempt that is running, and how much of it has been read."""
        self._polling: set[str] = set()
        """Those that have said "not yet". Their next event is that of their last answer."""

    def latest(self) -> Iterator[Piece]:
        """All that each task's latest attempt has written so far."""
        records = self._chosen.records().items()
        return self._whole([(id, record.attempts, 0) for id, record in records if record.attempts])

    def earlier(self, *, every_attempt: bool) -> Iterator[Piece]:
        """What was written before this object was made. Without this call, that is passed over."""
        ended = []
        for id, record in self._session.patiently(self._chosen.records).items():
            last = self._read[id] = record.attempts - (record.state == RUNNING)
            first = 1 if every_attempt else max(1, record.attempts)
            ended += [(id, attempt, 0) for attempt in range(first, last + 1)]
            if record.state == RUNNING:
                self._open[id] = record.attempts, 0
        return self._whole(ended)

    def news(self) -> Iterator[Piece]:
        ended, read, opened = list[tuple[str, int, int]](), self._read, self._open
        for _, task, state, attempt, text in self._events.so_far():
            if task is None or task not in self._chosen:
                continue
            if task in self._polling and attempt > read.get(task, 0):
                self._polling.remove(task)
                opened[task] = attempt, 0
            if task in opened and state == PENDING and text == NOT_YET:
                self._polling.add(task)
                ended.append((task, *opened.pop(task)))
            elif task in opened and attempt >= opened[task][0] + (state == RUNNING):
                read[task] = opened[task][0]
                ended.append((task, *opened.pop(task)))
            if state == RUNNING and attempt > read.get(task, 0):
                opened.setdefault(task, (attempt, 0))
        yield from self._whole(ended)
        if self.live:
            yield from self._under_way()

    def rest(self) -> Iterator[Piece]:
        """Call at the end. It also finds the attempts whose events the run keeps no longer."""
        yield from self.news()
        left = [(task, *self._open.pop(task)) for task in [*self._open]]
        self._read.update((task, attempt) for task, attempt, _ in left)
        records = self._session.patiently(lambda: self._session.runs.all_records(self._run))
        for task, record in records.items():
            unread = record.attempts > self._read.get(task, 0) and task in self._chosen
            if unread and record.started and (record.ended or 0) >= self._since:
                left.append((task, record.attempts, 0))
        yield from self._whole(left)

    def until_the_end(self) -> Iterator[Iterator[Piece]]:
        """What has been written, then what is new, time after time."""
        yield self.earlier(every_attempt=False)
        while not self._session.patiently(self._chosen.has_ended):
            yield self.news()
            time.sleep(POLL)
        yield self.rest()

    def _whole(self, attempts: Sequence[tuple[str, int, int]]) -> Iterator[Piece]:
        for (task, attempt, offset), output in self._outputs(attempts):
            if output.total:
                for part in output_from(self._session, self._run, output, offset):
                    yield Piece(task, attempt, as_bytes(part))
                yield Piece(task, attempt, b"")

    def _under_way(self) -> Iterator[Piece]:
        running = [(task, *place) for task, place in self._open.items()]
        for (task, attempt, offset), output in self._outputs(running):
            for part in output_from(self._session, self._run, output, offset, goes_on=True):
                offset += length_of(part)
                self._open[task] = attempt, offset
                yield Piece(task, attempt, as_bytes(part))

    def _outputs(
        self, attempts: Sequence[tuple[str, int, int]]
    ) -> Iterator[tuple[tuple[str, int, int], Output]]:
        session, keys = self._session, self._session.keys.run(self._run)

        def page(start: int) -> list[Output]:
            wanted = [(task, attempt) for task, attempt, _ in attempts[start : start + _PAGE]]
            return session.patiently(lambda: read_outputs(session.channel, keys, wanted))

        outputs = chain.from_iterable(map(page, range(0, len(attempts), _PAGE)))
        return zip(attempts, outputs, strict=True)


class Layout:
    """Turns pieces into text: under a heading for each attempt, or with its id on each line."""

    def __init__(self, mode: str) -> None:
        if mode not in (GROUPED, PREFIXED):
            raise UsageError(f"Output is grouped or prefixed, not {quoted(mode)}.")
        self._add = self._prefixed if mode == PREFIXED else self._grouped
        self._unfinished: dict[str, bytes] = {}
        """The end of what each attempt has given so far."""

    def text(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        return filter(None, map(self._add, pieces))

    def _grouped(self, piece: Piece) -> bytes:
        if not piece.data:
            return b"" if self._unfinished.pop(piece.task, b"\n") == b"\n" else b"\n"
        begun, self._unfinished[piece.task] = piece.task in self._unfinished, piece.data[-1:]
        return piece.data if begun else b"==> %b <==\n%b" % (_label(piece), piece.data)

    def _prefixed(self, piece: Piece) -> bytes:
        *lines, rest = (self._unfinished.pop(piece.task, b"") + piece.data).split(b"\n")
        if rest and piece.data and len(rest) < _LONGEST_LINE:
            self._unfinished[piece.task] = rest
        elif rest:
            lines.append(rest)
        label = _label(piece)
        return b"".join(b"%b | %b\n" % (label, line) for line in lines)


def _label(piece: Piece) -> bytes:
    id = piece.task if piece.task.isprintable() else printable(piece.task)
    return (f"{id} (attempt {piece.attempt})" if piece.attempt > 1 else id).encode()


def laid_out(
    session: Session, run: str, names: Sequence[str], mode: str, *, follow: bool
) -> Iterator[bytes]:
    layout, outputs = Layout(mode), Outputs(session, run, names, live=mode == PREFIXED)
    return layout.text(chain.from_iterable(outputs.until_the_end()) if follow else outputs.latest())
