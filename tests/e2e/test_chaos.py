"""A short chaos run, and proof that its judge can find fault."""

import pytest

from tests.chaos.judge import judge
from tests.chaos.plants import PLANTS, plant
from tests.chaos.run import chaos
from tests.support.fleet import ROOT


def test_the_promise_holds_through_a_dozen_faults(tmp_path):
    verdict = chaos(tmp_path, faults=12, seed=5, heartbeat=0.25)
    assert verdict.violations == []
    assert verdict.runs >= 3


def test_a_dispatcher_that_ignores_dependencies_is_caught(tmp_path):
    verdict = chaos(tmp_path, faults=1, seed=1, heartbeat=0.1, planted="ignored-dependencies")
    assert any(text.startswith("early start") for text in verdict.violations)


@pytest.mark.parametrize("name", PLANTS)
def test_each_bug_can_still_be_planted(name, tmp_path):
    path, _, new = PLANTS[name]
    planted = (plant(name, ROOT / "src", tmp_path) / "dagdispatch" / path).read_text()
    assert new in planted
    assert planted != (ROOT / "src" / "dagdispatch" / path).read_text()


@pytest.mark.parametrize(
    ("marks", "found"),
    [
        ("start r a, start r a, end r a, start r b, end r b", []),
        ("start r a, start r b, end r a, end r b", ["early start"]),
        ("start r a, end r a, start r b", ["lost task"]),
        ("overlap r a db, end r a, end r b", ["overlap on a mutex"]),
        ("exceeded r a build, end r a, end r b", ["exceeded cap"]),
        ("fence r a db 2, end r a, fence r b db 2, end r b", ["fence did not rise"]),
        ("end r a, end r b, asked r, answered r, once r a, once r a", ["ran twice"]),
        ("end r a, end r b, asked r, once r a, answered r, once r a", []),
        ("end r a, end r b" + ", rated r a 1 2" * 3 + ", rated r a 6 6.9", ["exceeded rate"]),
        ("end r a, end r b" + ", rated r a 1 2" * 3 + ", rated r a 13 13", []),
        ("end r a, end r b, tick r a 1, tick r b 1, tick s a 1", ["two runs for a tick"]),
        ("end r a, end r b, published s 2001-01-01, published s 2001-01-03", ["out of order"]),
    ],
)
def test_the_judge_names_what_the_marks_show(marks, found):
    lines = [line.split(" ", 1) for line in marks.split(", ")]
    violations = judge(lines, {"r": {"a": [], "b": ["a"]}}, ["r"])
    assert [text.partition(":")[0] for text in violations] == found
