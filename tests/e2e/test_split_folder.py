"""Without `ship`, no task takes a part of its run's folder for the whole."""

import textwrap

import pytest

from dagdispatch import load
from tests.support.fleet import Fleet

pytestmark = pytest.mark.xdist_group("split folder")
PARTS = """
tasks:
  a: {queue: here, run: echo a > $DAGDISPATCH_RUN_DIR/a.part}
  b: {queue: QUEUE, run: echo b > $DAGDISPATCH_RUN_DIR/b.part}
"""
JOIN = "queue: here, run: cat $DAGDISPATCH_RUN_DIR/*.part"
CODE = """
from dagdispatch import context
def write():
    (context().run_dir / "c.part").write_text("c")
def join():
    print(*sorted(each.read_text().strip() for each in context().run_dir.iterdir()), sep="\\n")
"""


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """The workers of `here` and `beside` have one disk, and that of `there` has another."""
    fleet = Fleet(tmp_path_factory.mktemp("apart"))
    fleet.dispatcher()
    for queue, disk in {"here": "one", "beside": "one", "there": "two"}.items():
        (fleet.folder / disk).mkdir(exist_ok=True)
        fleet.worker(1, "-q", queue, env={"TMPDIR": str(fleet.folder / disk)})
    (fleet.folder / "parts.py").write_text(CODE)
    (fleet.folder / "join.sh").write_text('cat "$DAGDISPATCH_RUN_DIR"/*.part')
    (fleet.folder / "child.yaml").write_text(
        "tasks: {x: {queue: here, run: cat $DAGDISPATCH_ROOT_DIR/*.part}}"
    )
    yield fleet
    fleet.close()


def ended(fleet, text, queue="there", **options):
    (fleet.folder / "graph.yaml").write_text(textwrap.dedent(text).replace("QUEUE", queue))
    run = fleet.client.submit(load(fleet.folder / "graph.yaml"), **options)
    run.wait(60)
    return run


@pytest.mark.parametrize(
    ("more", "reader", "writer"),
    [
        (f"j: {{dependsOn: [a, b], {JOIN}}}", "j", "b"),
        (f"m: {{dependsOn: [a, b]}}\n  j: {{dependsOn: m, {JOIN}}}", "j", "b"),
        (f"j: {{finally: true, {JOIN}}}", "j", "b"),
        ("j: {dependsOn: [a, b], queue: here, run: sh join.sh}", "j", "b"),
        ("j: {dependsOn: [a, b], queue: here, call: 'parts:join'}", "j", "b"),
        ("j: {dependsOn: [a, b], graph: child.yaml}", "j/x", "b"),
        (f"c: {{queue: QUEUE, call: 'parts:write', forEach: [1]}}\n  j: {{dependsOn: [a, c], {JOIN}}}", "j", "c[0]"),
    ],
    ids=["command", "milestone", "finally", "script", "call", "child", "item"],
)  # fmt: skip
def test_a_task_fails_if_an_ancestor_left_files_on_another_disk(apart, more, reader, writer):
    split = ended(apart, f"{PARTS}  {more}")
    assert f'"{writer}" left files in DAGDISPATCH_RUN_DIR' in split.task(reader).error
    whole = ended(apart, f"{PARTS}  {more}", "beside")
    assert whole.status().state == "success"
    assert {b"a", writer[0].encode()} <= {*whole.logs(reader).split()}


def test_resuming_is_no_way_round_and_shipping_is_the_remedy(apart):
    graph = f"{PARTS}  j: {{dependsOn: [a, b], {JOIN}}}"
    again = ended(apart, graph, resume=(first := ended(apart, graph)).id)
    assert "`ship: true`" in again.task("j").error
    assert ended(apart, f"ship: [join.sh]{graph}").logs("j") == b"a\nb\n"
    first.delete()
    assert not apart.redis.client().keys(f"*{first.id}:disks")


def test_tasks_may_use_the_folder_on_each_disk_by_themselves(apart):
    more = f"""
      j: {{dependsOn: [a, plain, scratch], {JOIN}}}
      scratch: {{queue: there, run: "cd $DAGDISPATCH_RUN_DIR; touch x; rm x"}}
      plain: {{queue: there, run: "true"}}
      last: {{dependsOn: [j, b], queue: here, run: "true"}}
    """
    graph = PARTS.replace("b: {", "b: {dependsOn: scratch, ")
    run = ended(apart, graph + textwrap.indent(textwrap.dedent(more), "  "))
    assert (run.status().state, run.logs("j")) == ("success", b"a\n")
