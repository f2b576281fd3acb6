"""The manual's sessions and programs do what it says. A test's server stands in for theirs."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from dagdispatch import Graph
from tests.support import nursery
from tests.support.fleet import ROOT, Fleet
from tests.support.manual import blocks, read
from tests.support.web import fetch, start_dashboard

DOCS = ROOT / "docs"
URL = "redis://localhost:6379"
LATEST_RUN = "--run $(dagdispatch runs | awk 'NR == 2 {print $1}')"


def steady(output):
    """Its lines, without the ids, times and sizes that differ from run to run."""
    return re.sub(r"\b([0-9a-f]{12}|\d+(\.\d+)?(s| K?i?B))\b", "_", output).splitlines()


def run_session(commands, laptop):
    """What each command prints, when one shell runs them all."""
    log = laptop.folder / "session.log"
    script = "\necho '<next>'\n".join(commands)
    env = laptop.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=laptop.folder,
            env=env | {"LC_MESSAGES": "C"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait(100) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return log.read_text(encoding="utf-8").split("<next>\n")


def test_the_tutorial_can_be_followed(laptop, fleet):
    page = DOCS / "tutorial.md"
    for block in blocks(page, "yaml", "python"):
        laptop.write(block.file, block.text)
    session = "".join(block.text for block in blocks(page, "console")).replace(URL, fleet.url)
    session = re.sub(r"--run [0-9a-f]+", LATEST_RUN, session)
    steps = [step.split("\n", 1) for step in re.split(r"(?m)^\$ ", session)[1:]]
    outputs = run_session([command for command, _ in steps], laptop)
    for (command, shown), output in zip(steps, outputs, strict=True):
        printed = iter(steady(output))
        assert all(line in printed for line in steady(shown)), f"{command}\n{output}"


def test_the_plan_is_printed_as_shown(laptop):
    graph, session, *_ = blocks(DOCS / "planning.md", "yaml", "console")
    laptop.write("graph.yaml", graph.text)
    command, shown = session.text.removeprefix("$ ").split("\n", 1)
    assert run_session([command], laptop) == [shown]


@pytest.mark.parametrize(
    ("page", "printed"),
    [("python.md", "done\n{'short': True}\n"), ("migrating.md", ""), ("schedules.md", "")],
)
def test_the_programs_run(page, printed, laptop, fleet):
    graph = "{params: {day: x, region: x}, tasks: {report: {call: 'builtins:str', args: [done]}}}"
    laptop.write("graph.yaml", graph)
    laptop.write("nightly.yaml", graph)
    fleet.start(1)
    programs = [block.text.replace(URL, fleet.url) for block in blocks(DOCS / page, "python")]
    assert programs
    assert "".join(laptop.python("-c", program).stdout for program in programs) == printed


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A fleet whose worker is in the reader's folder, as the pool of a local run is."""
    fleet = Fleet(tmp_path_factory.mktemp("manual"))
    fleet.desk = fleet.folder / "desk"
    fleet.desk.mkdir()
    fleet.dispatcher()
    fleet.worker(2, "--offer", "gpu=0,1,2,3", cwd=fleet.desk, env={"API_TOKEN": "a-made-up-one"})
    yield fleet
    fleet.close()


def follow(page, folder, env):
    """Save a page's files, and run its first session."""
    for block in blocks(page):
        if block.file:
            (folder / block.file).write_text(block.text, encoding="utf-8")
    for step in f"\n{next(blocks(page, 'console')).text}".split("\n$ ")[1:]:
        command, _, shown = step.partition("\n")
        words = ["bash", "-c", command]
        if command.startswith("dagdispatch "):
            words = [sys.executable, "-m", *shlex.split(command, comments=True)]
        done = nursery.run(words, folder, env)
        output = done.stdout + done.stderr
        assert bool(done.returncode) == bool(re.search(r"failed|\.yaml:\d", shown)), output
        assert {*steady(shown)} <= {*steady(output)}, f"{command}\n{output}"


@pytest.mark.parametrize(
    "page",
    [
        "cache",
        "command-line",
        "debugging",
        "files",
        "graph-file",
        "limits",
        "resources",
        "resuming",
        "storage",
        "tasks",
    ],
)
def test_the_session_goes_as_shown(page, studio):
    for left in studio.desk.iterdir():
        shutil.rmtree(left) if left.is_dir() else left.unlink()
    follow(DOCS / f"{page}.md", studio.desk, studio.env)


def test_the_readmes_session_goes_as_shown(laptop):
    (laptop.folder / "mine").mkdir()
    follow(ROOT / "README.md", laptop.folder / "mine", laptop.env)


def test_the_dashboards_pages_and_the_metrics_are_there(studio):
    graph = Graph("elt").add_node("a", run="true")
    run = studio.client.submit(graph)
    run.wait(60)
    port = start_dashboard(studio)
    paths = re.findall(r"`(/(?:[a-z?][^`]*)?)`", read(DOCS / "dashboard.md"))
    assert len(paths) > 6
    for path in paths:
        path = path.replace("ID", run.id).replace("NAME", "elt").replace("=T", "=a")
        assert fetch(port, path).status in (200, 302), path
    served = re.findall(r"(?m)^# TYPE dagdispatch_(\w+)", fetch(port, "/metrics").text)
    assert served and [name for name in served if f"`{name}" not in read(DOCS / "metrics.md")] == []


def test_the_local_session_goes_as_shown(laptop):
    (laptop.folder / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "hello.yaml", laptop.folder / "examples")
    follow(DOCS / "local.md", laptop.folder, laptop.env)
