"""Polls and delays hold nothing, and runs can be found and summed up afterwards."""

import pytest

from dagdispatch import DagDispatchError, Graph, InvalidGraphError
from dagdispatch.cli.rendering import failures
from dagdispatch.manifest.prepare import prepare
from dagdispatch.planning.plan import make_plan
from tests.support.waiting import wait_until


def test_a_poll_holds_nothing_spends_no_attempt_and_tells_of_itself_once(started, tmp_path):
    there, asked, keys = tmp_path / "there", tmp_path / "asked", {"poll": 0.02, "timeout": 600}
    graph = (
        Graph()
        .add_node("script", run=f"echo >> {asked}; test -e {there}", mutex="m", **keys)
        .add_node("call", call="os.path:exists", args=[str(there)], **keys)
        .add_node("rival", run="true", mutex="m")
        .add_node("broken", run="exit 2", allow_failure=True, **keys)
        .add_node("says false", run='echo false > "$DAGDISPATCH_OUTPUT"', **keys)
    )
    asked.touch()
    run = started.client.submit(graph)
    wait_until(lambda: run.status().counts["success"] == 2 and len(asked.read_text()) > 3)
    wait_until(lambda: run.task("broken").state == "failed")
    wait_until(lambda: run.why("call").reasons[0].kind == "poll")
    there.touch()
    assert run.wait(60).state == "success" and run.result("call") is True
    assert {view.attempts for view in run.tasks().values()} == {1}
    assert "poll" in run.report().split
    assert run.task("broken").error == "exit code 2"
    assert [event.state for event in run.events() if event.task == "script"].count("pending") == 1


def test_the_timeout_of_a_poll_covers_the_whole_wait(started, tmp_path):
    hangs = f"test -e {tmp_path}/once && sleep 600; touch {tmp_path}/once; exit 1"
    graph = (
        Graph()
        .add_node("seldom", run="false", poll="1h", timeout=2, retries=1, retry_delay=0)
        .add_node("hangs", run=hangs, poll=0.01, timeout=2)
    )
    run = started.client.submit(graph)
    assert run.wait(60).counts["failed"] == 2
    assert all(view.error.startswith("timed out after 2s") for view in run.tasks().values())
    assert (run.task("seldom").attempts, run.task("hangs").attempts) == (2, 1)


def test_a_delay_counts_from_readiness_and_a_false_when_does_not_wait(started):
    graph = (
        Graph()
        .add_node("first", run="true")
        .add_node("soon", run="true", depends_on="first", delay=0.3)
        .add_node("never", run="true", delay="1h", when=False)
        .add_node("later", external=True, delay="1h")
    )
    run = started.client.submit(graph)
    wait_until(lambda: run.task("soon").state == "success")
    assert run.task("soon").record.started >= run.task("first").record.ended + 0.3
    assert run.task("never").state == "skipped" and run.why("later").reasons[0].kind == "delay"
    with pytest.raises(DagDispatchError, match="not ready"):
        run.mark("later", "success")
    run.cancel()
    assert run.wait(60).state == "cancelled"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"poll": 1}, "no timeout"),
        ({"poll": 1, "timeout": 9, "cache": True}, "cannot use cache"),
        ({"poll": 1, "timeout": 9, "skip_on_exit": 1}, "not yet"),
        ({"in_order": True, "finally_": True}, "cannot use inOrder"),
    ],
)
def test_a_wait_that_cannot_work_is_refused(keys, words):
    with pytest.raises(InvalidGraphError, match=words):
        prepare(Graph().add_node("a", run="x", **keys))


def test_runs_are_found_by_filters_a_page_at_a_time(started):
    client = started.client
    graph = Graph("found", params={"n": 0, "odd": False}).add_node("a")
    runs = [client.submit(graph, params={"n": n, "odd": bool(n % 2)}) for n in range(5)]
    gate = client.submit(Graph("found", deadline=0.01).add_node("a", external=True), key="gate key")
    assert {run.wait(60).state for run in runs} == {"success"}
    assert runs[3].status().label == "found n=3 odd=true" and client.run("gate key").id == gate.id

    def found(*name, **filters):
        ids, after = [], None
        while True:
            page = client.find_runs(*name, limit=2, after=after, **filters)
            ids, after = ids + [each.run for each in page.runs], page.next
            if after is None:
                return ids

    wait_until(
        lambda: found("found", state="approval") == found("found", state="late") == [gate.id]
    )
    ids, times = [run.id for run in runs], [run.status().created for run in runs]
    assert found("found", state="success", since="1h") == ids[::-1]
    assert found("found", params={"odd": "true"}) == [ids[3], ids[1]]
    assert found(since=times[1], until=times[3]) == ids[3:0:-1]
    gate.mark("a", "failed")
    assert gate.wait(60).late and found("found", state="failed") == [gate.id]
    gate.retry()
    assert found("found", state="failed") == []
    gate.cancel()
    gate.wait(60)
    for run in (*runs, gate):
        run.delete()
        assert not any(run.id.encode() in each for each in index(client))


def index(client):
    return client.session.channel.one("ZRANGE", client.session.keys.index, 0, -1)


def test_history_tells_a_flaky_task_from_a_redone_run_and_outlives_the_runs(started):
    graph = (
        Graph("past")
        .add_node("flaky", run="test $DAGDISPATCH_ATTEMPT -gt 1", retries=1, retry_delay=0)
        .add_node("each", call="builtins:abs", args=["${{ item }}"], for_each=[*range(50)])
        .add_node("mended", run="test $DAGDISPATCH_ATTEMPT -gt 1")
    )
    run = started.client.submit(graph)
    run.wait(60)
    assert f"dagdispatch debug mended --run {run.id}" in [*failures(run.overview())][-1]
    run.retry()
    assert run.wait(60).state == "success"
    run.delete()
    history = started.client.history("past")
    assert [(each.task, each.runs, each.failures, each.retries) for each in history.tasks] == [
        ("flaky", 1, 0, 1),
        ("each", 1, 0, 0),
        ("mended", 2, 1, 0),
    ]
    (past,) = history.runs
    assert (past.state, past.redone, past.kept) == ("success", True, False)
    assert past.tasks["mended"].seconds == history.tasks[2].median


def test_the_history_of_a_large_graph_is_bounded_and_has_its_failure(started):
    graph = Graph.from_mapping({f"t{n}": None for n in range(3000)})
    graph = graph.with_settings(Graph("large").settings).add_node("last", run="false")
    started.client.submit(graph).wait(60)
    tasks = started.client.history("large").tasks
    assert len(tasks) == 100 and (tasks[0].task, tasks[0].failure_rate) == ("last", 1)


def test_a_plan_counts_delays(read):
    text = "tasks: {a: {run: x, estimate: 1}, b: {graph: child.yaml, dependsOn: a, delay: 1m}}"
    plan = make_plan(prepare(read(text, child="[{id: c, run: x, estimate: 2, delay: 1h}]")), 2)
    assert plan.makespan_seconds == plan.critical_path_seconds == 3663
    assert plan.critical_path == ["a", "b/c"]
