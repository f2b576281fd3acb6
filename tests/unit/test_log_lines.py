"""Paging and searching a log give every line once, however it lies in storage."""

from random import Random
from types import SimpleNamespace

import pytest

from dagdispatch.model.records import Record
from dagdispatch.queries import log_lines
from dagdispatch.state.logs import Output
from dagdispatch.storage.blobs import name_of

HEAD, TAIL = 1000, 3000


@pytest.fixture
def log_of(monkeypatch):
    monkeypatch.setattr(log_lines, "attempt_of", lambda *_: 1)

    def log_of(data, chunk, stored=None, state="success"):
        kept = data[:stored]
        blobs = [kept[at : at + chunk] for at in range(0, len(kept), chunk)]
        chunks = tuple((name_of(blob), len(blob)) for blob in blobs)
        output = Output(data[:HEAD], data[HEAD:][-TAIL:], len(data), chunks, "no room")
        by_name = {name_of(blob): blob for blob in blobs}
        storage = SimpleNamespace(
            fetch=lambda names: map(by_name.get, names),
            ledger=SimpleNamespace(was_evicted=lambda _: False),
        )
        reader = SimpleNamespace(records=lambda *_: [Record(state, 1)])
        runs = SimpleNamespace(reader=reader, output=lambda *_: output)
        return log_lines.Log(SimpleNamespace(runs=runs, storage=storage), "run", "task", None)

    return log_of


def onwards(read):
    lines, page = [], log_lines.Page([], 0, None, True)
    while page.more:
        page = read(page.next, page.number)
        lines += page.lines
    return lines


def backwards(log):
    lines = log.last().lines
    while lines[0].at:
        lines = log.before(lines[0].at).lines + lines
    return lines


def joined(lines):
    texts = {}
    for line in lines:
        texts[line.number] = texts.get(line.number, "") + line.text
    return texts


@pytest.mark.parametrize("seed", range(6))
def test_every_line_is_read_whole_in_both_directions_and_found(log_of, seed):
    random = Random(seed)
    lengths = random.choices([0, 5, 40, 3000, 200_000], [50, 500, 500, 10, 1], k=2000)
    texts = ["é€"[n % 2] * length + f"<N{n}>" * (n % 3) for n, length in enumerate(lengths)]
    texts.append("the end")
    log = log_of("\n".join(texts).encode(), random.choice([5000, 70_001, 1 << 22]))
    assert joined(onwards(log.after)) == joined(backwards(log)) == dict(enumerate(texts, 1))

    found = onwards(lambda *place: log.search("<n", *place))
    assert [line.number for line in found] == [n for n, text in enumerate(texts, 1) if "<N" in text]
    for line in found[::100]:
        assert line.text.removeprefix("…") in texts[line.number - 1]
        assert [e.number for e in log.around(line.at).lines if e.at <= line.at][-1] == line.number


def test_a_part_that_is_gone_is_one_marked_line(log_of):
    data = b"".join(b"%09d\n" % n for n in range(100_000))
    log = log_of(data, 5000, stored=20_000)
    for lines in (onwards(log.after), backwards(log), onwards(lambda *at: log.search("0", *at))):
        assert [line.text for line in lines if line.gap] == ["977,000 bytes cut: no room"]
        assert [line.number for line in lines] == [*range(1, 2001), *[None] * 301]
        assert lines[-1].text == "000099999"


def test_an_unfinished_line_of_a_running_task_comes_again(log_of):
    page = log_of(b"\x1b[31mone\x1b[0m\r\ntw", 10, state="running").last()
    assert ([line.text for line in page.lines], page.next, page.number) == (["one", "tw"], 14, 2)
