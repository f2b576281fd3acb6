"""The output of many tasks, and the other ways in which a submitter takes part in a run."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from dagdispatch import Graph, RefusedError, load
from dagdispatch.cli import main
from dagdispatch.queries.output import Layout, Outputs
from dagdispatch.state.ties import renew_tie, untie
from tests.support.fleet import ROOT, Fleet
from tests.support.manual import blocks
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("output")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("output"))
    fleet.quick_clocks()
    yield fleet.start(3)
    fleet.close()


@pytest.fixture
def cli(fleet):
    def invoke(*words, graph=None, code=0):
        done = CliRunner().invoke(main, [*words, "--redis-url", fleet.url], input=graph)
        assert done.exit_code == code, done.output
        return done.stdout

    return invoke


MANY = """
tasks:
  each: {forEach: [a, b], run: 'printf "$DAGDISPATCH_ITEM 1\\n$DAGDISPATCH_ITEM 2"'}
  lint: {matrix: {p: [x, y]}, run: 'echo "warning $DAGDISPATCH_MATRIX_P" >&2'}
  quiet: {run: "true"}
  again: {run: 'echo try $DAGDISPATCH_ATTEMPT; [ $DAGDISPATCH_ATTEMPT = 3 ]', retries: 1, retryDelay: 0}
"""
EACH = "==> each[0] <==\na 1\na 2\n==> each[1] <==\nb 1\nb 2\n"
LINT = "==> lint[p=x] <==\nwarning x\n==> lint[p=y] <==\nwarning y\n"
AGAIN = "==> again (attempt 2) <==\ntry 2\n"


def groups(text):
    return sorted(
        text.rpartition("Run ")[0].split("==> ") if "Run " in text else text.split("==> ")
    )


def test_each_attempt_is_printed_once_and_logs_has_the_files_order(fleet, cli):
    everything = groups(f"{EACH}{LINT}{AGAIN}==> again <==\ntry 1\n")
    assert groups(cli("submit", "-", "--output", "grouped", graph=MANY, code=1)) == everything
    run = fleet.client.run()
    assert groups(cli("wait", "--run", run.id, "--output", "grouped", code=1)) == everything
    assert cli("logs") == run.logs().decode() == EACH + LINT + AGAIN
    assert cli("logs", "lint", "each") == LINT + EACH and run.logs("each").decode() == EACH
    assert cli("logs", "lint", "--follow") == "lint[p=x] | warning x\nlint[p=y] | warning y\n"
    assert json.loads(cli("logs", "each", "--json"))["tasks"] == {"each[0]": "a 1\na 2", "each[1]": "b 1\nb 2"}  # fmt: skip
    cli("logs", "each", "--attempt", "1", code=2)
    retried = cli("retry", "--run", run.id, "--output", "prefixed")
    assert retried.splitlines()[:-1] == ["again (attempt 3) | try 3"]


def test_a_childs_matrix_stands_for_its_instances(fleet):
    child = Graph().add_node("lint", run="echo warning $DAGDISPATCH_MATRIX_P", matrix={"p": ["x", "y"]})  # fmt: skip
    run = fleet.client.submit(Graph().add_node("web", graph=child))
    run.wait(60)
    assert run.logs("web/lint").decode() == LINT.replace("lint", "web/lint")


def test_lines_come_live_and_whole(fleet, tmp_path):
    gate, graph = tmp_path / "gate", Graph()
    for id in "ab":
        script = (
            f"printf '{id} first\\n{id} sec'; until [ -e {gate} ]; do sleep 0.02; done; echo ond"
        )
        graph = graph.add_node(id, run=script)
    lines = fleet.client.submit(graph).follow_logs()
    assert sorted([next(lines), next(lines)]) == [b"a | a first\n", b"b | b first\n"]
    gate.touch()
    assert sorted(lines) == [b"a | a second\n", b"b | b second\n"]


def test_long_output_is_whole(cli):
    graph = "tasks: {n: {forEach: [1, 2], run: seq 300000}}"
    lines = cli("submit", "-", "--output", "prefixed", graph=graph).splitlines()
    for id in ("n[0]", "n[1]"):
        assert [line for line in lines if line.startswith(id)] == [f"{id} | {n + 1}" for n in range(300000)]  # fmt: skip


def test_output_is_found_though_its_events_are_gone(fleet):
    run = fleet.client.submit(Graph().add_node("go", external=True).add_node("a", run="echo hi", depends_on="go"))  # fmt: skip
    outputs = Outputs(run.session, run.id)
    run.mark("go", "success", wait=60)
    run.wait(60)
    run.session.channel.one("XTRIM", run.session.keys.run(run.id).events, "MAXLEN", 0)
    assert b"".join(Layout("grouped").text(outputs.rest())) == b"==> a <==\nhi\n"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_can_end_with_its_submitter(fleet, tmp_path, how):
    (tmp_path / "graph.yaml").write_text("tasks: {a: {run: 'echo begun; sleep 300'}, tidy: {run: 'true', finally: true}}")  # fmt: skip
    words = "submit", tmp_path / "graph.yaml", "--cancel-on-exit", "--output", "prefixed"
    submitter = fleet.spawn("dagdispatch", *words)
    wait_until(lambda: "a | begun" in submitter.log.read_text())
    os.kill(submitter.pid, how)
    run = fleet.client.run()
    assert (run.wait(60).state, run.task("tidy").state) == ("cancelled", "success")
    wait_until(lambda: not run.session.fleet().ties)


def test_a_submitter_is_heard_of_while_the_server_is_full(fleet):
    session = fleet.client.session
    session.channel.one("CONFIG", "SET", "maxmemory", 1)
    try:
        renew_tie(session.channel, session.keys, "run")
    finally:
        session.channel.one("CONFIG", "SET", "maxmemory", 0)
    assert "run" in session.fleet().ties
    untie(session.channel, session.keys, "run")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_signal_loses_no_output_that_a_slow_reader_has_yet_to_take(fleet, tmp_path, unbuffered):
    (tmp_path / "graph.yaml").write_text("tasks: {a: {run: seq 200000}, b: {run: sleep 300}}")
    words = "submit", tmp_path / "graph.yaml", "--cancel-on-exit", "--output", "grouped"
    command = [sys.executable, "-m", "dagdispatch", *words]
    env = fleet.env | {"PYTHONUNBUFFERED": unbuffered}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as submitter:
        assert submitter.stdout.readline() == b"==> a <==\n"
        wait_until(lambda: psutil.Process(submitter.pid).status() == psutil.STATUS_SLEEPING)
        submitter.terminate()
        assert fleet.client.run().wait(60).state == "cancelled"
        assert submitter.stdout.readlines()[:-1] == [b"%d\n" % (n + 1) for n in range(200000)]


def test_the_exit_code_tells_the_outcome_though_nobody_reads_the_output(fleet, tmp_path):
    (tmp_path / "graph.yaml").write_text("tasks: {a: {run: seq 200000}}")
    words = "submit", tmp_path / "graph.yaml", "--output", "prefixed"
    command = [sys.executable, "-m", "dagdispatch", *words]
    with subprocess.Popen(command, env=fleet.env, stdout=subprocess.PIPE) as submitter:
        assert submitter.stdout.readline() == b"a | 1\n"
        submitter.stdout.close()
        assert submitter.wait(60) == 0


def test_a_list_can_be_left_to_agents_who_renew_their_claims(fleet, cli):
    id = cli("submit", str(ROOT / "examples/agents/tasks.yaml"), "--external", "--detach").strip()
    run = fleet.client.run(id)
    (first,) = run.claim(lease=600, wait=60)
    renewed = cli("claim", "--run", id, "--renew", first.token, "--lease", "1h", "--json")
    (longer,) = json.loads(renewed)["tasks"]
    assert longer["title"] == first.title and longer["expires"] >= first.expires + 3000
    assert run.renew(first.token).expires >= longer["expires"]
    run.mark(first.task, "success", token=first.token)
    with pytest.raises(RefusedError):
        run.renew(first.token)
    run.cancel()


def test_the_agents_work_in_worktrees_and_merge(fleet, tmp_path):
    def git(*words):
        return subprocess.check_output(["git", "-C", repo, *words], text=True).splitlines()

    (repo := tmp_path / "repo").mkdir()
    git("init", "--quiet")
    git("config", "user.name", "Agent")
    git("config", "user.email", "agent@example.com")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    shutil.copytree(ROOT / "examples" / "agents", fleet.folder, dirs_exist_ok=True)
    run = fleet.client.submit(load(fleet.folder / "graph.py"), params={"repo": str(repo)})
    assert run.wait(90).state == "success", run.logs()
    assert git("ls-files") == ["README.md", "db/users.sql", "web/login.html"]
    (login,) = git("log", "--format=%H", "--no-merges", "--grep", "login")
    assert "Merge: Add the users table" in git("log", "--format=%s", login)
    assert len(git("worktree", "list")) == len(git("branch")) == 1


def test_the_page_on_decorators_can_be_followed(fleet, cli, tmp_path):
    flow, unit_test = blocks(ROOT / "docs" / "decorators.md", "python")
    (tmp_path / flow.file).write_text(flow.text)
    printed = cli("submit", str(tmp_path / flow.file), "-p", "day=monday", "--output", "grouped")
    assert printed.startswith("==> announce <==\n22 rows on monday\n")
    exec(unit_test.text, {})


def test_a_poll_shows_its_last_answer_and_can_be_debugged(fleet, tmp_path):
    gate = tmp_path / "gate"
    script = f"if [ -e {gate} ]; then echo there; else echo not there so far; exit 1; fi"
    graph = Graph().add_node("go", external=True).add_node("a", run=script, poll=0.1, timeout=90, depends_on="go")  # fmt: skip
    run = fleet.client.submit(graph)
    outputs, layout = Outputs(run.session, run.id, live=True), Layout("prefixed")
    run.mark("go", "success", wait=60)
    wait_until(lambda: any(event.text == "not yet" for event in run.events()))
    assert run.debug("a").error == "not yet"
    assert set(layout.text(outputs.news())) <= {b"a | not there so far\n"}
    gate.touch()
    run.wait(60)
    assert [*layout.text(outputs.news())] == [b"a | there\n"]


def test_a_schedule_keeps_the_types_of_params(fleet, tmp_path):
    (tmp_path / "typed.py").write_text("from dagdispatch import graph, shell\n@graph(deadline='1h')\ndef typed(n: int): shell('true')")  # fmt: skip
    fleet.client.schedules.add(load(tmp_path / "typed.py"), "0 0 1 1 *", params={"n": "3"})
    assert CliRunner().invoke(main, ["schedule", "trigger", "typed", "--redis-url", fleet.url]).exit_code == 0  # fmt: skip
    assert fleet.client.run().status().params["n"] == 3


@pytest.mark.parametrize("command", ["logs", "events"])
def test_a_reader_that_leaves_early_is_no_failure(fleet, command):
    run = fleet.client.submit(Graph().add_node("say", run="echo hello"))
    assert run.wait(60).state == "success"
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "dagdispatch", command, "--run", run.id]
    with open(writing, "wb") as pipe:
        done = subprocess.run(words, env=fleet.env, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
