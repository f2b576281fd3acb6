"""The examples do what their READMEs say, locally and through the command line."""

import hashlib
import shutil
import sqlite3
from contextlib import closing

from tests.support.fleet import ROOT
from tests.support.waiting import wait_until


def copy(laptop, example):
    leftovers = shutil.ignore_patterns("dist", "out", "__pycache__")
    shutil.copytree(
        ROOT / "examples" / example, laptop.folder, ignore=leftovers, dirs_exist_ok=True
    )
    return laptop.folder


def states(laptop, run):
    return {id: task["state"] for id, task in laptop.tasks(run).items()}


def test_hello_greets(laptop):
    run = laptop.json("submit", ROOT / "examples" / "hello.yaml")["run"]
    assert laptop.cli("logs", "greet").stdout == f"hello from run {run}\n"


def test_the_projects_own_checks_cover_every_folder_of_tests(laptop):
    planned = laptop.json("plan", ROOT / "checks.yaml")["order"]
    folders = {file.parent.name for file in ROOT.glob("tests/*/test_*.py")}
    assert {id for id in planned if "[" in id} == {f"tests[folder={name}]" for name in folders}


def test_the_build_restores_what_is_missing(laptop):
    dist = copy(laptop, "build") / "dist"
    laptop.cli("submit", "graph.yaml")
    (dist / "greeter.zip").unlink()
    tasks = laptop.tasks(laptop.json("submit", "graph.yaml")["run"])
    executed = [id for id, task in tasks.items() if not task["cached"]]
    assert executed == ["checksums"]
    sums = [line.split() for line in (dist / "SHA256SUMS").read_text().splitlines()]
    assert len(sums) == 3
    for digest, name in sums:
        assert hashlib.sha256((dist / name).read_bytes()).hexdigest() == digest


def test_the_data_job_redoes_only_the_file_that_was_mended(laptop):
    south = copy(laptop, "data") / "sales" / "south.csv"
    good = south.read_text()
    south.write_text(good.replace("450", "dear"))
    failed = laptop.cli("submit", "graph.yaml", code=1)
    assert "south.csv:3" in failed.stdout + failed.stderr
    south.write_text(good)
    run = laptop.json("status")["run"]
    laptop.cli("retry", "--run", run)
    tasks = laptop.tasks(run)
    assert [tasks[f"total[{at}]"]["attempts"] for at in range(3)] == [1, 2, 1]
    revenue = (laptop.folder / "out" / "revenue.csv").read_text()
    assert revenue == "product,cents\ncake,2300\ntea,2190\ncoffee,2140\n"


def test_the_release_waits_for_its_approval(laptop):
    out = copy(laptop, "release") / "out"
    run = laptop.detach("graph.yaml", "-p", "version=1.0")
    wait_until(lambda: laptop.json("status")["counts"]["success"] == 2)
    assert not (out / "production.db").exists()
    laptop.cli("mark", "approve", "success", "--run", run)
    laptop.cli("wait", "--run", run)
    assert "Shop 1.0" in (out / "index.html").read_text()
    with closing(sqlite3.connect(out / "production.db")) as database:
        assert database.execute("SELECT currency FROM orders").fetchall() == []
    assert states(laptop, run)["alert"] == "skipped"


def test_a_broken_migration_alerts_and_publishes_nothing(laptop):
    out = copy(laptop, "release") / "out"
    laptop.write("migrations/003_broken.sql", "not SQL")
    run = laptop.json("submit", "graph.yaml", "-p", "version=1.1", code=1)["run"]
    assert "is blocked" in laptop.cli("mark", "approve", "success", "--run", run, code=2).stderr
    assert (out / "alerts.log").read_text() == f"release 1.1 failed: run {run}\n"
    assert sorted(file.name for file in out.iterdir()) == ["alerts.log", "staging.db"]
