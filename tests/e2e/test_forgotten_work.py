"""A server that comes back without its last writes, and work that its workers remember."""

import json
import signal

import pytest

from dagdispatch import Graph
from dagdispatch.state.inputs import Reader
from dagdispatch.state.server import Server
from dagdispatch.worker.folders import RunFolders
from tests.e2e.test_schedules import make_due
from tests.support.faults import HEARTBEAT, finish, gated, outlast, running
from tests.support.marks import script, until_opened
from tests.support.waiting import wait_until

COUNT = 'echo >> "$MARKS.count"; wc -l < "$MARKS.count" > "$DAGDISPATCH_OUTPUT"'
ONCE = {"run": script(), "on_lost": "fail"}


@pytest.fixture(autouse=True)
def quick(fleet):
    fleet.quick_clocks(HEARTBEAT)


def behind_a_gate(fleet, graph, slots=3):
    """A run of `graph`, which has a gated task `a`, and a checkpoint from while that runs."""
    run = running(fleet.start(slots), graph)
    checkpoint = fleet.redis.checkpoint()
    fleet.marks.open("a")
    return run, checkpoint


def test_large_results_and_a_restart_repeat_nothing(fleet):
    fleet.quick_clocks(1)  # The holder of the mutex is killed if the restart takes nine beats.
    run = running(fleet.start(2), gated(mutex=["db"]))
    big = Graph().add_node("big", call="operator:mul", args=["x", 10**6], for_each=[*range(30)])
    assert fleet.client.submit(big).wait(60).state == "success"
    with fleet.redis.client() as admin:  # So that nothing is forgotten.
        admin.config_set("appendfsync", "always")
        admin.set("flushed", 1)
    fleet.redis.restart()
    assert fleet.client.submit(Graph().add_node("b", run="true")).wait(60).state == "success"
    assert fleet.redis.client().info("stats")["total_net_input_bytes"] < 5 * 10**6
    finish(fleet, run, "a")


def test_forgotten_results_are_declared_in_pages(fleet):
    big = {"call": "tests.support.slot_tasks:big_after_a_mark", "for_each": [*range(20)]}
    run, checkpoint = behind_a_gate(fleet, gated().add_node("big", depends_on="a", **big))
    assert run.wait(60).state == "success"
    fleet.redis.roll_back(checkpoint)
    finish(fleet, run, ["a", *(f"big[{n}]" for n in range(20))])
    assert run.result("big[19]") == "x" * 10**6


def test_work_behind_expansions_and_conditions_is_adopted_with_its_logs_and_times(fleet):
    child = Graph().add_node("x", **ONCE).add_node("y", depends_on="x", **ONCE)
    graph = (
        gated()
        .add_node("list", call="json:loads", args=["[1, 2]"], depends_on="a")
        .add_node("each", for_each="list", depends_on="list", **ONCE)
        .add_node("sub", graph=child, depends_on="each")
        .add_node("if", when="results.list", depends_on=["list", "sub"], **ONCE)
        .add_node("loud", run=script("echo hello; sleep 0.1"), depends_on="if")
    )
    run, checkpoint = behind_a_gate(fleet, graph)
    assert run.wait(60).state == "success"
    before = run.task("loud").record
    fleet.redis.roll_back(checkpoint)
    finish(fleet, run, ["a", "each[0]", "each[1]", "sub/x", "sub/y", "if", "loud"])
    after = run.task("loud").record
    assert after.notes.adopted is not None
    assert (after.started, after.ended) == pytest.approx((before.started, before.ended), abs=0.05)
    assert run.logs("loud") == b"hello\n"


def test_a_task_that_may_not_repeat_fails_if_it_cannot_be_adopted(fleet):
    graph = Graph().add_node("ok", external=True)
    graph = graph.add_node("each", for_each=[1], depends_on="ok", **ONCE)
    run = fleet.start(1).client.submit(graph)
    wait_until(lambda: run.why("ok").reasons[-1].kind == "external")
    checkpoint = fleet.redis.checkpoint()
    run.mark("ok", "success")
    assert run.wait(60).state == "success"
    fleet.redis.roll_back(checkpoint)
    run.mark("ok", "success")
    assert run.wait(60).state == "failed"
    assert "forgot an attempt" in run.task("each[0]").error
    assert fleet.marks.started() == ["each[0]"]
    run.retry()
    finish(fleet, run, ["each[0]"] * 2)


def test_work_whose_input_was_forgotten_is_done_again(fleet):
    copy = {"call": "builtins:int", "args": ["${{ results.count }}"], "queue": "other"}
    graph = Graph().add_node("count", run=COUNT).add_node("copy", depends_on="count", **copy)
    run = fleet.start(1).client.submit(graph)
    wait_until(lambda: run.task("count").state == "success")
    checkpoint = fleet.redis.checkpoint()
    run.retry("count")
    wait_until(lambda: (view := run.task("count")).attempts == 2 and view.state == "success")
    fleet.worker(1, "-q", "other")
    assert (run.wait(60).state, run.result("copy")) == ("success", 2)
    fleet.redis.roll_back(checkpoint)
    assert run.wait(60).state == "success"
    assert run.result("count") == run.result("copy") == 1
    assert fleet.audit() == []

    keys, redis = fleet.client.session.keys.run(run.id), fleet.redis.client()
    record = json.loads(redis.hget(keys.records, "copy"))
    redis.hset(keys.records, "copy", json.dumps([*record[:-1], record[-1] | {"adopted": 1}]))
    assert ["inputs were not the accepted" in text for text in fleet.audit(patience=0)] == [True]


def test_a_running_task_reads_no_input_from_a_server_that_has_yet_to_recover(fleet):
    graph = gated().add_node("count", run=COUNT, depends_on="a")
    call = "tests.support.slot_tasks:inputs_after_a_gate"
    run, checkpoint = behind_a_gate(fleet, graph.add_node("late", call=call, depends_on="count"))
    wait_until(lambda: "late" in fleet.marks.started())
    fleet.leader().kill()
    fleet.redis.roll_back(checkpoint)
    fleet.marks.open("late")
    wait_until(lambda: "late" in fleet.marks.ended())
    fleet.dispatcher()
    finish(fleet, run, ["a", "late"])
    assert run.result("late") == 1


@pytest.mark.parametrize("end", ["true", "false"], ids=["succeeds", "fails fast"])
def test_work_that_overtook_an_earlier_job_is_adopted(fleet, end):
    graph = gated().add_node("slow", run=f"{until_opened('slow')}; {end}", depends_on="a", weight=1)
    graph = graph.add_node("fast", run="true", depends_on="a")
    graph = graph.add_node("x", depends_on=["slow", "fast"], trigger="one_success", **ONCE)
    run = fleet.start(3).client.submit(graph, fail_fast=True)
    wait_until(lambda: run.status().counts["running"])
    checkpoint = fleet.redis.checkpoint()
    fleet.marks.open("a")
    wait_until(lambda: run.task("x").state == "success")
    fleet.marks.open("slow")
    before = run.wait(60).counts
    fleet.redis.roll_back(checkpoint)
    assert run.wait(60).counts == before
    assert fleet.marks.started().count("x") == run.task("x").attempts == 1


def test_a_forgotten_retry_of_an_ended_run_repeats_no_task_unasked(fleet):
    graph = (
        Graph().add_node("check", run="test -e mended").add_node("pay", depends_on="check", **ONCE)
    )
    run = fleet.start(1).client.submit(graph)
    assert run.wait(60).state == "failed"
    checkpoint = fleet.redis.checkpoint()
    (fleet.folder / "mended").touch()
    run.retry()
    assert run.wait(60).state == "success"
    fleet.redis.roll_back(checkpoint)
    assert fleet.client.submit(Graph().add_node("b", run="true")).wait(60).state == "success"
    run.retry()
    assert run.wait(60).state == "failed"
    assert "forgot an attempt" in run.task("pay").error
    assert fleet.marks.started() == ["pay"]


def test_another_answer_to_one_claim_is_another_input(fleet):
    copy = {"call": "builtins:int", "args": ["${{ results.ask }}"]}
    graph = Graph().add_node("ask", external=True).add_node("copy", depends_on="ask", **copy)
    run = fleet.start(1).client.submit(graph)
    (claim,) = run.claim(wait=30)
    checkpoint = fleet.redis.checkpoint()
    for answer in (1, 2):
        run.mark("ask", "success", answer, token=claim.token)
        assert (run.wait(60).state, run.result("copy")) == ("success", answer)
        if answer == 1:
            fleet.redis.roll_back(checkpoint)


def test_an_input_that_was_lost_with_its_worker_is_another_input(fleet):
    graph = gated(on_lost="fail", allow_failure=True, queue="doomed")
    graph = graph.add_node(
        "b", run='cp "$DAGDISPATCH_INPUTS" "$DAGDISPATCH_OUTPUT"', depends_on="a"
    )
    doomed = fleet.worker(1, "-q", "doomed")
    run, checkpoint = behind_a_gate(fleet, graph)
    assert run.wait(60).state == "success"
    doomed.kill()
    fleet.redis.roll_back(checkpoint)
    assert run.wait(60).state == "success"
    assert run.result("b")["a"]["state"] == run.task("a").state == "failed"


def test_a_rate_counts_forgotten_starts(fleet):
    graph = gated(graph=Graph(rates={"api": "3/60s"}))
    graph = graph.add_node(
        "hit", run=script(), category="api", for_each=[*range(6)], depends_on="a"
    )
    run, checkpoint = behind_a_gate(fleet, graph)
    wait_until(lambda: run.status().counts["success"] == 4)
    fleet.redis.roll_back(checkpoint)
    assert fleet.client.submit(Graph().add_node("b", run="true")).wait(60).state == "success"
    assert run.status().counts["success"] == 4
    wait_until(lambda: [reason.kind for reason in run.why("hit[5]").reasons] == ["rate"])
    assert len(fleet.marks.started()) == 4


def test_a_forgotten_tick_gets_its_run_and_its_work_back(fleet):
    client = fleet.start(1).client
    client.schedules.add(Graph().add_node("a", **ONCE), "@yearly", name="y")
    dispatcher = fleet.leader()
    dispatcher.send_signal(signal.SIGSTOP)
    make_due(client, "y", 2001)
    checkpoint = fleet.redis.checkpoint()
    dispatcher.send_signal(signal.SIGCONT)
    (first,) = wait_until(lambda: [each.run for each in client.runs() if each.state == "success"])
    fleet.redis.roll_back(checkpoint)
    wait_until(client.runs)
    finish(fleet, client.run(first), "a")


def test_an_empty_server_costs_no_run_its_folder(fleet):
    shared = fleet.folder / "shared"
    fleet.dispatcher()
    fleet.worker(1, "--shared-dir", shared)
    kept, deleted = (fleet.client.submit(Graph().add_node("a", run="true")) for _ in "ab")
    assert kept.wait(60).state == deleted.wait(60).state == "success"

    def sweep():
        for due in shared.glob(".dagdispatch/*.due"):
            due.unlink()
        fleet.worker(1, "--shared-dir", shared)
        wait_until(lambda: [*shared.glob(".dagdispatch/*.due")])

    fleet.redis.kill()
    data = fleet.redis.folder.rename(fleet.folder / "aside")
    fleet.redis.folder.mkdir()
    fleet.redis.start()
    server = Server(fleet.url)
    for due in shared.glob(".dagdispatch/*.due"):
        due.unlink()
    RunFolders(shared, str(server)).sweep(Reader(server).was_deleted)
    assert {path.name for path in shared.glob("[0-9a-f]*")} == {kept.id, deleted.id}
    fleet.redis.kill()
    fleet.redis.folder = data
    fleet.redis.start()
    deleted.delete()
    sweep()
    wait_until(lambda: {path.name for path in shared.glob("[0-9a-f]*")} == {kept.id})


def test_an_outage_does_not_count_toward_a_timeout(fleet):
    fleet.quick_clocks(0.5)
    graph = Graph().add_node("a", run=script(until_opened("a")), cache={}, timeout=5)
    run = running(fleet.start(1), graph)
    fleet.redis.kill()
    fleet.marks.open("a")
    outlast(5.5)
    fleet.redis.start()
    finish(fleet, run, "a")
