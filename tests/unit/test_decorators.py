"""`@task`, `@graph` and `FILE.py`, with no server."""

import json
import pickle
import shutil
import subprocess
import sys
import textwrap
import traceback

import pytest
from click.testing import CliRunner

import dagdispatch
from dagdispatch import Graph, InvalidGraphError, UsageError, graph, load, shell, task, testing
from dagdispatch.cli import main
from dagdispatch.manifest.keywords import GraphKeys, TaskKeys
from dagdispatch.manifest.kinds import TOP_KEYS
from dagdispatch.manifest.prepare import prepare, with_external
from dagdispatch.manifest.tracing import KEYWORDS
from tests.support.fleet import ROOT

HEAD = """\
import glob, json, os
from dagdispatch import Graph, graph, shell, task
@task
def one(x=0, *, y=0): ...
@task(retries=2)
def two(*values): ...
"""


@task(retries=1)
def double(n):
    """Twice as much."""
    return 2 * n


@pytest.fixture
def python(tmp_path):
    def write_and_load(text, name=""):
        (tmp_path / "flow.py").write_text(HEAD + textwrap.dedent(text))
        return load(f"{tmp_path}/flow.py{name}")

    return write_and_load


def problem(load, *args):
    with pytest.raises(InvalidGraphError) as caught:
        load(*args)
    (found,) = caught.value.problems
    return found


def test_the_data_example_is_the_same_graph_in_both_forms():
    written, coded = (
        load(ROOT / "examples" / "data" / name) for name in ("graph.yaml", "graph.py")
    )
    assert coded == written
    assert [*coded] == ["find", "total", "join"]
    assert "steps" not in sys.modules


def test_the_keywords_are_the_keys():
    assert TaskKeys.__annotations__.keys() == KEYWORDS
    assert GraphKeys.__annotations__.keys() == TOP_KEYS.keys() - {"params", "tasks"}


def test_a_graph_is_what_its_file_would_be(python, read):
    assert python("""
        @task(external=True)
        def approve(built): ...
        @graph(caps={"api": 4}, ship=True, defaults={"weight": 2})
        def flow(day: str, stage="test"):
            first = one(f"out/{day}.csv", y=["${{ text }}", {"k": day}])
            made = shell(["make", first["files"][0]], env={"T": "${{ env.T }}"}, when=stage == "prod")
            parts = one.options(id="each", category="api").map(range(2), y=first.size)
            two.options(depends_on=approve(made), mutex="db-" + stage)(parts, one())
            two.map({"glob": f"{day}/*"})
    """) == read("""
        name: flow
        params: {day: null, stage: test}
        caps: {api: 4}
        ship: true
        defaults: {weight: 2}
        tasks:
          one: {call: "flow:one", args: {x: "out/${{ params.day }}.csv", y: ["${{ '${{' }} text }}", {k: "${{ params.day }}"}]}}
          make: {run: [make, "${{ results.one.files[0] }}"], env: {T: "${{ env.T }}"}, when: '${{ params.stage }} == "prod"', dependsOn: one}
          each: {call: "flow:one", category: api, forEach: [0, 1], args: {x: "${{ item }}", y: "${{ results.one.size }}"}, dependsOn: one}
          approve: {external: true, dependsOn: make}
          one-2: {call: "flow:one"}
          two: {call: "flow:two", retries: 2, mutex: "db-${{ params.stage }}", args: ["${{ results.each }}", "${{ results.one-2 }}"], dependsOn: [approve, each, one-2]}
          two-2: {call: "flow:two", retries: 2, forEach: {glob: "${{ params.day }}/*"}, args: ["${{ item }}"]}
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if one(): two()", "when="),
        ("if day == 'x': two()", "when="),
        ("for each in one(): two(each)", ".map("),
        ("a, b = one()", "[0]"),
        ("two(len(one()))", "counted"),
        ("two(one() + 1)", "computed"),
        ("two(day.upper())", "Pass it to a task"),
        ("two(str(day))", "f-string"),
        ("two(f'{day}/x'.replace('-', ''))", "worked on"),
        ("two(f'{[day]}')", "worked on"),
        ("two(f'{one()}')", "without the f-string"),
        ("two({'a': 1}[day])", "looked up"),
        ("two(os.path.join('a', day))", "as a path"),
        ("two(day == 'x')", "only when="),
        ("two(range(2))", "holds a range"),
        ("two.map([(1, 2), 3])", "the items differ"),
        ("p = f'{day}!'; two(p, json.dumps(p))", "worked on"),
        ("p = f'{day}!'; two(p, p.encode().decode('ascii', 'ignore'))", "worked on"),
        ("two(hash(f'{day}!'))", "reaches no task"),
        ("two(when=1) if f'{day}.csv' == 'a.csv' else one()", "reaches no task"),
        ("p = f'raw/{day}'; two.map(glob.glob(p + '/*'), p)", '{"glob": PATTERN}'),
        ("p = f'out/{day}'; os.path.exists(p) or two(p)", "not known until the run"),
        ("two(one() is None)", "with `is`"),
        ("two(1 if one()['k'] is not None else 2)", "with `is`"),
        ("found = one(); two(found is True)", "with `is`"),
        ("two(isinstance(day, str))", "its type"),
        ("two.options(matrix={'p': [1]})('${{ matrix.p }}')", "context().matrix"),
        ("two(float('nan'))", "JSON"),
        ("one(1, 2)", "too many positional"),
        ("one.map(day)", "from a str"),
        ("one.options(retrys=1)()", 'Did you mean "retries"'),
        ("one.options(timeout='soon')()", "a duration"),
        ("one.options(depends_on='gone')()", "not defined"),
        ("one.options(title=f'on {day}')()", "cannot hold a param"),
        ("one(); two.options(id='one')()", "defined twice"),
        ("one() >> two()", "depends_on"),
        ("shell(f'echo {day}')", "$DAGDISPATCH_PARAM_DAY"),
        ("task(lambda: 1)()", "top level"),
        ("flow(day)", "recurse"),
        ("missing()", "NameError"),
    ],
)
def test_an_error_names_the_line_and_the_remedy(python, line, words):
    found = problem(python, f"@graph\ndef flow(day: str):\n    pass\n    {line}\n")
    assert (found.file.rpartition("/")[2], found.line) == ("flow.py", 10)
    assert words in str(found)


def test_a_bad_key_is_reported_at_its_decorator(python):
    found = problem(python, "@task(retries=-1)\ndef bad(): ...\n@graph\ndef flow():\n    bad()\n")
    assert found.line == 7


def test_params_have_the_types_that_the_function_states(python):
    flow = python("@graph\ndef flow(n: int, on: bool, names: 'list[str]', plain, rate: float = 1): one(n)")  # fmt: skip
    given = {"n": "3", "on": "false", "names": '["a"]', "plain": "3", "rate": "0.10"}
    bound = {"n": 3, "on": False, "names": ["a"], "plain": "3", "rate": 0.1}
    assert prepare(flow, given).settings.params == bound
    assert "of the type int" in str(problem(prepare, flow, given | {"n": "1.5"}))
    for param in ("day: int | str", "day: int | None", "day: os.PathLike", "*days"):
        assert "the param" in str(problem(python, f"@graph\ndef flow({param}): one()"))


def test_a_param_may_default_to_none(python, tmp_path):
    flows = """
        @graph
        def inner(n: "int | None" = 1, plain=None): one(n)
        @graph
        def outer(n: int | None = None):
            inner(n), inner(None)
    """
    outer, inner = python(flows, ":outer"), python(flows, ":inner")
    assert prepare(outer).settings.params == {"n": None}
    assert prepare(outer, {"n": "3"}).settings.params == {"n": 3}
    assert prepare(inner, {"n": None}).settings.params == {"n": None, "plain": None}
    helper = "def usual(day): return 'today' if day is None else day\n"
    for text, line in (
        ("@graph\ndef flow(day=None):\n    if day is None: day = 'today'\n    one(day)", 9),
        (f"{helper}@graph\ndef flow(day=None): one(usual(day))", 7),
        ("@graph\ndef flow(on: bool): one(on is True)", 8),
    ):
        found = problem(python, text)
        assert "with `is`" in found.message and found.line == line


def test_a_variable_that_may_hold_no_task_can_be_tested(python):
    assert python("""
        def step(after=None):
            return one() if after is None else one(after)
        @graph
        def flow():
            last, made = None, {}
            for name in "ab":
                earlier = made.get("a")
                last = made[name] = step(last if earlier is not None else None)
            extra = None if made else two()
            if extra is None and last is not None:
                two(last)
    """).topo_sort() == ["one", "one-2", "two"]


def test_a_child_gets_params_of_the_types_that_it_states(python, read):
    inner = "@graph\ndef inner(n: int, day=''): return {'a': one(n), 'b': None, 'c': one.options(matrix={'p': [1]})()}\n"  # fmt: skip
    for call, words in (
        ("inner(k)", "of the type int, not str"),
        ("inner('x')", "of the type int"),
        ("inner(1, (1, 2))", "would not reach the child"),
        ("two(inner(1)['c'])", "of no matrix"),
    ):
        assert words in str(problem(python, f"{inner}@graph\ndef outer(k): {call}", ":outer"))
    outer = python(f"{inner}@graph\ndef outer(): two(inner(1)['b'])", ":outer")
    assert [*outer["two"].args] == [None]
    assert read("tasks: {a: {graph: 'flow.py:inner', params: {n: '3'}}}")["a"].params == {"n": 3}


def test_a_graph_in_a_graph_is_a_child(python, read):
    flows = """
        @graph
        def inner(n: int):
            return one(n)
        @graph
        def outer():
            two(inner(1)["k"])
            two.options(depends_on=inner.options(id="all").map([2, 3]))()
    """
    outer = python(flows, ":outer")
    assert outer["two"].args == ["${{ results.inner.one.k }}"]
    assert outer["all"].params == {"n": "${{ item }}"}
    assert [[*child] for child in outer.settings.children.values()] == [["one"]]
    assert "flow.py:outer" in str(problem(python, flows))
    assert 'Did you mean "outer"' in str(problem(python, flows, ":outr"))
    parent = read(
        "tasks: {a: {graph: 'flow.py:outer'}, b: {graph: 'flow.py:inner', params: {n: 1}}}"
    )
    assert len(parent.settings.children) == 3


def test_a_file_may_hold_a_plain_graph_and_print(python, tmp_path):
    assert python("print('hi')\nbuilt = Graph().add_node('a', call=one)")["a"].call == "flow:one"
    shown = CliRunner().invoke(main, ["validate", f"{tmp_path}/flow.py:built", "--json"])
    assert json.loads(shown.stdout)["total"] == 1
    assert problem(python, "def broken(:").line == 7
    assert "has no graph" in str(problem(python, ""))


def test_files_of_the_same_name_do_not_share_their_modules(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "own.py").write_text(f"ID = {name!r}")
        (tmp_path / name / "flow.py").write_text(f"{HEAD}import own\ng = Graph().add_node(own.ID)")
    assert [[*load(tmp_path / name / "flow.py")] for name in "ab"] == [["a"], ["b"]]


def test_a_file_that_submits_is_refused(python):
    text = "from dagdispatch import Client\nClient('unix:///nowhere').submit(Graph())"
    assert "__main__" in str(problem(python, text))


def test_a_graph_is_built_once_and_only_when_it_is_used():
    builds = []

    @graph
    def flow(n: int = 1):
        builds.append(shell("true"))

    assert isinstance(flow, Graph) and not hasattr(flow, "other") and not builds
    assert flow.topo_sort() == ["true"] and len(flow.add_node("b")) == 2
    assert flow(n=5).settings.params == {"n": 5} and len(builds) == 1


def test_outside_a_graph_a_task_is_the_plain_function():
    assert (double(2), double.options(retries=3)(2), double.map([1, 2])) == (4, 4, [2, 4])
    assert double.__doc__ == "Twice as much." and pickle.loads(pickle.dumps(double)) is double
    with pytest.raises(TypeError) as caught:
        double(None)
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


def test_a_unit_test_can_give_a_task_its_context():
    with testing.context(params={"day": "x"}, item=3, results={"a": 1}, inputs={"b": {"state": "failed"}}):  # fmt: skip
        found = dagdispatch.context()
        assert (found.params, found.item, found.attempt) == ({"day": "x"}, 3, 1)
        assert found.inputs["a"] == {"state": "success", "result": 1, "error": None}
        assert found.inputs["b"]["state"] == "failed" and found.run_dir.is_dir()
    assert not found.run_dir.exists()
    with pytest.raises(UsageError):
        dagdispatch.context()


WRONG = """\
from steps import find, join, total
from dagdispatch import Client, graph, shell, task

@graph(ship=True, defaults={"retries": 1})
def child(path: str, n: int = 1) -> None:
    total.options(retries=2, depends_on=shell("make", timeout="1m"))(path)
    total(n)  # wrong
    total.map([1])  # wrong
    join(total(path), "x")  # wrong
    join(total.map(find(path)), file="x")  # wrong
    join.map([[{"a": 1}]], 3)  # wrong
    total.options(retrys=2)(path)  # wrong
    total.options(retries=2)(n)  # wrong
    shell("make", retries="2")  # wrong

@graph(cap={})  # wrong
def parent() -> None:
    child.map(find("x"), n=2)
    child.map(find("x"), n="2")  # wrong
    child(3)  # wrong

@task(on_lost="ignore")  # wrong
def other() -> None: ...

Client().submit(child)
names: list[str] = find("sales")
count: int = find("sales")  # wrong
find(folder=3)  # wrong
"""


def test_mypy_passes_the_example_and_finds_each_wrong_argument(tmp_path):
    pytest.importorskip("mypy")
    shutil.copytree(ROOT / "examples" / "data", tmp_path, dirs_exist_ok=True)
    (tmp_path / "wrong.py").write_text(WRONG)
    words = "--strict", f"--cache-dir={ROOT}/.mypy_cache/examples", "graph.py", "wrong.py"
    done = subprocess.run([sys.executable, "-m", "mypy", *words], cwd=tmp_path, capture_output=True, text=True)  # fmt: skip
    found = {line.partition(": error")[0] for line in done.stdout.splitlines() if ": error" in line}
    lines = enumerate(WRONG.splitlines(), 1)
    assert found == {f"wrong.py:{at}" for at, line in lines if line.endswith("# wrong")}, (
        done.stdout
    )


def test_an_instance_may_depend_on_its_counterparts(read):
    found = read("""
        tasks:
          lint: {matrix: {p: [a, b]}}
          build: {matrix: {os: [x, y], p: [a, b]}, dependsOn: ["lint[p=${{ matrix.p }}]"]}
          test: {matrix: {p: [a, b], os: [x]}, dependsOn: "build[p=${{ matrix.p }},os=${{ matrix.os }}]"}
          pack: {matrix: {p: [a, b]}, dependsOn: ["build[p=${{ matrix.p }}]", "sign-${{ matrix.p }}"]}
          sign-a:
          sign-b:
    """)
    assert found.dependencies("build[os=y,p=b]") == ["lint[p=b]"]
    assert found.dependencies("test[p=b,os=x]") == ["build[os=x,p=b]"]
    assert found.dependencies("pack[p=a]") == ["build[os=x,p=a]", "build[os=y,p=a]", "sign-a"]
    lint = "tasks:\n  lint: {matrix: {p: [a]}}\n  b: "
    for keys, words in (
        ('{matrix: {p: [z]}, dependsOn: "lint[p=${{ matrix.p }}]"}', '"lint[p=z]", which is not'),
        ('{matrix: {p: [a]}, dependsOn: "lint[p=${{ matrix.q }}]"}', "has no value"),
        ('{matrix: {p: [a]}, dependsOn: "lint[p=${{ params.p }}]"}', "own matrix values"),
        ('{dependsOn: "lint[p=${{ matrix.p }}]"}', "Only a task with a matrix"),
    ):
        fault = problem(read, lint + keys)
        assert words in str(fault) and fault.line == 3


def test_an_instance_may_read_its_counterparts_result(read):
    def graph(reference):
        return f"""
            tasks:
              lint: {{matrix: {{p: [a, b], os: [x]}}}}
              build: {{matrix: {{p: [a, b], os: [x, y]}}}}
              pack:
                matrix: {{p: [a, b]}}
                dependsOn: ["lint[p=${{{{ matrix.p }}}}]", "build[p=${{{{ matrix.p }}}}]"]
                run: [echo, '${{{{ {reference} }}}}']
        """

    found = read(graph('results["lint[p=${{ matrix.p }}]"].size'))
    assert found["pack[p=b]"].run == ["echo", '${{ results["lint[p=b,os=x]"].size }}']
    for reference in ("results.lint", "results.lint[p=${{ matrix.p }}]"):
        assert 'results["ID[p=${{ matrix.p }}]"]' in str(problem(read, graph(reference)))
    with pytest.raises(InvalidGraphError, match="a result is one task's"):
        read(graph('results["build[p=${{ matrix.p }}]"]'))


def test_tasks_with_no_action_can_be_made_external(read):
    found = prepare(with_external(read("tasks: {a: {mutex: m, timeout: 5}, b: {run: make}}")))
    assert (found["a"].external, found["a"].ready_timeout, found["b"].external) == (True, 5, False)
    assert "cannot use cwd" in str(problem(with_external, read("tasks: {a: {cwd: src}}")))
