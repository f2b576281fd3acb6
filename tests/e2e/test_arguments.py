"""What a `@graph` gives a task arrives as itself."""

from dagdispatch import load

FLOW = """
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from dagdispatch import graph, shell, task

DAY = date(2027, 1, 2)
VALUES = [
    (1, ("${{ text }}", [DAY])), {2}, {1: (), (2, 3): None}, {"${{ date }}": "x"}, Path("a/b"),
    datetime(2027, 1, 2, 3, tzinfo=UTC), time(4), timedelta(days=-1, microseconds=1), Decimal("1.10"),
]
ROWS = [(DAY, {"n": 1, "to": Path("a")}), (DAY, {"n": [2], "to": Path("b")})]

@task
def show(*values): return repr(values)

@task
def tagged(): return {"${{ date }}": "x"}

@graph
def child(day: date, folder: Path = Path("out")):
    return show(day, folder)

@graph(ship=True)
def flow(day: date, since: datetime | None = None, limit: int | None = None):
    show.options(id="values")(*VALUES)
    show.options(id="rows").map(ROWS, (limit,))
    show.options(id="params")(day, since, Path(f"out/{day}.csv"), (tagged(),))
    child(day)
    child.options(id="days").map([DAY], Path("in"))
    shell(["test", day, "=", DAY], when=limit == None)
"""


def test_tuples_paths_dates_and_none(started, tmp_path):
    (tmp_path / "given.py").write_text(FLOW)
    exec(FLOW, names := {})
    run = started.client.submit(load(f"{tmp_path}/given.py:flow"), params={"day": "20270102"})
    assert run.wait(90).state == run.task("test").state == "success", run.overview().failures
    day, path = names["DAY"], names["Path"]
    assert run.result("values") == repr((*names["VALUES"],))
    assert run.result("rows") == [repr((row, (None,))) for row in names["ROWS"]]
    params = day, None, path("out/2027-01-02.csv"), ({"${{ date }}": "x"},)
    assert run.result("params") == repr(params)
    assert run.result("child") == {"show": repr((day, path("out")))}
    assert run.result("days") == [{"show": repr((day, path("in")))}]
