"""The released code itself leaves runs behind, and this code takes them over."""

import json
import subprocess
from contextlib import closing

import pytest

from dagdispatch import ServerError, load
from dagdispatch.state.migration import migrate
from tests.stored_format import dump
from tests.support.proxy import Proxy
from tests.support.released import unpack_released
from tests.support.waiting import wait_until

FILES = {
    "child.yaml": "[{id: x, call: 'builtins:abs', args: [-7]}, {id: y, run: 'true', dependsOn: x}]",
    "done.yaml": "[{id: sub, graph: child.yaml}, {id: say, run: 'echo hi', cache: {}}]",
    "item.yaml": """
        params: {n: 0}
        tasks:
          put: {run: 'echo $DAGDISPATCH_PARAM_N >> $DAGDISPATCH_RUN_DIR/n'}
          get: {dependsOn: put, run: 'test -e open; cat $DAGDISPATCH_RUN_DIR/n > $DAGDISPATCH_OUTPUT'}
    """,
    "items.yaml": "[{id: each, forEach: [1, 2], graph: item.yaml, params: {n: '${{ item }}'}}]",
    "open.yaml": """
        tasks:
          each: {call: 'builtins:abs', args: ['${{ item }}'], forEach: [-1, -2]}
          wait:
            run: touch began; until [ -e open ]; do sleep 0.05; done
            dependsOn: each
            mutex: door
            inputs: mine
          sub: {graph: child.yaml, dependsOn: wait}
    """,
}


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The variables that make Python run the released code."""
    folder = tmp_path_factory.mktemp("released")
    try:
        unpack_released(folder)
    except subprocess.CalledProcessError:
        pytest.skip("this copy does not have the project's history")
    return {"PYTHONPATH": str(folder / "src")}


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


@pytest.fixture
def old(fleet, released):
    """The released dispatcher and worker, a finished and an unfinished run, and a schedule."""
    fleet.quick_clocks()
    processes = fleet.dispatcher(env=released), fleet.worker(1, env=released)

    def cli(*words):
        done = fleet.cli(*words, env=fleet.env | released)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    done = json.loads(cli("submit", "done.yaml", "--key", "k", "--json"))["run"]
    unfinished = cli("submit", "open.yaml", "--detach")
    cli("schedule", "add", "done.yaml", "--cron", "@yearly", "--name", "yearly")
    cli("cap", "db", "3")
    wait_until((fleet.folder / "began").exists)
    return processes, fleet.client.run(done), fleet.client.run(unfinished)


def assert_all_is_kept(fleet, done, unfinished):
    from tests.e2e.test_schedules import make_due

    client = fleet.client
    (fleet.folder / "open").touch()
    assert unfinished.wait(60).state == "success"
    assert (unfinished.result("each"), unfinished.result("sub")) == ([1, 2], {"x": 7, "y": None})
    assert unfinished.task("wait").task.attrs == {"inputs": "mine"}
    assert done.logs("say") == b"hi\n"
    assert client.submit(load(fleet.folder / "done.yaml"), key="k").id == done.id
    done.retry(["sub", "say"])
    assert (done.wait(60).state, done.task("say").cached) == ("success", False)
    assert {cap.name: cap.operator for cap in client.caps()} == {"db": 3}
    make_due(client, "yearly", 2001)
    wait_until(lambda: [run.state for run in client.runs()] == ["success"] * 3)
    assert fleet.audit() == []


def test_the_new_dispatcher_waits_for_the_released_processes_and_then_migrates(
    fleet, old, released
):
    (dispatcher, worker), done, unfinished = old
    new = fleet.dispatcher()
    fleet.spawn("dagdispatch", "worker")
    wait_until(lambda: f"(pid {worker.pid})" in new.log.read_text())
    wait_until(lambda: f"(pid {dispatcher.pid})" in new.log.read_text())
    assert done.status().state == "success"
    with pytest.raises(ServerError, match="earlier format"):
        fleet.client.submit(load(fleet.folder / "done.yaml"))
    dispatcher.terminate()
    worker.kill()
    assert_all_is_kept(fleet, done, unfinished)
    assert fleet.cli("worker", env=fleet.env | released).returncode == 3


class KilledError(Exception):
    pass


def test_a_migration_may_be_cut_off_after_any_call(fleet, old):
    processes, done, unfinished = old
    for process in processes:
        process.kill()
    redis, session = fleet.redis.client(decode_responses=True), fleet.client.session
    wait_until(lambda: max(session.fleet().leases.values()) < session.channel.now())
    redis.delete(*redis.keys("rq:*"))
    before, outcomes = dump.read(redis), []

    def migrate_for(calls):
        channel, left = session.server.channel(), iter(range(calls))
        send = channel.call

        def call(*args):
            if next(left, None) is None:
                raise KilledError
            return send(*args)

        channel.call = call
        try:
            return migrate(channel, session.keys) == []
        except KilledError:
            return False

    for calls in range(1000):
        redis.flushall()
        dump.write(redis, before)
        whole = migrate_for(calls)
        assert migrate_for(1000)
        outcomes.append({key: entry["value"] for key, entry in dump.read(redis).items()})
        if whole:
            break
    assert len(outcomes) > 10 and all(each == outcomes[0] for each in outcomes)

    # And for real: the dispatcher hears no more once it has deleted some of many cache entries.
    redis.flushall()
    dump.write(redis, before)
    redis.mset({session.keys.cache(str(n)): "{}" for n in range(5000)})
    with closing(Proxy(fleet.redis.port)) as proxy:
        proxy.rewrite = lambda reply: reply if redis.dbsize() >= 5000 else b""
        first = fleet.dispatcher("--redis-url", proxy.url)
        wait_until(lambda: redis.dbsize() < 5000)
        first.kill()
        first.wait()
    assert redis.hget(session.keys.meta, "format") == "1 to 2"
    fleet.start(1)
    assert_all_is_kept(fleet, done, unfinished)


def test_a_local_home_is_migrated_by_the_first_command(laptop, released):
    laptop.env["DAGDISPATCH_HEARTBEAT"] = "0.25"
    done = laptop.json("submit", "done.yaml", **released)["run"]
    laptop.cli("submit", "items.yaml", "--key", "items", code=1, **released)
    unfinished = laptop.detach("open.yaml", **released)
    wait_until((laptop.folder / "began").exists)
    assert laptop.json("status", "--run", done)["state"] == "success"
    assert "An earlier version still uses" in laptop.cli("submit", "done.yaml", code=3).stderr
    laptop.close()
    laptop.await_quiet()
    (laptop.folder / "open").touch()
    laptop.cli("retry", "--run", unfinished, "--current-env")
    assert laptop.tasks(unfinished)["sub"]["result"] == {"x": 7, "y": None}
    assert (
        laptop.json("retry", "--run", done, "--from", "sub", "--current-env")["state"] == "success"
    )
    resumed = laptop.json("submit", "items.yaml", "--resume", "items")["run"]
    assert [each["get"] for each in laptop.tasks(resumed)["each"]["result"]] == [1, 2]
