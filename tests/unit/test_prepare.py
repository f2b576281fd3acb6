import json
import subprocess
import sys

import pytest

from dagdispatch import Graph, InvalidGraphError, UnknownTaskError
from dagdispatch.manifest.prepare import prepare

WITH_PARAMS = Graph(params={"db": None, "n": 1, "dry": False}).add_node(
    "a", run="x", mutex="${{ params.db }}"
)


def test_a_built_graph_is_normalised_as_a_file_is():
    graph = Graph(rates={"api": "10/m"}).add_node("a", call=json.dumps, args=1, timeout="2m")
    graph = prepare(graph.add_node("end", finally_=True, cwd=None, owner="me"))
    assert vars(graph["a"]) == {"id": "a", "call": "json:dumps", "args": [1], "timeout": 120}
    assert (graph["end"].trigger, graph.settings.limits.rates) == ("all_done", {"api": (10, 60)})
    unused_rate, attributes = graph.settings.notes
    assert '"api"' in unused_rate
    assert '"owner"' in attributes


@pytest.mark.parametrize(
    "keys",
    [
        {"call": lambda: 1},
        {"call": json.JSONEncoder().encode},
        *({"call": print, "args": [bad]} for bad in (float("nan"), {1}, b"x", "\ud800", {1: 2})),
        {"call": print, "args": ["${{ params.missing }}"]},
        {"dependsOn": ["b"]},
        {"depends_on": "a"},
        {"depends_on": [1]},
    ],
)
def test_what_a_worker_could_not_run_is_refused(keys):
    with pytest.raises(InvalidGraphError):
        prepare(Graph().add_node("a", **keys))


def test_parameters_follow_the_type_of_their_default_and_reach_mutexes():
    graph = prepare(WITH_PARAMS, {"db": "1", "n": "2", "dry": "yes"})
    assert (graph.settings.params, graph["a"].mutex) == ({"db": "1", "n": 2, "dry": True}, ["1"])


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({}, "required"),
        ({"db": "a", "m": 1}, "no parameter"),
        ({"db": "a", "n": "x"}, "a number"),
        ({"db": "a,b"}, "comma"),
        ({"db": "x" * 70_000}, "64 KiB"),
    ],
)
def test_bad_parameters_are_refused(params, words):
    with pytest.raises(InvalidGraphError, match=words):
        prepare(WITH_PARAMS, params)


def test_goal_and_exec_choose_what_runs():
    graph = Graph.from_mapping({"build": [], "test": ["build"]})
    assert "--exec" in prepare(graph).settings.notes[0]
    ready = prepare(graph, goal=["build"], exec="make")
    assert (list(ready), ready["build"].run, ready.settings.notes) == (["build"], "make", ())
    with pytest.raises(UnknownTaskError, match='Did you mean "build"'):
        prepare(graph, goal=["biuld"])


def test_a_scripts_function_gets_the_scripts_name_and_no_yaml_is_imported(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, dagdispatch.manifest.prepare as m\n"
        "from dagdispatch import Graph\n"
        "def work(): ...\n"
        "print(m.prepare(Graph().add_node('a', call=work))['a'].call, 'yaml' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "job.py"]) == b"job:work False\n"
