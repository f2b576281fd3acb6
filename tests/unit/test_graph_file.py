import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from dagdispatch import Graph, InvalidGraphError, load
from dagdispatch.cli import main
from dagdispatch.manifest.kinds import json_schema
from dagdispatch.manifest.prepare import prepare
from dagdispatch.model.references import Lookup
from tests.support.graph_files import members, problems_of


def test_a_key_that_could_do_nothing_is_never_passed_over_in_silence(read):
    (problem,) = problems_of(read, "- {id: a, external: true, cache: {inputs: x}}")
    assert "cannot use cache" in problem.message
    (problem,) = problems_of(read, "- {id: a, run: x, retryOnExit: 75}")
    assert "goes with retries" in problem.message + problem.hint
    with pytest.raises(InvalidGraphError, match="Did you mean run="):
        prepare(Graph().add_node("a", command="exit 1"))


def test_ids_stay_as_typed_and_only_arguments_get_types(read):
    graph = read("""
        - {id: 010}
        - {id: no}
        - {ID: 1.10, Needs: [010, no, no], call: "m:f", args: [3, "3", true, null, no, 010, 1.5]}
        - {id: null, depends-on: 1.10, cmd: [sleep, 1.50], timeout: 1h 30m, mutex: , env: {A: 01}}
    """)
    assert list(graph) == ["010", "no", "1.10", "null"]
    assert graph["1.10"].depends_on == ["010", "no"]
    assert graph["1.10"].args == [3, "3", True, None, "no", "010", 1.5]
    last = graph["null"]
    assert (last.run, last.timeout, last.env) == (["sleep", "1.50"], 5400, {"A": "01"})


def test_empty_files_merge_keys_and_json_escapes_load(read):
    assert len(read("")) == 0
    assert read("tasks:\n a: &a {run: x, retries: 2}\n b: {<<: *a, run: y}")["b"].retries == 2
    assert list(read(json.dumps({"tasks": [{"id": "😀\\ud83d"}]}))) == ["😀\\ud83d"]


def test_defaults_reach_only_the_tasks_that_they_suit(read):
    text = """
        defaults: {mutex: m, timeout: 5, env: {A: a}}
        tasks: {work: {run: x, env: {B: b}, timeout: }, gate: , sub: {graph: child.yaml}}
    """
    graph = read(text, child="")
    work = graph["work"]
    assert (work.mutex, work.env, work.timeout) == (["m"], {"A": "a", "B": "b"}, None)
    assert (graph["gate"].mutex, graph["sub"].timeout) == ((), None)
    assert prepare(graph, exec="true")["gate"].mutex == ["m"]


def test_a_matrix_is_replaced_by_its_instances_and_survives_extension(read):
    graph = read("""
      - {id: t, run: x, matrix: {py: [3.9, 3.10]}, mutex: "py${{ matrix.py }}"}
      - {id: a.b, needs: t, run: [echo, "${{ results.t }}"]}
      - {id: c, needs: a.b, run: x, forEach: a.b, when: results.a.b.ok}
    """)
    assert graph["a.b"].depends_on == ["t[py=3.9]", "t[py=3.10]"]
    assert graph["t[py=3.10]"].mutex == ["py3.10"]
    assert graph["c"].for_each == '${{ results["a.b"] }}'
    extended = prepare(graph.add_node("d", depends_on="t"))
    assert extended.dependencies("d") == graph.dependencies("a.b")
    assert extended["c"].when == '${{ results["a.b"].ok }}'


def test_a_child_brings_its_limits_and_runs_in_its_own_folder(read):
    child = "caps: {c: 1}\ntasks: {x: {run: x, resources: {gb: 2}}, y: {run: y, cwd: out}}"
    top = "caps: {c: 4}\nbudgets: {gb: 2}\ntasks: {a: {graph: sub/child.yaml}}"
    loaded = read(top, **{"sub/child": child})
    for graph in (loaded, prepare(loaded.add_node("b"))):
        tasks = graph.settings.children[graph["a"].graph].tasks.values()
        assert [task.cwd for task in tasks] == ["sub", "sub/out"]
        assert graph.settings.limits.caps == {"c": 1}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("tasks: [", "syntax", "brackets"),
        ("```yaml\ntasks:\n```", "syntax", "Markdown"),
        ("name:\xa0a\ntasks:", "syntax", "no-break"),
        ("- id: a\n  run: ! grep x", "syntax", "tag"),
        ("- id: a\n---\n- id: b", "syntax", "second document"),
        ("- id: a\n  run: x\n  run: y", "duplicate_key", "lines 2 and 3"),
        ("- {id: a, run: x, cmd: y}", "duplicate_key", "same key"),
        pytest.param("[" * 100_000, "limit", "nested", id="deep"),
        pytest.param(BOMB, "limit", "aliases", id="aliases"),
        ("- {id: a, dependOn: b}", "unknown_key", "dependsOn"),
        ("- {id: a, timeout-minutes: 5}", "unknown_key", "timeout"),
        ("- {id: a, mutex: m, n}", "unknown_key", "comma"),
        ("- {id: a, run: x}\n- {id: b, steps: [x]}", "unknown_key", "no action"),
        ("- {id: a, mutex: 'm,n'}", "invalid_value", "comma"),
        ("- {id: a, timeout: soon}", "invalid_value", "duration"),
        ("- {id: a, trigger: all_sucess}", "invalid_value", "all_success"),
        ("caps: {c: 0}\ntasks:", "invalid_value", "at least 1"),
        ("- {id: a, run: x, call: 'm:f'}", "conflict", "one action"),
        ("- {id: a, graph: child.yaml, retries: 1}", "conflict", "no work"),
        ("- {id: a, run: 'echo ${{ params.day }}'}", "reference", "DAGDISPATCH_PARAM_DAY"),
        ("- {id: a, when: env.CI}", "reference", "worker"),
        ("- {id: a, run: [x, '${{ item }}']}", "reference", "forEach"),
        ("- {id: a}\n- {id: b, when: results.a}", "not_ancestor", "dependsOn"),
        ("- {title: a}\n- {title: b}", "missing_id", "none of the 2"),
        ("- {id: a, forEach: [1]}\n- {id: 'a[0]'}", "duplicate_id", "Rename"),
        ("- {id: a, finally: true}\n- {id: b, needs: a}", "finally", "after all"),
        ("budgets: {gb: 24}\ntasks: {a: {resources: {gb: 25}}}", "demand", "never"),
        ("- {id: a, graph: graph.yaml}", "child", "recurse"),
        ("- {id: a, graph: child.yaml, params: {x: 1}}", "param", "does not declare"),
    ],
)
def test_a_fault_is_named_with_its_line_and_a_hint(read, text, kind, words):
    (problem,) = problems_of(read, text, child="")
    assert (problem.kind, bool(problem.line), bool(problem.hint)) == (kind, True, True)
    assert words in str(problem)


def test_validate_lists_the_errors_of_every_stage_in_one_pass():
    text = "- {id: a, needs: b}\n- {id: b, needs: [a, x]}\n- {id: a}\n- {id: c, retries: x}"
    result = CliRunner().invoke(main, ["validate", "-", "--json"], input=text)
    errors = json.loads(result.stdout)["errors"]
    assert result.exit_code == 2
    assert [(error["stage"], error["line"]) for error in errors] == [
        ("structure", 1),
        ("structure", 2),
        ("identity", 3),
        ("field", 4),
    ]
    assert (errors[0]["witness"], errors[2]["first_line"]) == (["a", "b", "a"], 1)


def test_the_manuals_example_is_valid_and_fits_the_schema(read):
    manual = (Path(__file__).parents[2] / "docs/graph-file.md").read_text()
    example = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)[0]
    assert not read(example).settings.notes
    jsonschema.validate(yaml.safe_load(example), json_schema())
    for wrong in ([{"title": "a"}], [{"id": "a", "retries": -1}], {"a": {"mutex": {}}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"tasks": wrong}, json_schema())


def test_real_files_load_and_fit_the_schema(shared_data):
    for name, expected in json.loads((shared_data / "wild/expected.json").read_text()).items():
        path = shared_data / f"wild/{name}.yaml"
        if "id" not in expected["task_keys"]:
            with pytest.raises(InvalidGraphError, match="has an id"):
                load(path)
            continue
        edges = load(path).edges.dependencies
        assert (len(edges), sum(map(len, edges))) == (expected["tasks"], expected["edges"])
        jsonschema.validate(yaml.safe_load(path.read_bytes()), json_schema())


def test_the_debian_graph_gives_its_cycles_and_what_they_block(shared_data):
    with pytest.raises(InvalidGraphError) as raised:
        load(shared_data / "debian/bookworm-desktop.yaml")
    first = raised.value.problems[0]
    assert (len(first.cycles), len(first.blocked) - sum(map(len, first.cycles))) == (6, 1652)


@pytest.mark.parametrize(("given", "expected"), [("/data", "/data"), ("out", "sub/out")])
def test_a_childs_folder_goes_in_front_of_a_relative_parameter_only(read, given, expected):
    child = "params: {dir: null}\ntasks: {x: {run: x, cwd: '${{ params.dir }}'}}"
    graph = read(f"- {{id: a, graph: sub/c.yaml, params: {{dir: {given}}}}}", **{"sub/c": child})
    [member] = members(graph.tasks["a"], Lookup(), graph.settings.children)
    assert member.cwd == expected


def test_a_bad_reference_in_a_matrix_task_is_reported_once(read):
    text = f"- {{id: a, matrix: {{n: {list(range(1500))}}}, run: [x, '${{{{ params.no }}}}']}}"
    assert [problem.kind for problem in problems_of(read, text)] == ["reference"]
