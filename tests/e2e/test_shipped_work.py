"""Real work gives the same on workers that share nothing as it does in one folder."""

import json
import random
import shutil
import site
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing

import pytest

from dagdispatch import Graph, load
from tests.deploy.tools import tool
from tests.support.environment import seeds
from tests.support.fleet import ROOT
from tests.support.islands import files_in, write


def submit_and_pull(far, folder, *words):
    done = far.cli("submit", folder / "graph.yaml", "--ship", "--pull", "--json", *words)
    assert done.returncode == 0, done.stderr
    return far.client.run(json.loads(done.stdout)["run"])


@pytest.mark.parametrize("example", ["data", "build", "release"])
def test_an_example_gives_what_it_gives_locally(far, laptop, example):
    leftovers = shutil.ignore_patterns("dist", "out", "__pycache__")
    here, there = (
        shutil.copytree(ROOT / "examples" / example, laptop.folder / name, ignore=leftovers)
        for name in ("here", "there")
    )
    params = {"version": "1.0"} if example == "release" else {}
    local = laptop.detach(here / "graph.yaml", *(f"-pversion={v}" for v in params.values()))
    run = far.client.submit(load(there / "graph.yaml"), params=params, ship=True)
    if example == "release":
        laptop.cli("mark", "approve", "success", "--run", local, "--wait", 60)
        run.mark("approve", "success", wait=60)
    laptop.cli("wait", "--run", local)
    assert run.wait(60).state == "success"
    assert run.pull(to=there).written
    ended = {id: (task["state"], task["result"]) for id, task in laptop.tasks(local).items()}
    assert {id: (task.state, task.result) for id, task in run.tasks().items()} == ended
    ours, theirs = files_in(here, but=["dist"]), files_in(there, but=["dist"])
    assert ours == theirs
    if example == "build":  # An archive holds its files' times.
        for folder in (here, there):
            subprocess.run(
                ["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder / "dist", check=True
            )
            shutil.unpack_archive(folder / "dist/greeter.tar.xz", folder / "unpacked")
        assert files_in(here / "unpacked") == files_in(there / "unpacked") != {}


def test_a_venv_then_parallel_pytest_with_coverage_then_a_join(far, tmp_path):
    """The venv gets pytest from this one, and a script that holds its own absolute path."""
    venv = f"""
        {sys.executable} -m venv --without-pip env
        echo {site.getsitepackages()[0]} > $(echo env/lib/*/site-packages)/tests.pth
        printf '#!%s\\nfrom coverage.cmdline import main; raise SystemExit(main())\\n' $PWD/env/bin/python > env/bin/coverage
        chmod +x env/bin/coverage
    """
    test = "env/bin/coverage run -p --include=lib.py -m pytest -q -k $DAGDISPATCH_ITEM"
    join = (
        "env/bin/coverage combine -q; env/bin/coverage report --format=total > $DAGDISPATCH_OUTPUT"
    )
    tasks = {
        "venv": {"run": venv, "queue": "one"},
        "test": {"run": test, "dependsOn": "venv", "forEach": ["plus", "minus"], "queue": "two"},
        "join": {"run": join, "dependsOn": "test", "queue": "one"},
    }
    files = {
        "lib.py": "def sign(n):\n    if n > 0:\n        return 1\n    return -1\n",
        "test_lib.py": "from lib import sign\ndef test_plus(): assert sign(2) == 1\ndef test_minus(): assert sign(-2) == -1\n",
    }
    graph = {"defaults": {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}, "tasks": tasks}
    run = far.finish(tmp_path, json.dumps(graph), files)
    assert run.result("join") == 100
    assert b'".pytest_cache"' in run.logs("join")


def test_cmake_and_make_rebuild_just_what_an_edit_touches(far, tmp_path):
    graph = f"""
        tasks:
          configure: {{run: '{tool("cmake")} -S . -B build', queue: one}}
          build: {{dependsOn: configure, run: 'make -C build; build/app', queue: two}}
          edit: {{dependsOn: build, run: 'sed -i s/1/2/ value.c', queue: one}}
          again: {{dependsOn: edit, run: 'make -C build; build/app', queue: two}}
          nothing: {{dependsOn: again, run: 'make -C build; build/app', queue: one}}
    """
    files = {
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.10)\nproject(app C)\nadd_executable(app main.c value.c)\n",
        "main.c": '#include <stdio.h>\nint value(void);\nint main(void) { printf("%d", value()); }\n',
        "value.c": "int value(void) { return 1; }\n",
    }
    run = far.finish(tmp_path, graph, files)
    logs = [run.logs(task) for task in ("build", "again", "nothing")]
    assert [(log.count(b"Building C"), log[-1:]) for log in logs] == [
        (2, b"1"),
        (1, b"2"),
        (0, b"2"),
    ]


def test_a_sqlite_file_under_a_mutex_gets_every_row(far, tmp_path):
    steps = """
import functools, sqlite3
@functools.cache
def connection():
    return sqlite3.connect("rows.db", isolation_level=None)
def add(n):
    connection().executescript(f"PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS t (n); INSERT INTO t VALUES ({n})")
def total():
    return connection().execute("SELECT sum(n) FROM t").fetchone()[0]
"""
    graph = """
        tasks:
          add: {call: 'steps:add', args: ['${{ matrix.n }}'], matrix: {n: [1, 2, 4, 8, 16], q: [one, two]}, queue: '${{ matrix.q }}', mutex: db}
          total: {call: 'steps:total', dependsOn: add}
    """
    run = far.finish(tmp_path, graph, {"steps.py": steps})
    assert run.result("total") == 62
    run.pull(to=tmp_path)
    with closing(sqlite3.connect(tmp_path / "rows.db")) as database:
        assert database.execute("SELECT count(*) FROM t").fetchone() == (10,)


def wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(
            f"{name}.py", f"def version(): return {version!r}\ndef main(): print(version())"
        )
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{info}/RECORD", "")


def test_requirements_reach_calls_and_commands_before_the_workers_own(islands, laptop):
    wheels, project = islands.shared / "wheels", laptop.folder / "project"
    for name, version in (("psutil", "1.0"), ("psutil", "2.0")):
        wheel(wheels, name, version)
    index = {"UV_FIND_LINKS": str(wheels), "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    islands.dispatcher()
    worker = islands.island(env=index)
    graph = """
        requirements: %s
        tasks:
          call: {call: 'psutil:version'}
          script: {run: psutil}
          python: {run: 'python -c "import dagdispatch, psutil; psutil.main()"'}
    """
    files = {
        "requirements.txt": "\ufeff# Ours.\r\n-r sub/more.txt\r\n",
        "sub/more.txt": "psutil \\\n ==1.0  # pinned",
    }
    for given, version, ship in (
        ("requirements.txt", "1.0", True),
        ("[psutil==2.0]", "2.0", False),
    ):
        run = islands.finish(project, graph % given, files, ship=ship)
        assert run.result("call") == version
        assert run.logs("script") == run.logs("python") == f"{version}\n".encode()
    assert len([*worker.own.glob("dagdispatch-worker-*/environments/*/complete")]) == 2

    wheel(project / "vendor", "psutil", "3.0")
    run = islands.finish(project, graph % "[./vendor/psutil-3.0-py3-none-any.whl]")
    assert run.result("call") == "3.0"
    laptop.cli("submit", project / "graph.yaml", TMPDIR=str(laptop.folder), **index)
    assert laptop.cli("logs", "script").stdout == "3.0\n"
    assert "needs `ship`" in islands.cli("submit", project / "graph.yaml").stderr

    run = islands.finish(project, graph % "[psutil==9]", state="failed")
    assert "could not be installed" in run.task("call").error
    assert b"psutil==9" in run.logs("call")


BACKEND = """
import os, zipfile

def build(folder, files):
    info = {"METADATA": "Metadata-Version: 2.1\\nName: own\\nVersion: 1\\n", "RECORD": "",
            "WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"}
    with zipfile.ZipFile(f"{folder}/own-1-py3-none-any.whl", "w") as archive:
        for name, text in {**files, **{f"own-1.dist-info/{n}": t for n, t in info.items()}}.items():
            archive.writestr(name, text)
    return "own-1-py3-none-any.whl"

def build_wheel(folder, *_, **__):
    return build(folder, {"own.py": open("src/own.py").read()})

def build_editable(folder, *_, **__):
    return build(folder, {"own.pth": os.path.abspath("src")})
"""


@pytest.mark.parametrize(("line", "version"), [("-e .", 2), (".", 1)])
def test_the_projects_own_package_is_editable_or_a_copy_as_locally(far, laptop, line, version):
    graph = f"""
        requirements: ["{line}"]
        tasks:
          edit: {{run: sed -i s/1/2/ src/own.py}}
          call: {{call: 'own:version', dependsOn: edit}}
          command: {{run: 'python -c "import own; print(own.version())"', dependsOn: edit}}
    """
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {"pyproject.toml": system, "backend.py": BACKEND, "src/own.py": "version = lambda: 1"}
    run = far.finish(laptop.folder / "project", graph, files)
    assert (run.result("call"), int(run.logs("command"))) == (version, version)
    for expected in (1, 2) if far.mounts and line == "." else ():  # The first edits it in place.
        laptop.cli("submit", "project/graph.yaml", TMPDIR=str(laptop.folder))
        assert int(laptop.cli("logs", "command").stdout) == expected


def test_what_a_task_installs_reaches_no_later_run_and_constraints_lie_beside_their_file(islands):
    for version in ("1.0", "2.0"):
        wheel(islands.shared / "wheels", "thing", version)
    islands.dispatcher()
    islands.island(env={"UV_FIND_LINKS": str(islands.shared / "wheels"), "UV_OFFLINE": "1"})
    spoil = "thing; rm $(python -c 'import thing; print(thing.__file__)')"
    graph = json.dumps({"requirements": "sub/all.txt", "tasks": {"a": {"run": spoil}}})
    files = {"sub/all.txt": "thing\n-c c.txt", "sub/c.txt": "thing==1.0", "c.txt": "thing==2.0"}
    assert islands.finish(islands.folder / "project", graph, files).logs("a") == b"1.0\n"
    again = islands.client.submit(load(islands.folder / "project/graph.yaml"), ship=True)
    assert (again.wait(60).state, again.logs("a")) == ("success", b"1.0\n")


PATHS = ["a", "b", "d/a", "d/b", "d/e/a", "f/a"]
SENT = {"a": "sent\n", "d/a": "sent\n", "d/e/a": "sent\n"}
LOOK = "for p in %s; do [ ! -e $p -a ! -L $p ] || { find $p -printf '%%p %%y %%m %%l\\n' | sort; find $p -type f | sort | xargs -r cat; }; done"


def deed(chance, name, path):
    """Whatever is at the path or above it, this makes room first."""
    above = [path[:at] for at, char in enumerate(path) if char == "/"]
    room = "".join(f"[ -d {p} -a ! -L {p} ] || {{ rm -f {p}; mkdir {p}; }}; " for p in above)
    return room + chance.choice(
        [
            f"rm -rf {path}; echo {name} > {path}",
            f"[ -f {path} -a ! -L {path} ] || rm -rf {path}; echo {name} >> {path}",
            f"rm -rf {path}",
            f"rm -rf {path}; mkdir {path}",
            f"rm -rf {path}; ln -s {name} {path}",
            f"[ ! -f {path} ] || chmod +x {path}",
            f"[ ! -e {path} ] || {{ rm -rf {path}.moved; mv {path} {path}.moved; }}",
        ]
    )


def random_graph(chance):
    """Two tasks that touch one top folder are ordered, by an edge or else by a mutex."""
    graph = Graph(ship=True)
    for number in range(14):
        name, needs = f"t{number}", chance.sample([*graph], min(len(graph), chance.randint(0, 2)))
        paths = chance.sample([*PATHS, "d", "d/e"], chance.randint(0, 2))
        tops = sorted({path[0] for path in paths})
        for top in tops:
            needs += [id for id in graph if top in graph[id].attrs["tops"]][-1:]
        script = [
            LOOK % " ".join(f"{top} {top}.moved" for top in tops),
            *(deed(chance, name, p) for p in paths),
        ]
        mutex = ["count"] if chance.random() < 0.3 else []
        script += ["echo >> count"] * len(mutex)
        keys = {"queue": chance.choice(["one", "two"]), "mutex": mutex, "attrs": {"tops": tops}}
        graph = graph.add_node(name, run="\n".join(script), depends_on=needs, **keys)
    return graph


@pytest.mark.parametrize("seed", seeds())
def test_random_graphs_leave_what_they_leave_in_one_folder(far, tmp_path, monkeypatch, seed):
    chance = random.Random(seed + 10 * far.mounts)
    for number in range(6):
        graph = random_graph(chance)
        here, there = (write(tmp_path / f"{name}{number}", SENT) for name in ("here", "there"))
        monkeypatch.chdir(there)
        run = far.client.submit(graph)
        seen = {
            id: subprocess.run(
                ["bash", "-ec", graph[id].run], cwd=here, check=True, capture_output=True
            ).stdout
            for id in graph
        }
        assert run.wait(60).state == "success", run.overview().failures
        assert {id: run.logs(id) for id in graph} == seen
        assert run.pull(to=there).conflicts == {}
        assert files_in(there) == files_in(here)


def test_a_retry_leaves_a_store_whole_that_a_later_holder_has_added_to(far, tmp_path):
    add = "echo $DAGDISPATCH_TASK_ID | tee $DAGDISPATCH_TASK_ID$DAGDISPATCH_ATTEMPT; ls [ab]? > all"
    graph = f"""
        defaults: {{mutex: store}}
        tasks:
          a: {{run: 'xargs -r cat < all; {add}; test $DAGDISPATCH_ATTEMPT = 2', weight: 1}}
          b: {{run: '{add}'}}
    """
    run = far.finish(tmp_path, graph, {"all": ""}, "failed")
    run.retry()
    assert run.wait(60).state == "success"
    run.pull(to=str(tmp_path))
    listed = (tmp_path / "all").read_text().split()
    assert listed == sorted(each.name for each in tmp_path.glob("[ab]?")) == ["a1", "a2", "b1"]
