"""Tasks with requests on real workers. Their devices are only names."""

import json
import signal
import sys

from dagdispatch import Graph
from dagdispatch.model.states import Detail, Outcome
from dagdispatch.worker import usage
from tests.chaos.tasks import OFFER
from tests.e2e.test_process_faults import end_leases
from tests.support.marks import script, until_opened
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

WORK = "tests.chaos.tasks:work"
SHOW = "echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $DAGDISPATCH_RESOURCE_GPU $DAGDISPATCH_RESOURCE_DISK"


def test_no_worker_is_over_its_offer_also_under_a_new_leader(fleet):
    fleet.dispatcher(), fleet.dispatcher()
    for name in "ab":
        fleet.worker(4, *OFFER, env={"WORKER": name})
    fleet.stock_worker()
    graph = Graph()
    for n in range(30):
        keys = {"requests": {"gpu": 1 + (n % 5 == 0), "disk": 1 + n % 3}}
        graph = graph.add_node(f"t{n}", call=WORK, args={"seconds": 0.05, "placed": True}, **keys)
        graph = graph.add_node(f"plain{n}", call="time:sleep", args=[0.03])
    run = fleet.client.submit(graph)
    wait_until(lambda: len(fleet.marks.all()) > 10)
    fleet.leader().send_signal(signal.SIGTERM)
    assert run.wait(60).state == "success"
    assert sorted(word for word, _ in fleet.marks.all()) == ["end"] * 30 + ["start"] * 30
    assert fleet.audit() == []


def test_a_task_is_told_its_devices_and_why_says_what_is_short(fleet):
    fleet.dispatcher()
    fleet.worker(3, "--offer", "gpu=5,7", "--offer", "disk=1G", "--offer", "cpu=8", "--name", "box")
    hold = script(f"{SHOW}; {until_opened('go')}")
    graph = Graph().add_node(
        "first", run=hold, requests={"gpu": 2, "cpu": 2.5, "disk": "1M"}, weight=1
    )
    graph = graph.add_node(
        "next", call="os:getenv", args=["CUDA_VISIBLE_DEVICES"], requests={"gpu": 1}
    )
    run = fleet.client.submit(graph.add_node("huge", run=SHOW, requests={"gpu": 3}, mutex="m"))
    wait_until(fleet.marks.started)
    (worker,) = fleet.client.workers()
    assert (
        str(run.why("next")) == f"Short of gpu on {worker.name}: 1 needed, 0 free (held by first)"
    )
    assert "No worker on queue default offers gpu 3. The most on any is gpu 2" in str(
        run.why("huge")
    )
    assert (worker.offer["gpu"], worker.held) == (["5", "7"], {"gpu": 2, "cpu": 2.5, "disk": 10**6})
    assert "gpu 2/2" in fleet.cli("workers").stdout
    assert wait_until(fleet.client.locks)[0].holder is None

    from dagdispatch.queries.metrics import StoreCollector

    def sample(name, **labels):
        found = (s for m in StoreCollector(fleet.client.session).collect() for s in m.samples)
        labels["queue"] = "default"
        return next(s.value for s in found if (s.name, s.labels) == (f"dagdispatch_{name}", labels))

    wait_until(lambda: sample("resource_wanted", resource="gpu") == 4)
    assert [sample(f"resource_{name}", resource="gpu") for name in ("offered", "held")] == [2, 2]
    assert (sample("queue_unplaceable"), sample("queue_startable")) == (1, 2)
    fleet.marks.open("go")
    leaves = "dagdispatch", "worker", "-j", 1, "--offer", "gpu=3", "--idle-exit", "1s"
    while run.task("huge").state != "success":  # One may leave before a slow dispatcher sees it.
        assert fleet.spawn(*leaves).wait(30) == 0
        assert run.task("huge").state != "failed"
    assert run.wait(60).state == "success"
    assert (run.logs("first"), run.logs("huge")) == (b"5,7 2 5,7 1000000\n", b"0,1,2 0,1,2\n")
    assert run.result("next") in ("5", "0")
    assert run.task("huge").notes.lacked == "requests"


def test_a_worker_that_is_cut_off_keeps_its_task_and_gives_its_device_to_no_other(fleet):
    fleet.quick_clocks(0.1)
    fleet.dispatcher()
    proxy = Proxy(fleet.redis.port)
    fleet.worker(2, "--offer", "gpu=0,", "--redis-url", proxy.url)
    # It is slow to stop, so its second attempt is placed while the first is still there.
    body = f'trap "" TERM; exec 9> "$MARKS.gpu"; flock -n 9; {until_opened("go")}'
    run = fleet.client.submit(Graph().add_node("a", run=script(body), requests={"gpu": 1}))
    wait_until(fleet.marks.started)
    proxy.black_hole()
    wait_until(lambda: run.task("a").state == "pending")
    assert fleet.spawn(
        "tests.support.marks", wrapper=["flock", "-n", f"{fleet.marks.path}.gpu"]
    ).wait()
    proxy.heal()
    wait_until(lambda: len(fleet.marks.started()) == 2)
    fleet.marks.open("go")
    assert run.wait(60).state == "success"
    proxy.close()


def test_a_placed_job_leaves_a_worker_that_is_gone(fleet):
    fleet.quick_clocks(0.25)
    fleet.dispatcher()
    fleet.worker(1, "--offer", "gpu=1", env={"DAGDISPATCH_HEARTBEAT": "5"}).kill()
    run = fleet.client.submit(Graph().add_node("a", run="true", requests={"gpu": 1}))
    wait_until(lambda: run.task("a").state == "queued")
    end_leases(fleet)
    fleet.worker(1, "--offer", "gpu=1")
    assert run.wait(60).state == "success"
    channel = fleet.client.session.channel
    assert channel.one("KEYS", "*offers:*") == []


def test_a_local_run_has_an_offer_refuses_what_exceeds_it_and_reports_memory(laptop):
    eat = f"{sys.executable} -c 'import time; b = b\"x\" * 150_000_000; time.sleep(0.6)'"
    tasks = {
        "over": {"run": f"{eat} & {eat}; wait", "requests": {"memory": "150M", "gpu": 1}},
        "under": {"call": "builtins:pow", "args": [7, 9], "requests": {"memory": "900M"}},
    }
    laptop.write("graph.yaml", json.dumps({"tasks": tasks}))
    refused = laptop.cli("submit", "graph.yaml", code=2, CUDA_VISIBLE_DEVICES="")
    assert 'task "over" requests gpu 1, and this machine offers gpu 0' in refused.stderr
    run = laptop.json("submit", "graph.yaml", "--offer", "gpu=1", "--offer", "memory=2G")["run"]
    over = laptop.tasks(run)["over"]
    assert (over["peak_memory"] > 150e6, over["cpu_seconds"] > 0) == (True, True)
    assert [each["task"] for each in laptop.json("report")["misjudged"]][-1:] == ["under"]

    child = "params: {n: 1}\ntasks: {a: {run: 'true', requests: {tape: '${{ params.n }}'}}}"
    laptop.write("child.yaml", child)
    laptop.write("graph.yaml", "tasks: {c: {graph: child.yaml, params: {n: 2}}}")
    assert 'task "c/a" requests tape 2' in laptop.json("submit", "graph.yaml", code=1)["reason"]


def test_a_kill_counts_as_for_memory_only_if_the_kernel_made_one_meanwhile(monkeypatch):
    counts = iter([3, 3, 4])
    monkeypatch.setattr(usage, "kills_for_memory", lambda: next(counts))
    kills = usage.MemoryKills()
    killed = Outcome("a", "failed", 1, 2, Detail(error="killed by SIGKILL", exit_code=137))
    assert kills.explain(killed, 0) == killed
    assert kills.explain(killed, 0).detail.error.startswith("out of memory: the kernel killed it")
