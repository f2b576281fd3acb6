"""Whole workers, ours and RQ's own, on a real server."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest

from tests.support.desk import Desk
from tests.support.fleet import ROOT
from tests.support.one_slot import call, is_alive, pids_in, wait_until_gone
from tests.support.waiting import wait_until

TREE = {"run": "sleep 600 & echo $$ $! > pids; wait"}
GATED = {"run": "echo waiting; echo $$ > pids; until [ -e go ]; do sleep 0.01; done"}
SIMPLE = ("-w", "rq.worker.SimpleWorker")


@pytest.fixture
def desk(fleet):
    desk = Desk(fleet)
    fleet.quick_clocks()
    yield desk
    desk.channel.close()


def test_the_example_module_runs_from_the_working_directory(desk):
    shutil.copy(ROOT / "workers/tasks.py", desk.folder)
    desk.worker("--import", "tasks")
    assert desk.run({"call": "tasks:hello", "args": ["you"]}).detail.result == '"hello, you"'
    assert desk.output() == b"attempt 1 of task t0\n"
    assert desk.run({"call": "tasks:count_lines", "args": {"path": "absent"}}).ending == "fatal"
    assert desk.run({"call": "tasks:summarise"}).ending == "skipped"
    assert desk.run({"call": "tasks:summarise", "depends_on": ["a"]}).ending == "success"
    assert (desk.folder / "runs/run/summary.txt").read_text() == "a: None\n"
    assert desk.run({"call": "tasks:pause", "args": [0]}).ending == "success"


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--redis-url", "unix://:secret@{}/absent"], 3, "Cannot reach"),
        (["--import", "absent"], 2, "cannot import 'absent'"),
        (["-q", "a,b"], 2, "without commas"),
    ],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(desk, options, code, words):
    ended = desk.fleet.cli("worker", *(option.format(desk.folder) for option in options))
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, words in line, "secret" in line) == (code, True, False)


@pytest.mark.parametrize("how", ["SIGTERM", "rq shutdown"])
def test_a_draining_worker_finishes_its_task_and_takes_no_other(desk, how):
    worker, token = desk.worker(), desk.offer(GATED)
    assert wait_until(desk.output) == b"waiting\n"
    if how == "SIGTERM":
        worker.terminate()
    else:
        (name,) = desk.channel.one("HKEYS", desk.keys.workers)
        order = json.dumps({"command": "shutdown"})
        desk.channel.one("PUBLISH", desk.keys.rq.commands(name.decode()), order)
    wait_until(lambda: "draining" in worker.log.read_text())
    later = desk.offer(call("nothing"))
    (desk.folder / "go").touch()
    assert worker.wait() == 0
    assert (desk.outcome(token).ending, desk.final_report(later)) == ("success", None)
    assert desk.channel.one("ZCARD", desk.keys.leases) == 0


def test_a_second_signal_stops_the_tasks(desk):
    worker, token = desk.worker("-j2"), desk.offer(TREE)
    pids = pids_in(desk.folder / "pids")
    worker.terminate()
    wait_until(lambda: "draining" in worker.log.read_text())
    worker.send_signal(signal.SIGINT)
    assert (worker.wait(), desk.outcome(token).ending) == (0, "stopped")
    assert not any(map(is_alive, pids))


def test_a_cancelled_task_is_gone_before_it_is_reported(desk):
    desk.worker()
    token = desk.offer(TREE, guarded=True)
    pids = pids_in(desk.folder / "pids")
    desk.channel.one("SADD", desk.keys.stops, token)
    assert desk.outcome(token).ending == "stopped"
    assert not any(map(is_alive, pids))
    assert desk.run(call("nothing"), guarded=True).ending == "success"


def test_nothing_outlives_a_killed_worker(desk):
    worker = desk.worker("-j2")
    desk.offer(TREE)
    pids_in(desk.folder / "pids")
    family = [child.pid for child in psutil.Process(worker.pid).children(recursive=True)]
    worker.kill()
    assert len(family) == 5
    wait_until_gone(family)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills for a closed pipe")
@pytest.mark.parametrize("slots_too", [False, True])
def test_nothing_outlives_a_worker_that_is_killed_with_its_fork_server(desk, slots_too):
    worker = desk.worker("-j2")
    desk.offer(TREE)
    desk.offer(call("spin_in_c", "spinning"))
    spinning, detached = pids_in(desk.folder / "spinning")
    os.kill(detached, signal.SIGKILL)
    pids = [spinning, *pids_in(desk.folder / "pids")]
    (fork_server,) = psutil.Process(worker.pid).children()
    victims = [worker, fork_server, *(fork_server.children() if slots_too else ())]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in reversed(victims):
            os.kill(victim.pid, number)
    wait_until_gone(pids)


def test_rq_counts_each_task_of_a_batch_once(desk):
    desk.worker()
    sizes = []

    def ran_both():
        """On a slow machine the batch's time can be over during the first."""
        token = desk.offer(call("nothing"), {"run": "sleep 0.3"})
        sizes.append(len(wait_until(lambda: desk.final_report(token)).outcomes))
        return sizes[-1] == 2

    wait_until(ran_both)
    desk.offer(TREE)
    pids_in(desk.folder / "pids")
    (name,) = desk.channel.one("HKEYS", desk.keys.workers)
    field = "HGET", desk.keys.rq.worker(name.decode())
    beat = desk.channel.one(*field, "last_heartbeat")
    wait_until(lambda: desk.channel.one(*field, "last_heartbeat") != beat)
    assert desk.channel.one(*field, "successful_job_count") == b"%d" % sum(sizes)


def test_a_worker_whose_fork_server_dies_kills_its_tasks_and_fails(desk):
    worker = desk.worker()
    desk.offer(TREE)
    pids = pids_in(desk.folder / "pids")
    psutil.Process(worker.pid).children()[0].kill()
    assert worker.wait() == 1
    assert not any(map(is_alive, pids))


def test_a_slot_that_dies_while_idle_costs_no_attempt(desk):
    desk.worker()
    slot = int(desk.run({"call": "os:getpid"}).detail.result)
    os.kill(slot, signal.SIGKILL)
    wait_until_gone([slot])
    assert desk.run(call("nothing")).ending == "success"


@pytest.mark.parametrize("frozen", ["server", "supervisor"])
def test_a_cut_off_worker_kills_only_what_holds_a_limit(desk, frozen):
    worker = desk.worker("-j2")
    free = desk.offer({"run": GATED["run"].replace("pids", "free")})
    guarded = desk.offer(TREE, guarded=True)
    pids_in(desk.folder / "free")
    pids = pids_in(desk.folder / "pids")
    process = desk.fleet.redis.process if frozen == "server" else worker
    process.send_signal(signal.SIGSTOP)
    wait_until_gone(pids)
    (desk.folder / "go").touch()
    process.send_signal(signal.SIGCONT)
    assert (desk.outcome(guarded).ending, desk.outcome(free).ending) == ("lost", "success")
    assert desk.run(call("nothing"), guarded=True).ending == "success"


@pytest.mark.parametrize("options", [(), SIMPLE])
def test_a_bare_rq_worker_runs_jobs(desk, options):
    desk.rq_worker(*options)
    assert desk.run(call("echo", [1]), guarded=True).detail.result == "[1]"
    assert desk.run({"run": "echo oh; exit 4"}).detail.exit_code == 4
    assert desk.output() == b"oh\n"
    wait_until(lambda: desk.channel.one("ZCARD", desk.keys.leases) == 0)


def test_a_bare_rq_worker_removes_the_folders_of_deleted_runs(desk):
    desk.channel.one("ZADD", desk.keys.deleted, 1, "run")
    desk.rq_worker()
    assert desk.run({"run": "test -d runs/run"}).ending == "success"
    wait_until(lambda: not (desk.folder / "runs/run").exists())


def test_a_task_dies_with_its_bare_rq_worker(desk):
    worker, token = desk.rq_worker(), desk.offer(TREE)
    pids = pids_in(desk.folder / "pids")
    worker.kill()
    assert desk.outcome(token).ending == "lost"
    assert not any(map(is_alive, pids))
