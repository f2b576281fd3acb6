"""A server that restarts, forgets, is full or cannot be reached."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dagdispatch import Client, Graph
from dagdispatch.errors import ServerError
from tests.support.faults import HEARTBEAT, LEASE, finish, gated, outlast, running, started
from tests.support.marks import script, until_opened
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def quick(fleet):
    fleet.quick_clocks(HEARTBEAT)


@pytest.fixture
def proxy(fleet):
    """Between the server and the processes, but not the test's own client."""
    proxy = Proxy(fleet.redis.port)
    fleet.env["DAGDISPATCH_REDIS_URL"] = proxy.url
    yield proxy
    proxy.close()


def chain(length, held=None):
    graph = Graph()
    for n in range(length):
        run = script(until_opened("a")) if n == held else script()
        graph = graph.add_node(f"t{n}", run=run, mutex=["db"], depends_on=[f"t{n - 1}"][:n])
    return graph


def test_after_a_restart_a_cancel_stops_the_task_and_a_new_run_works(fleet):
    fleet.start(1)
    run = running(fleet, gated(mutex=["db"]))
    fleet.redis.checkpoint()
    fleet.redis.restart()
    fleet.client.close()
    run.cancel()
    assert run.wait(60).state == "cancelled"
    finish(fleet, fleet.client.submit(gated(mutex=["db"])), "aa")
    assert fleet.marks.ended() == ["a"]


def test_a_stock_worker_keeps_its_task_through_a_restart_and_takes_the_next(fleet):
    fleet.quick_clocks(0.5)
    dispatcher = fleet.dispatcher()
    fleet.stock_worker()
    run = running(fleet, gated(mutex=["db"]).add_node("b", run=script(), depends_on=["a"]))
    fleet.redis.checkpoint()
    fleet.redis.restart()
    fleet.client.close()
    wait_until(lambda: "declared" in dispatcher.log.read_text())
    finish(fleet, run, "ab")


HELD_JOB = """
import os, rq.job
from tests.support.waiting import wait_until

class Job(rq.job.Job):
    def _execute(self):
        open("begun", "w").close()
        wait_until(lambda: os.path.exists("down"))
        return super()._execute()
"""


def test_a_stock_worker_waits_for_a_server_that_goes_away_as_a_job_begins(fleet):
    fleet.quick_clocks(0.5)
    fleet.dispatcher()
    (fleet.folder / "held.py").write_text(HELD_JOB)
    worker = fleet.stock_worker("--job-class", "held.Job")
    run = fleet.client.submit(Graph().add_node("a", run="true"))
    wait_until((fleet.folder / "begun").exists)
    fleet.redis.checkpoint()
    fleet.redis.kill()
    (fleet.folder / "down").touch()
    wait_until(lambda: "trying again until it answers" in worker.log.read_text())
    fleet.redis.start()
    assert run.wait(60).state == "success"
    assert "exception raised while executing" not in worker.log.read_text()


@pytest.mark.parametrize("fault", ["restart", "black hole"])
def test_a_short_outage_repeats_nothing(fleet, proxy, fault):
    fleet.quick_clocks(0.5)
    fleet.start(2)
    run = running(fleet, gated(mutex=["db"]).add_node("b", run=script(), depends_on=["a"]))
    begin, end = {
        "restart": (fleet.redis.kill, fleet.redis.start),
        "black hole": (proxy.black_hole, proxy.heal),
    }[fault]
    fleet.redis.checkpoint()
    begin()
    outlast(1)
    fleet.marks.open("a")
    wait_until(fleet.marks.ended)
    end()
    finish(fleet, run, "ab")


@pytest.mark.parametrize("fault", ["restart", "black hole"])
def test_a_long_outage_repeats_only_what_held_a_limit(fleet, proxy, fault):
    fleet.quick_clocks(0.4)
    fleet.start(2)
    run = running(fleet, gated("b", gated(mutex=["db"])))
    started(fleet, 2)
    begin, end = {
        "restart": (fleet.redis.kill, fleet.redis.start),
        "black hole": (proxy.black_hole, proxy.heal),
    }[fault]
    fleet.redis.checkpoint()
    begin()
    outlast(13 * 0.4)
    end()
    started(fleet, 3)
    finish(fleet, run, "aab", "a", "b")


@pytest.mark.parametrize("fault", ["dropped connections", "lost replies", "flushed scripts"])
def test_each_task_runs_once_through(fleet, proxy, fault):
    fleet.quick_clocks(1)
    fleet.start(2)
    graph = chain(12, held=10)  # So it cannot end before the last fault.
    run = fleet.client.submit(graph)
    for count in range(1, 12, 2):
        started(fleet, count)
        if fault == "dropped connections":
            proxy.drop()
        elif fault == "lost replies":
            proxy.lose_replies(3)
        else:
            fleet.redis.client().script_flush()
    finish(fleet, run, graph)
    fleet.marks.assert_each_ran_once_in_order(graph)
    assert proxy.lost_replies or fault != "lost replies"


def test_a_full_server_keeps_leases_refuses_submits_and_carries_on_with_more_memory(fleet):
    fleet.start(2)
    run = running(fleet, gated("b", gated(mutex=["db"])))
    started(fleet, 2)
    admin = fleet.redis.client()
    admin.config_set("maxmemory", 1)
    fleet.marks.open("b")
    with pytest.raises(ServerError, match="out of memory"):
        fleet.client.submit(chain(1))
    outlast(1.1 * LEASE)
    assert run.status().state == "running"
    admin.config_set("maxmemory", 0)
    finish(fleet, run, "ab")
    assert len(fleet.client.runs()) == 1


def test_a_full_server_frees_itself_of_runs_that_are_due(fleet):
    fleet.start(1)
    loud = Graph.from_mapping({f"t{n}": [] for n in range(20)})
    old = fleet.client.submit(loud, exec="head -c 1000000 /dev/zero")
    assert old.wait(60).state == "success"
    run, admin, keys = running(fleet, gated()), fleet.redis.client(), fleet.client.session.keys
    logs = admin.memory_usage(keys.run(old.id).logs, samples=0)
    memory = admin.info("memory")
    used = memory["used_memory"] - memory["mem_not_counted_for_evict"]
    admin.config_set("maxmemory", used - logs // 2)
    with pytest.raises(ServerError, match="out of memory"):
        fleet.client.submit(chain(1))
    # A full server lets a script go on that has begun by removing something.
    make_due = "redis.call('ZREM', KEYS[1], ARGV[1]); redis.call('ZADD', KEYS[1], 1, ARGV[1])"
    admin.eval(make_due, 1, keys.expiry, old.id)
    wait_until(lambda: old.id not in [each.run for each in fleet.client.runs()])
    finish(fleet, run, "a")
    wait_until(lambda: not admin.keys(f"*{old.id}*"))


def test_an_expired_run_leaves_no_key_behind(fleet):
    fleet.dispatcher(env={"DAGDISPATCH_RETENTION": "1"})
    fleet.worker(1)
    admin = fleet.redis.client()
    graph = Graph().add_node("a", run='echo 1 | tee "$DAGDISPATCH_OUTPUT"', mutex=["db"])
    run = fleet.client.submit(graph, key="once")
    wait_until(lambda: not fleet.client.runs())
    ours = {key.split(b":")[2].decode() for key in admin.keys("dagdispatch:*")}
    assert not ours & {"run", "runs", "keys", "history", "expiry", "active", "jobs", "locks"}
    assert not admin.keys("rq:job:*")
    assert fleet.client.submit(graph, key="once").id != run.id


def test_a_server_that_words_its_refusal_otherwise_counts_as_full(fleet, proxy):
    usual, theirs = b"when used memory > 'maxmemory'", b"under OOM prevention"
    proxy.rewrite = lambda reply: reply.replace(usual, theirs)
    run = running(fleet.start(1), gated(mutex=["db"]))
    fleet.redis.client().config_set("maxmemory", 1)
    with Client(proxy.url) as client, pytest.raises(ServerError, match="out of memory"):
        client.submit(chain(1))
    outlast(LEASE)
    fleet.redis.client().config_set("maxmemory", 0)
    finish(fleet, run, "a")


def test_doctor_says_what_a_server_does_not_show(fleet, proxy):
    fleet.redis.client().config_set("maxmemory-policy", "allkeys-lru")
    proxy.rewrite = lambda reply: reply.replace(b"\nmaxmemory:", b"\nconcealed:")
    with Client(proxy.url) as client:
        with pytest.raises(ServerError, match="evicts keys"):
            client.submit(chain(1))
        proxy.rewrite = lambda reply: reply.replace(b"\nmaxmemory", b"\nconcealed")
        (warning,) = client.doctor().warnings
    assert "does not show its maxmemory or maxmemory_policy" in warning


def test_a_server_that_is_busy_with_a_script_is_called_busy(fleet):
    admin = fleet.redis.client()
    admin.config_set("lua-time-limit", 10)
    with socket.create_connection(("127.0.0.1", fleet.redis.port)) as other:
        other.sendall(b'EVAL "while true do end" 0\r\n')
        wait_until(lambda: "busy with a script" in fleet.cli("doctor").stderr)
        with pytest.raises(ServerError, match="busy with a script"):
            fleet.client.submit(chain(1))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs LD_PRELOAD")
def test_a_clock_that_steps_back_delays_no_retry_no_takeover_and_no_rerun(fleet, monkeypatch):
    library, source = fleet.folder / "clock.so", Path(__file__).parents[1] / "support/slow_clock.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        fleet.redis.restart()
    fleet.dispatcher()
    worker, now = fleet.worker(1), fleet.client.session.channel.now
    again = Graph().add_node("r", run='[ "$DAGDISPATCH_ATTEMPT" = 2 ]', retries=1, retry_delay=1)
    fleet.leader()

    def step_back(hours):
        before = now()
        (fleet.redis.folder / f"back{hours}").touch()
        assert now() < before - 3000

    step_back(1)
    assert fleet.client.submit(again).wait(30).state == "success"
    run, leader = running(fleet, gated()), fleet.leader()
    fleet.dispatcher()
    for process in (leader, worker):
        process.kill()
    step_back(2)
    fleet.worker(1)
    started(fleet, 2)
    fleet.marks.open("a")
    assert run.wait(30).state == "success"
