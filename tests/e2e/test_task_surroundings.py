"""What whole runs give their tasks: code, folders, variables and the server."""

import re
import signal
import sys

import pytest

from dagdispatch import Graph
from tests.support.fleet import Fleet

NESTED = f"{sys.executable} -m dagdispatch submit other.yaml --detach"


def test_each_instance_of_a_child_graph_has_its_own_code_and_folder(laptop):
    laptop.write("jobs.py", "def who(): return 'parent'")
    laptop.write("sub/jobs.py", "def who(): return 'child'")
    laptop.write(
        "sub/g.yaml",
        """
        params: {day: null}
        tasks:
          who: {call: "jobs:who"}
          write:
            run: |
              echo "\\"$DAGDISPATCH_PARAM_DAY\\"" > "$DAGDISPATCH_RUN_DIR/x"
              [ "$(dirname "$DAGDISPATCH_RUN_DIR")" = "$DAGDISPATCH_ROOT_DIR" ]
              echo >> "$DAGDISPATCH_ROOT_DIR/written"
              until [ $(wc -l < "$DAGDISPATCH_ROOT_DIR/written") = 4 ]; do sleep 0.01; done
          read: {dependsOn: write, run: 'cp "$DAGDISPATCH_RUN_DIR/x" "$DAGDISPATCH_OUTPUT"'}
        """,
    )
    laptop.write(
        "g.yaml",
        """
        tasks:
          who: {call: "jobs:who"}
          each: {graph: sub/g.yaml, forEach: [mon, tue], params: {day: "${{ item }}"}}
          all: {graph: sub/g.yaml, matrix: {d: [a/b, a-b]}, params: {day: "${{ matrix.d }}"}}
        """,
    )
    tasks = laptop.tasks(laptop.json("submit", "g.yaml", "-j", 4)["run"])
    instances = [
        *tasks["each"]["result"],
        *(tasks[f"all[d={d}]"]["result"] for d in ("a/b", "a-b")),
    ]
    assert tasks["who"]["result"] == "parent"
    assert [(each["who"], each["read"]) for each in instances] == [
        ("child", day) for day in ("mon", "tue", "a/b", "a-b")
    ]


def test_a_scripts_own_functions_are_found_before_those_of_the_current_folder(laptop):
    laptop.write("jobs.py", "def who(): return 'elsewhere'")
    script = """
from dagdispatch import Client, Graph
def who(): return "the script"
if __name__ == "__main__":
    run = Client().submit(Graph().add_node("a", call=who))
    print(run.wait().state, run.result("a"))
"""
    assert laptop.python(laptop.write("bin/jobs.py", script)).stdout == "success the script\n"


def test_a_retry_on_a_shared_server_runs_the_mended_module(fleet):
    (fleet.folder / "mine.py").write_text("def f(): return 1 / 0")
    run = fleet.start(1).client.submit(Graph().add_node("a", call="mine:f"))
    assert run.wait(30).state == "failed"
    (fleet.folder / "mine.py").write_text("def f(): return 1 / 1")
    run.retry()
    assert (run.wait(30).state, run.result("a")) == ("success", 1)


def test_an_imported_application_may_start_threads_and_set_variables(fleet):
    (fleet.folder / "app.py").write_text("""
import os
from concurrent.futures import ThreadPoolExecutor
os.environ["STAGE"] = "staging"
POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()
def f(): return POOL.submit(os.getenv, "STAGE").result()
""")
    fleet.dispatcher()
    fleet.worker(2, "--import", "app")
    graph = Graph().add_node("a", call="app:f").add_node("b", run='[ "$STAGE" = staging ]')
    run = fleet.client.submit(graph.add_node("c", call="app:f", env={"PYTHONHASHSEED": "1"}))
    assert (run.wait(30).state, run.result("a"), run.result("c")) == ("success", *["staging"] * 2)


def test_a_bare_rq_worker_gives_a_call_the_python_that_it_asks_for(fleet):
    fleet.dispatcher()
    fleet.stock_worker()
    keys = {"call": "builtins:eval", "args": ["__debug__"], "env": {"PYTHONOPTIMIZE": "1"}}
    run = fleet.client.submit(Graph().add_node("a", **keys))
    assert (run.wait(30).state, run.result("a")) == ("success", False)


def test_exit_handlers_have_run_when_a_local_submit_returns(laptop):
    bye = "lambda: (time.sleep(0.5), open('bye', 'w').close())"
    laptop.write("jobs.py", f"import atexit, time\ndef f(): atexit.register({bye})")
    laptop.cli("submit", laptop.write("g.yaml", "- {id: a, call: 'jobs:f'}"))
    assert (laptop.folder / "bye").exists()


def test_no_secret_reaches_the_server(fleet):
    (fleet.folder / "mine.py").write_text("def f(token): raise ValueError(f'refused: {token}')")
    fleet.dispatcher()
    fleet.worker(1, env={"GIVEN": "s3cr3t-value"})
    graph = Graph().add_node("a", call="mine:f", args=["${{ env.GIVEN }}"])
    run = fleet.client.submit(
        graph.add_node("b", run='set -x; : "$T"', env={"T": "${{ env.GIVEN }}"})
    )
    run.wait(30)
    assert run.task("a").error == "ValueError: refused: ${{ env.GIVEN }}"
    assert run.logs("b") == b"+ : ${{ env.GIVEN }}\n"
    fleet.redis.checkpoint()
    stored = b"".join(f.read_bytes() for f in (fleet.folder / "redis").rglob("*.aof"))
    assert (b"refused: " in stored, b"s3cr3t" in stored) == (True, False)


def test_a_task_that_submits_reaches_its_own_fleet_and_namespace(fleet):
    (fleet.folder / "other.yaml").write_text("- {id: inner}")
    where = ("--redis-url", fleet.url, "--namespace", "team")
    del fleet.env["DAGDISPATCH_REDIS_URL"]
    fleet.dispatcher(*where)
    fleet.spawn("dagdispatch", "worker", *where)
    (fleet.folder / "g.yaml").write_text(f"- {{id: a, run: {NESTED}}}")
    assert fleet.cli("submit", "g.yaml", *where).returncode == 0
    assert " other " in fleet.cli("runs", *where).stdout


def test_a_task_without_the_password_is_refused_and_told_the_way(tmp_path):
    fleet = Fleet(tmp_path)
    try:
        fleet.redis.client().acl_setuser(
            "me", enabled=True, passwords="+hunter22", keys="*", channels="*", commands=["+@all"]
        )
        (tmp_path / "other.yaml").write_text("- {id: inner}")
        fleet.dispatcher()
        fleet.worker(1, env={"DAGDISPATCH_REDIS_URL": fleet.url.replace("//", "//me:hunter22@")})
        given = {"DAGDISPATCH_REDIS_URL": "${{ env.DAGDISPATCH_REDIS_URL }}"}
        graph = Graph().add_node("bare", run=NESTED).add_node("given", run=NESTED, env=given)
        run = fleet.client.submit(graph)
        run.wait(30)
        assert [task.state for task in run.tasks().values()] == ["failed", "success"]
        assert given["DAGDISPATCH_REDIS_URL"].encode() in run.logs("bare")
        assert [each.name for each in fleet.client.runs()] == ["other", "graph"]
    finally:
        fleet.close()


@pytest.mark.parametrize("words", [["retry"], ["mark", "a", "success"]])
def test_a_local_run_does_not_go_on_without_the_variables_that_it_had(laptop, words):
    laptop.write("g.yaml", "[{id: a, run: '[ -z $TARGET ]'}, {id: b, dependsOn: a, run: 'true'}]")
    run = laptop.json("submit", "g.yaml", code=1, TARGET="staging", SSH_TTY="/dev/pts/9")["run"]
    refusal = laptop.cli(*words, "--run", run, code=2).stderr
    assert re.search(r"not set here: TARGET\. .*--current-env", refusal)
    assert laptop.tasks(run)["a"]["state"] == "failed"
    assert not any(b"staging" in f.read_bytes() for f in laptop.home.rglob("*") if f.is_file())
    laptop.cli(*words, "--run", run, "--current-env")
    laptop.cli("wait", "--run", run)


def test_a_key_whose_run_has_ended_says_so_and_replays_nothing(laptop):
    laptop.write("g.yaml", "- {id: a, run: 'true'}")
    assert "started   a" in laptop.cli("submit", "g.yaml", "--key", "k").stderr
    (line,) = laptop.cli("submit", "g.yaml", "--key", "k").stderr.splitlines()
    assert re.search(r"It ran before, and ended at \d{4}-\d\d-\d\d \d\d:", line)


def test_sigterm_to_a_local_submit_waits_for_finally_tasks(laptop):
    last = "{id: last, finally: true, run: 'sleep 0.3; touch tidied'}"
    laptop.write("g.yaml", f"[{{id: a, run: 'sleep 600'}}, {last}]")
    submit = laptop.start("-m", "dagdispatch", "submit", "g.yaml")
    assert "started   a\n" in submit.stderr  # By then it watches the run, and takes the signal.
    submit.send_signal(signal.SIGTERM)
    submit.communicate()
    assert (submit.returncode, (laptop.folder / "tidied").exists()) == (1, True)
