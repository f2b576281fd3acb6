"""What operators see and change: workers, locks, caps, and where a run's time went."""

import json
import socket

import pytest

from dagdispatch import DagDispatchError, Graph
from tests.support.marks import script, until_opened
from tests.support.waiting import wait_until


def test_a_lock_shows_its_holder_and_waiters_and_the_report_shows_the_wait(fleet):
    client = fleet.start(2).client
    first = client.submit(Graph().add_node("hold\x1b", run=script(until_opened("go")), mutex="db"))
    wait_until(lambda: first.status().counts["running"])
    graph = Graph().add_node("a", run="true", mutex="db").add_node("side", run="true")
    flaky = {"run": '[ "$DAGDISPATCH_ATTEMPT" = 2 ]', "retries": 1, "retry_delay": 0.2}
    second = client.submit(graph.add_node("b", depends_on=["a", "side"], **flaky))
    wait_until(lambda: second.status().counts["success"] and client.locks()[0].waiters)
    wait_until(lambda: client.queues()[0].backlog == 1)

    (lock,), (worker,), (queue,) = client.locks(), client.workers(), client.queues()
    assert (lock.holder.run, lock.holder.host) == (first.id, socket.gethostname())
    assert [(waiter.run, waiter.task) for waiter in lock.waiters] == [(second.id, "a")]
    assert (worker.state, worker.running) == ("busy", [lock.holder])
    assert (queue.name, queue.slots, queue.in_flight) == ("default", 2, 1)
    for command in ("locks", "workers"):
        assert "hold\\x1b" in fleet.cli(command).stdout
    assert [step.task for step in second.report().path] == ["a"]

    fleet.marks.open("go")
    second.wait(60)
    report = second.report()
    a, b = report.path
    assert (a.task, b.task) == ("a", "b")
    assert a.seconds["mutex"] > 0 and b.seconds["retry"] >= 0.1
    assert sum(report.split.values()) == pytest.approx(report.seconds, abs=1e-3)
    assert {timing.task: timing.attempts for timing in report.slowest} == {
        "a": 1,
        "side": 1,
        "b": 2,
    }
    assert report.slots.peak == 1
    assert "waiting for a mutex" in fleet.cli("report").stdout
    assert client.locks() == []


def test_the_path_follows_the_deciding_dependency_through_members_and_finally(started):
    graph = (
        Graph()
        .add_node("quick", run="true")
        .add_node("slow", run=until_opened("go"))
        .add_node(
            "race", run='touch "$MARKS.go"', depends_on=["quick", "slow"], trigger="one_success"
        )
        .add_node("each", run="true", for_each=[1], depends_on=["race"])
        .add_node("gate", external=True, depends_on=["each"])
        .add_node("last", run="true", finally_=True)
    )
    run = started.client.submit(graph)
    wait_until(lambda: run.status().counts["success"] == 5)
    run.pause()
    wait_until(lambda: run.report().split.get("paused"))
    run.resume()
    run.mark("gate", "success")
    run.wait(60)
    report = run.report()
    assert [s.task for s in report.path] == ["quick", "race", "each[0]", "each", "gate", "last"]
    assert report.path[4].seconds.keys() == {"claim", "paused"}


def test_a_cap_of_zero_holds_a_category_back_until_it_is_cleared(fleet):
    client = fleet.start().client
    assert fleet.cli("cap", "deploy", 0).returncode == 0
    graph = Graph().add_node("ship", run="true", category="deploy").add_node("other", run="true")
    run = client.submit(graph)
    wait_until(lambda: run.status().counts["success"] and client.caps()[0].waiting)
    (cap,) = json.loads(fleet.cli("cap", "--json").stdout)["caps"]
    assert (cap["name"], cap["limit"], cap["used"], cap["operator"]) == ("deploy", 0, 0, 0)
    assert run.tasks()["ship"].state == "pending"
    assert fleet.cli("cap", "deploy", "--clear").returncode == 0
    assert run.wait(60).state == "success"
    assert "cap" in run.report().split
    for bad in (-1, 1.5, float("nan"), float("inf")):
        with pytest.raises(DagDispatchError, match="whole number"):
            client.set_cap("deploy", bad)
    client.set_cap("gb", 1.5, budget=True)
    assert [(cap.kind, cap.limit) for cap in client.caps()] == [("budget", 1.5)]
