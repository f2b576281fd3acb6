"""Results that are not JSON: a call gets them as they are, and all else gets their JSON form."""

import json

from dagdispatch import load
from dagdispatch.caching.digests import is_settled
from tests.support.waiting import wait_until

STEPS = """
import collections, dataclasses, datetime, decimal, pathlib, dagdispatch
@dataclasses.dataclass
class Row:
    day: datetime.date
VALUES = {
    "plain": {"a": [1, 2.5, None]},
    "day": datetime.date(2027, 1, 2),
    "mixed": {1: (decimal.Decimal("1.10"), pathlib.Path("a/b"))},
    "row": Row(datetime.date(2027, 1, 2)),
    "counter": collections.Counter("aab"),
    "set": {1, 2},
    "infinity": float("inf"),
    "text": "é" * 1_000_000,
}
def give(name): return VALUES[name]
def same(name, value):
    given = dagdispatch.context().inputs["give"]["result"][[*VALUES].index(name)]
    return [each == VALUES[name] and type(each) is type(VALUES[name]) for each in (value, given)]
def days(): return [datetime.date(2027, 1, n) for n in (1, 2)]
def many(): return ["x" * 200_000] * 6
def factory(): return collections.defaultdict(lambda: 0, a=1)
"""
NAMES = ["plain", "day", "mixed", "row", "counter", "set", "infinity", "text"]


def test_each_consumer_gets_the_form_that_it_can_take(fleet):
    def reads(path, **keys):
        return {"dependsOn": "give", "run": ["echo", f"${{{{ results.give{path} }}}}"], **keys}

    tasks = {
        "give": {"call": "steps:give", "args": ["${{ item }}"], "forEach": NAMES},
        "day": reads("[1]"),
        "mixed": reads("[2].1"),
        "set": reads("[5]", allowFailure=True),
        "in text": {
            "dependsOn": "give",
            "call": "builtins:str",
            "args": ["on ${{ results.give[3].day }}"],
        },
        "days": {"call": "steps:days"},
        "each day": {"dependsOn": "days", "forEach": "days", "run": "echo $DAGDISPATCH_ITEM"},
        "many": {"call": "steps:many"},
        "each of many": {
            "dependsOn": "many",
            "forEach": "many",
            "call": "builtins:len",
            "args": ["${{ item }}"],
        },
        "factory": {"call": "steps:factory"},
    }
    for at, name in enumerate(NAMES):
        arguments = [name, f"${{{{ results.give[{at}] }}}}"]
        tasks[f"same {name}"] = {"dependsOn": "give", "call": "steps:same", "args": arguments}
    (fleet.folder / "steps.py").write_text(STEPS)
    (fleet.folder / "graph.json").write_text(json.dumps({"tasks": tasks}))
    done = fleet.start().cli("submit", "graph.json")
    assert done.returncode == 0, done.stderr
    run = fleet.client.run()
    assert {name: run.result(f"same {name}") for name in NAMES} == {n: [True, True] for n in NAMES}
    assert (run.logs("day"), run.logs("mixed")) == (b"2027-01-02\n", b'["1.10", "a/b"]\n')
    assert "has no JSON form" in run.task("set").error
    assert run.result("in text") == "on 2027-01-02"
    assert run.logs("each day[1]") == b"2027-01-02\n"
    assert run.result("each of many") == [200_000] * 6
    assert run.result("factory") == {"a": 1}
    assert run.result("give[5]", unpickle=True) == {1, 2}
    assert run.task("give").result[3:] == [
        {"day": "2027-01-02"},
        {"a": 2, "b": 1},
        "<set, 20 B>",
        "<float, 21 B>",
        "<str, 1.9 MiB>",
    ]


BILLING = """
import dataclasses, datetime, pathlib
from decimal import Decimal
from dagdispatch import graph, shell, task
@dataclasses.dataclass
class Charge:
    amount: Decimal
class Refund(Charge): pass
@task
def give(text): return eval(text)
@task
def show(*values): return repr(values)
@task(outputs=[])
def read(): return eval((pathlib.Path(__file__).parent / "entries").read_text())
@task(cache=True)
def book(entry): return repr(entry)
@graph
def inner(entry, day: datetime.date): show.options(when=entry.amount == 0.1)(entry.amount, day)
@graph
def outer(entries: list, day: datetime.date): inner.map(entries, day)
@graph
def nested():
    outer(give("[Charge(Decimal('0.10'))]"), give("datetime.date(2027, 1, 2)"))
    keys = give("{1: 'number', '1': 'text'}")
    show(keys[1], keys["1"])
    owed = give("[Decimal('0.00'), Decimal('10.50')]")
    for at, when in enumerate([owed[0], owed[0] != 0, owed[1] != 10.5, owed[1], owed[0] == 0]):
        show.options(id=f"when{at}", when=when)()
    shell(["echo", "${{ item }}"], for_each=owed, when="${{ item }} == 10.5")
@graph
def cached(): book.map(read())
"""


def test_python_values_stay_themselves_in_children_conditions_and_the_cache(fleet):
    (fleet.folder / "billing.py").write_text(BILLING)
    fleet.start()
    wait_until(lambda: is_settled((fleet.folder / "billing.py").lstat()))

    def finish(name):
        run = fleet.client.submit(load(f"{fleet.folder}/billing.py:{name}"))
        assert run.wait(90).state == "success", run.overview().failures
        return run

    def booked(entries):
        (fleet.folder / "entries").write_text(entries)
        run = finish("cached")
        return run.result("book"), run.status().counts["cached"]

    run = finish("nested")
    assert run.result("outer/inner[0]/show") == "(Decimal('0.10'), datetime.date(2027, 1, 2))"
    assert run.result("show") == "('number', 'text')"
    assert [run.task(f"when{at}").state for at in range(5)] == ["skipped"] * 3 + ["success"] * 2
    assert [run.task(f"echo[{at}]").state for at in range(2)] == ["skipped", "success"]
    assert run.logs("echo[1]") == b"10.50\n"

    charge, refund = "Charge(amount=1)", "Refund(amount=1)"
    assert booked(f"[{charge}]") == ([charge], 0)
    assert booked(f"[Charge(2), {charge}]") == (["Charge(amount=2)", charge], 1)
    assert booked(f"[{refund}]") == ([refund], 0)
    assert booked(f"[{refund}, {charge}]") == ([refund, charge], 0)
