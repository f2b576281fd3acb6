"""Workers that cannot work, and an RQ application on the same queues."""

import shutil
import threading

import pytest
import rq
from rq.registry import FailedJobRegistry, StartedJobRegistry

from dagdispatch import Graph
from tests.support.by_hand import one_task
from tests.support.faults import HEARTBEAT, finish, gated, running
from tests.support.marks import script
from tests.support.waiting import wait_until

MANY = Graph().add_node("t", run=script(), for_each=[*range(40)], on_lost="fail")
WITHOUT_US = "import sys; sys.modules['dagdispatch'] = None; from rq.cli import main; main()"


@pytest.fixture(autouse=True)
def quick(fleet):
    fleet.quick_clocks(HEARTBEAT)


def test_a_worker_that_cannot_write_stands_aside_until_it_can(fleet):
    (temporary := fleet.folder / "tmp").mkdir()
    fleet.dispatcher()
    sick = fleet.worker(4, env={"TMPDIR": str(temporary)})
    shutil.rmtree(temporary)
    temporary.touch()
    run = fleet.client.submit(MANY)
    wait_until(lambda: [each.state for each in fleet.client.workers()] == ["unfit"])
    wait_until(lambda: run.status().counts["pending"] == 41)
    assert f"cannot write in {temporary}" in run.why("t[9]").reasons[0].text
    assert "cannot write in" in fleet.cli("workers").stdout
    assert "taking no jobs" in sick.log.read_text()
    healthy = fleet.worker(1)
    assert run.wait(60).state == "success"
    assert {run.task(f"t[{n}]").attempts for n in range(40)} == {1}
    healthy.terminate()
    healthy.wait()
    temporary.unlink()
    temporary.mkdir()
    assert fleet.client.submit(one_task()).wait(60).state == "success"


@pytest.mark.parametrize(
    ("flaw", "words"), [("import", "cannot import dagdispatch"), ("json", "without --serializer")]
)
def test_an_rq_worker_that_cannot_run_our_jobs_is_named_and_takes_none(fleet, flaw, words):
    fleet.dispatcher()
    if flaw == "json":
        fleet.stock_worker("--serializer", "rq.serializers.JSONSerializer")
    else:
        (fleet.folder / "theirs.py").write_text(WITHOUT_US)
        fleet.spawn("theirs", "worker", "--url", fleet.url)
        wait_until(fleet.client.workers)
    run = fleet.client.submit(MANY)
    wait_until(lambda: any(words in warning for warning in fleet.client.doctor().warnings))
    assert words in run.why("t[0]").reasons[0].text
    fleet.worker(1)
    finish(fleet, run, [f"t[{n}]" for n in range(40)])
    redis = fleet.redis.client()
    wait_until(lambda: FailedJobRegistry(connection=redis).count == 0)
    (theirs,) = (each for each in rq.Worker.all(redis) if each.birth_date)
    assert theirs.failed_job_count < 5


def test_our_worker_takes_a_job_that_an_rq_worker_has_only_popped(fleet):
    fleet.dispatcher()
    fleet.worker(1)
    redis, popped = fleet.redis.client(client_name="thief"), []
    thief = threading.Thread(target=lambda: popped.append(redis.blpop("rq:queue:default", 30)))
    thief.start()
    wait_until(lambda: ("thief", "b") in {(c["name"], c["flags"]) for c in redis.client_list()})
    run = fleet.client.submit(one_task())
    assert run.wait(60).state == "success"
    thief.join()
    assert popped[0] and [event.state for event in run.events()].count("queued") == 1


def test_each_of_rqs_started_jobs_can_be_fetched(fleet):
    run = running(fleet.start(1), gated())
    redis = fleet.redis.client()
    ids = wait_until(StartedJobRegistry(connection=redis).get_job_ids)
    (job,) = rq.job.Job.fetch_many(ids, connection=redis)
    assert (job.get_status(), job.func_name) == ("started", "builtins.int")
    finish(fleet, run, "a")
    wait_until(lambda: not redis.keys("rq:job:*"))


def test_the_connections_of_threads_that_have_ended_are_closed(fleet):
    together = threading.Barrier(50)
    threads = [
        threading.Thread(target=lambda: (fleet.client.runs(), together.wait())) for _ in range(50)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    admin = fleet.redis.client()
    wait_until(lambda: admin.info("clients")["connected_clients"] < 5)


@pytest.mark.parametrize("words", [("worker", "--import"), ("dispatcher", "--plugin")], ids=str)
def test_a_module_that_raises_gives_an_exit_code_that_is_restarted(fleet, words):
    (fleet.folder / "app.py").write_text("raise ConnectionError('the database is not up')")
    raised, missing = (fleet.cli(*words, module) for module in ("app", "typo"))
    assert (raised.returncode, missing.returncode) == (1, 2)
    assert "not up" in raised.stderr
