"""The dispatcher's engine, on a made-up clock, starts each task when the plan says."""

import random
from heapq import heappop, heappush
from math import inf

import pytest

from dagdispatch.graph.dag import Graph
from dagdispatch.graph.settings import Rate
from dagdispatch.planning import improvement
from dagdispatch.planning.order import ranks
from dagdispatch.planning.plan import make_plan
from dagdispatch.readiness.engine import Engine
from dagdispatch.readiness.header import Header, RunSpec
from dagdispatch.readiness.rules import RULES
from dagdispatch.readiness.run import Run
from dagdispatch.readiness.states import SUCCESS, Outcome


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


def engine_with(graph, slots):
    engine = Engine(random.Random(0))
    engine.admission.queue("default").slots = slots
    run = Run(engine, RunSpec("run", graph.settings.limits), Header(), None)
    engine.add(run)
    for at, (task, rank) in enumerate(zip(graph.tasks.values(), ranks(graph, slots), strict=True)):
        run.add(task, at, rank, None, b"row")
    list(run.survey())
    engine.release(run)
    return engine


def live_starts(graph, slots):
    engine, running, starts = engine_with(graph, slots), [], {}
    while engine.now < inf:
        while running and running[0][0] == engine.now:
            _, token, id = heappop(running)
            engine.report(token, "worker", [Outcome(id, SUCCESS, starts[id], engine.now)])
        for token, job in engine.step().opened.items():
            (id,) = job.ticket.tasks
            starts[id] = engine.now
            engine.claimed(token, "worker", engine.now)
            heappush(running, (engine.now + graph[id].estimate, token, id))
        engine.now = min(running[0][0] if running else inf, engine.next_timer or inf)
    return starts


@pytest.mark.parametrize("seed", range(40))
def test_the_engine_follows_the_plan(seed, monkeypatch):
    monkeypatch.setattr(improvement, "MOST_STEPS", 600)
    rng = random.Random(seed)
    graph, slots = contended_graph(rng), rng.randint(1, 6)
    planned = {span.task: span.start for span in make_plan(graph, slots).timeline}
    assert live_starts(graph, slots) == planned
