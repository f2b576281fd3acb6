"""What an earlier release stored must open in this one. Never edit a snapshot to pass."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

from dagdispatch import Graph
from dagdispatch.state.keys import FORMAT
from dagdispatch.state.migration import migrate
from tests.stored_format import dump
from tests.support.waiting import wait_until


@pytest.fixture(params=range(1, FORMAT + 1))
def format_(request):
    return request.param


@pytest.fixture
def runs(fleet, format_):
    """The snapshot's runs by name, on a server that holds it."""
    text = Path(dump.__file__).with_name(f"format-{format_}.json").read_text()
    snapshot = json.loads(dump.as_of_now(text, json.loads(text)["taken"]))
    with fleet.redis.client(**dump.AS_TEXT) as redis:
        dump.write(redis, snapshot["keys"])
    return {name: fleet.client.run(id) for name, id in snapshot["runs"].items()}


def test_a_snapshot_opens_whole(fleet, runs, format_):
    client, succeeded, failed = fleet.client, runs["succeeded"], runs["failed"]
    assert len(client.runs()) == (7 if format_ == 1 else 10)
    for run in runs.values():
        assert all(run.why(task) for task in run.tasks())
        assert run.overview() and run.report()
    states = [runs[name].status().state for name in ("succeeded", "failed", "running", "paused")]
    assert states == ["success", "failed", "running", "paused"]
    assert (succeeded.result("each"), succeeded.result("grid")) == ([1, 2], ["1", "2"])
    assert succeeded.logs("greet").decode() == "héllo world\n"
    assert succeeded.task("never").state == "skipped"
    assert "each[1]" in {event.task for event in succeeded.events()}
    assert (failed.logs("flaky", 1), failed.logs("flaky")) == (b"1\n", b"2\n")
    assert failed.task("after").state == "blocked"
    assert runs["queued"].task("a").state == "queued"
    assert runs["running"].logs("each[0]") == b"waiting\n"
    assert [lock.holder.task for lock in client.locks()] == ["each[0]"]
    assert {cap.name: cap.limit for cap in client.caps()} == {"db": 1, "gb": 4}
    schedules = ["tick"] if format_ == 1 else ["follower", "tick", "yearly"]
    assert [schedule.name for schedule in client.schedules.all()] == schedules
    if shipped := runs.get("shipped"):
        assert (shipped.logs("make"), shipped.result("large")) == (
            b"y\n" * 200_000,
            "x" * 2_000_000,
        )
        shipped.pull(to=fleet.folder / "pulled")
        assert "builtins:abs" in (fleet.folder / "pulled/made").read_text()


def test_the_unfinished_runs_of_a_snapshot_finish(fleet, runs, format_):
    client = fleet.client
    (fleet.folder / "open").touch()
    fleet.quick_clocks()
    fleet.dispatcher()
    fleet.worker(2, "-q", "default", "-q", "other")
    fleet.leader()
    runs["running"].mark("gate", "success")
    runs["paused"].resume()
    assert runs["failed"].retry() == 2
    assert format_ == 1 or runs["shipped"].retry() == 2
    assert {run.wait(60).state for run in runs.values()} == {"success"}
    assert (runs["running"].result("sum"), runs["running"].result("sub")) == (3, {"a": 7})
    assert runs["running"].task("list").attempts == 1

    with chdir(fleet.folder):
        again = client.submit(Graph(name="cached").add_node("a", run="true", cache={"outputs": []}))
    assert again.wait(60).state == "success"
    found = again.task("a").cached or "the platform or Python" in again.task("a").notes.note
    assert found == (format_ > 1)  # The cache keys of format 1 were unsafe.
    wait_until(lambda: ("tick", "success") in {(run.name, run.state) for run in client.runs()})
    assert runs["succeeded"].id in {
        run.run for run in client.find_runs(params={"who": "world"}).runs
    }
    assert client.history("failed").redone == 1 and client.history("succeeded").counted == 1
    if format_ > 1:
        assert runs["shipped"].result("tell") == "datetime.date(2001, 2, 3)"
        wait_until(lambda: client.history("follower").counted == 3)
    assert fleet.audit() == []


@pytest.mark.parametrize("format_", [1])
def test_a_schedules_run_of_format_1_gets_its_tick(fleet, runs):
    client, run, tick = fleet.client, runs["failed"], "2001-01-01T00:00:00+00:00"
    channel, keys = client.session.channel, client.session.keys
    info = json.loads(channel.one("HGET", keys.run(run.id).meta, "info"))
    info |= {"key": "schedule:tick:978307200", "params": {"tick": tick}}
    channel.one("HSET", keys.run(run.id).meta, "info", json.dumps(info))
    assert [each.run for each in client.find_runs(state="failed").runs] == [run.id]
    wait_until(lambda: not migrate(channel, keys))
    assert client.run("tick@2001").id == run.id and run.status().label == f"tick@{tick}"
    assert client.backfill("tick", tick, tick, dry_run=True).progress().counts == {"failed": 1}
    assert [each.run for each in client.find_runs("tick", state="failed").runs] == [run.id]
