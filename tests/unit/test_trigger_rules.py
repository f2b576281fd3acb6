import csv
from itertools import product

import pytest

from dagdispatch.model.rules import RULES, RUN, Tally, decide


def tally_of(endings):
    return Tally(*(endings.count(column) for column in range(4)))


def test_rules_give_the_outcomes_observed_in_airflow(shared_data):
    with (shared_data / "trigger-rules.csv").open() as file:
        _, *rows = csv.reader(file)
    assert len(rows) == 374
    for trigger, *counts, outcome in rows:
        verdict = decide(trigger, RULES[trigger], Tally(*map(int, counts)), 0)
        assert verdict == outcome.replace("upstream_failed", "blocked"), (trigger, counts)


@pytest.mark.parametrize("trigger", RULES)
def test_an_early_verdict_is_the_final_one_in_any_order_of_endings(trigger):
    for size in range(1, 6):
        for endings in product(range(4), repeat=size):
            final = decide(trigger, RULES[trigger], tally_of(endings), 0)
            for seen in range(size):
                early = decide(trigger, RULES[trigger], tally_of(endings[:seen]), size - seen)
                assert early in (None, final), (endings, seen)


@pytest.mark.parametrize(
    ("trigger", "tally", "verdict"),
    [
        ("one_success", Tally(success=1), RUN),
        ("one_failed", Tally(failed=1), RUN),
        ("all_success", Tally(failed=1), "blocked"),
        ("all_success", Tally(skipped=1), None),
        ("always", Tally(success=1), None),
    ],
)
def test_a_rule_is_decided_early_only_when_the_rest_cannot_matter(trigger, tally, verdict):
    assert decide(trigger, RULES[trigger], tally, 2) == verdict
