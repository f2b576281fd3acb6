"""The keys that steer a task, and the commands that steer a run, on real processes."""

from collections import Counter

import pytest

from dagdispatch import DagDispatchError
from dagdispatch.errors import RefusedError
from tests.support.marks import script
from tests.support.pipelines import HERE, await_starts, failing, giving, graph_of, held, states
from tests.support.waiting import wait_until


def test_a_task_is_retried_as_its_keys_say(started):
    again = {"retries": 2, "retry_delay": 0.01}
    tasks = {
        "heals": {"run": script('[ "$DAGDISPATCH_ATTEMPT" = 2 ]'), **again},
        "hopeless": failing(**again),
        "listed": failing(retry_on_exit=[1], **again),
        "unlisted": failing(retry_on_exit=[75], **again),
        "fatal": {"call": f"{HERE}:fail", **again},
    }
    run = started.client.submit(graph_of(tasks))
    assert run.wait(30).state == "failed"
    starts = {"heals": 2, "hopeless": 3, "listed": 3, "unlisted": 1, "fatal": 1}
    assert Counter(started.marks.started()) == starts
    assert {id: view.attempts for id, view in run.tasks().items()} == starts
    assert started.marks.ended() == ["heals"]


def test_a_task_that_waits_to_retry_holds_no_slot_cap_or_mutex(fleet):
    needs = {"mutex": "m", "category": "c"}
    tasks = {"A": failing(retries=1, retry_delay=200, weight=1, **needs), "B": needs}
    run = fleet.start(1).client.submit(graph_of(tasks, caps={"c": 1}))
    wait_until(lambda: states(run) == {"A": "pending", "B": "success"})
    run.cancel()
    assert run.wait(30).state == "cancelled"
    assert fleet.marks.started() == ["A", "B"]


def test_tolerated_failures_timeouts_and_skips_fail_no_run(started):
    tasks = {
        "slow": held("never", timeout=0.3, allow_failure=True),
        "code": {"run": "exit 9", "skip_on_exit": [9]},
        "raised": {"call": f"{HERE}:skip"},
    }
    tasks |= {f"after {id}": {"depends_on": [id]} for id in tasks}
    run = started.client.submit(graph_of(tasks))
    assert run.wait(30).counts["skipped"] == 4
    assert run.status().state == "success"
    assert "timed out" in run.tasks()["slow"].record.notes.error
    assert started.marks.ended() == ["after slow"]


def test_fail_fast_stops_all_but_finally_and_retry_does_the_rest(started):
    tasks = {
        "bad": {"run": script('until grep -q long "$MARKS"; do :; done; [ -e "$MARKS.g" ]')},
        "long": held("g"),
        "next": {"depends_on": "long"},
        "last": {"finally_": True},
    }
    run = started.client.submit(graph_of(tasks), fail_fast=True)
    assert run.wait(30).state == "failed"
    assert list(states(run).values()) == ["failed", "cancelled", "cancelled", "success"]
    assert started.marks.ended() == ["last"]
    started.marks.open("g")
    assert run.retry() == 4
    assert run.wait(30).state == "success"
    assert Counter(started.marks.started()) == {"bad": 2, "long": 2, "next": 1, "last": 2}
    assert started.marks.ended()[-1] == "last"


def test_a_cancel_runs_finally_tasks_unless_it_is_forced(started):
    for id, force in (("A", False), ("B", True)):
        tasks = {id: held("never"), "next": {"depends_on": id}, f"after {id}": {"finally_": True}}
        run = started.client.submit(graph_of(tasks))
        await_starts(started, id)
        run.cancel(force=force)
        assert run.wait(30).state == "cancelled"
    assert started.marks.started() == ["A", "after A", "B"]


def test_a_paused_run_finishes_what_runs_and_starts_nothing_until_resumed(fleet):
    run = fleet.start(1).client.submit(graph_of({"A": held("g"), "B": {"depends_on": "A"}}))
    await_starts(fleet, "A")
    run.pause()
    fleet.marks.open("g")
    wait_until(lambda: states(run)["A"] == "success")
    fleet.client.submit(graph_of({"other": {}})).wait(30)
    assert (run.status().state, fleet.marks.started()) == ("paused", ["A", "other"])
    run.resume()
    assert run.wait(30).state == "success"


@pytest.mark.parametrize("fail_fast", [False, True])
def test_marking_a_failure_as_success_runs_its_consumers_and_not_itself(started, fail_fast):
    graph = graph_of({"A": failing(), "B": giving("${{ results.A }}", depends_on="A")})
    run = started.client.submit(graph, fail_fast=fail_fast)
    assert run.wait(30).state == "failed"
    with pytest.raises(DagDispatchError, match="skipped"):
        run.mark("A", "done")
    run.mark("A", "success", result=[1])
    assert run.wait(30).state == "success"
    assert (started.marks.started(), run.result("B")) == (["A", "B"], [1])
    assert run.tasks()["A"].record.notes.how == "marked"
    assert ("A", "marked") in [(event.task, event.text) for event in run.events()]


def test_marking_a_running_task_stops_it_first(started):
    run = started.client.submit(graph_of({"A": held("never"), "B": {"depends_on": "A"}}))
    await_starts(started, "A")
    with pytest.raises(RefusedError, match="running"):
        run.retry("A")
    run.mark("A", "success")
    assert run.wait(30).state == "success"
    assert started.marks.ended() == ["B"]


def test_retry_keeps_successes_and_tolerated_failures_and_from_redoes_descendants(started):
    tasks = {
        "tolerated": failing("g", allow_failure=True),
        "consumer": {"depends_on": "tolerated"},
        "bad": failing("g"),
        "handler": {"depends_on": "bad", "trigger": "all_done"},
    }
    run = started.client.submit(graph_of(tasks))
    assert run.wait(30).state == "failed"
    started.marks.open("g")
    assert (run.retry(), run.wait(30).state) == (2, "success")
    assert Counter(started.marks.started()) == {
        "tolerated": 1,
        "consumer": 1,
        "bad": 2,
        "handler": 2,
    }
    assert run.retry() == 0
    assert (run.retry("tolerated"), run.wait(30).state) == (2, "success")
    assert started.marks.started()[6:] == ["tolerated", "consumer"]


def test_a_completed_task_that_is_asked_to_run_is_judged_by_its_attempts(started):
    graph = graph_of({"A": failing(completed=True, retries=1, retry_delay=0.01)})
    run = started.client.submit(graph)
    assert (run.wait(30).state, started.marks.started()) == ("success", [])
    run.retry("A")
    assert (run.wait(30).state, started.marks.started()) == ("failed", ["A", "A"])


def test_a_key_makes_repeated_submits_one_run(fleet):
    fleet.start()
    runs = [fleet.client.submit(graph_of({"A": {}}), key="once") for _ in range(3)]
    assert len({run.wait(30).run for run in runs}) == 1
    with pytest.raises(DagDispatchError, match="once"):
        fleet.client.submit(graph_of({"B": {}}), key="once")
    assert fleet.marks.started() == ["A"]
