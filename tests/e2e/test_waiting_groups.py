"""What a `forEach` and an `inOrder` task wait for, also where ids only look like members'."""

import pytest

from dagdispatch import Graph
from dagdispatch.state.runs import Runs
from tests.e2e.test_backfills import NEW_YEAR, add, held_up
from tests.support.fleet import Fleet
from tests.support.pipelines import giving


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    made = Fleet(tmp_path_factory.mktemp("groups"))
    try:
        made.start(2)
        yield made
    finally:
        made.close()


def test_it_may_depend_on_a_task_whose_id_begins_with_its_own(fleet):
    graph = Graph().add_node("build/prepare", **giving(0))
    graph = graph.add_node(
        "build", for_each=[1, 2], depends_on="build/prepare", **giving("${{ item }}")
    )
    run = fleet.client.submit(graph)
    assert run.wait(60).state == "success" and run.result("build") == [1, 2]


def test_files_are_listed_only_after_its_delay(fleet, tmp_path):
    graph = Graph().add_node("load", for_each={"glob": "*"}, delay=0.5, cwd=tmp_path, run="true")
    run = fleet.client.submit(graph)
    created = run.wait(60).created
    assert run.task("load:items").record.queued >= created + 0.4


def test_files_are_listed_only_once_the_previous_tick_has_dealt_with_its_own(fleet, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").touch()
    script = 'until [ -e go ]; do sleep 0.05; done; rm "$DAGDISPATCH_ITEM"; touch in/b'
    graph = Graph("inbox").add_node(
        "load", for_each={"glob": "in/*"}, in_order=True, cwd=tmp_path, run=script
    )
    add(fleet, graph, NEW_YEAR)
    backfill = fleet.client.backfill("inbox", "2001-01-01", "2002-01-01", max_runs=2)
    held_up(fleet, "inbox@2002", "where load is pending", "load:items")
    (tmp_path / "go").touch()
    assert backfill.wait(60).succeeded
    assert fleet.client.run("inbox@2002").result("load:items") == ["in/b"]


def test_a_mark_waits_for_no_group_that_its_task_is_only_named_after(fleet):
    graph = Graph().add_node("deploy/approve", external=True)
    run = fleet.client.submit(
        graph.add_node("deploy", for_each=[1], depends_on="deploy/approve", run="true")
    )
    run.mark("deploy/approve", "success", wait=60)
    assert run.wait(60).state == "success"


def test_a_failure_holds_up_the_next_tick_whatever_a_like_named_task_tolerates(fleet):
    graph = Graph("regions").add_node("load", for_each=[1], allow_failure=True, run="true")
    add(fleet, graph.add_node("load/eu", in_order=True, run="false"), NEW_YEAR)
    backfill = fleet.client.backfill("regions", "2001-01-01", "2002-01-01", max_runs=2)
    held_up(fleet, "regions@2002", "where it failed", "load/eu")
    backfill.cancel()


def test_a_failed_tick_that_is_deleted_while_it_is_read_still_holds_up_the_next(fleet, monkeypatch):
    add(fleet, Graph("deleted").add_node("publish", in_order=True, run="false"), NEW_YEAR)
    backfill = fleet.client.backfill("deleted", "2001-01-01", "2002-01-01")
    held_up(fleet, "deleted@2002", "where it failed")
    first, rows = fleet.client.run("deleted@2001").id, Runs.rows

    def after_deleting(runs, run, tasks):
        if run == first:
            runs.delete(run)
        return rows(runs, run, tasks)

    monkeypatch.setattr(Runs, "rows", after_deleting)
    assert "failed and is not kept" in str(fleet.client.run("deleted@2002").why("publish"))
    backfill.cancel()
