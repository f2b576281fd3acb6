"""A run that is large, or too large, holds up no other."""

import pytest

from dagdispatch import Graph, RefusedError, Task
from dagdispatch.engine.engine import MOST_MOVES
from dagdispatch.engine.run import PAGE
from dagdispatch.manifest.prepare import prepare
from dagdispatch.state.messages import Command
from tests.support.by_hand import one_task, store_on
from tests.support.faults import HEARTBEAT, gated, running
from tests.support.waiting import wait_until

SCRIPT = "true # " + "x" * 30_000
SIZE = 10 * PAGE


@pytest.fixture
def store(tmp_path):
    with store_on("real", tmp_path) as store:
        yield store


def steps(store):
    """Settle one slice at a time. Give the bytes that each step took to and from the server."""
    traffic = []
    while not traffic or store.engine.has_work:
        before = store.redis.info("stats")
        calls = store.decide(out_of_time=lambda: True)
        store.channel.call(*calls)
        after = store.redis.info("stats")
        ways = "total_net_input_bytes", "total_net_output_bytes"
        traffic.append(sum(after[way] - before[way] for way in ways))
    return traffic


def test_a_large_child_is_expanded_read_and_retried_in_slices(store):
    child = Graph.of(Task(f"t{n}", completed=True, title="x" * 150) for n in range(SIZE))
    graph = Graph().add_node("sub", graph=child)
    graph = graph.add_node("a", run="true", depends_on="sub", when="results.sub")
    store.worker()
    run = store.submit(prepare(graph))
    traffic = steps(store)
    assert store.state(run) == "queued"
    assert max(traffic) < sum(traffic) / 5

    store.runs.send(command := Command("1", run, "retry", ["sub/t0"]))
    store.channel.call(*store.decide(out_of_time=lambda: True))
    assert store.engine.is_busy(run) and not store.runs.reply(command, 0.001)
    store.settle()
    assert "is queued" in store.runs.reply(command, 1).refusal


def test_a_step_that_outlasts_the_lease_keeps_the_lead(fleet):
    (fleet.folder / "slow.py").write_text(
        "import time, dagdispatch\n"
        f"dagdispatch.register_rule('slow')(lambda *_: time.sleep({5 * HEARTBEAT}) or 'run')"
    )
    fleet.quick_clocks(HEARTBEAT)
    dispatchers = [fleet.dispatcher("--plugin", "slow") for _ in "ab"]
    wait_until(lambda: all(" on redis" in each.log.read_text() for each in dispatchers))
    graph = Graph().add_node("a").add_node("b", depends_on="a", trigger="slow")
    assert fleet.client.submit(graph).wait(30).state == "success"


@pytest.mark.parametrize(
    "keys",
    [
        {"run": SCRIPT, "for_each": [*range(5000)]},
        {"run": SCRIPT, "matrix": {"n": [*range(70)], "m": [*range(70)]}},
        {"graph": Graph().add_node("x", run=SCRIPT), "for_each": [*range(5000)]},
    ],
    ids=["forEach", "matrix", "child"],
)
def test_members_share_their_definition(store, keys):
    run = store.submit(prepare(Graph().add_node("a", **keys)))
    store.settle()
    assert store.redis.info("memory")["used_memory"] < 15e6
    store.lead()
    link = store.worker(slots=10_000)
    assert max(steps(store)) < 1.5 * 4096 * MOST_MOVES
    assert SCRIPT.encode() in link.slot(0).exchange(None)[1]
    rows = store.runs.all_rows(run).values()
    assert sum(row.task.run == SCRIPT for row in rows) >= 4900


def test_results_too_large_to_fan_out_over_fail_that_task(fleet):
    graph = Graph().add_node("big", call="operator:mul", args=["x", 10**6], for_each=[0] * 70)
    graph = graph.add_node("each", run="true", for_each="big", depends_on="big")
    run = fleet.start().client.submit(graph)
    assert run.wait(60).state == "failed"
    assert "too large" in run.task("each").error


@pytest.mark.parametrize("what", ["results", "members"])
def test_a_run_that_does_not_fit_fails_alone(fleet, what):
    fleet.redis.client().config_set("maxmemory", "40mb")
    other = running(fleet.start(2), gated(mutex=["db"]))
    inner = Graph().add_node("x", external=True, for_each=[*range(50_000)])
    keys = {
        "results": {"call": "operator:mul", "args": ["x", 200_000]},
        "members": {"graph": inner},
    }
    run = fleet.client.submit(Graph().add_node("big", for_each=[0] * 400, **keys[what]))
    status = run.wait(200)
    assert (status.state, "does not fit" in status.reason) == ("failed", True)
    fleet.marks.open("a")
    assert other.wait(60).state == "success"
    run.delete()
    wait_until(lambda: fleet.redis.client().info("memory")["used_memory"] < 20e6)
    assert fleet.client.submit(one_task()).wait(60).state == "success"


def test_cancel_and_delete_work_on_a_full_server(fleet):
    run = running(fleet.start(2), gated(mutex=["db"]))
    waiting = fleet.client.submit(one_task(mutex=["db"]))
    with pytest.raises(RefusedError, match="Cancel it"):
        run.delete()
    fleet.redis.client().config_set("maxmemory", 1)
    wait_until(lambda: "out of memory" in fleet.leader().log.read_text())
    assert fleet.cli("cancel", "--run", run.id).returncode == 0
    assert run.wait(60).state == "cancelled"
    assert [reason.kind for reason in waiting.why("a").reasons] == ["memory"]
    assert fleet.cli("delete", "--older-than", "1h").stdout == "Deleted 0 runs.\n"
    assert fleet.cli("delete", "--older-than", "1ms").stdout == "Deleted 1 run.\n"
    assert [each.run for each in fleet.client.runs()] == [waiting.id]
    fleet.redis.client().config_set("maxmemory", 0)
    assert waiting.wait(60).state == "success"
    assert fleet.audit() == []
