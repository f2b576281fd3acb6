"""Each tick gets one run, whoever fires it and whoever dies."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from msgspec import structs

from dagdispatch import DagDispatchError, Graph, load
from dagdispatch.errors import ServerError
from dagdispatch.queries.metrics import StoreCollector
from dagdispatch.state.schedules import Schedules
from dagdispatch.submission.submit import submit
from tests.support.waiting import wait_until

EVERY_SECOND = "* * * * * *"
GRAPH = """
name: nightly
params: {region: null}
rates: {api: 100/s}
tasks:
  child: {graph: child.yaml}
  note:
    run: echo "start $DAGDISPATCH_PARAM_TICK $DAGDISPATCH_PARAM_REGION" >> "$MARKS"
    category: api
    dependsOn: child
"""
ONE_TASK = Graph().add_node("a", run="true")


def write_graph(fleet):
    (fleet.folder / "child.yaml").write_text("tasks: {inner: {run: 'true'}}")
    (fleet.folder / "nightly.yaml").write_text(GRAPH)
    return fleet.folder / "nightly.yaml"


def make_due(client, name, year):
    """As if nothing had fired since that year began."""
    rewrite(client, name, next=datetime(year, 1, 1, tzinfo=UTC).timestamp())


def rewrite(client, name, **fields):
    store = Schedules(client.session.keys, client.session.channel)
    wait_until(lambda: store.swap(e := store.get(name), structs.replace(e.schedule, **fields)))


def test_dispatchers_fire_the_stored_graph_once_a_tick_through_a_takeover(fleet):
    fleet.quick_clocks()
    file = write_graph(fleet)
    options = "--cron", EVERY_SECOND, "--timezone", "Asia/Kolkata", "--overlap", "allow"
    added = fleet.cli("schedule", "add", file, *options, "-p", "region=eu")
    assert added.returncode == 0 and "No dispatcher" in added.stderr
    file.unlink()
    fleet.start().dispatcher()
    wait_until(fleet.marks.started)
    fleet.leader().kill()
    before = len(fleet.client.runs())
    wait_until(lambda: len(fleet.marks.started()) >= before + 2)
    (listed,) = json.loads(fleet.cli("schedule", "list", "--json").stdout)["schedules"]
    assert listed["name"] == "nightly" and listed["last"]["run"]
    fleet.client.schedules.remove("nightly")
    ticks = fleet.marks.started()
    assert len(set(ticks)) == len(ticks)
    assert all(tick.endswith("+05:30 eu") for tick in ticks)
    wait_until(lambda: not fleet.redis.client().keys("*schedules*"))


def test_racing_callers_give_missed_ticks_one_run_for_the_latest(fleet):
    client = fleet.client
    client.schedules.add(ONE_TASK, "@yearly", name="y", overlap="allow")
    assert list(client.schedules.fire_due()) == []
    make_due(client, "y", 2001)
    with ThreadPoolExecutor(8) as pool:
        batches = pool.map(lambda _: list(client.schedules.fire_due()), range(8))
    (run,) = client.runs()
    fired = {(each.tick, each.run) for batch in batches for each in batch}
    assert fired == {(f"{datetime.now(UTC).year}-01-01T00:00:00+00:00", run.run)}


@pytest.mark.parametrize("submits", [False, True], ids=["before its submit", "after its submit"])
def test_a_tick_whose_caller_dies_gets_one_run(fleet, submits, monkeypatch):
    def dying(*args, **options):
        if submits:
            submit(*args, **options)
        raise ServerError("cut off")

    fleet.client.schedules.add(ONE_TASK, "@yearly", name="y")
    make_due(fleet.client, "y", 2001)
    with monkeypatch.context() as patch, pytest.raises(ServerError):
        patch.setattr("dagdispatch.submission.submit.submit", dying)
        list(fleet.client.schedules.fire_due())
    (fired,) = fleet.client.schedules.fire_due()
    assert [run.run for run in fleet.client.runs()] == [fired.run]


def test_a_tick_is_skipped_while_the_last_run_goes_on_unless_overlap_is_allowed(fleet):
    schedules = fleet.client.schedules

    def next_tick():
        return wait_until(lambda: list(schedules.fire_due()))[0]

    schedules.add(ONE_TASK, EVERY_SECOND, name="s")
    first, second = next_tick(), next_tick()
    assert second.run is None and first.run in second.note
    schedules.add(ONE_TASK, EVERY_SECOND, name="s", overlap="allow", replace=True)
    assert next_tick().run not in (None, first.run)
    assert len(fleet.redis.client().keys("*schedules:graph*")) == 1


def test_what_could_not_run_is_refused_at_add(fleet):
    schedules, graph = fleet.client.schedules, load(write_graph(fleet))
    schedules.add(graph, "@daily", params={"region": "eu"})
    for words, options in {
        "already a schedule": {"params": {"region": "eu"}},
        '"region" is required': {"name": "other"},
        "itself": {"params": {"tick": "now"}},
        "name is 1 to 100": {"name": "a b"},
        "skip": {"overlap": "wait"},
    }.items():
        with pytest.raises(DagDispatchError, match=words):
            schedules.add(graph, "@daily", **options)
    with pytest.raises(DagDispatchError, match="No such schedule"):
        schedules.remove("other")
    assert [view.name for view in schedules.all()] == ["nightly"]


def test_local_schedules_fire_while_schedule_run_is_running(fleet):
    del fleet.env["DAGDISPATCH_REDIS_URL"]
    added = fleet.cli("schedule", "add", write_graph(fleet), "--cron", EVERY_SECOND, "-pregion=eu")
    assert added.returncode == 0 and "dagdispatch schedule run" in added.stderr
    firing = fleet.spawn("dagdispatch", "schedule", "run")
    wait_until(fleet.marks.started, timeout=60)
    wait_until(lambda: "nightly at" in firing.log.read_text())
    assert fleet.cli("schedule", "remove", "nightly").returncode == 0
    assert fleet.cli("doctor").stdout == "The audit holds.\n"


def test_missed_and_paused_ticks_are_recorded_and_catching_up_takes_turns(fleet):
    client, year = fleet.client, datetime.now(UTC).year
    for name, options in {"latest": {}, "all": {"catch_up": "all"}, "paused": {}}.items():
        client.schedules.add(Graph().add_node("a", external=True), "@yearly", name=name, **options)
        if name == "paused":
            client.schedules.pause(name)
        make_due(client, name, year - 2)

    def states(name):
        return [tick.state for tick in client.history(name).ticks]

    assert len(list(client.schedules.fire_due())) == 3
    assert states("latest") == ["running", "missed", "missed"]
    assert states("paused") == ["skipped"] * 3 and not client.schedules.resume("paused").paused
    assert states("all") == ["queued", "queued", "running"]
    samples = {
        (sample.name.removeprefix("dagdispatch_schedule_"), *sample.labels.values()): sample.value
        for metric in StoreCollector(client.session).collect()
        for sample in metric.samples
    }
    assert (samples["missed_ticks_total", "latest"], samples["missed_ticks_total", "paused"]) == (
        2,
        0,
    )
    next_year = datetime(year + 1, 1, 1, tzinfo=UTC).timestamp()
    assert (samples["queued", "all"], samples["next_tick_timestamp_seconds", "all"]) == (
        2,
        next_year,
    )

    fleet.dispatcher()
    client.run(f"all@{year - 2}").mark("a", "success", wait=60)
    wait_until(lambda: states("all") == ["queued", "running", "success"])
    assert client.schedules.get("all").last_success == client.run(f"all@{year - 2}").status().ended
    fired = client.schedules.trigger("all")
    assert client.run(f"all@{fired.tick}").id == fired.run


def test_a_tick_queues_behind_the_last_run_but_not_behind_a_backfills(fleet):
    client = fleet.client
    client.schedules.add(ONE_TASK, EVERY_SECOND, name="s", overlap="queue")
    client.backfill("s", "2001-01-01T00:00:00", "2001-01-01T00:00:05")
    wait_until(
        lambda: [*client.schedules.fire_due()] == [] and client.schedules.get("s").queued > 1
    )
    assert sorted(run.backfill for run in client.runs()) == [False, True]
    assert "skipped" not in {tick.state for tick in client.history("s").ticks}
