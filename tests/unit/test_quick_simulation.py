"""The simulation that ranks tasks is held to the engine, which `plan` drives."""

import random

import pytest

from dagdispatch.model.graph import Graph, Rate
from dagdispatch.model.rules import RULES
from dagdispatch.model.task import Task
from dagdispatch.planning import priority, rehearsal
from dagdispatch.planning.plan import make_plan
from dagdispatch.planning.priority import ranks
from dagdispatch.planning.simulation import SECOND, Workload, simulate


def contended_graph(rng):
    limits = {"caps": {"c": 2}, "budgets": {"gb": 8}, "rates": {"r": Rate(2, 500)}}
    graph = Graph(**limits, max_parallel=rng.choice((None, 3)))
    for at in range(30):
        graph = graph.add_node(
            f"t{at}",
            run="true",
            depends_on=rng.sample(list(graph), min(at, rng.randint(0, 2))),
            # Exact in binary, and so varied that tasks rarely end at the same instant.
            estimate=rng.randint(6400, 64000) / 64,
            mutex=rng.sample("lmn", rng.choice((0, 0, 1, 2))),
            category=rng.choice((None, "c", "r", "uncapped")),
            resources=rng.choice(({}, {"gb": rng.randint(1, 8)})),
            trigger=rng.choice(list(RULES)) if rng.random() < 0.2 else "all_success",
            weight=rng.choice((0, 0, 1)),
            completed=rng.random() < 0.05,
            finally_=at > 27,
        )
    return graph


@pytest.mark.parametrize("seed", range(40))
def test_the_quick_simulation_starts_each_task_when_the_engine_does(seed, monkeypatch):
    monkeypatch.setattr(priority, "MOST_STEPS", 600)
    rng = random.Random(seed)
    graph, slots = contended_graph(rng), rng.randint(1, 6)
    quick, ids = simulate(Workload.of(graph, slots, {}), ranks(graph, slots)), graph.edges.ids
    by_engine = {span.task: span.start for span in make_plan(graph, slots).timeline}
    assert {ids[at]: quick.starts[at] / SECOND for at in quick.started} == by_engine


@pytest.mark.parametrize("seed", range(20))
def test_a_large_plain_graph_gets_the_plan_that_the_engine_would_give(seed, monkeypatch):
    monkeypatch.setattr(priority, "MOST_STEPS", 600)
    rng = random.Random(seed)
    graph, slots = contended_graph(rng), rng.choice((None, 2, 5))
    odd = {"trigger", "completed", "finally_", *(["estimate"] * (seed % 2))}
    tasks = ({k: v for k, v in vars(task).items() if k not in odd} for task in graph.tasks.values())
    graph = Graph.of(map(Task.of, tasks), graph.settings)
    by_engine = make_plan(graph, slots)
    monkeypatch.setattr(rehearsal, "LARGE", 0)
    monkeypatch.setattr(rehearsal, "Engine", None)
    assert make_plan(graph, slots) == by_engine
