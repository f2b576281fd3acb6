"""What one slot does with a job, on real processes and without a server."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from subprocess import PIPE, STDOUT

import psutil
import pytest

from dagdispatch import DagDispatchError, context
from dagdispatch.model.states import Detail
from dagdispatch.worker.capture import HEAD, TAIL
from dagdispatch.worker.folders import RunFolders
from tests.support.islands import write
from tests.support.one_slot import OneSlot, call, is_alive, pids_in, wait_until_gone
from tests.support.waiting import wait_until

AWKWARD = [10**40, [], {}, "naïve \u2028 \0 $(x)", 1.5, None]
TREE = "sleep 600 & echo $$ $! > pids; wait"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a slot")


@pytest.fixture
def slot(request, tmp_path, monkeypatch):
    monkeypatch.setattr("dagdispatch.clocks.Clocks.stop_grace", getattr(request, "param", 0.2))
    monkeypatch.setenv("DAGDISPATCH_REDIS_URL", "redis://:secret@localhost")
    slot = OneSlot(tmp_path)
    yield slot
    slot.close()


@pytest.fixture
def whole_batches(monkeypatch):
    """However slow the machine is, no batch is cut short for taking long."""
    monkeypatch.setattr("dagdispatch.worker.monitor.PATIENCE", 60)


def endings(report):
    return [(outcome.task, outcome.ending) for outcome in report.outcomes]


@pytest.mark.parametrize("function", ["echo", "echo_later"])
def test_a_return_value_is_kept_exactly(slot, function):
    assert slot.result(call(function, "${{ params.x }}"), params={"x": AWKWARD}) == AWKWARD


def test_a_plain_success_has_no_detail_but_its_usage(slot):
    for task in (call("nothing"), {"run": ["true"]}, {"run": 'echo null > "$DAGDISPATCH_OUTPUT"'}):
        outcome, output = slot.run(task)
        assert (outcome.ending, outcome.detail[:-1], output) == ("success", Detail()[:-1], b"")


@pytest.mark.parametrize(
    ("task", "ending", "words", "exit_code"),
    [
        (call("misbehave", "raise"), "failed", "ValueError: no rows", None),
        (call("misbehave", "skip"), "skipped", "not today", None),
        (call("misbehave", "fail"), "fatal", "hopeless", None),
        (call("misbehave", "exit"), "failed", "exit code 3", 3),
        (call("misbehave", "_exit"), "failed", "crashed: exit code 0", None),
        (call("misbehave", "segfault"), "failed", "crashed: killed by SIGSEGV", 139),
        (call("misbehave", "lambda"), "failed", "cannot be pickled", None),
        (call("absent"), "failed", "has no function 'absent'", None),
        (call("echo", "${{ env.UNSET }}"), "failed", "no such variable", None),
        ({"call": "absent.module:f"}, "failed", "no module named 'absent.module'", None),
        ({"run": "false | true; echo not reached"}, "failed", "exit code 1", 1),
        ({"run": "kill -9 $$"}, "failed", "killed by SIGKILL", 137),
        ({"run": ["no-such-program"]}, "failed", "cannot run 'no-such-program'", None),
        ({"run": "true", "cwd": "absent"}, "failed", "cannot enter its directory", None),
        ({"run": 'echo { > "$DAGDISPATCH_OUTPUT"'}, "failed", "not JSON", None),
        ({"run": 'echo NaN > "$DAGDISPATCH_OUTPUT"'}, "failed", "not JSON", None),
        ({"run": "sleep 600", "timeout": 0.1}, "failed", "timed out after 0.1s", None),
    ],
)
def test_a_bad_ending_is_named_and_the_slot_goes_on(slot, task, ending, words, exit_code):
    outcome, _ = slot.run(task)
    assert (outcome.ending, outcome.detail.exit_code) == (ending, exit_code)
    assert words in (outcome.detail.error or outcome.detail.note)
    assert slot.run({"run": ["true"]})[0].ending == "success"


def test_a_traceback_shows_only_the_tasks_frames(slot):
    _, output = slot.run(call("misbehave", "raise"))
    assert output.count(b'File "') == 1
    assert b"slot_tasks.py" in output


def test_a_command_gets_its_values_as_variables(slot, tmp_path):
    task = {
        "run": 'env > env; cp "$DAGDISPATCH_INPUTS" "$DAGDISPATCH_OUTPUT"',
        "depends_on": ["child/a"],
        "matrix": {"os": "linux"},
        "scope": {"prefix": "child/", "item": [1], "params": {"my-day": "$(date)"}},
        "env": {"ITEM": "${{ item[0] }}"},
    }
    assert slot.result(task) == {"a": {"state": "success", "result": None, "error": None}}
    text = (tmp_path / "env").read_text()
    expected = ["RUN_ID=run", "TASK_ID=t0", "ATTEMPT=1", "FENCE=7", "PARAM_MY_DAY=$(date)"]
    expected += ["MATRIX_OS=linux", "ITEM=[1]", f"RUN_DIR={tmp_path}/runs/run"]
    assert {"ITEM=1", *(f"DAGDISPATCH_{line}" for line in expected)} <= set(text.splitlines())
    assert "secret@" not in text


def test_a_callable_gets_its_values_from_the_context(slot):
    task = call("describe", matrix={"os": "linux"}, scope={"item": 5})
    assert slot.result(task, params={"a": 1}) == ["t0", 1, {"a": 1}, {"os": "linux"}, 5, {}, True]
    with pytest.raises(DagDispatchError, match="only inside a task"):
        context()


def test_other_shells_and_long_scripts_run(slot):
    assert slot.run({"run": "print 6 * 7", "shell": "perl"})[1] == b"42"
    assert slot.run({"run": f"# {'x' * 200_000}\necho end"})[1] == b"end\n"


def test_commands_still_run_after_the_temporary_files_were_cleaned_away(slot):
    assert slot.run({"run": 'rm -r "${DAGDISPATCH_INPUTS%/*}" runs'})[0].ending == "success"
    assert slot.result({"run": 'cd "$DAGDISPATCH_RUN_DIR"; echo 1 > "$DAGDISPATCH_OUTPUT"'}) == 1


def test_nothing_leaks_to_the_next_task(slot, tmp_path):
    slot.run(call("make_a_mess", env={"DECLARED": "1"}))
    outcome, output = slot.run(call("look_around"))
    assert json.loads(outcome.detail.result) == [str(tmp_path), None, None, True]
    assert output == b"seen\n"


def test_a_forked_child_that_returns_does_not_report(slot):
    assert slot.result(call("fork_twice")) is True
    assert slot.result(call("echo", 2)) == 2


def test_head_and_tail_of_a_flood_are_kept(slot):
    script = r"printf '\377start'; head -c 20000000 /dev/zero; printf end >&2"
    _, ((_, _, output),) = slot.begin({"run": script}).result()
    assert output[:3] == (b"\xffstart".ljust(HEAD, b"\0"), b"end".rjust(TAIL, b"\0"), 20_000_009)


def test_a_background_child_neither_hangs_a_command_nor_outlives_it(slot, tmp_path):
    assert slot.run({"run": "cat; sleep 600 & echo $! > pids"})[0].ending == "success"
    (child,) = pids_in(tmp_path / "pids")
    wait_until_gone([child])


def test_what_a_callable_leaves_behind_is_gone_before_it_is_reported(slot, tmp_path):
    assert slot.result(call("leave_behind", "pids", False)) == "done"
    assert not any(map(is_alive, pids_in(tmp_path / "pids")))
    assert slot.result({"call": "os:getpid"}) == slot.result({"call": "os:getpid"})


def test_a_daemon_outlives_the_task_that_started_it_and_a_later_tasks_timeout(slot, tmp_path):
    assert slot.result(call("leave_behind", "pids", True)) == "done"
    (daemon,) = pids_in(tmp_path / "pids")
    assert slot.run({"run": "sleep 600", "timeout": 0.1})[0].ending == "failed"
    assert is_alive(daemon)
    os.kill(daemon, signal.SIGKILL)


@on_linux
def test_a_stop_reaches_an_orphan_in_a_session_of_its_own(slot, tmp_path):
    detach = "(setsid sh -c 'echo $$ > orphan; exec sleep 600' &)"
    job = slot.begin({"run": f"{detach}; {TREE}"})
    pids = pids_in(tmp_path / "orphan") + pids_in(tmp_path / "pids")
    slot.watch.stop("stopped")
    assert endings(job.result()[0]) == [("t0", "stopped")]
    assert not any(map(is_alive, pids))


@on_linux
def test_a_stop_reaches_daemons_that_start_while_it_looks_for_them(slot, tmp_path):
    script = "echo $$ > pids; for _ in {1..100}; do (setsid sleep 20 &); done; sleep 600"
    for _ in range(5):
        job = slot.begin({"run": script})
        pids_in(tmp_path / "pids")
        slot.watch.stop("stopped")
        job.result()
        (tmp_path / "pids").unlink()
    assert [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)] == []


def test_a_command_can_wait_for_its_orphan_to_vanish(slot):
    script = "pid=$(sleep 0.05 >&- & echo $!); while kill -0 $pid; do sleep 0.01; done"
    assert slot.run({"run": script, "timeout": 30})[0].ending == "success"


def test_a_batch_keeps_each_tasks_output_apart(slot, whole_batches):
    report, outputs = slot.begin(call("say", "a"), call("nothing"), call("say", "c")).result()
    heads = {task: output.head for task, _, output in outputs}
    assert heads == {"t0": b"a", "t2": b"c"}
    assert endings(report) == [("t0", "success"), ("t1", "success"), ("t2", "success")]


@pytest.mark.parametrize("how", ["raise", "segfault"])
def test_a_batch_ends_at_a_failure_and_keeps_what_finished(slot, whole_batches, how):
    report, _ = slot.begin(call("nothing"), call("misbehave", how), call("nothing")).result()
    assert endings(report) == [("t0", "success"), ("t1", "failed")]


def test_a_long_task_in_a_batch_flushes_what_is_before_and_frees_what_is_behind(slot, tmp_path):
    record = slot.post
    slot.post = lambda *news: (tmp_path / "go").touch() or record(*news)

    def reached_the_long_task():
        """On a slow machine the time can be over during the first."""
        (tmp_path / "go").unlink(missing_ok=True)
        slot.posts.clear()
        report, _ = slot.begin(call("nothing"), call("wait_for", "go"), call("nothing")).result()
        return len(report.outcomes) > 1 and slot.posts and slot.posts[0][0].outcomes and report

    report = wait_until(reached_the_long_task)
    interim, _ = slot.posts[0]
    assert (endings(interim), interim.running) == ([("t0", "success")], "t1")
    assert (endings(report), report.running) == ([("t0", "success"), ("t1", "success")], None)


def test_a_hanging_server_does_not_delay_a_timeout(slot, tmp_path):
    hanging, posted, began = Future(), [], time.monotonic()
    # The attempt's time counts only once the server hangs.
    slot.processes.seconds_excused = lambda: 0 if posted else time.monotonic() - began
    slot.post = lambda *news: posted.append(news) or hanging
    job = slot.begin({"run": TREE.replace("wait", "echo working; wait"), "timeout": 0.1})
    wait_until_gone(pids_in(tmp_path / "pids"))
    hanging.set_result(None)
    assert [outputs()[0][2].head for _, outputs in posted] == [b"working\n"]
    assert endings(job.result()[0]) == [("t0", "failed")]


@pytest.mark.parametrize("slot", [10], ids=["long grace"], indirect=True)
def test_a_stopped_command_may_clean_up_first(slot, tmp_path):
    job = slot.begin({"run": f"trap 'echo tidied; exit 0' TERM; {TREE}"})
    pids = pids_in(tmp_path / "pids")
    slot.watch.stop("stopped")
    report, outputs = job.result()
    assert endings(report) == [("t0", "stopped")]
    assert outputs[0][2].head.endswith(b"tidied\n")
    assert not any(map(is_alive, pids))


def test_a_stop_reaches_a_callable_stuck_in_c_and_its_detached_child(slot, tmp_path):
    job = slot.begin(call("spin_in_c", "pids"))
    pids = pids_in(tmp_path / "pids")
    slot.watch.stop("stopped")
    assert endings(job.result()[0]) == [("t0", "stopped")]
    assert not any(map(is_alive, pids))


def test_the_cutoff_kills_only_a_task_that_holds_a_limit(slot, tmp_path):
    slot.lease_for(600)
    job = slot.begin({"run": TREE}, guarded=True)
    pids_in(tmp_path / "pids")
    slot.lease_for(0.1)
    assert endings(job.result()[0]) == [("t0", "lost")]
    assert slot.run({"run": "sleep 0.2"})[0].ending == "success"


def test_a_lapsed_deadline_is_not_renewed_and_its_task_does_not_start(slot, tmp_path):
    slot.lease_for(-1)
    slot.deadlines.renew(float("inf"), set())
    report, _ = slot.begin({"run": "touch started"}, guarded=True).result()
    assert report.outcomes == []
    assert not (tmp_path / "started").exists()


def test_a_task_is_killed_and_lost_when_the_fork_server_dies(slot, tmp_path):
    job = slot.begin({"run": TREE})
    pids = pids_in(tmp_path / "pids")
    os.kill(slot.fork_server.pid, signal.SIGKILL)
    assert endings(job.result()[0]) == [("t0", "lost")]
    assert not any(map(is_alive, pids))


def test_a_sweep_removes_only_this_namespaces_folders_of_deleted_runs(tmp_path):
    ours, theirs = RunFolders(tmp_path, "ours"), RunFolders(tmp_path, "theirs")
    for run in ("gone", "kept", "old", "unknown", "forgotten"):
        ours.make(run, (), None)
    theirs.make("other", (), None)
    (tmp_path / "photos").mkdir()
    for run in ("old", "forgotten"):
        os.utime(next(tmp_path.glob(f".dagdispatch/*/{run}")), (1, 1))
    ours.sweep({"gone": True, "kept": False, "old": False}.get)
    left = {path.name for path in tmp_path.glob("[a-z]*")}
    assert left == {"kept", "old", "unknown", "other", "photos"}
    assert next(tmp_path.glob(".dagdispatch/*/old")).stat().st_mtime > 1
    RunFolders(tmp_path, "ours").sweep(lambda run: pytest.fail("no sweep is due yet"))


@pytest.mark.parametrize(
    "script",
    [
        """./tool a  'b c' "d 'e" --f=g,h%@ '' x"y"'z'\n""",
        "./tool *.sh ~ {a,b} $HOME # no more",
        "./tool a\\ b\n./tool again",
        "X=1 ./tool",
        "./plain.sh has no first line",
        "./missing",
        "missing",
        "./data.sh",
        "./folder",
        "echo -e 'a\\tb'",
        "umask",
        "printenv PWD",
    ],
)
@pytest.mark.parametrize(
    "env",
    [{}, {"PWD": "/"}, {"BASH_ENV": "start.sh"}, {"HOME": ".", "PATH": "~/own:/usr/bin:/bin"}],
)
def test_a_script_does_what_bash_would_even_if_it_needs_none(common_slot, script, env):
    slot, folder = common_slot
    outcome, output = slot.run({"run": script, "env": env})
    words = ["bash", "-eo", "pipefail", "-c", script]
    shell = subprocess.run(words, cwd=folder, env=os.environ | env, stdout=PIPE, stderr=STDOUT)
    assert (outcome.detail.exit_code or 0, output) == (shell.returncode, shell.stdout)


def test_a_plain_command_is_started_without_a_shell(common_slot):
    slot, folder = common_slot
    (folder / "bin").mkdir()
    (folder / "bin" / "tool").symlink_to(folder / "tool")
    assert slot.run({"run": "tool 'a b'", "env": {"PATH": "bin"}})[1] == b"[a b]\n"


@pytest.fixture(scope="module")
def common_slot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slot").resolve()
    tool = """#!/bin/sh\nfor each; do echo "[$each]$X"; done\n"""
    write(folder, {"tool": tool, "plain.sh": 'echo "$@"', "data.sh": "", "folder/x": ""})
    write(folder, {"start.sh": "export X=started"})
    write(folder, {"own/printenv": tool})
    for name in ("tool", "plain.sh", "own/printenv"):
        (folder / name).chmod(0o755)
    slot = OneSlot(folder)
    yield slot, folder
    slot.close()
