"""Order, outcomes and limits on real processes, judged from the marks that tasks leave."""

from collections import Counter

import pytest

from dagdispatch import DagDispatchError
from tests.support.marks import script
from tests.support.pipelines import HERE, await_starts, failing, giving, graph_of, held, states
from tests.support.waiting import wait_until


def test_waves_are_not_barriers(started):
    after = {"W": ["X"], "A": ["W"], "B": ["W"], "C": ["A", "B", "Z"]}
    tasks = {id: {"depends_on": needs} for id, needs in after.items()}
    graph = graph_of({"X": {}, "Z": held("z", depends_on="X")} | tasks)
    run = started.client.submit(graph)
    wait_until(lambda: {"A", "B"} <= set(started.marks.ended()))
    started.marks.open("z")
    assert run.wait(30).state == "success"
    started.marks.assert_each_ran_once_in_order(graph)


def test_a_failure_blocks_its_descendants_by_name_and_nothing_else(started):
    graph = graph_of({"A": failing(), "B": {"depends_on": "A"}, "C": {"depends_on": "B"}, "D": {}})
    run = started.client.submit(graph)
    assert run.wait(30).state == "failed"
    assert sorted(started.marks.started()) == ["A", "D"]
    assert states(run) == {"A": "failed", "B": "blocked", "C": "blocked", "D": "success"}
    assert [run.tasks()[id].record.notes.cause for id in "BC"] == ["A", "A"]


def test_an_unneeded_failure_handler_is_skipped_and_a_clean_up_hides_no_failure(started):
    handlers = {
        "alert": {"depends_on": "A", "trigger": "one_failed"},
        "page": {"depends_on": "alert"},
    }
    run = started.client.submit(graph_of({"A": {}} | handlers))
    assert run.wait(30).state == "success"
    for id in handlers:
        assert run.tasks()[id].state == "skipped"
        assert "did not hold" in run.tasks()[id].record.notes.note
    cleanup = {"depends_on": "B", "trigger": "all_done"}
    assert started.client.submit(graph_of({"B": failing(), "clean": cleanup})).wait(30).state == (
        "failed"
    )
    assert started.marks.ended() == ["A", "clean"]


def test_a_task_that_starts_early_is_told_the_truth_about_its_dependencies(started):
    first = {"call": f"{HERE}:inputs", "depends_on": ["quick", "slow"], "trigger": "one_success"}
    run = started.client.submit(graph_of({"quick": {}, "slow": held("g"), "first": first}))
    wait_until(lambda: states(run)["first"] == "success")
    seen = run.result("first")
    assert seen["quick"] == "success"
    assert seen["slow"] in ("queued", "running")


def test_a_result_is_kept_for_as_long_as_its_run_goes_on(fleet):
    fleet.quick_clocks(0.25)
    fleet.dispatcher(env={"DAGDISPATCH_RETENTION": "0.5"})
    fleet.worker()
    late = giving("${{ results.A }}", depends_on="gate")
    tasks = {"A": giving(7), "gate": held("g", depends_on="A"), "B": late, "end": held("end")}
    run = fleet.client.submit(graph_of(tasks))
    await_starts(fleet, "gate")
    # A run that ends after A, and expires, shows that the retention has passed.
    fleet.client.submit(graph_of({}))
    wait_until(lambda: len(fleet.client.runs()) == 1)
    fleet.marks.open("g")
    wait_until(lambda: states(run)["B"] == "success")
    assert run.result("B") == 7


def test_a_mutex_is_freed_by_a_failure(fleet):
    first = {"run": script() + "\nexit 1", "mutex": "m", "weight": 1}
    other = {"run": script("sleep 0.05"), "mutex": "m"}
    run = fleet.start(3).client.submit(graph_of({"A": first, "B": other, "C": other}))
    assert run.wait(30).state == "failed"
    assert fleet.marks.ended() == ["A", "B", "C"]
    assert fleet.marks.most_at_once() == 1
    assert fleet.client.submit(graph_of({"D": other})).wait(30).state == "success"


def test_mutexes_named_in_opposite_orders_neither_overlap_nor_deadlock(fleet):
    graph = graph_of({"A": {"mutex": list("abcd")}, "B": {"mutex": list("dcba")}})
    fleet.start(4)
    runs = [fleet.client.submit(graph) for _ in range(20)]
    assert {run.wait(30).state for run in runs} == {"success"}
    assert not fleet.audit()
    assert Counter(fleet.marks.ended()) == {"A": 20, "B": 20}
    assert fleet.marks.most_at_once() == 1


def test_a_full_cap_hides_no_other_category(fleet):
    heavy = {f"heavy{at}": held("never", category="big", weight=9) for at in range(1000)}
    light = {f"light{at}": held("never", category="small") for at in range(5)}
    fleet.start(8).client.submit(graph_of(heavy | light, caps={"big": 2}))
    await_starts(fleet, *light, "heavy0", "heavy1")
    assert len(fleet.marks.started()) == 7


def test_a_budget_is_never_exceeded_and_an_impossible_demand_is_refused(fleet):
    def needing(amounts):
        keys = {"run": script("sleep 0.1")}
        tasks = {id: keys | {"resources": {"gb": gb}} for id, gb in amounts.items()}
        return graph_of(tasks, budgets={"gb": 24})

    amounts = {"A": 12, "B": 12, "C": 16}
    assert fleet.start(3).client.submit(needing(amounts)).wait(30).state == "success"
    assert sorted(fleet.marks.started()) == ["A", "B", "C"]
    assert fleet.marks.most_at_once(amounts.get) <= 24
    with pytest.raises(DagDispatchError, match="25"):
        fleet.client.submit(needing({"D": 25}))


def test_a_cap_stays_held_until_the_cancelled_tasks_have_stopped(fleet):
    lingering = """trap 'sleep 0.2; echo "end $DAGDISPATCH_TASK_ID" >> "$MARKS"; exit' TERM\n"""
    holder = {"run": lingering + script("sleep 60 & wait"), "category": "c"}
    first = fleet.start(4).client.submit(graph_of({"A": holder, "B": holder}, caps={"c": 2}))
    await_starts(fleet, "A", "B")
    second = fleet.client.submit(graph_of({"C": {"category": "c"}}, caps={"c": 2}))
    first.cancel()
    assert (first.wait(30).state, second.wait(30).state) == ("cancelled", "success")
    assert sorted(fleet.marks.ended()) == ["A", "B", "C"]
    assert fleet.marks.most_at_once() == 2


def test_a_run_waits_for_another_runs_mutex_and_status_names_the_holder(fleet):
    fleet.start().client.submit(graph_of({"holder": held("g", mutex="database")}))
    await_starts(fleet, "holder")
    second = fleet.client.submit(graph_of({"waiter": {"mutex": "database"}}))

    def told():
        text = fleet.cli("status", "--run", second.id).stdout
        return "database" in text and "holder" in text

    wait_until(told, timeout=15)
    fleet.marks.open("g")
    assert second.wait(30).state == "success"
    assert fleet.marks.most_at_once() == 1
