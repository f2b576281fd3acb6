import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from dagdispatch import (
    CycleError,
    DuplicateTaskError,
    Graph,
    UnknownDependencyError,
    UnknownTaskError,
)


def test_topo_sort_takes_the_smallest_ready_id_whatever_the_input_order():
    needs = [("web", ["core"]), ("cli", ["core"]), ("core", ["config"]), ("config", [])]
    for pairs in (needs, needs[::-1]):
        assert Graph.from_mapping(dict(pairs)).topo_sort() == ["config", "core", "cli", "web"]


def test_branches_from_one_version_do_not_see_each_other():
    base = Graph().add_node("a").add_node("b")
    left = base.depends_on("b", "a").depends_on("b", "a").add_node("c", weight=1)
    right = base.add_node("c", weight=2, owner="me")
    assert (list(base), "c" in base, base.dependencies("b")) == (["a", "b"], False, [])
    assert (left["c"].weight, left.dependencies("b")) == (1, ["a"])
    assert (right["c"].weight, right["c"].attrs, right.dependents("a")) == (2, {"owner": "me"}, [])


def test_threads_extend_one_graph_independently():
    base = Graph().add_node("root")

    def grow(name):
        graph = base
        for n in range(2000):
            graph = graph.add_node(f"{name}{n}").depends_on(f"{name}{n}", "root")
        return graph.descendants("root")

    with ThreadPoolExecutor(4) as pool:
        for name, found in zip("abcd", pool.map(grow, "abcd"), strict=True):
            assert found == {f"{name}{n}" for n in range(2000)}


def test_each_kind_of_fault_has_its_own_error():
    graph = Graph().add_node("a")
    with pytest.raises(DuplicateTaskError):
        graph.add_node("a")
    with pytest.raises(UnknownTaskError):
        graph.depends_on("b", "a")
    with pytest.raises(UnknownDependencyError, match=r'"a" depends on "x"'):
        graph.depends_on("a", "x").topo_sort()


def test_a_cycle_error_keeps_its_witness_apart_from_what_it_blocks():
    with pytest.raises(CycleError, match="a → b → a") as raised:
        Graph.from_mapping({"c": "a", "b": "a", "a": "b", "d": None}).topo_sort()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.witness, error.blocked) == (["a", "b", "a"], ["a", "b", "c"])


@pytest.mark.parametrize("seed", range(40))
def test_order_cycles_and_witnesses_agree_with_reachability(seed):
    rng = random.Random(seed)
    ids = [f"t{n}" for n in range(12)]
    graph = Graph.from_mapping({id: rng.sample(ids, rng.choice([0, 0, 1, 2])) for id in ids})
    groups = {tuple(sorted(graph.ancestors(id) & graph.descendants(id))) for id in ids} - {()}
    assert graph.cycles() == sorted(map(list, groups))
    if not graph.has_cycle():
        order = graph.topo_sort()
        assert all(graph.ancestors(id) <= set(order[:at]) for at, id in enumerate(order))
        return
    with pytest.raises(CycleError) as raised:
        graph.topo_sort()
    witness = raised.value.witness
    assert witness[0] == witness[-1]
    assert all(b in graph.dependencies(a) for a, b in pairwise(witness))
    assert set(raised.value.blocked) == set().union(*(graph.descendants(g[0]) for g in groups))


def test_a_deep_ring_needs_no_recursion():
    ring = Graph.from_mapping({str(n): str((n + 1) % 20_000) for n in range(20_000)})
    assert len(ring.cycles()[0]) == len(ring.ancestors("0")) == 20_000


def test_a_goal_keeps_its_ancestors_and_the_finally_tasks_that_can_run():
    graph = Graph.from_mapping({"a": [], "b": ["a"], "c": []})
    graph = graph.add_node("end", finally_=True).add_node("end-c", finally_=True, depends_on="c")
    assert list(graph.subgraph_for("b")) == ["a", "b", "end"]
