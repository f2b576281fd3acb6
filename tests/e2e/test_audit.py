"""The audit is silent about a healthy, moving system, and names each kind of planted damage."""

import json
import signal
import threading

import pytest

from dagdispatch import Graph, load
from dagdispatch.audit.invariants import check_run
from dagdispatch.audit.reading import AuditReader
from dagdispatch.state.server import Server
from dagdispatch.state.snapshot import RunSnapshot
from tests.support.fleet import Fleet
from tests.support.marks import script, until_opened
from tests.support.waiting import wait_until

BUSY = """
caps: {few: 2}
budgets: {gb: 4}
defaults: {retryDelay: 0.05}
tasks:
  list: {call: "tests.support.marks:marked", args: {result: [1, 2, 3, 4, 5, 6]}}
  each: {run: "true", forEach: list, category: few, dependsOn: list}
  locked: {run: "true", mutex: [m, n], resources: {gb: 3}, matrix: {i: [1, 2, 3, 4, 5, 6]}}
  tiny: {call: "os:getpid", matrix: {i: [%s], j: [%s]}}
  bad: {run: "false", retries: 2}
  blocked: {run: "true", dependsOn: bad}
  tolerated: {run: "false", allowFailure: true}
  handler: {run: "true", dependsOn: [bad, locked], trigger: one_failed}
  never: {run: "true", dependsOn: tolerated, trigger: all_failed}
  join: {dependsOn: [each, tiny, tolerated]}
  last: {run: "while [ -e hold ]; do sleep 0.02; done", finally: true}
""" % ((", ".join(map(str, range(60))),) * 2)


def test_a_moving_system_raises_no_alarm(fleet):
    (fleet.folder / "busy.yaml").write_text(BUSY)
    fleet.start(3)
    runs = [fleet.client.submit(load(fleet.folder / "busy.yaml")) for _ in range(2)]
    for turn in ("as submitted", "retried"):
        assert fleet.audit() == []
        while fleet.client.session.runs.active():
            assert fleet.audit() == []
        assert [run.status().state for run in runs] == ["failed", "failed"]
        if turn == "retried":
            (fleet.folder / "hold").touch()  # A run that has ended cannot be cancelled.
        runs[0].retry()
    runs[0].cancel()
    (fleet.folder / "hold").unlink()
    runs[0].wait(60)
    assert fleet.audit() == []


def test_tasks_that_move_during_the_scan_are_counted_as_of_its_end(fleet, monkeypatch):
    graph = Graph().add_node("a", run=until_opened("go")).add_node("b", depends_on=["a"])
    run, session = fleet.start().client.submit(graph), fleet.client.session
    wait_until(lambda: run.status().counts["running"])
    read_records = RunSnapshot.read_records

    def read_then_finish(picture):
        read_records(picture)
        fleet.marks.open("go")
        run.wait(60)

    monkeypatch.setattr(RunSnapshot, "read_records", read_then_finish)
    (seen,) = AuditReader(session.server, session.channel).runs_at([run.id])
    assert seen.moved == {"a", "b"}
    assert list(check_run(seen)) == []


class Scene:
    """A run held still, whose dispatcher is frozen but still counts as the leader."""

    def __init__(self, fleet):
        self.fleet, self.redis, self.keys = fleet, fleet.redis.client(), Server(fleet.url).keys
        fleet.start(3)
        file = fleet.folder / "scene.json"
        hold = {"run": script(until_opened("never")), "mutex": "db", "category": "few"}
        tasks = {
            "done": {"run": "true"},
            "holder": hold | {"dependsOn": "done"},
            "waiter": {"run": "true", "category": "few", "dependsOn": "done", "weight": -1},
            "later": {"run": "true", "dependsOn": "holder"},
        }
        file.write_text(json.dumps({"caps": {"few": 1}, "tasks": tasks}))
        self.id = fleet.client.submit(load(file)).id
        self.run = self.keys.run(self.id)
        wait_until(lambda: fleet.client.run(self.id).task("holder").state == "running")
        wait_until(self._used)
        wait_until(lambda: any(worker.running for worker in fleet.client.workers()))
        leader = self.redis.get(self.keys.leader)
        for process in fleet.processes:
            process.send_signal(signal.SIGSTOP)
        self.redis.set(self.keys.leader, leader)
        self.token, self.ticket = self.redis.hgetall(self.keys.jobs).popitem()
        self.saved = {key: self.redis.dump(key) for key in self.redis.scan_iter()}

    def _used(self):
        return b'"few",1.0,1.0' in (self.redis.hget(self.keys.meta, "limits") or b"")

    def restore(self):
        self.redis.flushall()
        for key, dump in self.saved.items():
            if dump:
                self.redis.restore(key, 0, dump)

    def record(self, task, *record):
        self.redis.hset(
            self.run.records, task, json.dumps([*record, *["", 0, *[None] * 5][len(record) :]])
        )

    def replace(self, key, field, old, new):
        text = self.redis.hget(key, field).decode()
        assert old in text
        self.redis.hset(key, field, text.replace(old, new))

    def second_job(self):
        ticket = json.loads(self.ticket)
        ticket[0], ticket[3], ticket[4] = "second", ["waiter"], ticket[4] + 1
        self.redis.hset(self.keys.jobs, "second", json.dumps(ticket))
        self.record("waiter", "queued")

    def spare_job(self):
        self.redis.rpush(self.keys.claimable("default"), "dagdispatch-spare")
        self.redis.hset(self.keys.rq.job("spare"), "assignment", "[]")

    def finish_all(self):
        self.redis.delete(self.keys.jobs, self.keys.locks)
        for task in ("holder", "waiter", "later"):
            self.record(task, "success")


DAMAGE = {
    "a recount gives": lambda s: s.replace(s.run.meta, "counts", '"success":1', '"success":2'),
    '"holder" is running, and has 0 jobs': lambda s: s.redis.delete(s.keys.jobs),
    '"holder" is success, yet job': lambda s: s.record("holder", "success"),
    "on no queue and with no live worker": lambda s: s.redis.delete(s.keys.leases),
    "stands for no task in flight": Scene.spare_job,
    '"db" is not locked for job': lambda s: s.redis.delete(s.keys.locks),
    '"other" is locked by ghost': lambda s: s.redis.hset(s.keys.locks, "other", "ghost"),
    "without all that it needs": lambda s: s.replace(s.keys.jobs, s.token, '["db"]', "[]"),
    'takes cap "few" to 2, past its limit of 1': Scene.second_job,
    'takes mutex "db" to 2': Scene.second_job,
    'counts 3 of cap "few"': lambda s: s.replace(s.keys.meta, "limits", "1.0,1.0", "1.0,3.0"),
    '"later" is success, against its trigger rule': lambda s: s.record("later", "success"),
    '"later" is blocked, against its trigger rule': lambda s: s.record("later", "blocked"),
    '"holder" is running, against its': lambda s: s.record("done", "success", 1, 1, 1, 9e9),
    "nothing in it can move": Scene.finish_all,
    '"waiter" is ready and fits': lambda s: s.replace(s.run.meta, "info", '"few":1', '"few":2'),
    '"later" waits for nothing': lambda s: s.record("holder", "failed"),
    "is not listed as unfinished": lambda s: s.redis.delete(s.keys.active),
    "has ended or is gone": lambda s: s.redis.delete(s.keys.active),
    "but is not stored": lambda s: s.redis.sadd(s.keys.active, "gone"),
    "but the run has ended": lambda s: s.replace(s.run.meta, "header", "null,{},", "1.0,{},"),
}


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("scene"))
    try:
        yield Scene(fleet)
    finally:
        fleet.close()


@pytest.fixture
def scene(frozen):
    frozen.restore()
    return frozen


def test_each_kind_of_damage_is_named(scene):
    assert scene.fleet.audit(patience=0) == []
    for words, damage in DAMAGE.items():
        scene.restore()
        damage(scene)
        violations = scene.fleet.audit(patience=0)
        assert any(words in violation for violation in violations), (words, violations)


def test_what_passes_by_itself_is_not_reported(scene):
    DAMAGE['"waiter" is ready and fits'](scene)
    mend = threading.Timer(0.5, scene.replace, [scene.run.meta, "info", '"few":2', '"few":1'])
    mend.start()
    assert scene.fleet.audit(patience=60) == []
    mend.join()


def test_a_task_held_back_on_purpose_is_no_stall(scene):
    for hold_back in (
        lambda: scene.fleet.client.set_cap("few", 1),
        lambda: scene.replace(scene.run.meta, "header", '"running"', '"paused"'),
        lambda: scene.replace(scene.keys.meta, "limits", "null", '["run", "task"]'),
    ):
        scene.restore()
        DAMAGE['"waiter" is ready and fits'](scene)
        hold_back()
        assert scene.fleet.audit(patience=0) == []


def test_doctor_fails_on_a_violation_and_not_on_a_warning(scene):
    scene.redis.delete(scene.keys.leader)
    done = scene.fleet.cli("doctor")
    assert (done.returncode, "warning: No dispatcher leads" in done.stdout) == (0, True)
    scene.redis.delete(scene.keys.locks)
    done = scene.fleet.cli("doctor", "--json")
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (1, False)


def test_doctor_warns_of_each_dangerous_setting(fleet):
    redis = fleet.redis.client()

    def warnings(*command):
        redis.execute_command(*command)
        return " ".join(fleet.client.doctor().warnings)

    assert warnings("PING") == ""
    assert "appendfsync is no" in warnings("CONFIG", "SET", "appendfsync", "no")
    assert "append-only file is off" in warnings("CONFIG", "SET", "appendonly", "no")
    fleet.client.submit(Graph().add_node("a"))
    redis.set("ballast", "x" * 20_000_000)
    assert "of maxmemory" in warnings("CONFIG", "SET", "maxmemory", "25mb")
    redis.delete("ballast")
    assert "evicts keys" in warnings("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    assert "INFO is forbidden" in warnings("ACL", "SETUSER", "default", "-info")
