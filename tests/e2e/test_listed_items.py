"""`forEach` over files and lines, and what a command is told of its task."""

import json

import pytest

from dagdispatch import Graph, InvalidGraphError, RefusedError
from dagdispatch.client.commands import ask
from tests.support.islands import write
from tests.support.pipelines import giving, states

ITEM = giving("${{ item }}")


def outcome(fleet, graph, **options):
    run = fleet.client.submit(graph, **options)
    run.wait(60)
    return run


def test_a_glob_is_read_when_the_task_is_ready(started, tmp_path):
    write(tmp_path, {"raw/b.fq": "", "raw/c.txt": "", "raw/skip.fq": "", "raw/d.fq/in": ""})
    patterns = ["${{ params.folder }}/*.fq", "!raw/skip*"]
    graph = Graph(params={"folder": "raw"}).add_node(
        "make", run=["touch", "raw/a z.fq"], cwd=tmp_path
    )
    graph = graph.add_node(
        "each", for_each={"glob": patterns}, depends_on="make", cwd=tmp_path, **ITEM
    )
    assert outcome(started, graph).result("each") == ["raw/a z.fq", "raw/b.fq", "raw/d.fq"]


@pytest.mark.parametrize(
    "text", [b"a b\n$(x)\n", b"\xef\xbb\xbfa b\r\n\r\n$(x)", b"\na b\n \n$(x)\n\n"]
)
def test_lines_are_the_same_however_the_file_was_saved(started, tmp_path, text):
    write(tmp_path, {"list": text})
    graph = Graph().add_node("each", for_each={"lines": tmp_path / "list"}, **ITEM)
    assert outcome(started, graph).result("each") == ["a b", "$(x)"]


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ({"glob": "rwa/*.fq"}, 'no file or folder "rwa"'),
        ({"glob": "{rwa,.}/*.fq"}, 'no file or folder "rwa"'),
        ({"glob": "missing.fq"}, 'no file or folder "missing.fq"'),
        ({"glob": "!wide"}, "only has patterns of what to leave out"),
        ({"glob": "caf*"}, 'xe9" is not UTF-8'),
        ({"lines": "missing"}, "No such file"),
        ({"lines": "wide"}, "save it as UTF-8"),
        ({"lines": "long"}, "more than 100,000 lines"),
    ],
)
def test_what_cannot_be_listed_fails_the_run(started, tmp_path, source, error):
    write(tmp_path, {"wide": "a\n".encode("utf-16"), "long": "x\n" * 100_001, "caf\udce9": ""})
    run = outcome(started, Graph().add_node("each", for_each=source, cwd=tmp_path, **ITEM))
    assert states(run) == {"each:items": "failed", "each": "blocked"}
    assert error in run.tasks()["each:items"].error


@pytest.mark.parametrize("source", [{}, {"glob": []}, {"files": "*"}, {"glob": "*", "lines": "x"}])
def test_a_source_that_makes_no_sense_is_refused(started, source):
    with pytest.raises(InvalidGraphError, match="for_each has"):
        started.client.submit(Graph().add_node("each", for_each=source, **ITEM))


def test_the_tasks_rule_and_inputs_stand_in_a_child_graph_too(started, tmp_path):
    write(tmp_path, {"list": "x\ny\n"})
    listed = {"for_each": {"lines": tmp_path / "list"}, "depends_on": "broken"}
    child = (
        Graph()
        .add_node("broken", run="exit 3", allow_failure=True)
        .add_node("off", run=":", when=False)
    )
    child = child.add_node(
        "each", call="tests.support.pipelines:inputs", trigger="all_done", **listed
    )
    child = child.add_node("never", **listed | {"depends_on": "off"}, **ITEM)
    child = child.add_node("some", when="${{ item }} == y", **listed, **ITEM)
    run = outcome(started, Graph().add_node("child", graph=child))
    assert run.status().state == "success"
    assert run.result("child/each") == [{"broken": "failed"}] * 2
    assert (states(run)["child/never"], run.result("child/some")) == ("skipped", [None, "y"])


@pytest.mark.parametrize(
    ("glob", "items"),
    [
        ("raw/**", ["raw/a.x", "raw/in/b"]),
        ("raw", ["raw"]),
        ("raw/a.{x,y}", ["raw/a.x"]),
        ("raw/*.z", []),
    ],
)
def test_what_a_glob_gives(started, tmp_path, glob, items):
    write(tmp_path, {"raw/a.x": "", "raw/in/b": ""})
    assert (
        outcome(
            started, Graph().add_node("each", for_each={"glob": glob}, cwd=tmp_path, **ITEM)
        ).result("each")
        == items
    )


UNFINISHED = """
defaults: {queue: one}
tasks:
  a: {run: echo a > log}
  b: {run: echo b > log}
  each: {forEach: {lines: list}, call: "builtins:int", args: ["${{ item }}"], inputs: [], dependsOn: [a, b]}
  child: {forEach: {glob: "li*"}, graph: child.yaml}
  last: {run: exit 1, dependsOn: each, inputs: []}
"""
BESIDE = {"child.yaml": "[{id: x, run: ':', queue: two}]", "list": "1\n"}


def test_a_shipped_run_resumes_with_a_list_that_was_edited(far, tmp_path):
    run = far.finish(tmp_path, UNFINISHED, BESIDE, "failed")
    assert run.tasks()["child:items"].task.queue == "two"
    run = far.finish(tmp_path, UNFINISHED, {"other": ""}, "failed", resume=run.id)
    assert run.tasks()["each[0]"].notes.how == "resumed"
    assert far.finish(tmp_path, UNFINISHED, {"list": "1\n2"}, "failed", resume=run.id).result(
        "each"
    ) == [1, 2]


def test_a_local_run_resumes_with_a_list_that_was_edited(laptop):
    write(laptop.folder, {"graph.yaml": UNFINISHED, **BESIDE})
    run = laptop.json("submit", "graph.yaml", code=1)["run"]
    write(laptop.folder, {"list": "1\n2"})
    tasks = laptop.tasks(laptop.json("submit", "graph.yaml", "--resume", run, code=1)["run"])
    assert (tasks["each"]["result"], tasks["child[0]/x"]["how"]) == ([1, 2], "resumed")


def test_a_new_file_runs_only_its_own_cached_item_on_any_worker(far, tmp_path):
    graph = """
    name: counts
    tasks:
      count:
        forEach: {glob: "raw/*"}
        run: wc -c < "$DAGDISPATCH_ITEM" > "$DAGDISPATCH_OUTPUT"
        inputs: ["${{ item }}"]
        cache: true
    """
    assert far.finish(tmp_path, graph, {"raw/b": "12", "raw/c": "123"}).result("count") == [2, 3]
    run = far.finish(tmp_path, graph, {"raw/a": "1", "raw/c": "1234"})
    assert (run.result("count"), run.status().counts["cached"]) == ([1, 2, 4], 1)


def test_a_command_is_told_what_a_claim_would_tell(started):
    graph = Graph(params={"p": 1}).add_node("first", **giving(["x" * 20_000, "y", "z"]))
    tell = (
        'cp "$DAGDISPATCH_TASK" "$DAGDISPATCH_OUTPUT"; [ "$DAGDISPATCH_TASK_TITLE" = "A \\$title" ]'
    )
    keys = {"title": "A $title", "owner": "ops", "for_each": "first", "depends_on": "first"}
    graph = graph.add_node("told", run=f'{tell}; echo damage >> "$DAGDISPATCH_TASK"', **keys)
    run = started.client.submit(graph.add_node("claimed", external=True, **keys))
    claims = []
    while len(claims) < 3:
        claims += run.claim(3, wait=30)
    for claim in claims:
        run.mark(claim.task, "success", token=claim.token)
    assert run.wait(60).state == "success", run.overview().failures
    own = {"task": None, "token": None, "fence": None}
    claimed = [json.loads(json.dumps(each.as_json())) | own for each in claims]
    assert [each | own for each in run.result("told")] == claimed


def test_a_cached_command_that_reads_its_title_runs_again_when_that_changes(started):
    def told(title):
        keys = {"run": 'echo "$DAGDISPATCH_TASK_TITLE" > "$DAGDISPATCH_OUTPUT"', "cache": True}
        run = outcome(started, Graph("titles").add_node("t", title=title, **keys))
        return run.result("t"), run.status().counts["cached"]

    assert [told("1"), told("1"), told("2")] == [(1, 0), (1, 1), (2, 0)]


def test_a_claim_is_renewed_until_it_has_ended(started):
    run = started.client.submit(Graph().add_node("a", external=True).add_node("b", external=True))

    def renew(token, lease=None):
        return ask(started.client.session, run.id, "renew", token=token, lease=lease).claims[0]

    (claim,) = run.claim(1, lease=100, wait=30)
    assert claim.expires < renew(claim.token).expires < claim.expires + 100
    assert renew(claim.token, 1000).expires > claim.expires + 900
    renew(claim.token, 0.01)
    assert sorted(each.task for _ in "ab" for each in run.claim(1, wait=30)) == ["a", "b"]
    with pytest.raises(RefusedError, match="no such claim"):
        renew(claim.token)
