"""Workers and dispatchers that die, freeze or are cut off."""

import ctypes
import os
import signal

import pytest

from dagdispatch import Graph
from tests.support.faults import HEARTBEAT, LEASE, finish, gated, outlast, running, started
from tests.support.marks import mark, script
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def quick(fleet):
    fleet.quick_clocks(HEARTBEAT)


def end_leases(fleet):
    """Of workers that are dead, in place of waiting for that."""
    with fleet.redis.client() as server:
        leases = fleet.client.session.keys.leases
        for worker in server.zrange(leases, 0, -1):
            server.zadd(leases, {worker: server.time()[0] - 1}, xx=True)


def hold_the_gil(seconds):
    mark("start", "a")
    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_worker_costs_one_attempt_though_two_dispatchers_are_up(fleet, fault):
    fleet.dispatcher()
    fleet.dispatcher()
    worker = fleet.worker(1)
    run = running(fleet, gated(mutex=["db"]))
    fleet.worker(1)
    worker.send_signal(fault)
    started(fleet, 2)
    worker.send_signal(signal.SIGCONT)
    finish(fleet, run, "aa")
    assert run.tasks()["a"].attempts == 2


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_task_of_a_lost_stock_worker_runs_elsewhere(fleet, fault):
    fleet.dispatcher()
    stock = fleet.stock_worker()
    run = running(fleet, gated(mutex=["db"]))
    (horse,) = (w.pid for w in fleet.client.session.fleet().workers.values() if not w.queues)
    fleet.worker(1)
    os.kill(horse if fault == signal.SIGSTOP else stock.pid, fault)
    try:
        started(fleet, 2)
    finally:
        if fault == signal.SIGSTOP:
            os.kill(horse, signal.SIGCONT)
    finish(fleet, run, "aa")


def test_with_on_lost_fail_the_task_fails_and_its_clean_up_runs_once(fleet):
    fleet.dispatcher()
    worker = fleet.worker(1)
    graph = gated(on_lost="fail").add_node("c", run=script(), depends_on=["a"], trigger="all_done")
    run = running(fleet, graph)
    worker.kill()
    fleet.worker(1)
    assert run.wait(60).state == "failed"
    assert run.tasks()["a"].record.notes.error == "worker lost"
    assert fleet.marks.started() == ["a", "c"]


def test_a_task_that_keeps_killing_workers_fails_in_the_end(fleet):
    fleet.dispatcher()
    kill = 'until [ -s pid ]; do sleep 0.02; done; read pid < pid; rm pid; kill -9 "$pid"; sleep 60'
    run = fleet.client.submit(Graph().add_node("a", run=script(kill)))
    for _ in range(4):
        worker = fleet.spawn("dagdispatch", "worker", "-j", 1)
        (fleet.folder / "pid").write_text(f"{worker.pid}\n")
        worker.wait(30)
        end_leases(fleet)
    assert run.wait(60).state == "failed"
    assert run.tasks()["a"].record.notes.error == "worker lost 4 times"


def test_a_task_that_holds_the_gil_for_leases_starts_once_and_keeps_its_mutex(fleet):
    fleet.quick_clocks(0.3)
    fleet.start(2).worker(2)
    graph = Graph().add_node(
        "a", call="tests.e2e.test_process_faults:hold_the_gil", args=[8], mutex=["db"]
    )
    run = running(fleet, graph)
    waiter = fleet.client.submit(Graph().add_node("b", run=script(), mutex=["db"]))
    finish(fleet, waiter, "ab")
    assert run.tasks()["a"].record.ended <= waiter.tasks()["b"].record.queued + HEARTBEAT
    assert run.status().state == "success"


def test_a_cut_off_worker_stops_what_holds_a_mutex_and_its_late_result_is_refused(fleet):
    proxy = Proxy(fleet.redis.port)
    fleet.dispatcher()
    fleet.worker(2, "--redis-url", proxy.url)
    late = script(
        'until [ -e "$MARKS.late$DAGDISPATCH_ATTEMPT" ]; do sleep 0.02; done\n'
        'echo "$DAGDISPATCH_ATTEMPT" > "$DAGDISPATCH_OUTPUT"'
    )
    run = running(fleet, gated(mutex=["db"]).add_node("b", run=late))
    wait_until(lambda: run.status().counts["running"] == 2)
    proxy.black_hole()
    fleet.worker(2)
    started(fleet, 4)
    fleet.marks.open("late1")
    wait_until(lambda: fleet.marks.ended() == ["b"])
    proxy.heal()
    wait_until(lambda: len(fleet.client.session.fleet().workers) == 2)
    finish(fleet, run, "aabb", "a", "late2")
    assert run.result("b") == 2
    proxy.close()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_leader_repeats_nothing_and_changes_nothing_when_it_wakes(fleet, fault):
    fleet.start(1).dispatcher()
    run = running(fleet, gated("b", gated(mutex=["db"]), depends_on=["a"], mutex=["db"]))
    first = fleet.leader()
    first.send_signal(fault)
    fleet.marks.open("a")
    started(fleet, 2)
    first.send_signal(signal.SIGCONT)
    if fault == signal.SIGSTOP:
        wait_until(lambda: "Standing by" in first.log.read_text())
    finish(fleet, run, "ab", "b")


def test_a_leader_that_gets_sigterm_hands_over_without_waiting_for_its_lease(fleet):
    fleet.quick_clocks(60)
    first = fleet.dispatcher()
    fleet.leader()
    second = fleet.dispatcher()
    wait_until(lambda: "Standing by" in second.log.read_text())
    first.terminate()
    assert first.wait(20) == 0
    wait_until(lambda: "Leading" in second.log.read_text(), timeout=20)


def test_a_leader_that_is_frozen_while_it_recovers_still_hears_the_workers(fleet):
    fleet.dispatcher()
    leader, worker = fleet.leader(), fleet.worker(1)
    run = running(fleet, gated(mutex=["db"]))
    fleet.redis.checkpoint()
    worker.send_signal(signal.SIGSTOP)
    admin, meta = fleet.redis.client(), fleet.client.session.keys.meta
    epoch = admin.hget(meta, "epoch")
    fleet.redis.restart()
    wait_until(lambda: admin.hget(meta, "epoch") != epoch and admin.hget(meta, "sequence") != b"0")
    leader.send_signal(signal.SIGSTOP)
    worker.send_signal(signal.SIGCONT)
    outlast(1.1 * LEASE)
    leader.send_signal(signal.SIGCONT)
    wait_until(lambda: "declared" in leader.log.read_text())
    assert "1 workers have declared" in leader.log.read_text()
    fleet.marks.open("a")
    assert run.wait(60).state == "success"
