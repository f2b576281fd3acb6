"""Data between tasks, fan-outs, child graphs, the cache and external tasks, on real processes."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from dagdispatch import DagDispatchError, load
from dagdispatch.errors import RefusedError
from tests.support.marks import script
from tests.support.pipelines import HERE, failing, giving, graph_of, states
from tests.support.waiting import wait_until

AWKWARD = {"big": 2**80, "empty": [], "none": {}, "text": "é '\"\n$(true) ${{ item }}", "x": 0.1}


def written(fleet, name, tasks, **settings):
    path = fleet.folder / name
    path.write_text(json.dumps({**settings, "tasks": tasks}))
    return path


def test_params_and_results_reach_their_consumers_unchanged(started):
    tasks = {
        "A": giving(["${{ params.value }}"]),
        "B": {"run": 'printf %s "$V" > "$DAGDISPATCH_OUTPUT"', "depends_on": "A"}
        | {"env": {"V": "${{ results.A }}"}},
        "C": giving("${{ item }}", for_each="B", depends_on="B"),
    }
    graph = graph_of(tasks, params={"value": None})
    run = started.client.submit(graph, params={"value": AWKWARD})
    assert run.wait(30).state == "success"
    assert run.result("C") == [AWKWARD]
    for params in ({}, {"value": 1, "valeu": 2}):
        with pytest.raises(DagDispatchError, match="val"):
            started.client.submit(graph, params=params)


def test_when_and_matrix_decide_what_runs(started):
    tasks = {
        "each": giving("${{ matrix.n }}", matrix={"n": [1, 2]}),
        "yes": giving("${{ results.each }}", depends_on="each", when="results.each[1] == 2"),
        "no": {"depends_on": "each", "when": "results.each[0] == 2"},
        "some": giving("${{ item }}", for_each=[0, 5], when="item"),
    }
    run = started.client.submit(graph_of(tasks))
    assert run.wait(30).state == "success"
    assert sorted(started.marks.started()) == ["each[n=1]", "each[n=2]", "some[1]", "yes"]
    assert (run.result("yes"), run.result("some"), states(run)["no"]) == (
        [1, 2],
        [None, 5],
        "skipped",
    )


def test_a_fan_out_of_any_size_gives_its_consumer_one_list_in_order(fleet):
    fleet.start()
    for size in (0, 1, 2, 4500):
        fleet.marks.path.write_text("")
        tasks = {
            "list": giving(list(range(size))),
            "each": giving("${{ item }}", for_each="list", depends_on="list"),
            "join": giving("${{ results.each }}", depends_on="each"),
        }
        run = fleet.client.submit(graph_of(tasks))
        status = run.wait(60)
        assert (status.counts["success"], status.total_is_final) == (size + 3, True)
        assert run.result("join") == list(range(size))
        started = fleet.marks.started()
        assert (len(started), len(set(started)), started[-1]) == (size + 2, size + 2, "join")


def odd_items_fail(started):
    each = {"call": f"{HERE}:give_unless_odd", "args": ["${{ item }}", f"{started.marks.path}.g"]}
    join = giving("${{ results.each }}", depends_on="each")
    run = started.client.submit(graph_of({"each": each | {"for_each": [0, 1, 2]}, "J": join}))
    assert run.wait(30).state == "failed"
    return run


def test_retry_reruns_only_the_failed_items_and_from_reruns_them_all(started):
    run = odd_items_fail(started)
    assert run.tasks()["J"].record.notes.cause == "each[1]"
    started.marks.open("g")
    run.retry()
    assert (run.wait(30).state, run.result("J")) == ("success", [0, 1, 2])
    assert started.marks.started()[3:] == ["each[1]", "J"]
    run.retry("each")
    assert run.wait(30).state == "success"
    assert sorted(started.marks.started()[5:]) == ["J", "each[0]", "each[1]", "each[2]"]
    assert b"ValueError" in run.logs("each[1]", 1)


def test_marking_a_failed_fan_out_keeps_what_its_other_items_made(started):
    run = odd_items_fail(started)
    run.mark("each", "success")
    assert (run.wait(30).state, run.result("J")) == ("success", [0, None, 2])
    assert run.retry() == 0


def test_each_item_can_run_a_child_graph_with_its_own_finally(fleet):
    child = {
        "get": giving("${{ params.n }}"),
        "put": giving("${{ results.get }}", dependsOn="get"),
        "tidy": giving(None) | {"finally": True},
    }
    written(fleet, "child.json", child, params={"n": None})
    tasks = {
        "one": {"graph": "child.json", "params": {"n": 7}},
        "each": {"graph": "child.json", "params": {"n": "${{ item }}"}, "forEach": [1, 2]},
        "join": giving(["${{ results.one.put }}", "${{ results.each }}"], needs=["one", "each"]),
    }
    run = fleet.start().client.submit(load(written(fleet, "top.json", tasks)))
    assert run.wait(30).state == "success"
    assert run.result("join") == [7, [{"get": n, "put": n, "tidy": None} for n in (1, 2)]]
    for group in ("one/", "each[0]/", "each[1]/"):
        order = [id.removeprefix(group) for id in fleet.marks.started() if id.startswith(group)]
        assert order == list(child)


def test_a_cached_success_gives_the_same_result_and_a_failure_is_never_cached(fleet):
    (fleet.folder / "input").write_text("one")
    cache = {"cache": {"inputs": ["input"]}}
    tasks = {
        "A": {"run": script('echo $$ > "$DAGDISPATCH_OUTPUT"'), **cache},
        "B": giving("${{ results.A }}", depends_on="A"),
        "bad": failing(**cache),
    }
    fleet.start()

    def result_and_cached():
        run = fleet.client.submit(graph_of(tasks))
        cached = run.wait(30).counts["cached"]
        return run.result("B"), cached

    first, _ = result_and_cached()
    assert first
    assert result_and_cached() == (first, 1)
    assert Counter(fleet.marks.started()) == {"A": 1, "B": 2, "bad": 2}
    (fleet.folder / "input").write_text("two")
    assert result_and_cached()[0] != first


def test_two_claimers_never_share_a_task_and_keep_to_the_cap(fleet):
    tasks = {f"t{at}": {"external": True, "category": "c"} for at in range(20)}
    fleet.dispatcher()
    run = fleet.client.submit(graph_of(tasks, caps={"c": 3}))
    first = wait_until(lambda: run.claim(10))
    assert (len(first), run.claim(10)) == (3, [])

    def work(claims):
        done = []
        while run.status().ended is None:
            for claim in claims:
                run.mark(claim.task, "success", token=claim.token)
                done.append(claim.task)
            claims = run.claim(2)
        return done

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(work, (first, []))
    assert sorted(one + other) == sorted(tasks)
    assert run.status().state == "success"


def test_a_lapsed_claim_is_given_out_again_and_its_late_report_refused(fleet):
    tasks = {"ask": {"external": True}, "then": {"external": True, "depends_on": "ask"}}
    fleet.dispatcher()
    run = fleet.client.submit(graph_of(tasks))
    (lapsed,) = wait_until(lambda: run.claim(lease=0.2))
    (second,) = wait_until(run.claim)
    assert (second.task, second.attempt) == ("ask", 2)
    with pytest.raises(RefusedError, match="has ended"):
        run.mark("ask", "success", token=lapsed.token)
    with pytest.raises(RefusedError, match="not ready"):
        run.mark("then", "success")
    run.mark("ask", "success", token=second.token)
    run.mark("then", "success")
    assert run.wait(30).state == "success"


def test_a_rate_counts_starts_across_runs(fleet):
    tasks = {id: {"category": "api"} for id in "AB"}
    fleet.start(4)
    runs = [fleet.client.submit(graph_of(tasks, rates={"api": "3/1h"})) for _ in range(2)]
    wait_until(lambda: len(fleet.marks.ended()) >= 3)
    fleet.client.submit(graph_of({"free": {}})).wait(30)
    assert Counter(state for run in runs for state in states(run).values())["pending"] == 1
    assert len(fleet.marks.started()) == 4
    quick = graph_of({id: {"category": "web"} for id in "CDE"}, rates={"web": "1/100ms"})
    assert fleet.client.submit(quick).wait(30).state == "success"
