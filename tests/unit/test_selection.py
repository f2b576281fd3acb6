"""Which files of a folder are sent."""

import os
import subprocess

import pytest

from dagdispatch import UsageError
from dagdispatch.storage import selection
from dagdispatch.storage.patterns import Disk, Patterns
from dagdispatch.storage.selection import select
from tests.support.islands import write

PROJECT = {
    ".gitignore": "\ufeff*.log\r\n!kept.log\r\n/data/\r\n",
    "a.py": "",
    "a.log": "",
    "kept.log": "",
    "data/rows.csv": "",
    "src/.gitignore": "big",
    "src/.hidden": "",
    "src/big/x": "",
    "src/data/y": "",
    "src/__pycache__/a.pyc": "",
    "env/pyvenv.cfg": "",
    ".env": "",
    ".env.example": "",
    "keys/id_ed25519": "",
    "keys/id_ed25519.pub": "",
    "keys/server.pem": "-----BEGIN EC PRIVATE KEY-----",
    "keys/ca.pem": "-----BEGIN CERTIFICATE-----",
}
USUAL = ".env.example .gitignore a.py kept.log keys/ca.pem keys/id_ed25519.pub src/.gitignore src/.hidden src/data/y"


def sent(folder, ship=True):
    return " ".join(sorted(p for p in select(str(folder), ship).files if not (folder / p).is_dir()))


@pytest.fixture(params=["no repository", "repository", "no git"])
def project(request, tmp_path, monkeypatch):
    if request.param != "no repository":
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    if request.param == "no git":
        monkeypatch.setenv("PATH", "")
    return write(tmp_path, PROJECT)


def test_true_leaves_out_what_git_ignores_environments_and_secrets(project):
    assert sent(project) == USUAL
    found = select(str(project), True)
    assert sorted(found.secrets) == [".env", "keys/id_ed25519", "keys/server.pem"]
    assert sorted(found.ignored) == ["a.log", "data", "src/big"]


@pytest.mark.parametrize(
    ("patterns", "files"),
    [
        (["src/**", "*.py", "!src/data/**"], "a.py src/.gitignore src/.hidden"),
        (["./keys/"], "keys/ca.pem keys/id_ed25519.pub"),
        (
            [".env", "keys/server.pem", "a.log", "data/*.csv"],
            ".env a.log data/rows.csv keys/server.pem",
        ),
        (["**/{y,*.py}"], "a.py src/data/y"),
        (["!keys", "!src", "!.*"], "a.py kept.log"),
    ],
)
def test_a_pattern_sends_such_a_file_only_by_naming_it(project, patterns, files):
    assert sent(project, patterns) == files


def test_a_pattern_that_sends_nothing_is_refused(project):
    with pytest.raises(UsageError, match=r'"a\.l\*" matches nothing.*leaves out "a.log"'):
        sent(project, ["a.py", "a.l*"])


def test_a_tracked_file_is_sent_and_a_repository_above_hides_nothing(tmp_path):
    write(tmp_path, {".gitignore": "*", "sub/a": "", "tracked": ""})
    subprocess.run("git init -q; git add -f tracked", shell=True, cwd=tmp_path, check=True)
    assert (sent(tmp_path), sent(tmp_path / "sub")) == ("tracked", "a")


def test_past_a_limit_the_largest_files_are_named(tmp_path, monkeypatch):
    os.truncate(write(tmp_path, {"small": "x", "dump.sql": ""}) / "dump.sql", 5 << 30)
    with pytest.raises(
        UsageError, match=r'limit is 4 GiB. The largest files: "dump.sql" \(5 GiB\)'
    ):
        sent(tmp_path)
    monkeypatch.setattr(selection, "MAX_FILES", 1)
    with pytest.raises(UsageError, match=r'more than 1 files.*"dump.sql"'):
        sent(tmp_path)


def test_links_that_lead_out_are_told_of_and_not_followed(tmp_path):
    write(tmp_path, {"in/a": "", "out/b": ""})
    for name, target in {"up": "../out", "near": "a", "loop": "."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in/pipe")
    found = select(str(tmp_path / "in"), True)
    assert (sorted(found.files), found.outward_links) == (["a", "loop", "near", "up"], ["up"])


@pytest.mark.parametrize(
    ("written", "found"),
    [
        (["x[1].csv"], ["x[1].csv"]),
        (["src", "!src/lib/b.c"], ["src/.a.c", "src/lib/c.h"]),
        (["**/*.c"], ["real/b.c", "src/.a.c", "src/lib/b.c"]),
        (["*/*.{c,h}"], ["real/b.c", "real/c.h", "src/.a.c"]),
        (["../*/x?1?.csv"], ["../in/x[1].csv"]),
        (["absent", "absent/*"], []),
    ],
)
def test_patterns_find_files_through_links_and_end_at_a_circle(tmp_path, written, found):
    names = ["x[1].csv", "src/.a.c", "src/__pycache__/z.c", "real/b.c", "real/c.h"]
    root = write(tmp_path / "in", dict.fromkeys(names, ""))
    (root / "src/lib").symlink_to("../real")
    (root / "src/self").symlink_to(".")
    patterns = Patterns(written)
    paths = [
        p
        for each in patterns.wanted
        for p, is_folder in patterns.find(each, Disk(str(root)))
        if not is_folder
    ]
    assert sorted(paths) == found


def test_a_key_is_known_by_its_content_and_an_env_file_by_its_name(tmp_path):
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc"
    secret = {"deploy_key": key, "project-1a2b.json": f'{{"private_key": "{key}"}}'}
    secret |= dict.fromkeys(("prod.env", ".env-prod", ".env_local"), "API_KEY=1")
    public = {
        "README": f"Begin it with\n{key}",
        "pool.env": "SLOTS=2",
        ".env.sample": "",
        "a.json": "",
    }
    for name, text in (secret | public).items():
        (tmp_path / name).write_text(text)
    found = select(str(tmp_path), True)
    assert ({*found.secrets}, {*found.files}) == ({*secret}, {*public})
