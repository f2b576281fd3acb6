"""Submitting, watching and steering a run from the command line."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import pytest
from click.testing import CliRunner

from dagdispatch import Graph, NoDispatcherError, UsageError
from dagdispatch.cli import main
from dagdispatch.client import commands
from tests.support.waiting import wait_until

HOLD = "until [ -e go ]; do sleep 0.05; done"


def write(fleet, tasks, **top):
    (fleet.folder / "graph.json").write_text(json.dumps({"tasks": tasks, **top}))
    return "graph.json"


def answer(fleet, *words, code=0):
    done = fleet.cli(*words, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def shows(process, text):
    wait_until(lambda: text in process.log.read_text(), what=text)


def on_a_terminal(fleet, *words):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "dagdispatch", *words]
    env = fleet.env | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=fleet.folder, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown


def test_a_run_is_drawn_with_its_states_and_its_members_in_their_place(fleet):
    fleet.start()
    (fleet.folder / "child.json").write_text('{"tasks": {"a": {}, "b": {"needs": "a"}}}')
    each = {"graph": "child.json", "forEach": [1], "needs": "first"}
    tasks = {"first": {}, "each": each, "last": {"run": "exit 1", "needs": "each"}}
    run = answer(fleet, "submit", write(fleet, tasks), code=1)["run"]
    chain = ["first", "each[0]/a", "each[0]/b", "each[0]", "each", "last"]
    assert set(map(tuple, answer(fleet, "graph", "--run", run)["edges"])) == set(pairwise(chain))
    assert '["last<br>failed"]:::failed' in fleet.cli("graph", "--run", run).stdout


def test_commands_say_what_was_cached_what_was_resumed_and_which_run_is_the_latest(
    fleet, monkeypatch
):
    fleet.start()
    (fleet.folder / "input").touch()
    graph = write(fleet, {"A": {"run": "true", "cache": {"inputs": "input"}}}, params={"day": 1})
    first = answer(fleet, "submit", graph)["run"]
    monkeypatch.setattr("dagdispatch.cli.progress._LOOKING", 60)  # However slow the look-up is.
    again = CliRunner().invoke(
        main, ["submit", f"{fleet.folder}/{graph}", "--redis-url", fleet.url]
    )
    assert (again.exit_code, "started" in again.stderr) == (0, False)
    hit = answer(fleet, "status", "--tasks")
    assert (hit["tasks"]["A"]["cached"], hit["tasks"]["A"]["attempts"]) == (True, 0)
    refused = fleet.cli("retry")
    assert (refused.returncode, refused.stderr.split()[-2:]) == (2, ["--run", hit["run"]])
    resume = "submit", graph, "--detach", "--resume", first
    assert f"Kept 1 unchanged task from run {first}" in fleet.cli(*resume).stderr
    assert "these differ: day" in fleet.cli(*resume, "-p", "day=2").stderr


def test_an_argument_of_the_wrong_type_is_never_stored(fleet):
    graph = Graph().add_node("a")
    for arguments in ({"key": 3}, {"key": ""}, {"params": ["day"]}, {"graph": "graph.yaml"}):
        with pytest.raises(UsageError):
            fleet.client.submit(**{"graph": graph} | arguments)
    run = fleet.client.submit(graph, fail_fast=1, no_cache=None)
    assert [status.run for status in fleet.client.runs()] == [run.id]
    fleet.dispatcher()
    with pytest.raises(UsageError, match="wrong type"):
        run.mark("a", "success", token=3)


def test_a_paused_run_is_no_backlog(fleet):
    fleet.dispatcher()
    graph = Graph(max_parallel=1).add_node("a", run="true").add_node("b", run="true")
    run = fleet.client.submit(graph)
    wait_until(lambda: any(queue.backlog for queue in fleet.client.queues()))
    run.pause()
    assert not any(queue.backlog for queue in fleet.client.queues())


def test_a_failure_is_summarised_and_retry_finishes_the_run(fleet):
    fleet.start()
    graph = write(
        fleet,
        {
            "A": {"run": r"[ -e go ] || { printf 'bad \xff\e]0;x\a\n'; exit 3; }", "owner": "me"},
            "B": {"run": "true", "dependsOn": "A"},
            "C": {"run": "true"},
        },
    )
    done = fleet.cli("submit", graph, "--json")
    summary = json.loads(done.stdout)
    run = summary["run"]
    assert (done.returncode, summary["state"]) == (1, "failed")
    assert {"total": 3, "success": 1, "failed": 1, "blocked": 1}.items() < summary["counts"].items()
    assert "A: exit code 3\n    | bad \ufffd\\x1b]0;x\\x07\n    It blocked: B\n" in done.stderr
    assert "DEADLOCK" not in done.stderr + fleet.cli("status").stdout
    assert summary["deadlock"] == ["B needs: A (failed)"]
    assert "DEADLOCK: No progress possible until what failed" in fleet.cli("why", "B").stdout
    assert done.stderr.count('"owner"') == 1
    blocked = {"state": "blocked", "attempts": 0, "cached": False, "result": None, "causes": ["A"]}
    assert blocked.items() < answer(fleet, "status", "--tasks")["tasks"]["B"].items()
    assert b"\x1b]" not in on_a_terminal(fleet, "logs", "A")

    (fleet.folder / "go").touch()
    assert answer(fleet, "retry", "--run", run[:6])["counts"]["success"] == 3
    assert "Nothing to retry" in fleet.cli("retry", "--run", run).stderr
    assert fleet.cli("logs", "A", "--attempt", 1, text=False).stdout == b"bad \xff\x1b]0;x\x07\n"
    assert "it has had 2 attempts" in fleet.cli("logs", "A", "--attempt", 3).stderr
    assert [(each["run"], each["state"]) for each in answer(fleet, "runs")] == [(run, "success")]


def test_a_terminal_gets_a_progress_bar_and_no_escape_sequence_of_a_task(fleet):
    fleet.start()
    graph = write(fleet, {"odd\x1b]0;x\x07": {"run": r"printf '\e]0;y\a'; exit 1"}, "b": {}})
    shown = on_a_terminal(fleet, "submit", graph)
    assert b"#] 2/2 failed" in shown
    assert b"odd\\x1b]0;x\\x07: exit code 1" in shown
    assert b"\x1b]" not in shown


def test_a_large_run_gets_bounded_output_that_survives_a_closed_pipe(fleet):
    fleet.start()
    tasks = {f"t{n}é": {"dependsOn": "root"} for n in range(3000)} | {"root": {"run": "exit 1"}}
    done = fleet.cli("submit", write(fleet, tasks))
    assert "and 2,990 more" in done.stderr
    assert done.stderr.count("\n") < 60
    piped = subprocess.run(
        f"{sys.executable} -m dagdispatch events | head -n 4",
        shell=True,
        env=fleet.env | {"LC_ALL": "C", "PYTHONIOENCODING": "latin-1"},
        capture_output=True,
    )
    assert (piped.stdout.count(b"\n"), piped.stderr) == (4, b"")


def test_submit_names_what_is_missing_and_ctrl_c_only_stops_watching(fleet):
    process = fleet.spawn("dagdispatch", "submit", write(fleet, {"a": {"run": "true"}}))
    shows(process, "Start one with: dagdispatch dispatcher\n")
    shows(process, "Start one with: dagdispatch worker\n")
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    run = fleet.client.run()
    shows(process, f"dagdispatch cancel --run {run.id}")
    assert answer(fleet, "wait", "--run", run.id, "--timeout", "10ms", code=1)["state"] == "running"
    fleet.start()
    assert answer(fleet, "wait", "--run", run.id)["state"] == "success"


def test_ctrl_c_cancels_a_local_run_and_a_second_stops_its_clean_up(fleet):
    graph = write(fleet, {"a": {"run": HOLD}, "tidy": {"run": HOLD, "finally": True}})
    process = fleet.spawn("dagdispatch", "submit", graph, env={"DAGDISPATCH_REDIS_URL": ""})
    for task in ("a", "tidy"):
        shows(process, f"started   {task}\n")
        process.send_signal(signal.SIGINT)
    assert process.wait(60) == 1
    shows(process, "2 tasks: 2 cancelled")


def test_steering_without_a_dispatcher_is_recorded_or_refused(fleet, monkeypatch):
    monkeypatch.setattr(commands, "PATIENCE", 0.1)
    run = fleet.client.submit(Graph().add_node("a", run="true"))
    assert run.pause() is False
    with pytest.raises(NoDispatcherError, match="Nothing was changed"):
        run.mark("a", "success")
    assert "is recorded" in fleet.cli("cancel", "--run", run.id).stdout
    fleet.start()
    assert run.wait(60).state == "cancelled"
    assert (run.task("a").state, run.task("a").attempts) == ("cancelled", 0)


def test_followers_see_output_and_events_as_they_come_and_end_with_the_run(fleet):
    fleet.start()
    script = f'echo "try $DAGDISPATCH_ATTEMPT"; {HOLD}; [ "$DAGDISPATCH_ATTEMPT" = 2 ]'
    graph = write(fleet, {"a": {"run": script, "retries": 1, "retryDelay": 0}})
    run = fleet.cli("submit", graph, "--detach").stdout.strip()
    logs, events, watch = (
        fleet.spawn("dagdispatch", *words.split(), "--run", run)
        for words in ("logs a --follow", "events --follow --json", "status --watch")
    )
    shows(logs, "try 1\n"), shows(events, '"running"'), shows(watch, "Running:\n  a (")
    (fleet.folder / "go").touch()
    assert [process.wait(60) for process in (logs, events, watch)] == [0, 0, 0]
    assert logs.log.read_text() == "try 1\ntry 2\n"
    last = json.loads(events.log.read_text().splitlines()[-1])
    assert (last["task"], last["state"]) == (None, "success")
    shows(watch, "1 task: 1 success")


def test_a_claimer_gets_attributes_and_inputs_and_reports_with_its_token(fleet):
    fleet.start()
    tasks = {
        "plan": {"run": 'echo "[1]" > "$DAGDISPATCH_OUTPUT"'},
        "review": {"external": True, "dependsOn": "plan", "team": "ops"},
    }
    run = fleet.client.run(answer(fleet, "submit", write(fleet, tasks), "--detach")["run"])
    wait_until(lambda: run.task("plan").state == "success")
    [claimed] = answer(fleet, "claim", "--run", run.id, "-n", 5, "--lease", "10m")["tasks"]
    assert (claimed["task"], claimed["attributes"]) == ("review", {"team": "ops"})
    assert claimed["inputs"] == {"plan": {"state": "success", "result": [1], "error": None}}
    assert run.claim() == []
    for mistake in (
        lambda: run.claim(0),
        lambda: run.claim(lease=float("nan")),
        lambda: run.mark("review", "blocked"),
        lambda: run.mark("review", "failed", result=1),
        lambda: run.mark("review", "success", result={1j}),
        lambda: run.mark("review", "success", result="x" * 2**21),
    ):
        with pytest.raises(UsageError):
            mistake()
    mark = ("mark", "review", "success", "--run", run.id, "--result", str(2**70), "--token")
    assert fleet.cli(*mark, "stale").returncode == 2
    assert fleet.cli(*mark, claimed["token"]).returncode == 0
    assert (run.wait(60).state, run.result("review")) == ("success", 2**70)


def test_an_eta_needs_estimates_and_a_total_is_not_final_before_a_fan_out(fleet):
    fleet.start()
    estimated = fleet.client.submit(Graph().add_node("a", run=HOLD, estimate=3600))
    unknown = fleet.client.submit(
        Graph().add_node("b", run=HOLD).add_node("c", run="true", for_each="b", depends_on="b")
    )
    fleet.leader()
    assert 3000 < estimated.overview().eta_seconds <= 3600
    assert wait_until(lambda: unknown.overview().running) and not unknown.overview().eta_seconds
    assert "2 tasks (total not final)" in fleet.cli("status").stdout


def test_the_summary_of_a_segfault_shows_the_task_s_frames_and_logs_show_all(fleet):
    fleet.start(1)
    write(fleet, {"A": {"call": "ctypes:string_at", "args": [0]}})
    summary = fleet.cli("submit", "graph.json").stderr
    assert "| Fatal Python error: Segmentation fault" in summary
    assert " in string_at\n" in summary
    assert "fork_server.py" not in summary
    assert "fork_server.py" in fleet.cli("logs", "A").stdout
