"""What a `forEach` waits for, before it has its items."""

import pytest

from dagdispatch import Graph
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
