"""A task gives what it would give alone in a terminal, whatever its slot ran before."""

import colorsys  # noqa: F401  The slots inherit it, and the project has one of its own.
import functools
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import pytest

from dagdispatch.clocks import Clocks
from tests.support.environment import seeds
from tests.support.one_slot import OneSlot, is_alive, pids_in, result_of
from tests.support.waiting import wait_until

UNRULY = Path(__file__).parents[1] / "support/unruly"
DEEDS = re.findall(r'^    "([^"]+)": ', (UNRULY / "deeds.py").read_text(), re.MULTILINE)
ENVIRONMENTS = [{"REGION": "eu"}, {"REGION": "us"}, {"ITEM": "1"}, {"TZ": "JST-9"}]
SHOW = 'echo "$PWD $(umask) $(ulimit -f) $(nice) $REGION $LEAKED $STAGE"; trap; seq 30000 | tail -1'
TASKS = [
    *({"call": "deeds:do", "args": [deed]} for deed in DEEDS),
    *({"call": "deeds:look", "env": env} for env in ENVIRONMENTS),
    *({"call": "reads_on_import:region", "env": env} for env in [{}, *ENVIRONMENTS[:2]]),
    *({"call": "deeds:set_then_import", "args": [region]} for region in ("a", "b")),
    {"call": "deeds:look", "env": {"PYTHONHASHSEED": "1"}},
    {"call": "deeds:look", "cwd": "child"},
    {"call": "on_the_loop:leave"},
    {"call": "deeds:import_late"},
    {"call": "sets_on_import:look"},
    {"call": "colorsys:who"},
    {"call": "jobs:who"},
    {"call": "jobs:who", "cwd": "child", "scope": {"folder": "child"}},
    {"run": SHOW},
    {"run": SHOW, "cwd": "child", "env": {"REGION": "eu"}},
    {"run": "perl -MFcntl -e 'fcntl STDOUT, F_SETFL, O_NONBLOCK'"},
    {"run": "seq 30000"},
    {"run": "exec > >(sleep 0.05; sort -r); seq 3; exit 4"},
]
ALONE = """
import asyncio, importlib, json, os, sys
task, folder, result = json.loads(sys.argv.pop())
sys.path.insert(0, folder)
module, name = task["call"].split(":")
file = os.open(result, os.O_WRONLY)
value = getattr(importlib.import_module(module), name)(*task.get("args", ()))
os.write(file, json.dumps(asyncio.run(value) if asyncio.iscoroutine(value) else value).encode())
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a slot")


@pytest.fixture
def slot(tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))
    monkeypatch.setenv("API_TOKEN", "tok'en-1234")
    monkeypatch.setenv("GIVEN", "first line\nsecond line")
    monkeypatch.setenv("PIN", "1234")
    monkeypatch.setattr(Clocks, "stop_grace", 30)  # Every call here ends when it is asked to.
    shutil.copytree(UNRULY, tmp_path, dirs_exist_ok=True)
    slot = OneSlot(tmp_path)
    yield slot
    slot.close()


def journal_growth(folder, action):
    (journal := folder / "journal").touch()
    before = journal.stat().st_size
    return action(), journal.stat().st_size - before


def alone(folder, task):
    """The exit code, result and output of a task in a fresh `python` or `bash`."""
    result = folder / "result"
    result.write_text("")
    command = ["bash", "-eo", "pipefail", "-c", task.get("run")]
    if "call" in task:
        code = str(folder / task.get("scope", {}).get("folder", ""))
        command = [sys.executable, "-P", "-c", ALONE, json.dumps([task, code, str(result)])]
    ended = subprocess.run(
        command,
        cwd=folder / task.get("cwd", ""),
        env=os.environ | task.get("env", {}) | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return ended.returncode, json.loads(result.read_text() or "null"), ended.stdout


def in_terms_of_a_process(outcome, output):
    detail = outcome.detail
    code = 0 if outcome.ending == "success" else detail.exit_code
    return code, result_of(outcome), output


@on_linux
@pytest.mark.parametrize("seed", seeds())
def test_unruly_tasks_in_any_order_each_give_what_they_give_alone(slot, tmp_path, seed):
    @functools.cache
    def expected(at):
        return journal_growth(tmp_path, lambda: alone(tmp_path, TASKS[at]))

    random, looks = Random(seed), TASKS.index({"call": "deeds:do", "args": ["nothing"]})
    order = [at for at in range(len(TASKS)) for at in (at, at, looks)]
    order += random.choices(range(len(TASKS)), k=150)
    while order:
        batch = [order.pop(0) for _ in range(min(random.randint(1, 8), len(order)))]
        tasks = [TASKS[at] for at in batch]
        ended, written = journal_growth(tmp_path, functools.partial(slot.run_all, *tasks))
        for at, each in zip(batch, ended, strict=True):
            assert in_terms_of_a_process(*each) == expected(at)[0], (TASKS[at], tasks)
        assert written == sum(expected(at)[1] for at in batch)


@pytest.mark.parametrize("deed", ["set", "chdir", "basicConfig", "thread", "executor", "alarm"])
def test_what_can_be_put_back_leaves_the_process_warm(slot, deed):
    slot.result({"call": "deeds:look"})
    slot.result({"call": "deeds:look"})
    pid = slot.result({"call": "os:getpid"})
    slot.result({"call": "deeds:do", "args": [deed]})
    slot.run({"run": "true"})
    assert slot.result({"call": "os:getpid", "env": {"ITEM": "unread"}}) == pid


@on_linux
@pytest.mark.parametrize(
    "script",
    [
        "seq 300000 > >(sort -r > out)",
        "exec > >(tee out > /dev/null); seq 300000",
        "seq 300000 > >(cat > part; sleep 0.5 < /dev/null; mv part out)",
        "mkfifo pipe; sort pipe > out & seq 300000 > pipe",
        "exec > >(sort > out); seq 300000; sleep 600 &",
    ],
)
def test_a_reader_of_a_pipe_finishes_its_file(slot, tmp_path, script):
    assert slot.run({"run": script})[0].ending == "success"
    assert len((tmp_path / "out").read_text().split()) == 300000


@on_linux
@pytest.mark.parametrize(
    "script",
    [
        "sleep 600 &",
        "x=$(sleep 600) &",
        "exec 3> >(cat); setsid sleep 5 >&- 2>&- &",
        "echo x | sleep 600 &",
        "sleep 600 <<EOF &\nx\nEOF",
    ],
)
def test_a_leftover_that_would_never_end_is_killed_and_named(slot, script):
    outcome, output = slot.run({"run": script})
    assert outcome.ending == "success"
    assert re.search(rb"killed (sleep|cat) \(process \d+\), which the task left running", output)


def write(path, text):
    path.write_text(text)
    wait_until(lambda: time.time() > path.stat().st_ctime + 0.03)


STOPPABLE = """
import asyncio, time
def plain():
    try:
        open("pids", "w").write("1\\n"); time.sleep(600)
    finally:
        print("tidied")
async def waiting():
    try:
        open("pids", "w").write("1\\n"); await asyncio.sleep(600)
    finally:
        await asyncio.sleep(0); print("tidied")
"""


@pytest.mark.parametrize("function", ["plain", "waiting"])
def test_a_stop_raises_in_the_call_and_shows_where_it_was(slot, tmp_path, function):
    write(tmp_path / "stoppable.py", STOPPABLE)
    job = slot.begin({"call": f"stoppable:{function}"})
    pids_in(tmp_path / "pids")
    slot.watch.stop("stopped")
    report, ((_, _, output),) = job.result()
    assert report.outcomes[0].ending == "stopped"
    assert re.search(rf"in {function}\n.*sleep\(600\)\n(?s:.*)tidied\n", output.end.decode())


def test_a_stop_wakes_the_main_thread_among_threads_of_compiled_code(slot, tmp_path):
    threads = """
import ctypes
c = ctypes.CDLL(None)
for _ in range(30):
    c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.sleep, 600)
"""
    write(tmp_path / "stoppable.py", STOPPABLE + threads)
    for _ in range(3):
        job = slot.begin({"call": "stoppable:plain"})
        pids_in(tmp_path / "pids")
        slot.watch.stop("stopped")
        assert b"tidied" in job.result()[1][0][2].end
        (tmp_path / "pids").unlink()


MODULES = {
    "settings": "DB = os.environ.get('DB', 'dev')\nf = lambda: DB",
    "prod": "os.environ['DB'] = 'prod'\nfrom settings import f",
    "moves": "os.chdir('..')\nf = lambda: os.path.isdir('child')",
    "forces": "os.environ['DB'] = 'safe'\nf = lambda: os.environ['DB']",
    "lazy": "def f(go=False):\n if go: import forces\n return os.getenv('DB', '')",
    "logs": "import logging\nf = lambda: logging.getLogger('lib').isEnabledFor(30)",
    "quiet": "import logging\nlogging.getLogger('lib').setLevel(50)\nf = int",
    "pickles": "import pickle\nf = lambda: pickle.loads(pickle.dumps(os.system))('true')",
    "pooled": "import threading as t\ndef f():\n e = t.Event()\n"
    " t._register_atexit(e.set)\n t.Thread(target=e.wait).start()\n return 1",
}


@pytest.mark.parametrize(
    "calls",
    [
        [("settings", {}, "dev"), ("prod", {}, "prod"), ("settings", {}, "dev")],
        [("moves", {"cwd": "child"}, True)] * 2,
        [("forces", {"env": {"DB": value}}, "safe") for value in "ab"],
        [("lazy", {"args": [True]}, "safe"), ("lazy", {}, "")],
        [("logs", {}, True), ("quiet", {}, 0), ("logs", {}, True)],
        [("pickles", {}, 0)],
        [("pooled", {}, 1)] * 2,
    ],
    ids=lambda calls: calls[0][0],
)
def test_what_a_module_does_on_import_reaches_its_own_calls_alone(slot, tmp_path, calls):
    for name in reversed(MODULES):
        (tmp_path / f"{name}.py").write_text("import os\n" + MODULES[name])
    write(tmp_path / "last", "")
    for module, keys, result in calls:
        assert slot.result({"call": f"{module}:f", **keys}) == result


def test_a_timeout_raises_in_the_call_too(slot, tmp_path):
    write(tmp_path / "stoppable.py", STOPPABLE)
    slot.result({"call": "os:getpid"})

    def time_out_inside():
        ended = slot.run({"call": "stoppable:plain", "timeout": 1})
        return (tmp_path / "pids").exists() and ended  # Or its time was up before it began.

    outcome, output = wait_until(time_out_inside)
    assert (outcome.detail.error, output[-7:]) == ("timed out after 1s", b"tidied\n")


def test_an_error_about_a_module_names_the_file_that_was_loaded(slot, tmp_path):
    outcome, _ = slot.run({"call": "jobs:absent", "scope": {"folder": "child"}})
    assert str(tmp_path / "child/jobs.py") in outcome.detail.error


@pytest.mark.parametrize("edited", ["helper.py", "number"])
def test_an_edit_to_what_a_module_imports_or_reads_gives_a_new_process(slot, tmp_path, edited):
    write(tmp_path / "helper.py", "ONE = 1")
    write(tmp_path / "number", "1")
    write(
        tmp_path / "mine.py",
        "import helper\nN = int(open('number').read())\nf = lambda: helper.ONE + N",
    )
    assert slot.result({"call": "mine:f"}) == 2
    path = tmp_path / edited
    times = path.stat()
    path.write_text(path.read_text().replace("1", "2"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert slot.result({"call": "mine:f"}) == 3


def test_a_module_that_reads_the_context_on_import_is_loaded_for_each_attempt(slot, tmp_path):
    write(
        tmp_path / "mine.py", "import dagdispatch\nD = dagdispatch.context().params\nf = lambda: D"
    )
    assert [slot.result({"call": "mine:f"}, params={"d": n})["d"] for n in (1, 2)] == [1, 2]


def test_one_event_loop_serves_a_process(slot, tmp_path):
    text = "import asyncio\nLOOPS = []\nasync def f():\n LOOPS.append(asyncio.get_running_loop())\n"
    write(tmp_path / "mine.py", text + " return [len(LOOPS), len(set(LOOPS))]")
    assert [slot.result({"call": "mine:f"}) for _ in "ab"] == [[1, 1], [2, 1]]


def test_a_retired_process_runs_its_exit_handlers_and_closes_its_files(slot, tmp_path):
    text = "import atexit, gzip\nOUT = gzip.open('out.gz', 'wt')\n"
    write(
        tmp_path / "mine.py", text + "def f(): atexit.register(OUT.write, 'bye'); OUT.write('hi ')"
    )
    assert slot.run({"call": "mine:f"})[0].ending == "success"
    slot.processes.retire_all()
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"hi bye"


def test_a_slot_keeps_only_a_few_processes(slot):
    pids = [slot.result({"call": "os:getpid", "env": {"TZ": f"X-{n}"}}) for n in range(8)]
    wait_until(lambda: [is_alive(pid) for pid in pids] == [False] * 3 + [True] * 5)


LEAKY = """
import os, sys, time, dagdispatch
def quote(value): raise ValueError(f"{'x' * 490} bad {value!r}")
def skip(value): raise dagdispatch.Skip(value)
def split():
    for part in ("tok'e", "n-1234", " tok"):
        os.write(1, part.encode()); time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ({"call": "leaky:quote", "args": ["${{ env.GIVEN }}"]}, "bad '${{ env.GIVEN }}'"),
        ({"call": "leaky:skip", "args": ["${{ env.GIVEN }}"]}, "${{ env.GIVEN }}"),
        ({"call": "leaky:split"}, "${{ env.API_TOKEN }} tok"),
        ({"run": 'set -x; : "$API_TOKEN"'}, "+ : '${{ env.API_TOKEN }}'"),
        ({"run": 'echo "$X" | tail -1', "env": {"X": "${{ env.GIVEN }}"}}, "${{ env.GIVEN }}"),
        ({"run": ["${{ env.GIVEN }}"]}, "cannot run '${{ env.GIVEN }}'"),
        ({"run": "echo hunter2hunter2"}, "[the server's password]"),
        ({"run": ["echo", "pin ${{ env.PIN }}"]}, "pin 1234"),
    ],
)
def test_a_secret_is_shown_as_its_reference(slot, tmp_path, task, shown):
    write(tmp_path / "leaky.py", LEAKY)
    outcome, output = slot.run(task)
    everything = f"{output.decode()} {outcome.detail and outcome.detail.error} {outcome.detail}"
    assert shown in everything
    assert not re.search("first|second|n-1234|hunter2", everything + str(slot.posts))
