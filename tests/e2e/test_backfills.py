"""Past ticks get one run each, in order, with their followers, whoever dies."""

import json
from datetime import UTC, date, datetime, timedelta

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from dagdispatch import DagDispatchError, Graph
from dagdispatch.cli import main
from dagdispatch.model.graph import Limits
from dagdispatch.schedules.firing import Firing
from dagdispatch.schedules.turns import Decision
from dagdispatch.state.order import first_in_line
from dagdispatch.state.schedules import KEPT_FACTS, Start
from dagdispatch.state.stored import Origin, RunInfo
from dagdispatch.state.ticks import LeftOut, noting
from tests.e2e.test_manual import DOCS, run_session, steady
from tests.e2e.test_schedules import make_due
from tests.support.fleet import ROOT, Fleet
from tests.support.manual import blocks
from tests.support.waiting import wait_until

DAY = "${DAGDISPATCH_PARAM_TICK:0:10}"
NEW_YEAR = "0 0 1 1 *"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("backfills"))
    fleet.quick_clocks(0.5)
    yield fleet.start(4)
    fleet.close()


def add(fleet, graph, cron=None, **options):
    """Paused, so that no live tick falls into a test."""
    name = fleet.client.schedules.add(graph, cron, **options).name
    return fleet.client.schedules.pause(name) if cron else None


def lines(fleet, name):
    file = fleet.folder / name
    return file.read_text().split() if file.exists() else []


def published(name):
    """It fails while the file NAME-bad-DAY exists."""
    script = f"test ! -e {name}-bad-{DAY}; echo {DAY} >> {name}"
    return Graph(name, params={"tick": None}).add_node("publish", run=script, in_order=True)


def held_up(fleet, run, words, task="publish"):
    def text():
        try:
            return str(fleet.client.run(run).why(task))
        except DagDispatchError:
            return ""

    return wait_until(lambda: words in (said := text()) and said, timeout=60, what=words)


def cli(fleet, *words, code=0):
    result = CliRunner().invoke(main, [*words, "--redis-url", fleet.url])
    assert result.exit_code == code, result.output
    return result


def test_sixty_days_are_published_once_and_in_order_while_leaders_are_killed(fleet):
    client, folder = fleet.client, fleet.folder
    days = [str(date(2025, 3, 1) + timedelta(n)) for n in range(60)]
    awaited, bad = days[10], days[29]  # On the 30th, Paris has no 02:30.
    for day in {*days} - {awaited}:
        (folder / f"in-{day}").touch()
    (folder / f"bad-{bad}").touch()
    elt = (
        Graph("elt")
        .add_node("arrived", run=f"test -e in-{DAY}", poll=0.05, timeout=600)
        .add_node("load", run=f"test ! -e bad-{DAY}", depends_on="arrived")
        .add_node("publish", run=f"echo {DAY} >> elt", depends_on="load", in_order=True)
    )
    add(fleet, elt, "30 2 * * *", timezone="Europe/Paris")
    add(fleet, published("report"), after="elt")

    def kill_the_leader(after):
        fleet.dispatcher()
        wait_until(lambda: len(lines(fleet, "elt")) >= after, timeout=90)
        leader = fleet.leader()
        leader.kill()
        leader.wait()

    backfill = client.backfill("elt", days[0], days[-1], max_runs=3)
    assert len(backfill.planned) == 60 and backfill.planned[29] == "2025-03-30T03:00:00+02:00"
    kill_the_leader(after=4)
    held_up(fleet, f"elt@{days[12]}", "where it is pending")
    wait_until(
        lambda: lines(fleet, "elt") == days[:10] and backfill.progress().counts["running"] == 3
    )
    assert backfill.progress().counts == {"success": 10, "running": 3, "queued": 47}
    (folder / f"in-{awaited}").touch()
    kill_the_leader(after=18)
    assert "retry --run" in held_up(fleet, f"elt@{days[30]}", "was blocked by a failure")
    assert client.run(f"elt@{days[28]}").wait(60).state == "success"
    assert lines(fleet, "elt") == days[:29]
    (folder / f"bad-{bad}").unlink()
    wait_until(lambda: client.backfill("elt", days[0], days[-1], redo="failed").planned)
    kill_the_leader(after=40)
    assert backfill.wait(100).succeeded
    wait_until(lambda: client.history("report").counted == 60, timeout=90)

    assert lines(fleet, "elt") == lines(fleet, "report") == days
    runs = client.find_runs("elt", limit=100).runs
    assert len(runs) == 61 and {run.tick for run in runs} == {*backfill.planned}
    assert client.run(f"elt@{awaited}").task("arrived").attempts == 1
    history = client.history("elt", since=days[0])
    assert [(t.tick[:10], t.redone) for t in history.ticks if t.redone] == [(bad, 1)]
    load = next(task for task in history.tasks if task.task == "load")
    assert (history.redone, load.runs, load.failures, load.retries) == (1, 61, 1, 0)
    assert fleet.audit() == []


def test_a_skip_lets_the_next_go_and_a_deleted_failure_does_not(fleet):
    client = fleet.client
    add(fleet, published("yearly"), NEW_YEAR)
    for year in (2001, 2003):
        (fleet.folder / f"yearly-bad-{year}-01-01").touch()
    backfill = client.backfill("yearly", "2001-01-01", "2004-01-01")
    held_up(fleet, "yearly@2002", "where it failed")
    client.run("yearly@2001").mark("publish", "skipped")
    held_up(fleet, "yearly@2004", "where it failed")
    client.run("yearly@2003").delete()
    assert "--redo all" in held_up(fleet, "yearly@2004", "failed and is not kept")
    (fleet.folder / "yearly-bad-2003-01-01").unlink()
    assert client.backfill("yearly", "2001-01-01", "2004-01-01").planned == []
    client.backfill("yearly", "2003-01-01", "2003-01-01", redo="failed")
    assert backfill.wait(60).succeeded
    assert lines(fleet, "yearly") == ["2002-01-01", "2003-01-01", "2004-01-01"]


def test_a_run_holds_up_a_later_one_however_many_skips_lie_between(fleet, monkeypatch):
    monkeypatch.setattr("dagdispatch.state.order._MOST_SKIPS", 1)
    add(fleet, Graph("seldom").add_node("publish", external=True, in_order=True), NEW_YEAR)
    backfill = fleet.client.backfill("seldom", "2001-01-01", "2003-01-01", max_runs=3)
    held_up(fleet, "seldom@2003", "2002-01-01")
    fleet.client.run("seldom@2002").mark("publish", "skipped")
    held_up(fleet, "seldom@2003", "2001-01-01")
    backfill.cancel()


def test_a_follower_waits_for_all_and_runs_again_when_one_is_redone(fleet):
    client = fleet.client
    add(fleet, Graph("north").add_node("a"), NEW_YEAR)
    add(fleet, published("south"), "0 0 1 1,7 *")
    add(fleet, published("joined"), after=["north", "south"])
    (fleet.folder / "south-bad-2001-01-01").touch()
    assert client.backfill("north", "2001-01-01", "2002-01-01").wait(60).succeeded
    assert not client.backfill("south", "2001-01-01", "2001-01-01").wait(60).succeeded
    assert client.backfill("south", "2002-01-01", "2002-07-01").wait(60).succeeded
    held_up(fleet, "joined@2002", "until that of south is redone")
    (fleet.folder / "south-bad-2001-01-01").unlink()
    client.run("south@2001").retry()
    wait_until(lambda: lines(fleet, "joined") == ["2001-01-01", "2002-01-01"])
    client.backfill("north", "2002-01-01", "2002-01-01", redo="all")
    wait_until(lambda: lines(fleet, "joined")[2:] == ["2002-01-01"])
    assert len(client.find_runs("joined").runs) == 3
    with pytest.raises(DagDispatchError, match="First remove"):
        client.schedules.remove("north")
    with pytest.raises(DagDispatchError, match="circle"):
        client.schedules.add(Graph("north"), after="joined", replace=True)


def test_the_command_plans_detaches_cancels_and_fills_the_rest(fleet):
    add(fleet, Graph("gated").add_node("a", run="test -e gate", poll=0.05, timeout=600), NEW_YEAR)
    range_ = "backfill", "gated", "--from", "2001-01-01", "--to", "2003-06-01"
    assert cli(fleet, *range_, "--dry-run").stdout.split() == [
        f"{year}-01-01T00:00:00+00:00" for year in (2001, 2002, 2003)
    ]
    assert not fleet.client.schedules.get("gated").backfills
    cli(fleet, *range_, "--detach")
    wait_until(lambda: "1 of 3 started" in cli(fleet, "schedule", "list").stdout)
    assert cli(fleet, "backfill", "gated", "--cancel").stdout == "Cancelled 3 ticks.\n"
    assert fleet.client.run("gated@2001").wait(60).state == "cancelled"
    (fleet.folder / "gate").touch()
    assert "1 cancelled, 2 success" in cli(fleet, *range_, code=1).stdout
    assert json.loads(cli(fleet, *range_, "--redo", "failed", "--json").stdout)["succeeded"]
    shown = cli(fleet, "history", "gated").stdout
    assert "redone 1 time" in shown and "back to 2004-01-01" in shown


def test_forgotten_ticks_run_only_when_asked_and_are_then_remembered(fleet):
    client, range_ = fleet.client, ("busy", "2001-01-01", "2001-01-01T00:01")
    add(fleet, Graph("busy").add_node("a"), "* * * * *")
    facts = [LeftOut(1_500_000_000 + 60 * n, "missed", "") for n in range(KEPT_FACTS)]
    client.session.channel.call(*noting(client.session.keys, "busy", facts))
    with pytest.raises(DagDispatchError, match="no longer knows"):
        client.backfill(*range_)
    backfill = client.backfill(*range_, redo="all")
    wait_until(lambda: not client.schedules.get("busy").backfills)
    assert backfill.progress().succeeded and client.backfill(*range_).planned == []


def test_what_makes_no_sense_is_refused(fleet):
    add(fleet, Graph("minutely"), "* * * * *")
    add(fleet, Graph("noon"), "0 12 * * *")
    for words, arguments in {
        "No such schedule": ("nobody", "2001-01-01", "2001-01-02"),
        "is after": ("noon", "2001-01-02", "2001-01-01"),
        "has no tick": ("noon", "2001-01-01T13:00", "2001-01-01T14:00"),
        "more than 10,000": ("minutely", "2001-01-01", "2020-01-01"),
        "in the future": ("noon", "2001-01-01", "2100-01-01"),
        "between the years": ("noon", "0201-01-01", "2001-01-01"),
        "not a time": ("noon", "2001-02-30", "2001-03-01"),
    }.items():
        with pytest.raises(DagDispatchError, match=words):
            fleet.client.backfill(*arguments)
    add(fleet, Graph("dawn"), "0 6 * * *")
    for words, options in {
        "No such schedule": {"after": "nobody"},
        "no tick in common": {"after": ["noon", "dawn"]},
        "circle": {"after": "graph"},
        "not both": {"after": "noon", "cron": "@daily"},
        "go with --cron": {"after": "noon", "catch_up": "all"},
    }.items():
        with pytest.raises(DagDispatchError, match=words):
            fleet.client.schedules.add(Graph(), **options)


def test_the_manuals_backfill_runs_with_no_server(laptop):
    graph, session, *_ = blocks(DOCS / "schedules.md", "yaml", "console")
    laptop.write(graph.file, graph.text)
    steps = [step.split("\n", 1) for step in f"\n{session.text}".split("\n$ ")[1:]]
    outputs = run_session([step[0] for step in steps], laptop)
    for (command, *shown), output in zip(steps, outputs, strict=True):
        printed = iter(steady(output))
        assert all(line in printed for line in steady("".join(shown))), f"{command}\n{output}"


def test_a_task_of_a_child_graph_waits_while_the_last_ticks_child_is_not_expanded(fleet):
    graph = (
        Graph("nested", params={"tick": None})
        .add_node("first", run=f"test {DAY} != 2001-01-01")
        .add_node(
            "sub",
            graph=published("inner"),
            params={"tick": "${{ params.tick }}"},
            depends_on="first",
        )
    )
    add(fleet, graph, NEW_YEAR)
    backfill = fleet.client.backfill("nested", "2001-01-01", "2002-01-01", max_runs=2)
    held_up(fleet, "nested@2002", "where sub was blocked", "sub/publish")
    fleet.client.run("nested@2001").mark("first", "success")
    assert backfill.wait(60).succeeded and lines(fleet, "inner") == ["2001-01-01", "2002-01-01"]
    assert "order" in fleet.client.run("nested@2002").report().split


def test_a_backfill_needs_no_one_to_fire_the_clock(tmp_path):
    """As on a laptop where `schedule run` has not been running."""
    away = Fleet(tmp_path)
    try:
        client = away.client
        client.schedules.add(published("idle"), NEW_YEAR, catch_up="latest")
        make_due(client, "idle", 2001)
        client.backfill("idle", "2002-01-01", "2002-01-01")
        (fired,) = Firing(client.session).fire_due({"idle": 0})
        assert "order" not in {each.kind for each in client.run(fired.run).why("publish").reasons}
        list(client.schedules.fire_due())
        assert client.history("idle").ticks[-2].run == fired.run
        year = date.today().year
        assert Firing(client.session).get("idle").schedule.left_out == year - 2001 - 1
    finally:
        away.close()


def test_a_local_backfill_first_runs_the_missed_ticks_that_it_would_wait_for(laptop):
    script = """
from dagdispatch import Client, Graph
from tests.e2e.test_backfills import NEW_YEAR, make_due, published
with Client() as client:
    view = client.schedules.add(published("idle"), NEW_YEAR)
    assert (view.overlap, view.catch_up) == ("queue", "all")
    make_due(client, "idle", 2001)
    assert client.backfill("idle", "2002-01-01", "2002-01-01").wait(60).succeeded
assert open("idle").read().split() == ["2001-01-01", "2002-01-01"]
"""
    laptop.write("fill.py", script)
    laptop.python("fill.py", PYTHONPATH=str(ROOT))


def test_a_local_backfill_says_what_its_follower_waits_for(laptop):
    laptop.write("first.yaml", f"tasks: {{a: {{run: 'test {DAY} != 2001-01-01'}}}}")
    laptop.write("second.yaml", "tasks: {b: {run: 'true', inOrder: true}}")
    laptop.cli("schedule", "add", "first.yaml", "--cron", NEW_YEAR)
    laptop.cli("schedule", "add", "second.yaml", "--after", "first")
    range_ = "--from", "2001-01-01", "--to", "2002-01-01"
    backfill = laptop.start("-m", "dagdispatch", "backfill", "first", *range_)
    assert any("until that of first is redone" in line for line in backfill.stderr)
    laptop.cli("mark", "a", "success", "--run", "first@2001")
    assert backfill.wait(60) == 0


def test_a_resume_stands_for_the_tick_and_waits_its_turn(fleet):
    client = fleet.client

    def graph(publish):
        return (
            Graph("mended", params={"to": "nowhere"})
            .add_node("load", run="true")
            .add_node("check", run=publish, depends_on="load")
            .add_node(
                "publish",
                run=f"echo {DAY} >> $DAGDISPATCH_PARAM_TO",
                depends_on="check",
                in_order=True,
            )
        )

    add(fleet, graph("false"), NEW_YEAR, params={"to": "mended"})
    add(fleet, published("after-mended"), after="mended")
    backfill = client.backfill("mended", "2001-01-01", "2002-01-01")
    assert not backfill.wait(60).succeeded
    first, second = (client.run(f"mended@{year}") for year in (2001, 2002))
    said = []
    trial = client.submit(graph("true"), resume=first.id, goal="check", say=said.append)
    assert trial.wait(60).tick is None and "will not count" in said[0]

    later = client.submit(graph("true"), resume=second.id)
    held_up(fleet, later.id, "where it was blocked")
    assert later.task("load").notes.how == "resumed"
    with pytest.raises(DagDispatchError, match="has another run"):
        client.submit(graph("true"), resume=second.id)
    for command in (second.retry, lambda: second.mark("check", "success")):
        with pytest.raises(DagDispatchError, match=f"run {later.id} has replaced it"):
            command()
    client.submit(graph("true"), resume="mended@2001", params={"to": "mended"})
    assert backfill.wait(60).succeeded and client.run("mended@2002").id == later.id
    wait_until(lambda: len(lines(fleet, "after-mended")) == 2)
    assert lines(fleet, "mended") == lines(fleet, "after-mended") == ["2001-01-01", "2002-01-01"]


def test_the_command_resumes_a_tick_without_being_given_its_parameters(fleet):
    file = fleet.folder / "typo.yaml"
    file.write_text("{params: {tick: null}, tasks: {a: {run: 'false'}}}")
    cli(fleet, "schedule", "add", str(file), "--cron", NEW_YEAR)
    backfill = fleet.client.backfill("typo", "2001-01-01", "2001-01-01")
    assert not backfill.wait(60).succeeded
    file.write_text(file.read_text().replace("false", "true"))
    cli(fleet, "submit", str(file), "--resume", "typo@2001", "--detach")
    assert backfill.wait(60).succeeded


def test_other_times_change_no_past_tick_and_keep_the_order(fleet):
    client, range_ = fleet.client, ("moved", "2001-01-01", "2003-06-01")
    (fleet.folder / "moved-bad-2001-01-01").touch()
    add(fleet, published("moved"), NEW_YEAR, timezone="Asia/Tokyo")
    backfill = client.backfill(*range_)
    held_up(fleet, "moved@2002", "where it failed")
    add(fleet, published("moved"), "0 6 1 1 *", replace=True)
    (fleet.folder / "moved-bad-2001-01-01").unlink()
    assert client.backfill(*range_, redo="failed").planned == ["2001-01-01T00:00:00+09:00"]
    assert backfill.wait(60).succeeded
    assert lines(fleet, "moved") == ["2001-01-01", "2002-01-01", "2003-01-01"]
    earlier = client.backfill("moved", "2000-01-01", "2000-06-01", dry_run=True)
    assert earlier.planned == ["2000-01-01T06:00:00+00:00"]


def test_a_followers_tick_that_was_cancelled_holds_up_no_other(fleet):
    client = fleet.client
    add(fleet, Graph("source").add_node("a"), NEW_YEAR)
    add(fleet, published("sink"), after="source")
    client.schedules.pause("sink")
    assert client.backfill("source", "2001-01-01", "2002-01-01").wait(60).succeeded
    wait_until(lambda: client.schedules.get("sink").queued == 2)
    assert client.cancel_backfills("sink", "2001-01-01", "2001-01-01") == 1
    client.schedules.resume("sink")
    wait_until(lambda: lines(fleet, "sink") == ["2002-01-01"])


def test_a_missed_tick_lets_none_overtake_an_earlier_one_that_is_going_on(fleet):
    client, year = fleet.client, date.today().year
    graph = Graph("gap").add_node("publish", external=True, in_order=True)
    client.schedules.add(graph, NEW_YEAR, overlap="allow", catch_up="latest")
    firing = Firing(client.session)
    start = Start(int(datetime(year - 2, 1, 1, tzinfo=UTC).timestamp()))
    firing.change("gap", lambda schedule: Decision(replace(schedule, firing=start)))
    wait_until(lambda: client.schedules.get("gap").last)
    make_due(client, "gap", year - 1)
    held_up(fleet, f"gap@{year}", f"after gap@{year - 2}")
    for each in (year, year - 2):
        client.run(f"gap@{each}").cancel()


def test_only_the_first_of_a_line_of_waiting_runs_is_asked_after():
    infos = {
        str(n): RunInfo(str(n), "a", 0, Limits(), origin=Origin("a", n, "", previous=n - 1))
        for n in range(2, 100)
    }
    behind = {run: ["publish"] for run in infos} | {"50": ["publish", "other"]}
    assert dict(first_in_line(behind, infos)) == {"2": ["publish"], "50": ["other"]}
