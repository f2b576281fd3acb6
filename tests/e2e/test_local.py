"""Runs with no set-up: the private server, its host, and a pool for each run."""

import os
import shutil
import stat

import pytest

from dagdispatch import Client, Graph
from dagdispatch.errors import UsageError
from dagdispatch.local.home import Home
from tests.support.laptop import Laptop
from tests.support.waiting import wait_until

QUICK = {"DAGDISPATCH_HEARTBEAT": "0.4"}
GATED = """
tasks:
  first: {run: echo >> first}
  gated: {run: "echo >> began; until [ -e gate ]; do sleep 0.02; done", dependsOn: first}
"""


def await_gate(laptop):
    wait_until((laptop.folder / "began").exists, what="the task to begin")


def test_two_submits_share_a_mutex_but_no_directory_environment_or_code(laptop):
    graph = """
tasks:
  meet: {run: 'touch ../$WHO.here; until [ -e ../a.here -a -e ../b.here -a -e ../go ]; do sleep 0.02; done'}
  hold: {run: 'mkdir ../held; sleep 0.3; rmdir ../held', mutex: m, dependsOn: meet, queue: gpu}
  tell: {call: 'own:tell', dependsOn: hold}
"""
    code = (
        "import os\ndef tell(): return [{!r}, os.getcwd(), sorted(set(os.environ) & {{'a','b'}})]"
    )
    for who in "ab":
        laptop.write(f"{who}/graph.yaml", graph)
        laptop.write(f"{who}/own.py", code.format(who))
    submits = {
        who: laptop.start(
            *("-m", "dagdispatch", "submit", f"{who}/graph.yaml", "--detach"),
            WHO=who,
            **{who: "secret-in-the-environment"},
        )
        for who in "ab"
    }
    runs = {who: submit.communicate(timeout=60)[0].strip() for who, submit in submits.items()}
    (host,) = laptop.leaders("host")
    assert "WHO" not in host.environ()
    laptop.write("go", "")
    for who, run in runs.items():
        laptop.cli("wait", "--run", run)
        assert laptop.tasks(run)["tell"]["result"] == [who, str(laptop.folder / who), [who]]

    laptop.await_quiet()
    stored = b"".join(
        file.read_bytes()
        for file in laptop.home.rglob("*")
        if file.is_file() and not file.is_symlink()
    )
    assert b"own:tell" in stored
    assert b"secret-in-the-environment" not in stored
    assert stat.S_IMODE(laptop.home.stat().st_mode) == 0o700


def test_an_idle_client_keeps_nothing_alive_and_starts_it_again(tmp_path, monkeypatch):
    laptop = Laptop(tmp_path.resolve(), "d\u00e9j\u00e0 vu #1 100%" + "x" * 100)
    monkeypatch.setenv("DAGDISPATCH_HOME", str(laptop.home))
    monkeypatch.delenv("DAGDISPATCH_REDIS_URL", raising=False)
    try:
        with Client() as client:
            run = client.submit(Graph().add_node("say", run="echo hello"), slots=1)
            assert run.wait(60).state == "success"
            laptop.await_quiet()
            assert run.logs("say") == b"hello\n"
            assert not laptop.processes()["pool"]
            sockets = os.path.dirname(client.session.server.home.server_socket)
        assert stat.S_IMODE(os.stat(sockets).st_mode) == 0o700
        shutil.rmtree(sockets)
    finally:
        laptop.close()


def test_retry_brings_a_new_pool_after_one_was_killed(laptop):
    laptop.env |= QUICK
    run = laptop.detach(laptop.write("graph.yaml", GATED))
    await_gate(laptop)
    (pool,) = laptop.leaders("pool")
    pool.kill()
    assert laptop.json("wait", "--run", run, code=1)["state"] == "cancelled"
    laptop.write("gate", "")
    assert laptop.json("retry", "--run", run)["state"] == "success"
    assert (laptop.folder / "first").read_text() == "\n"


def test_retry_has_fresh_code_and_its_own_environment(laptop):
    laptop.write("own.py", "def work(): raise ValueError")
    graph = laptop.write("graph.yaml", "tasks: {work: {call: 'own:work'}}")
    run = laptop.json("submit", graph, code=1, WHO="submit")["run"]
    laptop.write("own.py", "import os\ndef work(): return os.environ['WHO']")
    laptop.cli("retry", "--run", run, cwd="/", WHO="retry")
    assert laptop.tasks(run)["work"]["result"] == "retry"


def test_a_mark_that_reopens_a_run_brings_a_new_pool(laptop):
    graph = "tasks: {bad: {run: exit 1}, after: {run: touch after, dependsOn: bad}}"
    run = laptop.json("submit", laptop.write("graph.yaml", graph), code=1)["run"]
    laptop.cli("mark", "bad", "success", "--run", run)
    laptop.cli("wait", "--run", run)
    assert (laptop.folder / "after").exists()


def test_killing_the_submitter_cancels_its_run(laptop):
    submit = laptop.start("-m", "dagdispatch", "submit", laptop.write("graph.yaml", GATED))
    assert any("submitted" in line for line in submit.stderr)
    await_gate(laptop)
    submit.kill()
    submit.communicate(timeout=60)
    assert laptop.json("wait", code=1)["state"] == "cancelled"


def test_a_program_that_simply_ends_leaves_its_run_going(laptop):
    laptop.write("graph.yaml", GATED)
    laptop.python("-c", "import dagdispatch as d; d.Client().submit(d.load('graph.yaml'))")
    await_gate(laptop)
    laptop.write("gate", "")
    assert laptop.json("wait")["state"] == "success"


@pytest.mark.parametrize("victim", ["server", "host"])
def test_a_run_outlasts_the_death_of(laptop, victim):
    run = laptop.detach(laptop.write("graph.yaml", GATED))
    await_gate(laptop)
    (old_server,) = laptop.leaders("server")
    laptop.leaders(victim)[0].kill()
    wait_until(lambda: (now := laptop.processes()["server"]) and old_server not in now)
    laptop.write("gate", "")
    assert laptop.json("wait", "--run", run)["state"] == "success"
    assert (laptop.folder / "began").read_text() == "\n"


def test_a_repeated_key_leaves_no_second_pool(laptop):
    graph = laptop.write("graph.yaml", GATED)
    assert laptop.detach(graph, "--key", "k") == laptop.detach(graph, "--key", "k")
    wait_until(lambda: len(laptop.leaders("pool")) == 1)


def test_a_script_without_a_main_guard_is_told_so(laptop):
    script = """
from dagdispatch import Client, Graph
def work(): return 1
run = Client().submit(Graph().add_node("work", call=work))
print(run.wait().state, run.logs("work").decode())
"""
    said = laptop.python(laptop.write("elsewhere/unguarded.py", script)).stdout
    assert said.startswith("failed")
    assert 'if __name__ == "__main__"' in said
    with_runs = laptop.python("-c", "import dagdispatch as d; print(len(d.Client().runs()))")
    assert with_runs.stdout == "1\n"


def test_two_runs_keep_their_own_filters_of_one_name(laptop):
    plugin = """
import dagdispatch, helper
dagdispatch.register_filter("mine")(lambda task: task.id in helper.OWN or 1 / 0)
"""
    graph = """
filters: [mine]
tasks:
  gated: {{run: 'touch began; until [ -e ../gate ]; do sleep 0.02; done'}}
  {0}: {{run: 'true', dependsOn: gated}}
"""
    runs = []
    for who in "ab":
        laptop.write(f"{who}/rules.py", plugin)
        laptop.write(f"{who}/helper.py", f"OWN = ['gated', {who!r}]")
        file = laptop.write(f"{who}/graph.yaml", graph.format(who))
        runs.append(laptop.detach(file, "--plugin", "rules", cwd=file.parent))
        wait_until((file.parent / "began").exists)
    laptop.write("gate", "")
    assert [laptop.json("wait", "--run", run)["state"] for run in runs] == ["success"] * 2


def test_reading_installs_nothing_before_the_first_run(laptop):
    bare = {"PATH": str(laptop.folder), "XDG_CACHE_HOME": str(laptop.folder / "cache")}
    said = laptop.cli("status", code=2, **bare).stderr
    assert f"no run yet on the local server in {laptop.home}" in said
    assert not list(laptop.folder.iterdir())


def test_data_that_the_server_cannot_read_gets_a_clear_message(laptop):
    laptop.write("home/server/data/appendonly.aof", "REDIS0999 from a much newer server")
    said = laptop.cli("status", code=3).stderr
    assert "a newer server wrote it" in said
    assert str(laptop.home / "server" / "data") in said


@pytest.mark.parametrize("option", [{"slots": 2}, {"plugins": ["rules"]}])
def test_a_shared_server_refuses_local_options(fleet, option):
    with pytest.raises(UsageError, match="for local runs"):
        fleet.client.submit(Graph(), **option)


def test_a_tail_of_zeros_in_the_data_is_cut_off_and_a_copy_is_kept(laptop):
    laptop.write("g.yaml", "[{id: a, run: 'true'}]")
    run = laptop.json("submit", "g.yaml")["run"]
    laptop.await_quiet()
    (file,) = laptop.home.glob("server/data/appendonlydir/*.incr.aof")
    file.write_bytes(damaged := file.read_bytes() + b"*3\r\n$3\r\nSE" + bytes(4096))
    assert laptop.json("status", "--run", run)["state"] == "success"
    assert [copy.read_bytes() for copy in laptop.home.glob("server/*.damaged")] == [damaged]
    laptop.cli("delete", "--run", run)
    assert not (laptop.home / "runs" / run).exists()
    laptop.cli("status", "--run", run, code=2)


def test_a_submit_on_a_full_disk_says_so_in_one_line(laptop):
    laptop.write("g.yaml", "[{id: a, run: 'true'}]")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    main = f"{full}; from dagdispatch.cli import main; main()"
    assert len(laptop.python("-c", main, "submit", "g.yaml", code=3).stderr.splitlines()) == 1


def test_the_folder_of_a_deleted_run_stays_for_one_that_resumes_it(laptop):
    tasks = """
        make: {run: 'touch "$DAGDISPATCH_RUN_DIR/x"'}
        ok: {external: true, timeout: %s}
        use: {run: 'test -e "$DAGDISPATCH_RUN_DIR/x"', dependsOn: [make, ok]}
    """
    laptop.write("g.yaml", "tasks:" + tasks % 0.1)
    first = laptop.json("submit", "g.yaml", code=1)["run"]
    laptop.write("g.yaml", "tasks:" + tasks % 600)
    second = laptop.detach("g.yaml", "--resume", first)
    laptop.cli("delete", "--run", first)
    laptop.cli("mark", "ok", "success", "--run", second)
    laptop.cli("wait", "--run", second)
    laptop.cli("delete", "--run", second)
    home = Home(laptop.home)
    assert not any(
        (place / run).exists() for place in (home.runs, home.pools) for run in (first, second)
    )
