"""A call gets an item as itself, as it does any other part of a result."""

from dagdispatch import load

STEPS = """
from datetime import date
from pathlib import Path
from dagdispatch import context, graph, task

@task
def find(padding):
    shared = [context().attempt]
    return {"rows": [(Path("a"), shared), (date(2027, 1, 2), shared)], "more": "x" * padding}

@task
def touch(row):
    row[1].append("seen")
    return repr(row)

@task
def same(value): return value

@task
def show(value): return repr(value)

@graph(ship=True)
def items():
    small, large = find(0), find(2 << 20)
    touch.map(small["rows"])
    touch.map(large["rows"])
    show.map(same.map(small["rows"]))
    show.map([small["rows"][0][0], "${{ text }}"])
"""


def test_items_keep_their_types_and_share_nothing(started, tmp_path):
    def rows(rest):
        return [f"(PosixPath('a'), [{rest}])", f"(datetime.date(2027, 1, 2), [{rest}])"]

    (tmp_path / "own_items.py").write_text(STEPS)
    run = started.client.submit(load(tmp_path / "own_items.py"))
    assert run.wait(90).state == "success", run.overview().failures
    assert run.result("touch") == run.result("touch-2") == rows("1, 'seen'")
    assert run.result("show") == rows("1")
    assert run.result("show-2") == ["PosixPath('a')", "'${{ text }}'"]
    run.retry(["find"])
    assert run.wait(90).state == "success" and run.result("touch") == rows("2, 'seen'")
