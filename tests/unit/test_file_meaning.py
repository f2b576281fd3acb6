"""What a file or a parameter says is what happens, or it is refused."""

import json

import pytest

from dagdispatch import InvalidGraphError, get_ready
from dagdispatch.manifest.kinds import TASK_KEYS
from dagdispatch.manifest.prepare import prepare
from dagdispatch.model.errors import ExpansionError
from dagdispatch.model.references import Lookup, holds
from dagdispatch.model.task import spelling
from tests.support.graph_files import problems_of


@pytest.mark.parametrize(
    ("default", "typed", "value"),
    [
        ("3.9", "3.10", "3.10"),
        ("3.9", "3.11", 3.11),
        ("1", "1e-3", 0.001),
        ("[3.9]", "[3.9, 3.10]", [3.9, "3.10"]),
        ("false", "True", True),
        ("False", "FALSE", False),
    ],
)
def test_the_file_a_parameter_and_when_read_a_value_alike(read, default, typed, value):
    in_file = read(f"params: {{x: {typed}}}").settings.params["x"]
    given = prepare(read(f"params: {{x: {default}}}"), {"x": typed}).settings.params["x"]
    assert [repr(in_file), repr(given)] == [repr(value)] * 2
    for param in (value, typed) if "[" not in typed else (value,):
        assert holds(f"params.x == {typed.replace(' ', '')}", Lookup({"x": param}))
    assert not holds("params.x == 3.10", Lookup({"x": 3.1}))


@pytest.mark.parametrize("dry", ["true", "True", "yes", '"true"'])
@pytest.mark.parametrize("typed", ["True", "true", "TRUE"])
def test_a_boolean_is_one_however_it_is_spelt(read, dry, typed):
    task = f"- id: a\n  when: ${{{{ params.dry }}}} != {typed}"
    assert get_ready(prepare(read(f"params: {{dry: {dry}}}\ntasks:\n{task}"))) == []


@pytest.mark.parametrize(
    "when",
    [
        "dry != ture",
        "n == three",
        "name == params.other",
        "name == None",
        "name == $USER",
        "name == v*",
    ],
)
def test_what_when_cannot_read_is_refused(read, when):
    top = "params: {dry: true, n: 3, name: x, other: x}"
    (problem,) = problems_of(read, f"{top}\ntasks:\n- id: a\n  when: params.{when}")
    assert (problem.line, when.split()[-1] in problem.message) == (4, True)


def test_a_boolean_result_is_not_compared_with_a_bare_word():
    lookup = Lookup(result=lambda _: True)
    assert not holds("results.a == 'prod'", lookup)
    with pytest.raises(ExpansionError, match="no boolean"):
        holds("results.a != ture", lookup)


def test_a_list_under_script_is_lines_and_under_run_is_arguments(read):
    graph = read("tasks: {a: {script: [./build.sh, ./test.sh]}, b: {run: [./build.sh, x]}}")
    assert (graph["a"].run, graph["b"].run) == ("./build.sh\n./test.sh", ["./build.sh", "x"])


@pytest.mark.parametrize(
    "key", ["preconditions", "only", "before_script", "sla", "onFailure", "maxParallel", "image"]
)
@pytest.mark.parametrize(
    "text",
    [
        "tasks:\n- {id: a, run: x, KEY: 1}",
        "tasks:\n- {id: a, call: 'm:f', KEY: 1}",
        "defaults: {run: x}\ntasks: [{id: a, KEY: 1}]",
        "tasks: [{id: a, run: x}]\ndefaults: {KEY: 1}",
    ],
)
def test_another_tools_key_is_refused_where_a_task_runs(read, key, text):
    (problem,) = problems_of(read, text.replace("KEY", key))
    assert (problem.kind, problem.line, key in problem.message) == ("unknown_key", 2, True)


def test_an_unknown_key_at_the_top_is_refused_unless_it_describes_or_holds_an_anchor(read):
    (problem,) = problems_of(read, "schedule: daily\ntasks: [{id: a, run: x}]")
    assert "schedule" in problem.message
    graph = read("""
        description: fine
        common: &common {retries: 1}
        tasks:
          - {id: a, run: x, <<: *common, owner: me, x-anything: 1}
          - {id: b, external: true, pages: 12}
    """)
    assert (graph["a"].attrs, graph["b"].attrs) == ({"owner": "me", "x-anything": 1}, {"pages": 12})


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("caps: {build: 1}\ntasks: [{id: a, run: x, category: Build}]", ["build", "Build"]),
        ("rates: {my_api: 1/s}\ntasks: [{id: a, run: x, category: my-api}]", ["my_api", "my-api"]),
        ("[{id: a, run: x, mutex: DB}, {id: b, run: x, mutex: db}]", ["DB", "db"]),
        ("[{id: a, run: x, mutex: DB}, {id: b, graph: child.yaml}]", ["DB", "db"]),
    ],
)
def test_two_spellings_of_one_limit_are_an_error_that_names_both(read, text, names):
    (problem,) = problems_of(read, text, child="[{id: c, run: x, mutex: db}]")
    assert all(f'"{name}"' in problem.message for name in names)


KINDS = {
    "run": "run: x",
    "call": "call: 'm:f'",
    "graph": "graph: child.yaml",
    "external": "external: true",
    "milestone": "",
}
EVERY, WORK, WORKER = set(KINDS), {"run", "call", "external"}, {"run", "call"}
ACTS_ON = {
    "title: t": EVERY,
    "dependsOn: first": EVERY,
    "weight: 1": EVERY,
    "estimate: 1": EVERY,
    "trigger: one_failed, dependsOn: first": EVERY,
    "when: false": EVERY,
    "finally: true": EVERY,
    "completed: true": EVERY,
    "allowFailure: true": EVERY,
    "matrix: {m: [1]}": EVERY,
    "forEach: [1]": EVERY,
    "shell: sh": {"run"},
    "args: [1]": {"call"},
    "params: {p: 1}": {"graph"},
    "mutex: m": WORK,
    "category: c": WORK,
    "resources: {r: 1}": WORK,
    "retries: 1": WORK,
    "retryDelay: 1, retries: 1": WORK,
    "retryMaxDelay: 1, retries: 1": WORK,
    "timeout: 1": WORK,
    "delay: 1": EVERY,
    "inOrder: true": EVERY,
    "poll: 1, timeout: 1": WORKER,
    "onLost: fail": WORK,
    "queue: q": WORKER,
    "requests: {cpu: 1}": WORKER,
    "env: {A: b}": WORKER,
    "cwd: d": WORKER,
    "cache: {inputs: []}": WORKER,
    "inputs: [a]": WORKER,
    "outputs: [a]": WORKER,
    "retryOnExit: 3, retries: 1": WORKER,
    "skipOnExit: 3": WORKER,
}


def test_the_table_has_every_key():
    listed = {keys.partition(":")[0] for keys in ACTS_ON}
    assert listed | {"id", *KINDS} - {"milestone"} == set(map(spelling, TASK_KEYS))


@pytest.mark.parametrize("keys", ACTS_ON)
def test_each_key_is_refused_on_each_kind_of_task_where_it_cannot_act(read, keys):
    def accepts(action):
        task = ", ".join(filter(None, ["id: a", action, keys]))
        text = f"budgets: {{r: 1}}\ntasks: [{{id: first, run: x}}, {{{task}}}]"
        try:
            return bool(prepare(read(text, child="params: {p: 0}")))
        except InvalidGraphError:
            return False

    assert {kind for kind, action in KINDS.items() if accepts(action)} == ACTS_ON[keys]


@pytest.mark.parametrize(
    "keys",
    [
        "retryDelay: 1",
        "env: {DAGDISPATCH_PARAM_X: mine}",
        "retries: 1, retryDelay: 10m, retryMaxDelay: 1m",
        "retries: 1, retryOnExit: 3, skipOnExit: 3",
        "trigger: one_failed",
        "finally: true, trigger: all_success",
        "env: {DAGDISPATCH_RUN_DIR: x}",
    ],
)
def test_keys_that_defeat_each_other_are_refused(read, keys):
    assert len(problems_of(read, f"- {{id: a, run: x, {keys}}}")) == 1


def test_defaults_reach_only_where_they_act_and_exec_makes_keys_act(read):
    graph = read("""
        defaults: {timeout: 1m, env: {A: b}, retries: 1}
        tasks: [{id: a, run: x}, {id: gate, external: true}, {id: b, mutex: m}]
    """)
    assert vars(graph["gate"]) == {"id": "gate", "external": True, "retries": 1}
    with pytest.raises(InvalidGraphError, match=r"graph.yaml:3: .*mutex has no effect"):
        prepare(graph)
    given = prepare(graph, exec="y")["b"]
    assert (given.run, given.timeout, given.env, given.mutex) == ("y", 60, {"A": "b"}, ["m"])


@pytest.mark.parametrize("ascii", [True, False])
@pytest.mark.parametrize("layout", [{}, {"indent": "\t"}, {"separators": (",", "\n\t:")}])
@pytest.mark.parametrize(
    "args",
    [
        {"a": "x \x85 y \u2028 z \u2029 \x7f \x9b \uffff \U0001f600"},
        {"k" * 1100: 1, 'q"\\': [{"\x85": "\t"}]},
        {"<<": {"a": 1}},
    ],
)
def test_a_json_file_is_read_as_json_reads_it(read, args, layout, ascii):
    tasks = {"tasks": [{"id": "a", "call": "m:f", "args": args}]}
    assert read("\t" + json.dumps(tasks, ensure_ascii=ascii, **layout))["a"].args == args


def test_yaml_keeps_unicode_line_separators_too(read):
    assert read("- {id: a, title: 'x\x85y\u2028z'}")["a"].title == "x\x85y\u2028z"
