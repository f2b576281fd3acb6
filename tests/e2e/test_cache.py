"""What the cache reuses and restores, and when it must not."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dagdispatch import Client, load
from tests.support import nursery
from tests.support.islands import Islands, files_in, write
from tests.support.laptop import Laptop
from tests.support.projects import Project

COPY = "{run: cp in out, cache: {inputs: [in], outputs: [out]}}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    laptop = Laptop(tmp_path_factory.mktemp("laptop"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAGDISPATCH_HOME", str(laptop.home))
        nursery.fork_pools(patch)
        with Client() as laptop.client:
            yield laptop
    laptop.close()


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    islands = Islands(tmp_path_factory.mktemp("workers"))
    islands.dispatcher()
    islands.island(1)
    islands.island(1, mounts=False)
    yield islands
    islands.close()


@pytest.fixture
def local(home, tmp_path):
    return Project(home.client, tmp_path / "project", ships=False)


@pytest.fixture
def shipped(workers, tmp_path):
    return Project(workers.client, tmp_path / "project", ships=True)


@pytest.fixture(params=["local", "shipped"])
def project(request):
    return request.getfixturevalue(request.param)


def test_a_hit_restores_outputs_modes_the_result_and_the_log(project):
    make = "mkdir -p out/empty; cp in out/tool; chmod 750 out/tool; ln -s tool out/link; seq 99999"
    task = {"run": f"{make}; echo 7 > $DAGDISPATCH_OUTPUT", "outputs": ["out"]}
    project.write(json.dumps({"tasks": {"a": task | {"cache": {"inputs": ["in"]}}}}), **{"in": "1"})
    assert project.build() == ["a"]
    made, log = files_in(project.made() / "out"), project.run.logs("a")
    if not project.ships:
        (project.folder / "out/tool").chmod(0o640)
        assert (project.build(), files_in(project.folder / "out")) == ([], made)
        shutil.rmtree(project.folder / "out")
    assert project.build() == []
    assert (project.run.result("a"), project.run.logs("a")) == (7, log)
    assert files_in(project.made() / "out") == made
    assert (project.made() / "out/tool").stat().st_mode & 0o777 == 0o750


def test_going_back_builds_nothing_and_an_unchanged_output_stops_a_rebuild(project):
    graph = """
        tasks:
          strip: {run: 'grep -v "#" in > code', cache: {inputs: [in], outputs: [code]}}
          link: {run: cp code out, dependsOn: strip, cache: {inputs: [], outputs: [out]}}
    """
    project.write(graph, **{"in": "1\n"})
    assert project.build() == ["link", "strip"]
    project.edit("in", "2\n")
    assert project.forecast() == {
        "strip": ("runs", 'input "in" changed'),
        "link": ("may run", "unless what strip makes is unchanged"),
    }
    assert project.build() == ["link", "strip"]
    assert project.why("strip") == 'input "in" changed'
    assert project.why("link").startswith('dependency "strip" changed')
    project.edit("in", "1\n")
    assert project.forecast() == dict.fromkeys(("strip", "link"), ("cached", None))
    assert (project.build(), project.read("out")) == ([], "1\n")
    project.edit("in", "1\n# A comment.\n")
    assert project.build() == ["strip"]


def test_a_fresh_clone_builds_nothing_and_another_project_builds_anew(project):
    def git(*words, folder=project.folder):
        subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)

    project.write(f"name: {project.folder.parent.name}\ntasks: {{a: {COPY}}}", **{"in": "1"})
    git("init")
    git("remote", "add", "origin", "git@example.com:us/one.git")
    git("add", ".")
    git("-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "One")
    assert project.build() == ["a"]
    git("clone", ".", "../clone")
    project.folder = project.folder.with_name("clone")
    assert (project.build(), project.read("out")) == ([], "1")
    git("remote", "set-url", "origin", "https://example.com/us/other.git", folder=project.folder)
    assert project.build() == ["a"]


def test_two_folders_without_a_name_share_nothing(local):
    for name in ("one", "two"):
        local.folder = local.folder.with_name(name)
        local.write(f"tasks: {{install: {COPY}}}", **{"in": "1"})
        assert local.build() == ["install"]


def test_a_change_passes_through_every_kind_of_task(project):
    ways = {"milestone": "", "each": "forEach: [1], run: 'true', ", "child": "graph: child.yaml, "}
    ways["uncached"] = "run: 'true', "
    lines = [f"first: {COPY}"]
    for name, keys in ways.items():
        cache = f"{{inputs: [], outputs: [{name}]}}"
        lines.append(f"{name}: {{{keys}dependsOn: first}}")
        lines.append(f"to-{name}: {{run: cp out {name}, dependsOn: {name}, cache: {cache}}}")
    files = {"in": "1", "child.yaml": "tasks: {inner: {run: 'true'}}"}
    project.write("tasks:\n" + "".join(f"  {line}\n" for line in lines), **files)
    project.build()
    assert project.build() == ["child/inner", "each[0]", "uncached"]
    project.edit("in", "2")
    project.build()
    assert [(project.made() / name).read_text() for name in ways] == ["2"] * 4


@pytest.mark.parametrize("how", ["retry", "resume", "shipped"])
def test_a_kept_success_whose_inputs_have_changed_runs_again(request, how):
    project = request.getfixturevalue("shipped" if how == "shipped" else "local")
    graph = """
        tasks:
          main: {run: cp util.h main.o, cache: {inputs: [util.h], outputs: [main.o]}}
          util: {run: grep good util.h > util.o, cache: {inputs: [util.h], outputs: [util.o]}}
          link: {run: cat main.o util.o > binary, dependsOn: [main, util]}
    """
    project.write(graph, **{"util.h": "bad\n"})
    project.build("failed")
    project.edit("util.h", "good\n")
    project.build(resume=project.run.id) if how == "resume" else project.again()
    assert project.read("binary") == "good\ngood\n"


def test_the_key_covers_modules_and_scripts(project):
    graph = """
        tasks:
          call: {call: 'steps:value', cache: {inputs: []}}
          script: {run: ./gen.sh > out, cache: {inputs: [], outputs: [out]}}
    """
    files = {"steps.py": "def value():\n import helper\n return helper.N", "helper.py": "N = 1"}
    project.write(graph, **files, **{"gen.sh": "#!/bin/sh\n. ./lib.sh", "lib.sh": "echo 1"})
    (project.folder / "gen.sh").chmod(0o755)
    assert (project.build(), project.build()) == (["call", "script"], [])
    project.edit("helper.py", "N = 2")
    project.edit("lib.sh", "echo 2")
    assert project.build() == ["call", "script"]
    assert (project.run.result("call"), project.read("out")) == (2, "2\n")
    assert project.why("call") == 'module "helper.py" changed'
    assert project.why("script") == 'script "lib.sh" changed'


def test_the_key_covers_the_variables_that_a_command_names_and_stores_none(local, monkeypatch):
    local.write("tasks: {cc: {run: echo $CFLAGS > out, cache: true, outputs: [out]}}")
    for flags, other, ran in (("-O1", "a", ["cc"]), ("-O1", "b", []), ("hush", "b", ["cc"])):
        monkeypatch.setenv("CFLAGS", flags)
        monkeypatch.setenv("OTHER", other)
        assert (local.build(), local.read("out")) == (ran, f"{flags}\n")
    assert local.why("cc") == 'variable "CFLAGS" changed'
    session = local.client.session
    stored = session.channel.one("MGET", *session.channel.one("KEYS", session.keys.cache("*")))
    assert b"hush" not in b"".join(stored)


def test_a_warm_worker_stores_no_old_codes_result_under_the_new_file(fleet):
    fleet.dispatcher()
    fleet.worker(1)
    project = Project(fleet.client, fleet.folder, ships=False)
    graph = "tasks: {a: {call: 'steps:value', cache: {inputs: [helper.py]}}}"
    project.write(graph, **{"steps.py": "from helper import value", "helper.py": ""})
    for number, ran in ((1, ["a"]), (2, ["a"]), (1, []), (2, [])):
        project.edit("helper.py", f"def value(): return {number}")
        assert (project.build(), project.run.result("a")) == (ran, number)


def test_patterns_follow_links_and_leave_out(project):
    make = "mkdir -p a/tmp; cat src/lib/x > a/out; date +%N > a/tmp/junk"
    cache = {"inputs": ["src"], "outputs": ["a", "!a/tmp/**"]}
    after = {"run": "true", "dependsOn": "a", "cache": {"inputs": [], "outputs": []}}
    tasks = {"a": {"run": make, "cache": cache}, "b": after}
    project.write(json.dumps({"tasks": tasks}), **{"lib/x": "1", "src/y": ""})
    (project.folder / "src/lib").symlink_to("../lib")
    project.build()
    project.edit("lib/x", "2")
    assert (project.build(), project.read("a/out")) == (["a", "b"], "2")
    if not project.ships:
        project.edit("src/y", "no effect")
        assert project.build() == ["a"]
        project.edit("a/tmp/junk", "mine")
        assert (project.build(), project.read("a/tmp/junk")) == ([], "mine")


def test_what_a_task_leaves_in_its_runs_folder_reaches_each_runs_consumer(project):
    graph = """
        tasks:
          a: {run: echo 1 > $DAGDISPATCH_RUN_DIR/x, cache: true}
          b: {run: cat $DAGDISPATCH_RUN_DIR/x, dependsOn: a}
    """
    project.write(graph)
    project.build()
    assert project.build() == (["b"] if project.ships else ["a", "b"])
    assert project.run.logs("b") == b"1\n"


def test_a_failure_and_retry_from_end_a_success(workers, project):
    flag = workers.shared / f"broken-{project.ships}"
    project.write(f"tasks: {{test: {{run: 'test ! -e {flag}', cache: {{outputs: []}}}}}}")
    assert (project.build(), project.build()) == (["test"], [])
    project.run.retry(from_="test")
    assert project.ran() == ["test"]
    flag.touch()
    assert project.build("failed", no_cache=True) == project.build("failed") == ["test"]


@pytest.mark.parametrize(
    ("cache", "error"),
    [
        ("{outputs: [out]}", 'it did not make its output "out"'),
        ("{inputs: ['src/*']}", "its input 'src/*' matches no file"),
    ],
)
def test_an_output_or_input_that_is_not_there_fails_the_task(project, cache, error):
    project.write(f"tasks: {{a: {{run: 'true', cache: {cache}}}}}")
    project.build("failed")
    assert project.run.task("a").error == error


def test_an_item_is_not_known_by_its_place(project):
    graph = """
        tasks:
          list: {run: cp items $DAGDISPATCH_OUTPUT%s}
          each: {forEach: list, dependsOn: list, run: 'touch $DAGDISPATCH_ITEM', cache: {inputs: [], outputs: ["${{ item }}"]}}
          fixed: {forEach: %s, call: 'builtins:str', args: ["${{ item }}"], cache: {inputs: []}}
    """
    for items in ('["b", "c"]', '["a", "b", "c"]'):
        project.write(graph % (", outputs: []" * project.ships, items), items=items)
        ran = project.build()
    assert (ran, project.run.result("fixed")) == (["each[0]", "fixed[0]", "list"], ["a", "b", "c"])


@pytest.mark.parametrize(("outputs", "ran"), [("", ["deploy"]), (", outputs: []", [])])
def test_a_command_that_declares_no_outputs_reuses_only_its_latest_success(project, outputs, ran):
    project.write(f"tasks: {{deploy: {{run: cat in, cache: {{inputs: [in]{outputs}}}}}}}")
    for text, expected in (("1", ["deploy"]), ("2", ["deploy"]), ("1", ran), ("1", [])):
        project.write(**{"in": text})
        assert project.build() == expected


def test_a_shipped_task_without_inputs_rests_on_its_whole_view(shipped):
    shipped.write("tasks: {a: {run: cat in > out, cache: true}}", **{"in": "1"})
    assert (shipped.build(), shipped.build(), shipped.read("out")) == (["a"], [], "1")
    shipped.edit("in", "2")
    assert (shipped.build(), shipped.read("out")) == (["a"], "2")


def test_a_hit_destroys_no_file_of_the_users(local):
    graph = (
        "tasks: {a: {run: 'mkdir -p d; touch d/$(cat in)', cache: {inputs: [in], outputs: [d]}}}"
    )
    local.write(graph, **{"in": "1"})
    local.build()
    local.write(**{"d/notes": "mine"})
    assert (local.build(), local.why("a")) == (["a"], 'output "d/notes" is new')
    assert local.read("d/notes") == "mine"


def test_a_formatter_is_not_restored_over_an_edit(project):
    graph = "tasks: {a: {run: sed -i s/a/A/ src/x, cache: {inputs: [src], outputs: [src]}}}"
    for text in ("a1", "a2", "a1"):
        project.write(graph, **{"src/x": text})
        project.build()
        assert project.read("src/x") == text.upper()


def test_an_unchanged_large_input_is_not_read_again(tmp_path, monkeypatch):
    from dagdispatch.caching import digests
    from tests.support.waiting import wait_until

    monkeypatch.setattr(digests, "machine_folder", lambda: tmp_path)
    (large := tmp_path / "large").write_bytes(bytes(9 << 20))
    wait_until(lambda: digests.is_settled(large.stat()))

    def digest():
        reads = []
        return digests.Digests().of(str(large), large.stat(), lambda: reads.append(1)), bool(reads)

    first, before = digest(), large.stat()
    assert (first[1], digest()) == (True, (first[0], False))
    large.write_bytes(b"1" * (9 << 20))
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest()[0] != first[0]


def test_the_command_line_plans_with_the_cache_sums_up_hits_and_empties_it(laptop):
    laptop.write("in", "1")
    each = "{forEach: [1, 2, 3, 4, 5], run: 'true', cache: true}"
    laptop.write("graph.yaml", f"tasks: {{a: {COPY}, each: {each}}}")
    laptop.cli("submit", "graph.yaml")
    laptop.write("in", "2")
    lines = laptop.cli("plan", "graph.yaml", "--cached").stdout.splitlines()
    assert lines[-2:] == [
        "Cached: 5. Would run: 1. May run: 0.",
        '  runs     a: input "in" changed',
    ]
    # A look-up that takes over a second would be shown as a start.
    patient = "from dagdispatch.cli import main, progress; progress._LOOKING = 600; main()"
    told = laptop.python("-c", patient, "submit", "graph.yaml").stderr.splitlines()
    assert len([line for line in told if "each[" in line]) == 1
    laptop.cli("delete", "--cache")
    assert laptop.json("submit", "graph.yaml")["counts"]["cached"] == 0


def test_a_large_folders_matches_follow_its_changes(tmp_path):
    from dagdispatch.caching.digests import Digests
    from dagdispatch.caching.disks import Files
    from dagdispatch.storage.patterns import Patterns

    def matches():
        patterns = Patterns(["*.h"])
        return [*Files(str(tmp_path), Digests()).matching(patterns, patterns.wanted[0])]

    for name in ("a.h", *(f"a-rather-long-name-{n}.c" for n in range(1000))):
        (tmp_path / name).touch()
    assert matches() == ["a.h"]
    (tmp_path / "b.o").touch()
    assert matches() == ["a.h"]
    (tmp_path / "b.o").rename(tmp_path / "b.h")
    assert matches() == ["a.h", "b.h"]
    (tmp_path / "a.h").unlink()
    assert matches() == ["b.h"]


def test_a_task_may_have_no_inputs(project):
    project.write("tasks: {a: {run: 'true', inputs: [], cache: true}}")
    assert (project.build(), project.build()) == (["a"], [])


def test_a_hit_keeps_an_edit_of_an_input_that_the_task_once_made(project):
    make = "test -f config/own || cp config/default config/own; cat config/own"
    task = {"run": make, "cache": {"inputs": ["config"], "outputs": ["config/own"]}}
    project.write(json.dumps({"tasks": {"a": task}}), **{"config/default": "default"})
    project.build()
    project.write(**{"config/own": "mine"})
    assert (project.build(), project.run.logs("a")) == (["a"], b"mine")


def test_a_retry_restores_what_another_run_has_replaced(local):
    link = "{dependsOn: a, run: 'test -f ok; cp out app', outputs: [app], cache: true}"
    local.write(f"tasks: {{a: {COPY}, link: {link}}}", **{"in": "1"})
    local.build("failed")
    first = local.run
    local.edit("in", "2")
    local.build("failed")
    local.write(**{"in": "1", "ok": ""})
    local.run = first
    assert (local.again(), local.read("app")) == (["link"], "1")


def test_a_resumed_run_formats_again_and_follows_its_variables(local, monkeypatch):
    graph = """
        tasks:
          format: {run: sed -i s/a/A/g src/x, cache: {inputs: [src], outputs: [src]}}
          cc: {run: echo $((LEVEL + 0)) > o, outputs: [o], cache: true}
          pack: {dependsOn: [format, cc], run: 'grep -q ok src/x; cat src/x o > app'}
    """
    local.write(graph, **{"src/x": "a"})
    local.build("failed")
    local.write(**{"src/x": "a ok"})
    monkeypatch.setenv("LEVEL", "2")
    local.build(resume=local.run.id)
    assert local.read("app") == "A ok2\n"


def test_a_hit_leaves_no_stale_file_of_the_snapshot_among_its_outputs(shipped):
    graph = """
        tasks:
          gen: {run: 'rm -rf gen; mkdir gen; touch gen/a', inputs: [], outputs: [gen], cache: true}
          pack: {dependsOn: gen, run: ls gen}
    """
    shipped.write(graph)
    shipped.build()
    shipped.write(**{"gen/b": ""})
    shipped.build()
    assert shipped.run.logs("pack") == b"a\n"


def test_tasks_that_share_an_output_folder_put_back_no_old_file_of_each_other(local):
    wait = "until cmp -s b out/b; do sleep 0.01; done"
    tasks = {
        name: {
            "run": f"mkdir -p out; {first}; cp {name} out",
            "cache": {"inputs": [name], "outputs": ["out"]},
        }
        for name, first in (("a", wait), ("b", "sleep 0.1"))
    }
    for a, b in ("11", "22", "12"):
        local.write(json.dumps({"tasks": tasks}), a=a, b=b)
        local.build(slots=2)
        assert local.read("out/a") + local.read("out/b") == a + b


def test_a_hit_keeps_a_link_that_has_taken_an_output_folders_place(local):
    local.write("tasks: {a: {run: 'mkdir -p out; touch out/x', outputs: [out], cache: true}}")
    local.build()
    (local.folder / "out").rename(local.folder / "scratch")
    (local.folder / "out").symlink_to("scratch")
    local.build()
    assert (local.folder / "out").is_symlink()


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (
            "python -m p.s.cli",
            {"p/s/cli.py": "from ..util import V", "p/util.py": "", "p/__init__.py": ""},
        ),
        ("python -c 'import os; import one'", {"one.py": "import p.a", "p/__init__.py": ""}),
        ("PYTHONPATH=lib python s.py", {"s.py": "from app.core import V", "lib/app/core.py": ""}),
        (
            ["python", "tools/s.py"],
            {"tools/s.py": "import app", "src/app.py": "'FAST' in os.environ"},
        ),
    ],
)
def test_a_commands_code_is_found_through_its_imports(tmp_path, command, files):
    from dagdispatch.caching.digests import Digests
    from dagdispatch.caching.disks import Files
    from dagdispatch.caching.scripts import started_by

    found, variables = started_by(command, Files(str(write(tmp_path, files)), Digests()), "")
    assert {path for path, each in found.items() if each} == {*files}
    assert variables == ({"FAST"} if "src/app.py" in files else set())


def test_a_shipped_task_rests_on_what_it_opens_though_that_is_not_listed(shipped):
    graph = """
    defaults: {cache: {inputs: [in, "!notes"], outputs: []}}
    tasks:
      a: {run: 'cat in notes "$(echo lib)/v" && ls'}
      b: {cwd: sub, run: 'cd ../lib; python3 -c "print(__import__(\\"m\\").V)"', env: {PYTHONDONTWRITEBYTECODE: ""}}
    """
    files = {"in": "", "sub/in": "", "notes": "", "other": "", "lib/v": "1", "lib/m.py": "V = 1"}
    shipped.write(graph, **files)
    assert shipped.build() == ["a", "b"]
    for _ in range(3):  # The last one finds the bytecode of an earlier one.
        shipped.build(no_cache=True)
    shipped.write(notes="2", other="2")
    assert shipped.build() == []
    shipped.write(**{"lib/v": "2"})
    assert (shipped.build(), shipped.why("a")) == (["a"], 'input "lib/v" changed')
    shipped.write(**{"lib/m.py": "V = 2"})
    assert shipped.again() == ["b"]


def test_a_task_that_opens_more_than_the_kernel_counts_rests_on_its_whole_view(shipped):
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    run = f"for ((i=0; i<{most}; i++)); do : <in; : <graph.yaml; done; cat $(echo unlisted)"
    shipped.write(f"[{{id: a, run: '{run}', cache: {{inputs: [in]}}}}]", unlisted="1", **{"in": ""})
    assert (shipped.build(), shipped.build()) == (["a"], [])
    shipped.write(unlisted="2")
    assert (shipped.build(), shipped.why("a")) == (["a"], "one of its files changed")


def test_the_files_that_a_command_names_count_as_inputs(local):
    graph = """
    defaults: {cache: {outputs: []}}
    tasks:
      plain: {run: "cat a.txt >> log; echo 'select * from t'"}
      glob: {run: cat parts/*.txt}
      item: {matrix: {n: [b]}, run: 'cat "$DAGDISPATCH_MATRIX_N.txt"'}
      words: {run: [dd, if=c d.txt]}
      last: {dependsOn: plain, run: test -e go, cache: null}
    """
    files = {"a.txt": "1", "b.txt": "1", "c d.txt": "1", "parts/1.txt": "1", "log": "", "go": ""}
    local.write(graph, **files)
    local.build()
    local.write(other="")
    assert local.build() == ["last"]
    local.write(**{"b.txt": "2", "c d.txt": "2", "parts/2.txt": ""})
    (local.folder / "go").unlink()
    assert local.build("failed") == ["glob", "item[n=b]", "last", "words"]
    assert local.why("glob") == 'file "parts/*.txt" changed'
    local.write(go="", **{"a.txt": "2"})
    local.again()
    assert local.read("log") == "12"


def test_a_command_that_names_what_it_was_given_rests_on_its_requests(local):
    for cpu, ran in ((1, ["a"]), (1, []), (2, ["a"])):
        run = "echo $DAGDISPATCH_RESOURCE_CPU"
        local.write(f"[{{id: a, run: {run}, requests: {{cpu: {cpu}}}, cache: true}}]")
        assert local.build(offer={"cpu": 2}) == ran


def test_a_resume_runs_an_uncached_task_again_whose_listed_input_was_edited(shipped):
    graph = "[{id: a, run: cp in out, inputs: [in]}, {id: b, run: cat go, dependsOn: a}]"
    shipped.write(graph, **{"in": "1"})
    shipped.build("failed")
    shipped.write(other="")
    assert shipped.again("failed") == ["b"]
    shipped.write(go="", **{"in": "2"})
    assert (shipped.again(), shipped.read("out")) == (["a", "b"], "2")


def test_a_graph_that_ships_rests_on_its_whole_folder_in_a_local_run_too(local):
    graph = """
    ship: true
    tasks:
      a: {cwd: sub, run: 'cat $(ls $(echo ..)/src/*) > out', outputs: [out], cache: true}
      b: {dependsOn: a, run: test -e go}
    """
    local.write(graph, **{"src/1": "1", "sub/x": ""})
    local.write(**{".gitignore": "go"})
    local.build("failed")
    assert local.build("failed") == local.again("failed") == ["b"]
    local.write(go="", **{"src/2": "2"})
    assert local.forecast()["a"] == ("runs", 'input "../src/2" is new')
    assert (local.again(), local.read("sub/out")) == (["a", "b"], "12")
    assert local.build() == ["b"]


def test_a_retry_overlooks_an_input_that_was_cleaned_up_but_not_an_edit_beside_it(local):
    graph = """
    tasks:
      make: {run: echo a | tee listed named, cache: {inputs: [], outputs: [listed, named]}}
      use: {dependsOn: make, run: cat listed named in > out, cache: {inputs: [listed, in], outputs: [out]}}
      clean: {dependsOn: use, run: rm listed named}
      last: {dependsOn: clean, run: test -e go}
    """
    local.write(graph, **{"in": "1"})
    local.build("failed")
    local.again("failed")
    assert local.run.task("use").attempts == 1
    local.write(go="", **{"in": "2"})
    local.again()
    assert local.read("out") == "a\na\n2"


def test_a_shipped_task_rests_on_the_links_that_it_follows_and_the_files_that_it_names(shipped):
    graph = """
    defaults: {cache: {inputs: [], outputs: []}}
    tasks:
      link: {run: 'cat $(echo current)/f'}
      flag: {run: 'test -e flag || echo off'}
      size: {run: 'stat -c %s v*/g'}
    """
    shipped.write(graph, flag="", **{"v1/f": "1", "v2/f": "2", "v1/g": ""})
    (link := shipped.folder / "current").symlink_to("v1")
    assert (shipped.build(), shipped.build()) == (["flag", "link", "size"], [])
    link.unlink()
    link.symlink_to("v2")
    (shipped.folder / "flag").unlink()
    shipped.write(**{"v1/g": "123"})
    shipped.build()
    assert [*map(shipped.run.logs, ("link", "flag", "size"))] == [b"2", b"off\n", b"3\n"]


def test_a_hit_replaces_no_file_that_its_command_would_add_to(project):
    for text in "12":
        project.write("[{id: a, run: echo >> db, cache: {inputs: [], outputs: [db]}}]", db=text)
        project.build()
        assert project.read("db") == f"{text}\n"


UPDATES = {
    "sqlite": "import sqlite3; db = sqlite3.connect('db', isolation_level=None); "
    "db.execute('create table if not exists t (x)'); db.execute('insert into t values (?)', [row])",
    "append": "open('db', 'a').write(row)",
    "rename": "old = open('db').read() if os.path.exists('db') else ''; "
    "open('new', 'w').write(row + old); os.rename('new', 'db')",
}


@pytest.mark.parametrize("how", UPDATES)
def test_a_hit_replaces_no_output_that_a_program_updates(local, how):
    add = f"import os\ndef add():\n row = open('in').read(); {UPDATES[how]}"
    local.write(
        "[{id: a, call: 'add:add', cache: {inputs: [in], outputs: [db]}}]", **{"add.py": add}
    )

    def build(row):
        local.write(**{"in": f"<{row}>"})
        return local.build(), (local.folder / "db").read_bytes().count(b"<row")

    rows = "row1", "row2", "row2", "row1"
    assert [*map(build, rows)] == [(["a"], 1), (["a"], 2), ([], 2), (["a"], 3)]
    (local.folder / "db").unlink()
    assert build("row3") == (["a"], 1)
    if how == "sqlite":  # Both successes began with no file.
        (local.folder / "db").unlink()
        assert [*map(build, ("row4", "row3"))] == [(["a"], 1), (["a"], 2)]


@pytest.mark.parametrize("run", ["cp in out", "cat in > out; wc out", "rm -f out; cp in out"])
def test_a_hit_replaces_an_output_that_is_written_afresh_unless_another_wrote_it(local, run):
    local.write(f"[{{id: a, run: {run}, cache: {{inputs: [in], outputs: [out]}}}}]")
    for text, ran in (("1", ["a"]), ("22", ["a"]), ("1", []), ("22", [])):
        local.write(**{"in": text})
        assert (local.build(), local.read("out")) == (ran, text)
    local.write(out="another's")
    assert (local.build(), local.why("a")) == (["a"], 'output "out" changed')


def test_a_hit_leaves_no_file_that_its_command_would_move_or_remove(local):
    local.write("[{id: a, run: 'rm -f draft*; mv new out', cache: {inputs: [], outputs: [out]}}]")
    for files in ({"new": "1", "draft": ""}, {"new": "2"}, {"new": "2", "draft": ""}):
        local.write(**files)
        assert (local.build(), local.read("out")) == (["a"], files["new"])
        assert sorted(os.listdir(local.folder)) == ["graph.yaml", "out"]
    assert local.build() == []


def test_a_shipped_hit_replaces_no_output_that_another_holder_of_its_mutex_made(shipped):
    graph = """
    tasks:
      add:
        matrix: {n: [a, b]}
        mutex: all
        run: cat $DAGDISPATCH_MATRIX_N >> all
        cache: {inputs: ["${{ matrix.n }}"], outputs: [all]}
    """
    for files in ({"a": "1", "b": "2"}, {"a": "3"}, {"b": "4"}, {"all": "5"}):
        shipped.write(graph, **files)
        shipped.build()
    assert sorted(shipped.read("all")) == ["3", "4", "5"]


def test_a_shipped_task_rests_on_the_files_of_tasks_that_it_does_not_depend_on(shipped):
    graph = """
    tasks:
      a: {run: cp in x}
      report: {finally: true, run: cat $(echo x), cache: {inputs: [], outputs: []}}
    """
    for text in "12":
        shipped.write(graph, **{"in": text})
        shipped.build()
        assert shipped.run.logs("report") == text.encode()


def test_a_hit_restores_nothing_into_the_run_folder_of_another_instance(shipped):
    child = """
params: {s: null}
tasks:
  put: {run: echo $DAGDISPATCH_PARAM_S > $DAGDISPATCH_RUN_DIR/s, cache: {inputs: [], outputs: []}}
  get: {dependsOn: put, run: cat $DAGDISPATCH_RUN_DIR/s}
"""
    graph = "tasks: {each: {forEach: {lines: list}, graph: c.yaml, params: {s: '${{ item }}'}}}"
    for items in ("a\nb", "b\na"):
        shipped.write(graph, list=items, **{"c.yaml": child})
        shipped.build()
    assert shipped.run.logs("each[0]/get") == b"b\n"


def test_an_item_of_a_resumed_run_finds_no_files_of_the_one_that_had_its_place(local):
    child = "{params: {s: ''}, tasks: {a: {run: 'cd $DAGDISPATCH_RUN_DIR; touch $DAGDISPATCH_PARAM_S; ls'}}}"
    graph = "tasks: {each: {forEach: {lines: list}, graph: c.yaml, params: {s: '${{ item }}'}}}"
    local.write(graph, list="a", **{"c.yaml": child})
    local.build()
    local.write(list="b")
    local.build(resume=local.run.id)
    assert local.run.logs("each[0]/a") == b"b\n"


@pytest.mark.parametrize("bulk", [0, 2001])
def test_a_resumed_run_has_the_files_of_kept_tasks_alone_in_its_folder(local, bulk):
    graph = f"""
    maxParallel: 1
    tasks:
      first: {{run: 'cd $DAGDISPATCH_RUN_DIR; mkdir parts; echo 0 > parts/first'}}
      each:
        dependsOn: first
        forEach: {{lines: list}}
        run: |
          cd $DAGDISPATCH_RUN_DIR; echo $DAGDISPATCH_ITEM | tee -a parts/all > parts/$DAGDISPATCH_ITEM
          sed -i s/0/1/ parts/first; seq {bulk} | xargs -r touch
      sum: {{dependsOn: each, run: 'cat $DAGDISPATCH_RUN_DIR/parts/*'}}
    """
    local.write(graph, list="x\ny")
    local.build()
    for item in "yz":
        local.write(list=item)
        assert "first" not in local.build(resume=local.run.id)
        assert local.run.logs("sum").decode().split() == [item, "1", item]


def test_a_resumed_run_has_a_kept_tasks_file_that_a_failed_one_moved(local):
    graph = """
    tasks:
      a: {run: 'echo 1 > $DAGDISPATCH_RUN_DIR/new'}
      b: {dependsOn: a, run: 'cd $DAGDISPATCH_RUN_DIR; mv new old || :; cat old; END'}
    """
    local.write(graph)
    local.build("failed")
    local.write(graph.replace("END", ":"))
    assert local.build(resume=local.run.id) == ["b"]


def test_a_file_that_is_called_like_a_pattern_hides_no_other(project):
    graph = """
    tasks:
      each: {forEach: {glob: "in/*"}, run: ":"}
      sum: {run: ":", cache: {inputs: ["in/*"], outputs: []}}
    """
    project.write(graph, **{"in/*": "", "in/a": "1"})
    project.build()
    project.edit("in/a", "2")
    assert project.build() == ["each:items", "each[0]", "each[1]", "sum"]


def test_a_graph_in_a_package_works_in_the_folder_that_holds_the_package(project):
    flow = """
from dagdispatch import graph, task
from pack.names import FILE
from . import names
@task
def read(): return open(FILE).read() + names.FILE
@graph
def flow(): read()
"""
    files = {"pack/__init__.py": "", "pack/names.py": "FILE = 'f'", "pack/flow.py": flow, "f": "1"}
    write(project.folder / "sub", files)
    project.write("tasks: {a: {graph: sub/pack/flow.py}}")
    project.build()
    assert project.run.result("a/read") == "1f"
    project.run = project.client.submit(
        load(project.folder / "sub/pack/flow.py"), ship=project.ships
    )
    assert (project.ran(), project.run.result("read")) == (["read"], "1f")
