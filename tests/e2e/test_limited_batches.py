"""Tiny tasks go in batches under limits too, and with results. Marks show what really happened."""

import asyncio
import time
from itertools import pairwise

import pytest

from dagdispatch import Graph, Skip, context
from tests.support.marks import mark

HERE = "tests.e2e.test_limited_batches"


def tiny():
    mark("start", context().task_id)
    mark("end", context().task_id)
    return context().fence


def total(*numbers):
    assert [*numbers] == [each["result"] for each in context().inputs.values()]
    return sum(each or 0 for each in numbers) + 1


def padded(number, size):
    return {"number": number, "padding": "x" * size}


def slow():
    time.sleep(0.005)


def many(count, graph=None, prefix="t", **keys):
    graph = Graph() if graph is None else graph
    for at in range(count):
        graph = graph.add_node(f"{prefix}{at}", **{"call": f"{HERE}:tiny"} | keys)
    return graph


def jobs_of(run):
    return {each.queued for each in run.session.runs.reader.records(run.id, [*run.tasks()])}


@pytest.mark.parametrize(
    ("graph", "most"),
    [
        (many(600, Graph(caps={"c": 2}), category="c"), 2),
        (many(600, Graph(budgets={"b": 5}), resources={"b": 2}), 2),
        (many(600, Graph(max_parallel=1)), 1),
        (many(600, mutex="m"), 1),
    ],
    ids=["cap", "budget", "maxParallel", "mutex"],
)
def test_a_batch_holds_its_limit_once_and_keeps_to_it(started, graph, most):
    run = started.client.submit(graph)
    assert run.wait(60).state == "success"
    started.marks.assert_each_ran_once_in_order(graph)
    assert started.marks.most_at_once() <= most
    assert len(jobs_of(run)) < 300


def test_the_fence_rises_with_each_task_of_a_batch(started):
    runs = [started.client.submit(many(150, prefix=name, mutex="m")) for name in "ab"]
    assert [run.wait(60).state for run in runs] == ["success"] * 2
    fences = {id: run.result(id) for run in runs for id in run.tasks()}
    assert all(fences[a] < fences[b] for a, b in pairwise(started.marks.started()))
    assert len(jobs_of(runs[0])) < 150


def test_a_task_that_must_not_start_twice_travels_alone(started):
    run = started.client.submit(many(40, mutex="m", on_lost="fail"))
    assert run.wait(60).state == "success"
    assert len(jobs_of(run)) == 40


def test_a_rate_counts_each_task_of_a_batch(started):
    graph = many(700, Graph(rates={"rated": "300/0.5s"}), category="rated", call="time:time")
    run = started.client.submit(graph)
    assert run.wait(60).state == "success"
    starts = sorted(each.result for each in run.tasks().values())
    assert all(
        later - earlier >= 0.49 for earlier, later in zip(starts, starts[300:], strict=False)
    )
    assert len(jobs_of(run)) < 700


def skip_odd(number):
    if number % 2:
        raise Skip


def test_a_rate_does_not_count_what_a_batch_hands_back(started):
    keys = {"call": f"{HERE}:skip_odd", "args": ["${{ item }}"], "category": "hourly"}
    graph = Graph(rates={"hourly": "120/h"}).add_node("each", for_each=[*range(120)], **keys)
    assert started.client.submit(graph).wait(60).state == "success"


async def schedules_and_returns():
    asyncio.get_running_loop().call_soon(mark, "called", context().task_id)


def test_what_an_async_call_schedules_last_is_done_before_it_ends(started):
    run = started.client.submit(many(1, call=f"{HERE}:schedules_and_returns"))
    assert (run.wait(60).state, started.marks.all()) == ("success", [("called", "t0")])


def test_a_stream_of_batches_lets_another_run_have_the_mutex(started):
    stream = started.client.submit(many(20_000, mutex="m", call=f"{HERE}:slow"))
    assert started.client.submit(many(3, mutex="m")).wait(60).state == "success"
    assert stream.status().counts["pending"]


def test_each_task_of_a_batch_reads_its_own_inputs(started):
    graph, expected = Graph(), {}
    for at in range(400):
        needs = [f"t{other}" for other in (at - 40, at - 43, at - 57) if other >= 0]
        arguments = [f"${{{{ results.{need} }}}}" for need in needs]
        graph = graph.add_node(f"t{at}", call=f"{HERE}:total", args=arguments, depends_on=needs)
        expected[f"t{at}"] = sum(expected[need] for need in needs) + 1
    for at in range(100):
        graph = graph.add_node(f"p{at}", call=f"{HERE}:padded", args=[at, 30 * at])
        reads = f"${{{{ results.p{at}.number }}}}"
        graph = graph.add_node(f"r{at}", call="builtins:int", args=[reads], depends_on=f"p{at}")
        expected[f"r{at}"] = at
    run = started.client.submit(graph)
    assert run.wait(60).state == "success", run.overview().failures
    assert {id: run.result(id) for id in expected} == expected
    run.mark("t0", "success", result=1000)
    assert run.wait(60).state == "success"
    assert run.result("t40") == 1001
