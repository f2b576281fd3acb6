"""Random graphs with random histories: after every run, the outputs are a clean build's."""

import json
import random
import re
import shutil
import subprocess

import pytest

from dagdispatch import Client
from tests.chaos.plants import copy_with
from tests.support import nursery
from tests.support.environment import seeds
from tests.support.fleet import ROOT, Fleet
from tests.support.islands import write
from tests.support.projects import Project

SOURCES = {"src/a": "a0\n", "src/b": "b0\n", "lib/x": "x0\n", "other/x": "y0\n", "plain": "p0\n"}
CODE = {"gen.sh": "echo g0\n", "helper.py": "TEXT = 'h0'\n"}
STEPS = """
import subprocess

def step(read, output):
    import helper
    text = subprocess.run(["bash", "-c", read], capture_output=True, text=True).stdout
    open(output, "w").write(f"{text}{helper.TEXT}\\n")
"""
KINDS = ["file", "folder", "lossy", "script", "call", "each", "child", "milestone", "uncached"]
READS = {
    "file": (["src/a"], "cat src/a"),
    "folder": (["src"], "find -L src -type f | sort | xargs grep -H ''"),
    "lossy": (["src/*"], "ls src"),
    "script": ([], "bash ./gen.sh; echo $DAGDISPATCH_PARAM_MODE"),
    "uncached": (["plain"], "cat plain"),
}
OMISSIONS = {
    "inputs": ("caching/keys.py", "in self.inputs.items()}", "in ()}"),
    "scripts": ("caching/keys.py", "in self.scripts.items()}", "in ()}"),
    "modules": ("caching/keys.py", "{MODULE + path for path in paths}", "set()"),
    "parameters": ("caching/keys.py", '("parameter", lookup.params)', '("parameter", {})'),
    "dependencies": ("caching/keys.py", "= around.upstream,", "= None,"),
    "shortcuts' files": ("caching/shortcuts.py", "in self.files.items():", "in ():"),
    "edits meanwhile": ("worker/reuse.py", "if (touched or was", "if False and (touched or was"),
}
SOON_CAUGHT = {"scripts": "scripts1", "modules": "modules5", "parameters": "parameters0"}
"""Seeds that spare the suite some tens of steps."""


class History:
    def __init__(self, project, seed, flags, queue="default"):
        self.project, self.chance, self.flags = project, random.Random(seed), flags
        self.scripts, self.mode, self.earlier, self.hits = [], 0, [], 0
        shutil.rmtree(project.folder / "out", ignore_errors=True)
        shutil.rmtree(project.folder / "src", ignore_errors=True)
        write(project.folder, SOURCES | CODE | {"steps.py": STEPS, "out/.keep": ""})
        (project.folder / "src/link").symlink_to("../lib")
        graph = {"name": f"history{seed}", "params": {"mode": 0}, "defaults": {"queue": queue}}
        project.write(json.dumps(graph | {"tasks": self._tasks(queue)}))

    def _tasks(self, queue):
        """A task reads what its dependencies made without declaring it, so fingerprints must tell."""
        chance, tasks, shows = self.chance, {}, {}
        for at, kind in enumerate(chance.sample(KINDS, len(KINDS)) + chance.sample(KINDS, 3)):
            id, output = f"t{at}", f"out/t{at}"
            needs = chance.sample([*tasks], min(len(tasks), chance.randint(1, 2)))
            before = "; ".join([":", *(shows[each] for each in needs)])
            inputs, read = READS.get(kind, READS["file"])
            read = f"{{ {before}; {read}; }}"
            script, shows[id] = f"{read} > {output}", f"cat {output}"
            task = {"run": script, "cache": {"inputs": inputs, "outputs": [output]}}
            if kind == "file":  # It can be made to edit its input, as a user would while it runs.
                edit = f"if rm {self.flags}/edit 2> /dev/null; then echo late >> src/a; fi"
                task["run"] = f"{edit}; {script}"
            elif kind == "milestone":
                task, script, shows[id] = {}, ":", before
            elif kind == "uncached":
                task = {"run": script} | chance.choice(
                    [{"outputs": [output]}, {"inputs": ["plain", "out"]}]
                )
            elif kind == "call":
                task = {"call": "steps:step", "args": [read, output], "cache": task["cache"]}
                script += f"; cut -d \\' -f 2 helper.py >> {output}"
            elif kind == "each":
                cache = {"inputs": ["src/${{ item }}"], "outputs": [output + ".${{ item }}"]}
                tasks[f"{id}-items"] = {
                    "call": "glob:glob",
                    "args": {"pathname": "[a-h]", "root_dir": "src"},
                }
                shows[f"{id}-items"], needs = ":", [*needs, f"{id}-items"]
                one = f"{{ {before}; cat src/$DAGDISPATCH_ITEM; }} > {output}.$DAGDISPATCH_ITEM"
                task = {"forEach": f"{id}-items", "run": one, "cache": cache}
                loop = "for DAGDISPATCH_ITEM in $(cd src; echo [a-h]); do %s; done"
                script, shows[id] = (
                    loop % one,
                    loop.replace("DAGDISPATCH_", "") % f"cat {output}.$ITEM",
                )
            elif kind == "child":
                child = {"defaults": {"queue": queue}, "tasks": {"inner": task}}
                write(self.project.folder, {f"{id}.json": json.dumps(child)})
                task = {"graph": f"{id}.json"}
            tasks[id] = task | {"dependsOn": needs}
            self.scripts.append(script)
        tasks["last"] = {"run": f"test ! -e {self.flags}/fail", "dependsOn": [*tasks]}
        return tasks

    def edit(self):
        name = self.chance.choice(["src/a", "lib/x", "other/x", *CODE])
        text = (self.project.folder / name).read_text()
        self.project.edit(name, text.translate(str.maketrans("0123", "1230")))

    def change(self):
        chance, folder = self.chance, self.project.folder
        deed = chance.choice(
            ["edit"] * 3 + ["mode"] + ["revert", "rename", "link", "dotfile", "output", "mode"]
        )
        if deed == "edit":
            self.edit()
        elif deed == "revert":
            write(folder, chance.choice(self.earlier))
        elif deed == "rename":
            next(folder.glob("src/[b-h]")).rename(folder / "src" / chance.choice("bcd"))
        elif deed == "link":
            (folder / "src/link").unlink()
            (folder / "src/link").symlink_to(chance.choice(["../lib", "../other"]))
        elif deed == "dotfile":
            write(folder, {chance.choice(["src/.hidden", "plain"]): f"{chance.randrange(3)}\n"})
        elif deed == "output":
            for path in sorted(folder.glob("out/t*")):
                chance.choice([path.unlink, lambda path=path: path.write_text("spoilt"), str])()
        else:
            self.mode = 1 - self.mode

    def build(self, state="success", **options):
        self.project.build(state, params={"mode": self.mode}, **options)

    def step(self):
        chance, project = self.chance, self.project
        now = {name: (project.folder / name).read_text() for name in ("src/a", "lib/x", *CODE)}
        self.earlier.append(now)
        self.change()
        event = chance.choice(["plain", "plain", "meanwhile", "resume", "retry"])
        if event == "meanwhile" and not project.ships:
            before = (project.folder / "src/a").read_text() + f"{chance.random()}\n"
            write(project.folder, {"src/a": before})
            (self.flags / "edit").touch()
            self.build()
            write(project.folder, {"src/a": before})
        if event in ("resume", "retry"):
            (self.flags / "fail").touch()
            self.build("failed")
            (self.flags / "fail").unlink()
            self.edit()
        if event == "retry" and not project.ships:
            project.again()
        else:
            self.build(resume=project.run.id if event in ("resume", "retry") else None)
        self.hits += project.run.status().counts["cached"]
        return self.wrong()

    def wrong(self):
        clean = self.flags / "clean"
        shutil.rmtree(clean, ignore_errors=True)
        for name in ("src", "lib", "other"):
            shutil.copytree(self.project.folder / name, clean / name, symlinks=True)
        for name in ("plain", *CODE):
            shutil.copy(self.project.folder / name, clean)
        script = "\n".join(["mkdir out", f"DAGDISPATCH_PARAM_MODE={self.mode}", *self.scripts])
        subprocess.run(["bash", "-ec", script], cwd=clean, check=True)
        made = self.project.made() / "out"
        return [p.name for p in clean.glob("out/*") if p.read_text() != (made / p.name).read_text()]


def play(project, first, flags, steps):
    hits = 0
    for seed in (first + 4 * each for each in seeds()):
        history = History(project, seed, flags)
        for step in range(steps):
            assert history.step() == [], f"seed {seed}, step {step}"
        hits += history.hits
    assert hits > steps


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("server"))
    fleet.dispatcher()
    yield fleet
    fleet.close()


def test_locally(laptop, monkeypatch, tmp_path):
    monkeypatch.setenv("DAGDISPATCH_HOME", str(laptop.home))
    nursery.fork_pools(monkeypatch)
    with Client() as client:
        play(Project(client, tmp_path / "project", ships=False), 3, tmp_path, 4)


def test_in_a_folder_that_workers_share(server, tmp_path):
    project = Project(
        server.client, write(tmp_path, {"project/plain": ""}) / "project", ships=False
    )
    server.worker(2, cwd=project.folder)
    play(project, 2, tmp_path, 12)


def test_shipped(far, tmp_path):
    play(Project(far.client, tmp_path / "project", ships=True), int(far.mounts), far.shared, 8)


@pytest.mark.parametrize("name", OMISSIONS)
def test_an_omission_from_the_key_is_caught(server, tmp_path, name):
    planted = copy_with(*OMISSIONS[name], ROOT / "src", tmp_path / "planted")
    project = Project(
        server.client, write(tmp_path, {"project/plain": ""}) / "project", ships=False
    )
    queue = re.sub(r"\W+", "-", name)
    server.worker(2, "-q", queue, cwd=project.folder, env={"PYTHONPATH": str(planted)})
    history = History(project, SOON_CAUGHT.get(name, f"{queue}!"), tmp_path, queue)
    assert any(history.step() for _ in range(100))
