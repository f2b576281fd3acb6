"""A real Sentinel promotes a replica that is behind, while the old master goes on answering."""

import subprocess
from contextlib import suppress

import pytest
import redis

from dagdispatch import Client
from tests.support.faults import HEARTBEAT, finish, gated, started
from tests.support.marks import script
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer, free_port, server_program
from tests.support.waiting import wait_until


class Pair:
    """The fleet's server as master, with a replica and a Sentinel."""

    def __init__(self, fleet):
        master, self.port = fleet.redis, free_port()
        master.client().config_set("repl-diskless-sync-delay", 0)
        self.replica = RedisServer(
            fleet.folder / "replica", "--replicaof", "127.0.0.1", master.port
        )
        wait_until(lambda: self.replica.client().info()["master_link_status"] == "up")
        settings = fleet.folder / "sentinel.conf"
        settings.write_text(
            f"port {self.port}\nbind 127.0.0.1\nrequirepass watch\n"
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
        )
        command = [server_program(), settings, "--sentinel"]
        self.process = subprocess.Popen(command, cwd=fleet.folder, stdout=subprocess.DEVNULL)
        self.sentinel = redis.Redis.from_url(f"redis://:watch@127.0.0.1:{self.port}")
        self.url = f"redis+sentinel://127.0.0.1:{self.port}/main?sentinel_password=watch"
        self._master = master
        wait_until(self._knows_replica)
        # A Sentinel that was held up for 2 s would do nothing for the next 30.
        self.sentinel.execute_command(
            "SENTINEL", "DEBUG", "tilt-trigger", 600_000, "tilt-period", 1
        )

    def _knows_replica(self):
        with suppress(redis.ConnectionError):
            replicas = self.sentinel.sentinel_slaves("main")
            return replicas and replicas[0]["master-link-status"] == "ok"

    def stop_replicating(self):
        assert self._master.client().wait(1, 20_000) == 1
        self.replica.client().config_set("masterauth", "wrong")
        self.replica.client().config_set("masteruser", "nobody")
        self._master.client().client_kill_filter(_type="replica")

    def fail_over(self):
        self.sentinel.sentinel_failover("main")
        wait_until(lambda: self.sentinel.sentinel_master("main")["port"] == self.replica.port)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.replica.kill()


@pytest.fixture
def pair(fleet):
    pair = Pair(fleet)
    fleet.quick_clocks(HEARTBEAT)
    fleet.env["DAGDISPATCH_REDIS_URL"] = pair.url
    fleet.client = Client(pair.url)
    yield pair
    pair.close()


def submitted_and_then_forgotten(fleet, pair, graph):
    fleet.dispatcher()
    fleet.leader()
    run = fleet.client.submit(graph)
    wait_until(lambda: fleet.redis.client().hget(fleet.client.session.keys.meta, "server"))
    pair.stop_replicating()
    return run


def locks_after_recovery(fleet, server):
    """A recovery is stored once the server is accepted. The dispatcher's log tells of it sooner."""
    keys = fleet.client.session.keys

    def read():
        with suppress(redis.ConnectionError):  # Sentinel drops the clients of a new master.
            if server.hget(keys.meta, "server") == str(server.info()["run_id"]).encode():
                return [server.hkeys(keys.locks)]
        return None

    [locks] = wait_until(read, what="the recovery")
    fleet.client.close()
    return locks


@pytest.mark.parametrize("kind", ["ours", "stock"])
def test_forgotten_work_is_adopted_and_everyone_leaves_the_old_master(fleet, pair, kind):
    graph = gated(mutex=["db"]).add_node("b", run=script(), depends_on=["a"])
    if kind == "ours":
        graph = graph.add_node("done", run=script('echo 7 > "$DAGDISPATCH_OUTPUT"'))
        graph = graph.depends_on("a", "done")
    run = submitted_and_then_forgotten(fleet, pair, graph)
    if kind == "ours":
        fleet.worker(1)
    else:
        sentinel = {
            "INSTANCES": [("127.0.0.1", pair.port)],
            "MASTER_NAME": "main",
            "SENTINEL_KWARGS": {"password": "watch"},
        }
        (fleet.folder / "settings.py").write_text(f"SENTINEL = {sentinel}")
        fleet.spawn("rq.cli", "worker", "-c", "settings")
    wait_until(lambda: "a" in fleet.marks.started())
    assert not pair.replica.client().exists(fleet.client.session.keys.run(run.id).records)
    pair.fail_over()
    assert locks_after_recovery(fleet, pair.replica.client()) == [b"db"]
    fleet.worker(1)
    finish(fleet, run, graph)
    assert kind == "stock" or run.result("done") == 7


def test_a_grant_is_not_given_twice_though_its_holder_is_forgotten_and_cut_off(fleet, pair):
    run = submitted_and_then_forgotten(fleet, pair, gated(mutex=["db"]))
    proxy = Proxy(fleet.redis.port)
    fleet.worker(1, "--redis-url", proxy.url)
    started(fleet, 1)
    fleet.worker(1)
    pair.fail_over()
    proxy.black_hole()
    started(fleet, 2)
    fleet.client.close()
    finish(fleet, run, "aa")
    proxy.close()
