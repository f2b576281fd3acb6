import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dagdispatch.cli import main
from dagdispatch.model.graph import Graph
from dagdispatch.model.task import Task
from dagdispatch.planning.drawing import draw
from dagdispatch.planning.plan import make_plan
from dagdispatch.planning.plan_text import describe
from tests.support.planning_graphs import graph_of

DIAMOND = """
tasks:
  - {id: A, mutex: [db-migrations]}
  - {id: B}
  - {id: C, dependsOn: [A], mutex: [db-migrations]}
  - {id: D, dependsOn: [B, C]}
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def invoke(text, *options, command="plan", code=0):
    Path("graph.yaml").write_text(text, encoding="utf-8")
    result = CliRunner().invoke(main, [command, "graph.yaml", *options], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def plan(text, *options):
    return json.loads(invoke(text, "--json", *options))


def test_the_json_has_the_documented_fields():
    expected = {
        "total": 4,
        "order": ["A", "B", "C", "D"],
        "waves": [["A", "B"], ["C"], ["D"]],
        "max_parallelism": 2,
        "critical_path": ["A", "C", "D"],
        "critical_path_seconds": 3.0,
        "ready": ["A", "B"],
        "waiting": {"C": ["A"], "D": ["B", "C"]},
        "mutexes": {"db-migrations": ["A", "C"]},
        "makespan_seconds": 3.0,
        "lower_bound_seconds": 3.0,
    }
    found = plan(DIAMOND)
    assert {key: found[key] for key in expected} == expected


def test_the_text_shows_the_order_the_locks_and_what_binds():
    text = invoke(DIAMOND, "--workers", "1")
    for line in (
        "Critical path: A → C → D",
        "3. C (after: A)",
        "db-migrations: A, C (sequential)",
        "the slots; enough workers would save 1s",
        "Timeline:",
    ):
        assert line in text


@pytest.mark.parametrize(
    ("top", "keys", "kind", "waves"),
    [
        ("", "mutex: x", "mutex", 4),
        ("caps: {x: 1}", "category: x", "cap", 4),
        ("budgets: {x: 8}", "resources: {x: 5}", "budget", 4),
        ("maxParallel: 1", "title: t", "maxParallel", 4),
        ("rates: {x: 1/s}", "category: x", "rate", 1),
    ],
)
def test_a_limit_that_binds_is_named_with_what_lifting_it_saves(top, keys, kind, waves):
    found = plan(
        f"{top}\ndefaults: {{{keys}}}\ntasks: [{{id: a}}, {{id: b}}, {{id: c}}, {{id: d}}]"
    )
    assert (found["makespan_seconds"], len(found["waves"])) == (4, waves)
    assert [(b["kind"], b["saves_seconds"]) for b in found["bottlenecks"]] == [(kind, 3)]


def test_completed_skipped_and_external_tasks_take_no_slot():
    found = plan(
        """
        params: {deploy: true}
        tasks:
          old: {completed: true, estimate: 1h}
          work: {dependsOn: old, estimate: 5}
          approve: {external: true, estimate: 5}
          alarm: {dependsOn: work, trigger: one_failed, estimate: 1h}
          deploy: {when: "${{ params.deploy }}", estimate: 1h}
          tidy: {finally: true}
        """,
        *("--workers", "1", "-p", "deploy=false"),
    )
    assert (found["makespan_seconds"], found["lower_bound_seconds"]) == (6, 6)
    assert (found["ready"], found["skipped"]) == (["approve", "work"], ["alarm", "deploy"])
    assert found["critical_path"] == ["approve", "tidy"]


def test_children_and_literal_lists_are_expanded_and_result_fan_outs_are_not():
    Path("child.yaml").write_text("tasks: {x: {run: 'true'}, y: {run: 'true', dependsOn: x}}")
    text = """
        tasks:
          each: {forEach: [1, 2], run: "true"}
          sub: {graph: child.yaml, dependsOn: each}
          list: {run: "true", dependsOn: sub}
          late: {forEach: list, dependsOn: list, run: "true"}
        """
    found = plan(text)
    assert found["waves"] == [["each[0]", "each[1]"], ["sub/x"], ["sub/y"], ["list"], ["late"]]
    assert (found["total"], found["total_is_final"], found["makespan_seconds"]) == (8, False, 5)
    assert "the total is not final" in invoke(text)


def test_a_fan_out_whose_items_all_skip_themselves_releases_its_consumers():
    text = """
        tasks:
          each: {forEach: [a, b], when: "${{ item }} == c", run: "true"}
          next: {run: "true", dependsOn: each}
        """
    found = plan(text)
    assert found["skipped"] == ["each[0]", "each[1]"]
    assert found["waves"] == [["each[0]", "each[1]"], ["next"]]


def test_a_goal_leaves_out_other_work():
    assert plan(DIAMOND, "--goal", "C")["order"] == ["A", "C"]


def test_a_plugin_sorts_the_plan_and_a_missing_one_is_named():
    Path("plan_plugin.py").write_text(
        "from dagdispatch import register_sorter\n"
        "register_sorter('b_first')(lambda task: task.id != 'B')\n"
    )
    text = "sorter: b_first" + DIAMOND
    assert "--plugin" in invoke(text, code=2)
    assert "No module named 'absent'" in invoke(text, "--plugin", "absent", code=2)
    assert plan(text, "--plugin", "plan_plugin", "-j", "1")["timeline"][0]["task"] == "B"


def test_a_large_graph_gets_a_summary():
    text = invoke(json.dumps({"tasks": [{"id": f"t{at}"} for at in range(2000)]}), "-j", "8")
    assert "Total tasks: 2,000" in text
    assert len(text) < 3000


def test_a_task_that_can_never_start_is_a_deadlock_and_not_a_cycle():
    graph = graph_of(Graph(budgets={"gb": 4}), a={"resources": {"gb": 8}}, b={"depends_on": "a"})
    text = describe(make_plan(graph))
    assert "DEADLOCK: No progress possible\n  a needs: 8 of budget gb, which has 4" in text
    assert "b needs: a (cannot start)" in text


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in describe(make_plan(graph_of(a={"title": "\x1b[2J"}), 2))


def test_graph_draws_arrows_toward_consumers():
    assert "t0 --> t2" in invoke(DIAMOND, command="graph")
    assert '"A" -> "C"' in invoke(DIAMOND, "--format", "dot", command="graph")


def test_drawings_escape_ids_and_titles():
    tasks = [Task('a"\\', title="<b>`x`;\n%%&"), Task("end", depends_on=['a"\\'])]
    assert draw(tasks, "mermaid", {"end": "failed"}).splitlines()[1:4] == [
        '  t0["a#34;#92;<br>#60;b#62;#96;x#96;#59;#92;n#37;#37;#38;"]',
        '  t1["end<br>failed"]:::failed',
        "  t0 --> t1",
    ]
    assert r'[label="a\"\\\n<b>`x`;\\n%%&amp;"]' in draw(tasks, "dot")
