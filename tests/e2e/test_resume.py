"""A corrected graph keeps what is unchanged of an earlier run."""

import pytest

from dagdispatch import load
from dagdispatch.errors import RefusedError
from dagdispatch.state.runs import Runs

NOTE = 'echo "$DAGDISPATCH_TASK_ID" >> executed'


@pytest.fixture
def submit(fleet):
    """Runs a graph to its end, and gives the run and the tasks that were executed."""
    fleet.dispatcher()
    fleet.worker(2, "--shared-dir", fleet.folder / "shared")
    executed = fleet.folder / "executed"

    def submit(text, earlier=None, **options):
        executed.write_text("")
        file = fleet.folder / "graph.yaml"
        file.write_text(text.replace("NOTE", NOTE))
        run = fleet.client.submit(load(file), resume=earlier and earlier.id, **options)
        run.wait(60)
        assert fleet.cli("doctor").returncode == 0
        return run, sorted(executed.read_text().split())

    return submit


def test_only_what_changed_or_rests_on_a_change_is_executed(submit):
    graph = """
params: {day: 1}
tasks:
  make: {run: 'NOTE; echo 7 > $DAGDISPATCH_OUTPUT; echo kept > $DAGDISPATCH_RUN_DIR/file'}
  edited: {run: 'NOTE; echo before'}
  below: {run: 'NOTE', dependsOn: edited}
  skipped: {run: 'NOTE; exit 9', skipOnExit: 9}
  beside: {run: 'NOTE', dependsOn: skipped, trigger: none_failed, timeout: 100}
  broken: {run: 'NOTE; exit 1', dependsOn: make}
  tidy: {run: 'NOTE', finally: true}
"""
    first, _ = submit(graph)
    mended = graph.replace("before", "after").replace("timeout: 100", "timeout: 200")
    mended = mended.replace("exit 1", "cat $DAGDISPATCH_RUN_DIR/file")
    second, executed = submit(mended, first)
    assert executed == ["below", "broken", "edited", "tidy"]
    assert (second.status().state, second.result("make")) == ("success", 7)
    assert second.logs("broken") == b"kept\n"
    assert (second.task("make").attempts, second.task("make").notes.how) == (0, "resumed")

    third, executed = submit(mended, second)
    assert (third.status().state, executed) == ("success", [])
    fourth, executed = submit(mended.replace("cat ", "cat -- "), third)
    assert (fourth.logs("broken"), executed) == (b"kept\n", ["broken", "tidy"])
    assert len(submit(mended, fourth, params={"day": 2})[1]) == 7


def test_members_of_expansions_are_kept_one_by_one(submit, fleet):
    child = "tasks: {a: {run: 'NOTE'}, b: {run: 'NOTE; exit 1', dependsOn: a}}"
    (fleet.folder / "child.yaml").write_text(child.replace("NOTE", NOTE))
    graph = """
tasks:
  list: {run: 'NOTE; echo [1,2,3] > $DAGDISPATCH_OUTPUT'}
  whole: {run: 'NOTE; echo $DAGDISPATCH_ITEM > $DAGDISPATCH_OUTPUT', forEach: list, needs: list}
  part:
    run: 'NOTE; [ $DAGDISPATCH_ITEM != 2 ] || rm ok; echo $DAGDISPATCH_ITEM > $DAGDISPATCH_OUTPUT'
    forEach: list
    needs: list
  sub: {graph: child.yaml}
  end: {run: 'NOTE', needs: [whole, part, sub]}
"""
    first, _ = submit(graph)
    (fleet.folder / "ok").touch()
    (fleet.folder / "child.yaml").write_text(child.replace("NOTE", NOTE).replace("exit 1", "true"))
    second, executed = submit(graph, first)
    assert executed == ["end", "part[1]", "sub/b"]
    assert second.result("whole") == second.result("part") == [1, 2, 3]
    assert second.status().counts["success"] == first.status().counts["total"] == 13


def test_a_list_is_read_again_unless_the_submitter_sees_that_it_is_the_same(submit, fleet):
    graph = "tasks: {each: {run: 'NOTE', forEach: {glob: '*.in'}}}"
    (fleet.folder / "a.in").touch()
    first, _ = submit(graph)
    second, executed = submit(graph, first)
    assert executed == []
    (fleet.folder / "b.in").touch()
    third, executed = submit(graph, second)
    assert executed == ["each[0]", "each[1]"]
    for run in (first, second, third):
        run.delete()
    assert not fleet.client.session.channel.one("KEYS", "*resumers*")


def test_a_run_that_has_not_ended_cannot_be_resumed(fleet):
    (file := fleet.folder / "graph.yaml").write_text("tasks: {a: {run: 'true'}}")
    waiting = fleet.client.submit(load(file))
    with pytest.raises(RefusedError, match="has not ended"):
        fleet.client.submit(load(file), resume=waiting.id)


def test_a_run_that_is_deleted_while_it_is_read_is_not_resumed(fleet, submit, monkeypatch):
    graph = "[{id: make, run: 'echo 7 > $DAGDISPATCH_OUTPUT'}]"
    first, raw_results = submit(graph)[0], Runs.raw_results

    def after_deleting(runs, run, tasks):
        runs.delete(run)
        return raw_results(runs, run, tasks)

    monkeypatch.setattr(Runs, "raw_results", after_deleting)
    with pytest.raises(RefusedError, match="while it was being read"):
        submit(graph, first)
    assert not fleet.client.runs()
