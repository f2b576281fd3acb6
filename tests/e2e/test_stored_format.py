"""What an earlier release stored must open in this one. Never edit a snapshot to pass."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

from dagdispatch import Graph
from dagdispatch.state.keys import FORMAT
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
    with fleet.redis.client() as redis:
        dump.write(redis, snapshot["keys"])
    return {name: fleet.client.run(id) for name, id in snapshot["runs"].items()}


def test_a_snapshot_opens_whole(fleet, runs):
    client, succeeded, failed = fleet.client, runs["succeeded"], runs["failed"]
    assert len(client.runs()) == 7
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
    assert [schedule.name for schedule in client.schedules.all()] == ["tick"]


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
    assert fleet.audit() == []
