"""Storage in each of its three forms: what passes through it, what it keeps, and its faults."""

import json
import os
import random
from contextlib import closing

import pytest

from dagdispatch import Graph, RefusedError
from dagdispatch.errors import StorageError
from dagdispatch.queries.metrics import StoreCollector
from dagdispatch.storage.blobs import CHUNK
from dagdispatch.storage.collection import delete_unused, find_orphans
from dagdispatch.storage.writer import Writer
from tests.support.faults import HEARTBEAT
from tests.support.islands import Islands, write
from tests.support.marks import until_opened
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

FORMS = ["redis", "folder", pytest.param("s3", marks=pytest.mark.xdist_group("s3"))]
STEPS = """
import os, sys, dagdispatch
def noise(size): return os.urandom(size)
def words(n): return [f"word {at}" for at in range(n)]
def length(value): return len(value)
def state(): return dagdispatch.context().inputs["big"]["state"]
def by_context(): return len(dagdispatch.context().inputs["big"]["result"])
"""


@pytest.fixture
def world(request, islands, monkeypatch):
    """Its `start` gives it a dispatcher with that form of storage."""
    form = getattr(request, "param", "folder")
    islands.quick_clocks(HEARTBEAT)
    address = {"redis": "redis", "folder": islands.shared / "storage"}.get(form)
    if form == "s3":
        address = f"s3://bucket/{islands.redis.port}"
        islands.env |= request.getfixturevalue("s3").env
        for name, value in request.getfixturevalue("s3").env.items():
            monkeypatch.setenv(name, value)

    def start(*options):
        islands.dispatcher("--storage", address, *options)
        islands.leader()

    islands.start, islands.form, islands.address = start, form, address
    islands.project = write(islands.folder / "project", {"steps.py": STEPS})
    return islands


everywhere = pytest.mark.parametrize("world", FORMS, indirect=True)


def storage(world):
    return world.client.session.storage


def blobs(world):
    return {*storage(world).locate().store.names()}


def used(world):
    return storage(world).ledger.account().used


@everywhere
def test_files_logs_and_results_pass_through_and_go_with_the_last_run(world):
    world.start()
    world.island(2, "-q", "one")
    world.island(2, mounts=False)
    graph = f"""
        tasks:
          file: {{run: 'head -c {2 * CHUNK + 5} /dev/urandom > big; sha256sum big > sum; seq 400000', queue: one}}
          grow: {{dependsOn: file, run: 'sha256sum -c sum; echo $DAGDISPATCH_ITEM >> big; sha256sum big > sum', mutex: db, forEach: [1, 2, 3, 4]}}
          big: {{call: 'steps:noise', args: [{CHUNK + 1}], queue: one}}
          words: {{call: 'steps:words', args: [100000], queue: one}}
          lengths: {{dependsOn: [big, words], call: 'steps:length', args: ['${{{{ results.big }}}}']}}
          lazily: {{dependsOn: big, call: 'steps:by_context'}}
          last: {{dependsOn: words, run: [echo, '${{{{ results.words[-1] }}}}'], when: '${{{{ results.words[0] }}}}'}}
          inputs: {{dependsOn: [words, big], run: 'cp $DAGDISPATCH_INPUTS $DAGDISPATCH_OUTPUT'}}
    """
    run = world.finish(world.project, graph)
    assert run.logs("file") == b"".join(b"%d\n" % n for n in range(1, 400001))
    assert run.result("lengths") == run.result("lazily") == CHUNK + 1
    assert len(run.result("big", unpickle=True)) == CHUNK + 1
    assert run.logs("last") == b"word 99999\n"
    assert run.result("inputs")["words"]["result"] == run.result("words")
    with pytest.raises(RefusedError, match=r"\(bytes, 4 MiB\) has no JSON form"):
        run.result("big")
    assert used(world) < 5.5 * CHUNK  # Four tasks added to the file, and it is there once.
    assert world.client.doctor().warnings == []

    again = world.finish(world.project, graph, resume=run.id)
    run.delete()
    wait_until(
        lambda: not storage(world).ledger.pin_count(world.client.session.keys.run(run.id).meta)
    )
    delete_unused(storage(world), 0)
    assert again.pull(to=world.folder / "pulled").written == ["big", "sum"]
    assert len(again.result("words")) == 100000
    again.delete()
    wait_until(lambda: not blobs(world))
    assert used(world) == 0
    with world.redis.client() as redis:
        assert redis.keys("*pins*") == redis.keys("*blob*") == []


@everywhere
def test_a_damaged_or_missing_blob_fails_only_what_reads_it(world):
    world.start()
    world.island()
    graph = """
        tasks:
          big: {call: 'steps:noise', args: [200000]}
          gate: {external: true, dependsOn: big}
          reads: {dependsOn: gate, call: 'steps:length', args: ['${{ results.big }}']}
          state: {dependsOn: [gate, big], call: 'steps:state'}
          command: {dependsOn: [gate, big], run: 'true'}
    """
    run = world.submit(world.project, graph)
    snapshot, store = blobs(world), storage(world).locate().store
    wait_until(lambda: run.task("big").state == "success")
    name = world.client.session.runs.reader.result(run.id, "big").pickle_in
    store.put(name, b"rot")
    run.mark("gate", "success")
    assert run.wait(60).state == "failed"
    assert f"{name} in storage is damaged" in run.task("reads").error
    assert (run.result("state"), run.task("command").state) == ("success", "success")
    run.retry("big")
    run.mark("gate", "success", wait=60)
    assert (run.wait(60).state, run.result("reads")) == ("success", 200000)
    for name in snapshot:
        store.delete(name)
    with pytest.raises(StorageError, match="is gone from storage"):
        run.pull(to=world.folder / "pulled")
    assert not (world.folder / "pulled").exists()


@everywhere
def test_over_budget_the_oldest_finished_runs_lose_their_bytes_but_never_in_vain(world):
    world.start("--storage-limit", "16MiB")
    world.island()
    graph = "[{id: a, run: 'head -c %d /dev/urandom > out; seq 100000'}]"
    old, newer = (world.finish(world.project, graph % 6e6) for _ in range(2))
    hopeless = world.finish(world.project, graph % 18e6, state="failed")
    assert "no room for it within its budget of 16 MiB" in hopeless.task("a").error
    assert old.pull(to=world.folder / "old").written == ["out"]

    world.finish(world.project, graph % 6e6)
    assert used(world) <= 16 << 20
    assert newer.pull(to=world.folder / "newer").written == ["out"]
    for refused in (old.pull, lambda: old.retry("a")):
        with pytest.raises(RefusedError, match="over its budget"):
            refused()
    logs = world.cli("logs", "a", "--run", old.id)
    assert "over its budget" in logs.stderr
    assert logs.stdout.startswith("1\n") and logs.stdout.endswith("\n100000\n")

    delete_unused(storage(world), 0)  # Or the leader might, between the two readings.
    before = used(world), len(world.client.runs())
    write(world.project, {"huge.bin": os.urandom(17 << 20)})
    refused = world.cli("submit", world.project / "graph.yaml", "--ship")
    assert (refused.returncode, '"huge.bin" (17 MiB)' in refused.stderr) == (2, True)
    assert (used(world), len(world.client.runs())) == before


@everywhere
def test_a_log_can_be_followed_whole_while_it_is_written(world):
    world.start()
    world.island()
    script = f"seq 600000; {until_opened('on')}; seq 600001 900000"
    run = world.client.submit(Graph().add_node("a", run=script))
    seen = b""
    for part in run.follow_logs("a"):
        if (seen := seen + part).endswith(b"\n600000\n"):
            world.marks.open("on")
    assert seen == b"".join(b"%d\n" % n for n in range(1, 900001))


@pytest.mark.parametrize("world", ["redis"], indirect=True)
def test_in_redis_a_log_is_cut_and_moving_away_loses_nothing(world):
    with world.redis.client() as redis:
        redis.config_set("maxmemory", 64 << 20)
    first = world.dispatcher()
    world.island()
    graph = "[{id: a, run: 'seq 300000 | tee out'}]"
    cut = world.finish(world.project, graph)
    logs = world.cli("logs", "a", "--run", cut.id)
    assert "an attempt keeps 1 MiB" in logs.stderr and "--storage" in logs.stderr
    assert len(logs.stdout) == (1 << 20) + (192 << 10)

    first.terminate()
    world.dispatcher("--storage", f"file://{world.shared}/storage")
    wait_until(lambda: storage(world).ledger.account().url)
    assert cut.pull(to=world.folder / "pulled").written == ["out"]
    assert (
        world.finish(world.project, graph).logs("a") == (world.folder / "pulled/out").read_bytes()
    )
    refused = world.cli("dispatcher", "--storage", world.folder / "elsewhere")
    assert (refused.returncode, "Keep that address" in refused.stderr) == (2, True)
    assert not (world.folder / "elsewhere").exists()


@pytest.mark.parametrize("world", FORMS[1:], indirect=True)
def test_a_worker_that_cannot_reach_storage_takes_only_what_does_not_need_it(world):
    world.start()
    wrong = {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}
    blind = world.island(1, sees=[], env=wrong)
    shipped = world.submit(world.project, "[{id: a, run: ls, mutex: m, forEach: [1, 2]}]")
    plain = world.client.submit(Graph().add_node("b", run="seq 100000", mutex="m"))
    assert plain.wait(60).state == "success"
    assert b"bytes cut: Storage" in plain.logs("b")
    wait_until(lambda: "takes no jobs of shipped runs" in str(shipped.why("a[0]")))
    told = world.cli("doctor").stdout + world.cli("workers").stdout + blind.log.read_text()
    assert told.count("no jobs of shipped runs") == 3
    assert "a-wrong-secret" not in told
    world.island(1)
    assert shipped.wait(60).state == "success"
    assert [shipped.task(f"a[{n}]").attempts for n in (0, 1)] == [1, 1]


@pytest.mark.parametrize("world", FORMS[2:], indirect=True)
def test_an_outage_costs_no_attempt_and_none_of_a_timeout(world, s3):
    with closing(Proxy(s3.port)) as proxy:
        world.start()
        world.island(1, "-q", "one")
        world.island(1, env=s3.env_for(proxy.port))
        graph = f"""
            tasks:
              a: {{run: 'echo a > a; {until_opened("a")}', timeout: 60}}
              b: {{dependsOn: a, run: 'cat a; echo b > b', queue: one}}
              gate: {{dependsOn: b, external: true}}
              c: {{dependsOn: gate, run: 'cat b', timeout: 1, onLost: fail}}
        """
        run = world.submit(world.project, graph)
        wait_until(lambda: run.task("a").state == "running" and world.marks.path.exists())
        wait_until(lambda: [*world.folder.glob("island-*/dagdispatch-worker-*/slots-*/*/work/a")])
        proxy.refuse()
        world.marks.open("a")
        wait_until(lambda: b"waiting for storage" in run.logs("a"))
        proxy.heal()
        wait_until(lambda: run.task("b").state == "success")
        proxy.refuse()
        run.mark("gate", "success")
        wait_until(lambda: run.task("c").state == "pending" and "no jobs" in str(run.why("c")))
        proxy.heal()
        assert run.wait(60).state == "success"
        assert [run.task(task).attempts for task in "abc"] == [1, 1, 1]


def test_a_full_disk_fails_the_task_with_its_cause_and_leaves_nothing_half_stored(world):
    world.start()
    (root,) = world.address.iterdir()
    world.island(limit_files=1 << 20)
    graph = "[{id: a, run: 'for n in 1 2 3; do head -c 400000 /dev/urandom > f; mv f x$n; done'}]"
    run = world.finish(world.project, graph, state="failed")
    assert "cannot be written: File too large" in run.task("a").error
    delete_unused(storage(world), 0)
    assert [*(root / "partial").iterdir()] == []
    assert len(blobs(world)) == storage(world).ledger.count() == 2


@pytest.mark.parametrize("world", FORMS[:2], indirect=True)
def test_work_that_the_server_forgot_is_adopted_only_with_its_blobs(world):
    world.start()
    world.island()
    graph = """
        tasks:
          gate: {run: '%s'}
          a: {dependsOn: gate, run: 'echo start a >> $MARKS; date +%%N | tee a'}
          b: {dependsOn: a, run: 'cat a; touch b'}
          last: {dependsOn: b, external: true}
    """
    run = world.submit(world.project, graph % until_opened("go"))
    wait_until(lambda: run.task("gate").state == "running")
    checkpoint = world.redis.checkpoint()
    world.marks.open("go")
    wait_until(lambda: run.task("b").state == "success")
    world.redis.roll_back(checkpoint)
    run.mark("last", "success", wait=60)
    assert run.wait(60).state == "success"
    assert world.marks.started() == ["a"] * (2 if world.form == "redis" else 1)
    find_orphans(storage(world), 0)
    delete_unused(storage(world), 0)
    run.pull(to=world.folder / "pulled")
    assert run.logs("a") == run.logs("b") == (world.folder / "pulled/a").read_bytes()


def test_namespaces_that_share_an_address_leave_each_others_blobs(world):
    world.start()
    other = world.dispatcher("--namespace", "other", "--storage", world.address)
    wait_until(lambda: "Leading" in other.log.read_text())  # It records its storage before that.
    assert len([*world.address.iterdir()]) == 2
    write(world.project, {"graph.yaml": "[{id: a}]"})
    words = "submit", world.project / "graph.yaml", "--ship"
    assert world.cli(*words).returncode == world.cli(*words, "--namespace", "other").returncode == 0
    world.client.run().delete()
    wait_until(lambda: not blobs(world))
    find_orphans(storage(world), 0)
    delete_unused(storage(world), 0)
    assert len([*world.address.glob("other-*/?/*")]) == 2


def test_a_blob_that_is_being_deleted_is_stored_again_only_afterwards(world):
    world.start()
    ledger, data = storage(world).ledger, random.randbytes(100)
    with Writer(storage(world)) as writer:
        name = writer.add(data)
    assert ledger.condemn(0, 60) == [name]
    assert ledger.pin("anyone", {name: 100}, 60, ledger.account().id) < 0
    ledger.forget([name])
    assert ledger.pin("anyone", {name: 100}, 60, ledger.account().id) == 0
    assert ledger.condemn(0, 60) == []


def test_a_bare_rq_worker_runs_a_shipped_graph(fleet):
    fleet.dispatcher("--storage", fleet.folder / "storage")
    fleet.leader()
    fleet.env["TMPDIR"] = str(fleet.folder)
    fleet.stock_worker()
    graph = "[{id: a, run: 'cp sent made'}, {id: b, dependsOn: a, run: cat made}]"
    assert (
        Islands.submit(fleet, fleet.folder / "p", graph, {"sent": "x"}).wait(60).state == "success"
    )
    assert fleet.client.run().logs("b") == b"x"
    wait_until(lambda: not [*fleet.folder.glob("dagdispatch-worker-*/slots-*")])


def test_a_new_retention_applies_to_runs_that_have_ended(fleet):
    first = fleet.dispatcher(env={"DAGDISPATCH_RETENTION": "3600"})
    run = fleet.client.submit(Graph().add_node("a"))
    assert run.wait(60).state == "success"
    first.terminate()
    fleet.dispatcher(env={"DAGDISPATCH_RETENTION": "0.1"})
    wait_until(lambda: not fleet.client.runs())


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--storage", "s3://key:hunter2@bucket"], "takes no credentials"),
        (["--storage", "ftp://host/x"], "not an address of storage"),
        (["--storage", "/proc/nowhere"], "/proc/nowhere"),
        (["--storage-limit", "lots"], "not a size"),
    ],
)
def test_a_wrong_setting_is_refused_and_not_recorded(fleet, words, told):
    refused = fleet.cli("dispatcher", *words)
    assert refused.returncode in (2, 3)
    assert told in refused.stderr
    assert "hunter2" not in refused.stderr and "Traceback" not in refused.stderr
    assert fleet.client.session.storage.ledger.account()[:3] == ("", "", 0)


def test_a_local_run_keeps_whole_logs_and_large_results_until_it_is_deleted(laptop):
    laptop.write("steps.py", STEPS)
    tasks = {
        "loud": {"run": "seq 500000"},
        "big": {"call": "steps:noise", "args": [2000000]},
        "use": {"call": "steps:length", "args": ["${{ results.big }}"], "dependsOn": "big"},
        "lacks": {"run": "true", "outputs": ["absent"], "allowFailure": True},
    }
    laptop.write("graph.yaml", json.dumps({"ship": True, "tasks": tasks}))
    run = laptop.json("submit", "graph.yaml", "--pull")["run"]
    assert laptop.cli("logs", "loud").stdout == "".join(f"{n}\n" for n in range(1, 500001))
    found = laptop.tasks(run)
    assert (found["big"]["result"], found["use"]["result"]) == ("<bytes, 1.9 MiB>", 2000000)
    assert found["lacks"]["error"] == 'it did not make its output "absent"'
    assert [*laptop.home.glob("server/storage/*/?/*")]
    laptop.cli("delete", "--run", run)
    assert [*laptop.home.glob("server/storage/*/?/*")] == []


def test_doctor_and_the_metrics_tell_of_storage_and_of_shared_folders_that_differ(world):
    world.start("--storage-limit", "1M")
    for name in ("one", "one", "another"):
        assert not any("--shared-dir" in each for each in world.client.doctor().warnings)
        world.worker(1, "--shared-dir", world.folder / name)
    world.finish(world.project, "[{id: a}]", {"data": os.urandom(950_000)})
    metrics = {
        m.name: m.samples[0].value
        for m in StoreCollector(world.client.session).collect()
        if m.samples
    }
    assert (
        950_000
        < metrics["dagdispatch_storage_bytes"]
        < metrics["dagdispatch_storage_limit_bytes"]
        == 1e6
    )
    for blob in world.address.glob("*/?/*"):
        blob.unlink()
    told = " ".join(world.client.doctor().warnings)
    assert all(words in told for words in ("of its 976.6 KiB", "lacks 1", "another --shared-dir"))
