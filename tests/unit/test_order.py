import random

import pytest

from dagdispatch.model.graph import Graph
from dagdispatch.planning import priority
from dagdispatch.planning.priority import expected_seconds, plain_ranks, ranks
from dagdispatch.planning.simulation import Workload, simulate
from tests.support.planning_graphs import graph_of, random_graph


def five_tasks(unit=1.0, estimated=True):
    """On two slots, longest first takes 7 units and the best order 6."""
    seconds = {id: units * unit for id, units in zip("abcde", (3, 3, 2, 2, 2), strict=True)}
    keys = {id: {"run": "true", "estimate": s if estimated else None} for id, s in seconds.items()}
    return graph_of(**keys), seconds


def test_simulation_finds_an_order_that_beats_longest_path_first():
    graph, _ = five_tasks()
    assert expected_seconds(graph, ranks(graph), 2) == 7
    assert expected_seconds(graph, ranks(graph, 2), 2) == 6


def test_measured_times_stand_in_for_estimates():
    graph, measured = five_tasks(estimated=False)
    assert expected_seconds(graph, ranks(graph, 2, measured), 2, measured) == 6


def test_there_is_no_expected_time_without_a_basis():
    graph, _ = five_tasks(estimated=False)
    assert expected_seconds(graph, ranks(graph), 2) is None
    assert expected_seconds(graph, ranks(graph), 2, {"a": 60}) is None


@pytest.mark.parametrize(
    ("graph", "slots"),
    [(five_tasks(0.0001)[0], 2), (five_tasks(estimated=False)[0], 2), (five_tasks()[0], None)],
    ids=["tiny tasks", "no estimates", "no contention"],
)
def test_nothing_is_simulated_where_it_cannot_repay_its_time(graph, slots, monkeypatch):
    monkeypatch.delattr(priority, "simulate")
    assert ranks(graph, slots) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(10))
def test_improvement_is_repeatable_never_worse_and_never_crosses_weights(seed, monkeypatch):
    monkeypatch.setattr(priority, "MOST_STEPS", 3000)
    graph = random_graph(random.Random(seed))
    work, found = Workload.of(graph, 3, {}), ranks(graph, 3)
    assert found == ranks(graph, 3)
    assert sorted(found) == list(range(len(graph)))
    weights = [task.weight for _, task in sorted(zip(found, graph.tasks.values(), strict=True))]
    assert weights == sorted(weights, reverse=True)
    for by_id in (True, False):
        plain = plain_ranks(graph, None, work.durations, ties_by_id=by_id)
        assert simulate(work, found).makespan <= simulate(work, plain).makespan


def test_an_empty_graph_has_no_ranks():
    assert ranks(Graph(), 4) == []
