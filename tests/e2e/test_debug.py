"""`debug`, on a machine that shares no file with the worker where the task failed."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

from dagdispatch import RefusedError, UsageError, load
from tests.support.islands import Islands, files_in, write
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("debug")

FLOW = """\
from fractions import Fraction
from pathlib import Path
from dagdispatch import context, graph, shell, task

@task
def fetch():
    Path("fetched.txt").write_text("from fetch")
    return {"share": Fraction(1, 3), "path": Path("fetched.txt").absolute()}

@task(mutex="db", timeout=60)
def divide(by, given, day):
    seen = [given["path"].read_text(), Path("sent.txt").read_text(), Path(f"own-{by}.txt").exists()]
    Path(f"own-{by}.txt").write_text("from divide")
    return [str(given["share"] / by), day, context().item, *seen]

@graph(ship=True)
def flow(day: str):
    given = fetch()
    shell("true", id="after", depends_on=divide.map([1, 0], given, day))
    shell("./check", depends_on=given, env={"WHO": "${{ env.WHO }}"}, outputs="checked")
"""


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    islands = Islands(tmp_path_factory.mktemp("debug"))
    islands.dispatcher()
    islands.island(2, env={"WHO": "the worker"})
    yield islands
    islands.close()


@pytest.fixture(scope="module")
def failed(far):
    """The run, and its folder as it is after a day's edits."""
    files = {"flow.py": FLOW, "sent.txt": "as sent", "check": "#!/bin/sh\nexit 3\n"}
    folder = write(far.folder / "project", files)
    (folder / "check").chmod(0o755)
    run = far.client.submit(load(folder / "flow.py"), params={"day": "monday"})
    assert run.wait(90).counts["failed"] == 3
    return run, write(folder, {"sent.txt": "edited"})


def in_a_terminal(far, folder, words, dialogue):
    """Type each answer once its prompt has appeared. Gives the exit code and the screen."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "dagdispatch", "debug", *words]
    env = far.env | {"WHO": "me", "SHELL": "sh", "PS1": "ready> ", "TERM": "dumb"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "-wc", *command], cwd=folder, env=env, **streams) as process:
        screen = ""
        try:
            for prompt, answer in dialogue:
                start = len(screen)
                while prompt not in screen[start:]:
                    assert select.select([ours], [], [], 60)[0], screen
                    screen += os.read(ours, 4096).decode()
                os.write(ours, f"{answer}\n".encode())
            return process.wait(60), screen
        finally:
            os.close(ours)
            os.close(theirs)


def test_pdb_stops_where_a_task_failed_on_another_worker(far, failed):
    run, folder = failed
    before = files_in(folder), run.tasks(), [*run.events()], run.logs()
    dialogue = [("(Pdb)", "up 9"), ("(Pdb)", "p by, day, given['share'], seen"), ("(Pdb)", "q")]  # fmt: skip
    code, screen = in_a_terminal(far, folder, ["divide[1]", "--run", run.id, "--pdb"], dialogue)
    assert code == 1 and "ZeroDivisionError" in screen
    assert "(0, 'monday', Fraction(1, 3), ['from fetch', 'as sent', False])" in screen
    assert "without the mutex db, the timeout of 1m" in screen
    assert (files_in(folder), run.tasks(), [*run.events()], run.logs()) == before
    assert not (folder / "__pycache__").exists()


def test_it_runs_todays_code_on_the_runs_data(failed, tmp_path):
    run, _ = failed
    mended = "from mend import safe\n" + FLOW.replace("/ by", "/ safe(by)")
    write(tmp_path, {"flow.py": mended, "mend.py": "def safe(n): return n or 2", "sent.txt": "new"})
    said = []
    ended = run.debug("divide[1]", code=tmp_path, say=said.append)
    assert (ended.state, ended.result) == ("success", ["1/6", "monday", 0, "from fetch", "as sent", False])  # fmt: skip
    assert '"flow.py", "mend.py"' in said[-2] and '"sent.txt"' in said[-1]
    assert run.task("divide[1]").state == "failed"


def test_a_command_gets_its_variables_and_a_shell_its_place(far, failed):
    run, folder = failed
    line = 'echo "$WHO: $DAGDISPATCH_TASK_ID, $DAGDISPATCH_PARAM_DAY, $(cat fetched.txt)"'
    dialogue = [("ready> ", line), ("ready> ", "exit")]
    code, screen = in_a_terminal(far, folder, ["check", "--run", run.id, "--shell"], dialogue)
    assert code == 0 and "me: check, monday, from fetch" in screen
    write(folder, {"check": "#!/bin/sh\necho mended\n"})
    done = far.cli("debug", "check", "--run", run.id, "--json", env=far.env | {"WHO": "me"})
    assert done.returncode == 1 and "mended" in done.stderr
    assert json.loads(done.stdout)["error"] == 'it did not make its output "checked"'


def test_what_cannot_be_replayed_is_refused(failed):
    run, _ = failed
    with pytest.raises(UsageError, match=r'such as "divide\[1\]"'):
        run.debug("divide")
    with pytest.raises(RefusedError, match="Blocked by"):
        run.debug("after")
    with pytest.raises(UsageError, match="is a command"):
        run.debug("check", pdb=True)
    with pytest.raises(UsageError, match="reads WHO"):
        run.debug("check")


def test_an_input_that_ended_later_is_as_the_attempt_saw_it(far, tmp_path):
    run = far.submit(tmp_path, """
        tasks:
          soon:
          late: {external: true}
          any: {dependsOn: [soon, late], trigger: one_success, run: 'cat "$DAGDISPATCH_INPUTS" > "$DAGDISPATCH_OUTPUT"'}
    """)  # fmt: skip
    wait_until(lambda: run.task("any").state == "success")
    run.mark("late", "success", result=2, wait=60)
    assert run.debug("any").result == run.result("any")


def test_a_local_run_keeps_its_own_folder_as_it_is(laptop):
    laptop.write("steps.py", "def add(path):\n    open(path, 'a').write('+')\n    raise SystemExit(open(path).read())")  # fmt: skip
    laptop.write("graph.yaml", """
        tasks:
          make: {run: 'printf made > "$DAGDISPATCH_RUN_DIR/f"; echo "\\"$DAGDISPATCH_RUN_DIR/f\\"" > "$DAGDISPATCH_OUTPUT"'}
          add: {forEach: ["${{ results.make }}"], dependsOn: make, call: "steps:add", args: ["${{ item }}"]}
    """)  # fmt: skip
    run = laptop.json("submit", "graph.yaml", code=1)["run"]
    assert laptop.json("debug", "add[0]", code=1, cwd="/")["error"] == "exit code 1: made++"
    assert (laptop.home / "runs" / run / "f").read_text() == "made+"


def test_no_pickled_path_or_link_leads_into_the_runs_folder(laptop):
    laptop.write("flow.py", """\
import os
from dagdispatch import context, graph, task

@task
def make():
    (path := context().run_dir / "f").write_text("made")
    path.with_name("link").symlink_to(path)
    os.mkfifo(path.with_name("pipe"))
    return {path, str(path), path.with_name("link")}

@task
def add(paths):
    for path in paths:
        with open(path, "a") as file:
            file.write("+")
    return open(path).read()

@graph
def flow(): add(make())
""")  # fmt: skip
    run = laptop.json("submit", "flow.py")["run"]
    assert laptop.json("debug", "add")["result"] == "made++++++"
    assert (laptop.home / "runs" / run / "f").read_text() == "made+++"
