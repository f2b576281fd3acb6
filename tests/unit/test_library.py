import graphlib
import random
from datetime import timedelta

import pytest

from dagdispatch import (
    DagDispatchError,
    State,
    Traversal,
    get_ready,
    register_filter,
    register_rule,
    register_sorter,
    what_blocks,
)
from dagdispatch.model.errors import CycleError, UnknownTaskError
from dagdispatch.model.graph import Graph
from dagdispatch.model.rules import RULES
from dagdispatch.planning.priority import plain_ranks
from dagdispatch.planning.simulation import SECOND, Workload, simulate
from tests.support.planning_graphs import graph_of, random_graph

register_rule("two_successes")(lambda tally: "run" if tally.success >= 2 else "skipped")
register_sorter("longest_id")(lambda task: -len(task.id))
register_filter("no_gpu")(lambda task: not task.attrs.get("gpu"))


def test_order_is_weight_then_remaining_path_then_id():
    graph = graph_of(b={}, a={}, long={}, tail={"depends_on": "long"}, heavy={"weight": 1})
    assert get_ready(graph, {}, 9) == ["heavy", "long", "a", "b"]
    assert get_ready(graph, {}, 2) == ["heavy", "long"]
    assert get_ready(graph, {}, 0) == []


@pytest.mark.parametrize(
    ("sorter", "order"),
    [
        ("priority_weight", "bb ccc a"),
        ("critical_path", "ccc bb a"),
        ("shortest_first", "a bb ccc"),
        ("file_order", "ccc a bb"),
        ("lexical", "a bb ccc"),
        ("longest_id", "ccc bb a"),
        (lambda task: task.id == "bb", "ccc a bb"),
    ],
)
def test_sorters(sorter, order):
    graph = graph_of(ccc={"estimate": 9}, a={}, bb={"weight": 1, "estimate": 2})
    assert get_ready(graph, sorter=sorter) == order.split()


def test_limits_count_tasks_in_flight_and_the_answer_itself():
    graph = graph_of(
        **{id: {"mutex": "db"} for id in ("m1", "m2")},
        **{id: {"category": "c"} for id in ("c1", "c2", "c3")},
        **{id: {"resources": {"gb": 5}} for id in ("r1", "r2")},
    )
    limits = {"caps": {"c": 2}, "budgets": {"gb": 8}}
    assert get_ready(graph, {}, **limits) == ["c1", "c2", "m1", "r1"]
    assert get_ready(graph, {"m2": "running", "c3": "queued", "r2": "running"}, **limits) == ["c1"]


def test_a_filtered_task_takes_no_mutex():
    graph = graph_of(a={"gpu": True, "mutex": "m"}, b={"mutex": "m"})
    assert get_ready(graph, filters="no_gpu") == ["b"]


def test_a_registered_rule_waits_for_all_dependencies():
    graph = graph_of(a={}, b={}, c={}, vote={"depends_on": [*"abc"], "trigger": "two_successes"})
    assert get_ready(graph, {"a": "success", "b": "success"}) == ["c"]
    assert get_ready(graph, {"a": "success", "b": "success", "c": "failed"}) == ["vote"]


def test_endings_reach_consumers_as_in_a_run():
    graph = graph_of(
        done={"completed": True},
        flaky={"allow_failure": True, "depends_on": "done"},
        use={"depends_on": "flaky"},
        never={"when": False},
        last={"finally_": True},
    )
    assert get_ready(graph) == ["flaky"]
    assert get_ready(graph, {"flaky": "failed"}) == ["use"]
    assert get_ready(graph, {"flaky": "cancelled"}) == ["last"]


def test_a_goal_waits_for_a_mutex_held_by_unrelated_work():
    graph = graph_of(a={"mutex": "m"}, b={"depends_on": "a"}, other={"mutex": "m"}, free={})
    assert get_ready(graph, goal="b") == ["a"]
    assert get_ready(graph, {"other": "running"}, goal="b") == []
    assert what_blocks(graph, {"other": "running"}, "b") == {"a": "Mutex locked: m (held by other)"}


def test_what_blocks_names_the_root_failure_and_nothing_that_is_done():
    graph = Graph.from_mapping({"a": [], "ok": [], "b": ["a", "ok"], "c": ["b"]})
    assert what_blocks(graph, {"a": "failed", "ok": "success"}, "c") == {
        "a": "failed",
        "b": "blocked",
    }
    assert what_blocks(graph, {}, "a") == {}


def test_a_graph_built_in_code_takes_values_as_a_file_would():
    graph = Graph().add_node("a", estimate=599).add_node("b", estimate="10m")
    graph = graph.add_node("c", estimate=timedelta(hours=1)).add_node("never", when="false")
    assert get_ready(graph.add_node("last", **{"finally": True})) == ["c", "b", "a"]


def test_bad_input_gets_our_errors():
    graph = graph_of(a={})
    with pytest.raises(UnknownTaskError):
        get_ready(graph, {"b": "success"})
    with pytest.raises(DagDispatchError, match="use one of pending"):
        get_ready(graph, {"a": "done"})
    with pytest.raises(DagDispatchError, match="No sorter"):
        get_ready(graph, sorter="nope")
    with pytest.raises(DagDispatchError, match="not a duration"):
        get_ready(graph_of(a={"estimate": "soon"}))
    with pytest.raises(DagDispatchError, match="maps each id"):
        get_ready(graph, {"a"})
    with pytest.raises(CycleError):
        Traversal({"a": ["b"], "b": ["a"]}).prepare()


def test_a_transition_leaves_the_old_state_as_it_was():
    before = State(Graph.from_mapping({"a": [], "b": ["a"]}))
    assert before.start("a").fail("a") == {"a": "failed", "b": "blocked"}
    assert before == {"a": "pending", "b": "pending"}
    with pytest.raises(DagDispatchError, match="waiting"):
        before.start("b")
    with pytest.raises(DagDispatchError, match="is success"):
        before.succeed("a").fail("a")


def test_a_traversal_refuses_misuse_and_reports_a_deadlock():
    walk = Traversal(graph_of(a={"category": "c"}), caps={"c": 0})
    with pytest.raises(DagDispatchError, match="prepare"):
        walk.get_ready()
    walk.prepare()
    with pytest.raises(DagDispatchError, match="not handed out"):
        walk.done("a")
    with pytest.raises(DagDispatchError, match="DEADLOCK"):
        walk.get_ready()


@pytest.mark.parametrize("seed", range(10))
def test_a_traversal_releases_what_graphlib_does(seed):
    graph = random_graph(random.Random(seed))
    mapping = {id: task.depends_on for id, task in graph.tasks.items()}
    ours, theirs = Traversal(mapping), graphlib.TopologicalSorter(mapping)
    ours.prepare()
    theirs.prepare()
    while theirs.is_active():
        ready = ours.get_ready()
        assert sorted(ready) == sorted(theirs.get_ready())
        ours.done(*ready)
        theirs.done(*ready)
    assert not ours.is_active()


@pytest.mark.parametrize("seed", range(40))
def test_traversal_state_and_get_ready_agree_whatever_fails(seed):
    rng = random.Random(seed)
    graph = random_graph(rng, triggers=list(RULES))
    walk, state, running = Traversal(graph), State(graph), []
    walk.prepare()
    while walk.is_active():
        limit = rng.choice((None, 1, 2))
        ready = walk.get_ready(limit)
        assert list(ready) == get_ready(graph, state, limit)
        state, running = state.start(*ready), [*running, *ready]
        id = running.pop(rng.randrange(len(running)))
        ours, theirs = rng.choice([("done", "succeed")] * 3 + [("fail",) * 2, ("skip",) * 2])
        getattr(walk, ours)(id)
        state = getattr(state, theirs)(id)
        assert walk.states() == state
    assert state.finished


@pytest.mark.parametrize("seed", range(40))
def test_get_ready_starts_tasks_when_the_simulation_does(seed):
    rng = random.Random(seed)
    graph, slots = random_graph(rng, triggers=list(RULES)), rng.randint(1, 5)
    work = Workload.of(graph, slots, {})
    schedule = simulate(work, plain_ranks(graph, None, work.durations))
    state, ends, starts, now = {}, {}, {}, 0
    while True:
        for id in get_ready(graph, state, slots - len(ends)):
            state[id], starts[id], ends[id] = "running", now, now + graph[id].estimate
        if not ends:
            break
        now = min(ends.values())
        state |= {id: "success" for id, end in ends.items() if end == now}
        ends = {id: end for id, end in ends.items() if end > now}
    assert starts == {graph.edges.ids[at]: schedule.starts[at] / SECOND for at in schedule.started}
