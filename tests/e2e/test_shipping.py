"""What an attempt of a shipped run sees of other attempts' files, and what is kept of its own."""

import json
import os
import re
import time
from datetime import date
from pathlib import Path

import pytest

from dagdispatch import Graph, InvalidGraphError, RefusedError, load
from dagdispatch.storage.trees import read_trees
from tests.support.islands import files_in, write
from tests.support.marks import until_opened
from tests.support.waiting import wait_until


def text(run, task):
    return run.logs(task).decode()


def pulled(run, folder, *tasks, **options):
    run.pull(tasks, to=folder / "pulled", **options)
    return {name: each and each[0] for name, each in files_in(folder / "pulled").items()}


def test_a_task_sees_its_ancestors_files_and_no_others(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'echo a > a; rm gone; echo more >> sent; echo r > $DAGDISPATCH_RUN_DIR/r', queue: one}
          other: {run: 'echo o > other'}
          milestone: {dependsOn: a}
          skipped: {dependsOn: milestone, run: 'false', when: false}
          b: {dependsOn: skipped, trigger: all_done, run: 'ls; cat sent $DAGDISPATCH_ROOT_DIR/r', queue: two}
          last: {finally: true, run: ls}
    """
    run = far.finish(tmp_path, graph, {"gone": "", "sent": "sent\n"})
    assert text(run, "b").split() == ["a", "graph.yaml", "sent", "sent", "more", "r"]
    assert text(run, "last").split() == ["a", "graph.yaml", "other", "sent"]
    assert pulled(run, tmp_path, "other") == {"other": b"o\n"}
    assert run.pull(to=tmp_path / "run", run_dir=True).written == ["r"]


def test_modes_links_empty_folders_odd_names_and_times_survive(far, tmp_path):
    listing = r"find . -mindepth 1 -not -name graph.yaml -printf '%p %y %m %l %T@\n' | sort"
    make = (
        "mkdir -p empty locked; echo x > locked/x; chmod 555 locked; echo y > tool; chmod 751 tool;"
        r"ln -s nowhere dangling; touch -d '2001-02-03 04:05:06.123456789' old $'odd\xff\n name'"
    )
    tasks = {
        "make": {"run": f"{make}; {listing}", "queue": "one"},
        "see": {"run": listing, "queue": "two", "dependsOn": "make"},
        "alone": {"run": "ls", "queue": "one", "dependsOn": "see", "inputs": []},
    }
    os.utime(write(tmp_path, {"sent": ""}) / "sent", ns=(1, 10**18 + 1))
    run = far.finish(tmp_path, json.dumps({"tasks": tasks}))
    assert run.logs("see") == run.logs("make")
    assert b"./sent f 644  1000000000.0000000010" in run.logs("see")
    assert text(run, "alone").split() == ["graph.yaml", "sent"]


def test_a_later_change_is_dated_after_one_from_a_clock_that_is_ahead(tmp_path):
    """The submitter's or a worker's clock being ahead shows only in the time of its tree."""
    from dagdispatch.storage.trees import FILE, Entry
    from dagdispatch.storage.views import Changes, Contents, Memory
    from dagdispatch.worker.changes import Kept, as_tree

    began = os.stat(write(tmp_path, {"a": ""}) / "a").st_mtime_ns
    times = {"work/new": began, "work/newer": began + 5, "work/unpacked": 10**9}
    entries = {path: Entry(FILE, time=time) for path, time in times.items()}
    ahead = Contents({}, time=began + 3600 * 10**9)
    tree = as_tree(entries, Kept({}, set(), []), ahead, Changes(Memory()), began)
    dated = [entry.time for entry in tree.entries.values()]
    assert dated == [ahead.time + 1, ahead.time + 6, 10**9]


def test_a_conflict_fails_the_task_that_would_see_both_before_it_starts(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'echo a > out; echo same > same; rm -r d; echo a > cache/x'}
          b: {run: 'echo b > out; echo same > same; echo b > d/new; echo b > cache/x; touch cache/y'}
          join: {dependsOn: [a, b], run: 'echo started'}
          narrow: {dependsOn: [a, b], inputs: [same, cache], run: 'cat same; ls'}
          last: {finally: true, run: ls}
    """
    run = far.finish(tmp_path, graph, {"d/old": "", "cache/CACHEDIR.TAG": ""}, "failed")
    error = run.task("join").error
    assert '"d/new" (by a, b), "out" (by a, b)' in error
    assert all(remedy in error for remedy in ("depend on", "mutex", 'outputs: ["!d/new"]'))
    assert text(run, "join") == ""
    note, *seen = text(run, "narrow").splitlines()
    assert '"cache" (by a, b)' in note
    assert seen == ["same", "graph.yaml", "same"]
    note, *seen = text(run, "last").splitlines()
    assert '"out" (by a, b)' in note
    assert seen == ["graph.yaml", "same"]
    done = far.cli("pull", "--run", run.id, "--to", tmp_path / "to")
    assert (done.returncode, '"out" (by a, b)' in done.stderr) == (1, True)
    assert sorted(files_in(tmp_path / "to")) == ["same"]
    assert pulled(run, tmp_path, "a")["out"] == b"a\n"


def test_outputs_narrow_what_is_kept_and_must_be_made(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'mkdir -p o/tmp; touch o/.a o/tmp/x junk $DAGDISPATCH_RUN_DIR/r', outputs: [o, "!o/tmp"]}
          name: {call: 'builtins:str', args: [b.txt]}
          b: {run: 'touch b.txt junk2', outputs: ['${{ results.name }}'], dependsOn: name}
          c: {run: 'touch c log', outputs: ['!log']}
          lacks: {run: 'touch x.c', outputs: ['*.c', '*.{o,a}']}
    """
    run = far.finish(tmp_path, graph, state="failed")
    assert run.task("lacks").error == 'it did not make its output "*.{o,a}"'
    assert sorted(pulled(run, tmp_path)) == ["b.txt", "c", "o", "o/.a", "x.c"]


def test_secrets_and_bytecode_stay_where_they_are_made(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'echo k > .env; echo -----BEGIN PRIVATE KEY > a.pem; echo cert > b.pem; mkdir __pycache__'}
          named: {run: 'echo k > id_rsa', outputs: [id_rsa]}
          see: {dependsOn: [a, named], run: 'ls -A; ! git rev-parse 2> /dev/null'}
    """
    run = far.finish(tmp_path, graph)
    assert text(run, "see").split() == ["b.pem", "graph.yaml", "id_rsa"]
    assert "not carried" in text(run, "a")


def test_only_the_last_attempt_counts_whatever_its_outcome(far, tmp_path):
    graph = """
        tasks:
          flaky: {run: 'ls; touch report$DAGDISPATCH_ATTEMPT; false', retries: 1, retryDelay: 0}
          slow: {run: 'touch partial; echo made; sleep 60', timeout: 1}
          after: {dependsOn: [flaky, slow], trigger: all_done, run: ls}
    """

    def stopped_in_its_sleep():
        """On a slow machine the time can be over before that."""
        run = far.finish(tmp_path, graph, state="failed")
        return "made" in text(run, "slow") and run

    run = wait_until(stopped_in_its_sleep, timeout=90)
    assert text(run, "flaky").split() == ["graph.yaml"]
    assert text(run, "after").split() == ["graph.yaml", "partial", "report2"]


def test_a_retry_keeps_the_code_and_drops_the_changes_that_a_later_holder_saw(far, tmp_path):
    graph = """
        tasks:
          first: {run: 'cat code; ls; touch first$DAGDISPATCH_ATTEMPT', mutex: m, weight: 1}
          second: {run: 'ls; touch second', mutex: m}
          last: {finally: true, run: ls}
    """
    run = far.finish(tmp_path, graph, {"code": "old\n"})
    assert "first1" in text(run, "second")
    write(tmp_path, {"code": "new\n"})
    run.retry("first")
    assert run.wait(60).state == "success"
    assert text(run, "first").split() == ["old", "code", "graph.yaml", "second"]
    assert text(run, "last").split() == ["code", "first2", "graph.yaml", "second"]


def test_a_resumed_run_has_the_new_code_and_the_kept_tasks_files(far, tmp_path):
    graph = """
        tasks:
          made: {run: 'date +%N > made'}
          format: {run: 'echo formatted >> source'}
          use: {dependsOn: [made, format], run: 'touch stale; bash use.sh'}
    """
    first = far.finish(tmp_path, graph, {"use.sh": "cat made; false", "source": "a\n"}, "failed")
    mended = {"use.sh": "cat made source; rm stale; ls", "source": "b\n"}
    second = far.finish(tmp_path, graph, mended, resume=first.id)
    made = text(first, "use").strip()
    first.delete()
    assert second.task("made").notes.how == "resumed"
    assert text(second, "use").split()[:3] == [made, "b", "formatted"]
    assert "stale" not in text(second, "use")


def test_fan_outs_and_children_pass_files_and_paths_on(far, tmp_path):
    steps = """
import dagdispatch
def split():
    paths = [dagdispatch.context().run_dir / f"part{n}" for n in range(4)]
    for n, path in enumerate(paths):
        path.write_text(str(n))
    return [*map(str, paths)]
def where():
    (path := dagdispatch.context().run_dir / "kept").write_text("kept")
    return path
def read(path):
    return path.read_text()
"""
    child = """
params: {path: null}
tasks:
  copy: {run: 'cp "$DAGDISPATCH_PARAM_PATH" $DAGDISPATCH_RUN_DIR/x; cat here'}
  out: {dependsOn: copy, run: 'touch ../out$(cat $DAGDISPATCH_RUN_DIR/x)'}
"""
    graph = """
        tasks:
          split: {call: 'steps:split'}
          each: {dependsOn: split, forEach: split, graph: sub/child.yaml, params: {path: '${{ item }}'}}
          join: {dependsOn: each, run: 'ls out*'}
          where: {call: 'steps:where'}
          read: {dependsOn: where, call: 'steps:read', args: ['${{ results.where }}'], forEach: [1, 2, 3, 4]}
    """
    run = far.finish(tmp_path, graph, {"steps.py": steps, "sub/child.yaml": child, "sub/here": "!"})
    assert text(run, "join").split() == ["out0", "out1", "out2", "out3"]
    assert run.result("read") == ["kept"] * 4


def test_every_slot_has_one_path_where_mounts_are_allowed(far, tmp_path):
    gate = until_opened(tmp_path.name)
    graph = {"tasks": {"t": {"run": f"pwd; id -u; {gate}", "forEach": [1, 2, 3, 4]}}}
    run = far.submit(tmp_path, json.dumps(graph))
    wait_until(lambda: run.status().counts["running"] == 4)
    far.marks.open(tmp_path.name)
    assert run.wait(60).state == "success"
    seen = {text(run, f"t[{n}]") for n in range(4)}
    assert len(seen) == 1 if far.mounts else len(seen) >= 2
    assert all(re.fullmatch(r"/tmp/dagdispatch-work[-\d]*/\d+/work\n1000\n", each) for each in seen)


def test_a_warm_process_never_keeps_what_the_folder_has_lost(far, tmp_path):
    steps = """
import os, sqlite3, dagdispatch
def write(n):
    import makes_a_folder
    open(f"out/{n}", "w").close()
def log(n):
    import keeps_a_file
    print(n, file=keeps_a_file.FILE)
def generated():
    import made
    return made.VALUE
def tiny(n):
    if n % 50 == 7:
        open(f"tiny{n}", "w").close()
    return [name for name in os.listdir() if name.startswith("tiny") and name != f"tiny{n}"]
"""
    graph = """
        tasks:
          write: {call: 'steps:write', args: ['${{ item }}'], forEach: [1, 2, 3, 4, 5, 6]}
          log: {call: 'steps:log', args: ['${{ item }}'], forEach: [1, 2, 3, 4, 5, 6], mutex: log}
          one: {run: 'echo VALUE = 1 > made.py; touch -d @5 made.py'}
          first: {call: 'steps:generated', dependsOn: one, forEach: [1, 2, 3, 4]}
          two: {run: 'echo VALUE = 2 > made.py; touch -d @5 made.py', dependsOn: first}
          second: {call: 'steps:generated', dependsOn: two, forEach: [1, 2, 3, 4]}
          items: {call: 'json:loads', args: ['%s']}
          tiny: {call: 'steps:tiny', args: ['${{ item }}'], forEach: items, dependsOn: items}
    """
    files = {
        "steps.py": steps,
        "makes_a_folder.py": "import os; os.makedirs('out', exist_ok=True)",
        "keeps_a_file.py": "FILE = open('log', 'a')",
    }
    run = far.finish(tmp_path, graph % [*range(400)], files)
    assert (run.result("first"), run.result("second")) == ([1] * 4, [2] * 4)
    assert run.result("tiny") == [[]] * 400
    found = pulled(run, tmp_path)
    assert sorted(found["log"].split()) == [b"%d" % n for n in range(1, 7)]
    assert sum(name.startswith(("out/", "tiny")) for name in found) == 6 + 8


def test_links_lead_no_write_out_of_a_slots_folder_or_the_pulled_one(far, tmp_path):
    (outside := far.shared / tmp_path.name).mkdir()
    (outside / "precious").write_text("untouched")
    graph = f"""
        tasks:
          link: {{run: 'rm -r d; ln -s {outside} d; ln -sf {outside}/precious f'}}
          unkept: {{run: 'rm -r d; ln -s {outside} d; ln -sf {outside}/precious f', outputs: []}}
          write: {{run: 'echo x > d/precious; echo x > f', dependsOn: unkept}}
          plain: {{run: 'echo y > d/precious; echo y > f; cat d/precious', forEach: [1, 2, 3, 4]}}
          wreck: {{run: 'cd ..; rm -r work; ln -s {outside} work', allowFailure: true}}
          after: {{run: 'cat f', dependsOn: wreck, forEach: [1, 2, 3, 4]}}
    """
    run = far.finish(tmp_path / "project", graph, {"d/precious": "", "f": "sent"})
    assert "removed or replaced the folder" in run.task("wreck").error
    assert {text(run, f"after[{n}]") for n in range(4)} == {"sent"}
    (to := tmp_path / "to").mkdir()
    (to / "d").symlink_to(outside)
    (to / "f").symlink_to(outside / "precious")
    with pytest.raises(RefusedError, match='"d", "f"'):
        run.pull("plain[0]", to=to)
    run.pull("plain[0]", to=to, force=True)
    assert files_in(to) == {"d": None, "d/precious": (b"y\n", False), "f": (b"y\n", False)}
    assert files_in(outside) == {"precious": (b"untouched", False)}


def test_pull_replaces_only_what_is_as_it_was_sent(far, tmp_path):
    write(tmp_path, {"a": "old", "b": "old", "gone": "", "graph.yaml": ""})
    graph = "{ship: true, tasks: [{id: t, run: 'echo new | tee a b c; rm gone'}]}"
    run = far.finish(tmp_path, graph)
    before = files_in(write(tmp_path, {"b": "mine"}))
    refused = far.cli("pull", "--run", run.id, "--to", tmp_path)
    assert (refused.returncode, '"b"' in refused.stderr, files_in(tmp_path)) == (2, True, before)
    done = far.cli("submit", tmp_path / "graph.yaml", "--pull")
    assert done.returncode == 0
    assert "Sent 4 files" in done.stderr
    assert "Pulled 3 files" in done.stderr
    assert [(tmp_path / name).read_text() for name in "abc"] == ["new\n"] * 3
    assert not (tmp_path / "gone").exists()


def test_pull_replaces_what_an_earlier_pull_wrote_unless_that_was_edited(far, tmp_path):
    graph, to = "[{id: t, run: cp in out}]", tmp_path / "to"
    first, second = (far.finish(tmp_path / "from", graph, {"in": text}) for text in "12")
    first.pull(to=to)
    assert (second.pull(to=to).written, (to / "out").read_text()) == (["out"], "2")
    write(to, {"out": "mine"})
    with pytest.raises(RefusedError, match="would be replaced"):
        first.pull(to=to)


def test_a_schedule_keeps_its_snapshot(far, tmp_path):
    write(tmp_path, {"graph.yaml": "[{id: t, run: cat code}]", "code": "old"})
    words = "schedule", "add", tmp_path / "graph.yaml", "--cron", "* * * * * *", "--name", "sent"
    assert "Sent 2 files" in far.cli(*words, "--ship").stderr
    write(tmp_path, {"code": "new"})
    fired = wait_until(lambda: far.client.find_runs("sent").runs)
    far.client.schedules.remove("sent")
    run = far.client.run(fired[0].run)
    assert (run.wait(60).state, text(run, "t")) == ("success", "old")


def test_a_graph_built_in_code_ships_the_current_folder(far, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"src/days.py": "from datetime import date"}))
    monkeypatch.syspath_prepend(tmp_path / "src")
    run = far.client.submit(Graph(ship=True).add_node("a", call="days:date", args=[2027, 1, 2]))
    assert run.wait(60).state == "success"
    assert (run.result("a"), run.result("a", unpickle=True)) == ("2027-01-02", date(2027, 1, 2))


def test_a_task_that_lacks_a_file_or_module_suggests_ship(far, tmp_path):
    graph = "[{id: a, run: ./a.sh}, {id: b, call: 'steps:b'}, {id: c, run: 'false'}]"
    run = far.finish(tmp_path, graph, {"steps.py": ""}, "failed", ship=False)
    assert ["ship: true" in str(run.why(task)) for task in "abc"] == [True, True, False]
    assert far.cli("status", "--run", run.id).stdout.count("ship: true") == 1
    with pytest.raises(RefusedError, match="was not shipped"):
        run.pull(to=tmp_path)


@pytest.mark.parametrize("task", ["cwd: ../up, run: x", "cwd: /tmp, run: x", "graph: ../g.yaml"])
def test_what_lies_outside_the_folder_is_refused(tmp_path, task):
    write(tmp_path, {"g.yaml": "[]", "in/g.yaml": f"ship: true\ntasks:\n- {{id: a, {task}}}"})
    with pytest.raises(InvalidGraphError, match=r"g.yaml:3: .* outside the graph's folder"):
        load(Path(tmp_path, "in/g.yaml"))


def test_a_runs_folder_carries_names_that_look_like_an_instances(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'cd $DAGDISPATCH_RUN_DIR; touch part-202701021200; mkdir 0123456789ab'}
          b: {run: 'ls $DAGDISPATCH_RUN_DIR', dependsOn: a}
    """
    assert text(far.finish(tmp_path, graph), "b").split() == ["0123456789ab", "part-202701021200"]


def test_inputs_and_outputs_reach_through_links(far, tmp_path):
    write(tmp_path, {"v1/x": "old\n"})
    (tmp_path / "current").symlink_to("v1")
    graph = """
        tasks:
          a: {cwd: current, run: 'echo new > x; touch junk', outputs: [x]}
          b: {run: 'mkdir real; ln -s $PWD/real out; echo r > out/r', outputs: [out/r]}
          c: {dependsOn: [a, b], run: 'cat current/x out/r; ls v1', inputs: [current/x, out/r]}
    """
    assert text(far.finish(tmp_path, graph), "c").split() == ["new", "r", "x"]


def test_inputs_leave_no_outdated_file_of_the_snapshot(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'echo new > edited; rm gone; echo a > both; touch added'}
          b: {run: 'echo b > both'}
          narrow: {dependsOn: [a, b], inputs: [], run: 'cat edited; ls'}
    """
    run = far.finish(tmp_path, graph, dict.fromkeys(("edited", "gone", "both"), "old"))
    assert run.logs("narrow") == b"new\nedited\ngraph.yaml\n"


def test_a_task_cannot_replace_a_change_that_its_inputs_left_out(far, tmp_path):
    graph = """
        tasks:
          add: {forEach: [1, 2], mutex: db, inputs: %s, run: 'echo $DAGDISPATCH_ITEM >> db'}
          read: {dependsOn: add, run: sort db}
    """
    run = far.finish(tmp_path, graph % "[other]", state="failed")
    assert 'conflict at "db"' in run.task("read").error
    assert text(far.finish(tmp_path, graph % "[db]"), "read") == "1\n2\n"


def test_a_mutex_mends_a_conflict_on_resuming_and_does_not_pass_one_on(far, tmp_path):
    graph = """
        tasks:
          add: {forEach: [1, 2], run: 'echo $DAGDISPATCH_ITEM >> db', %s}
          read: {dependsOn: add, run: sort db, mutex: m}
          later: {run: 'true', mutex: m, dependsOn: gate}
          gate: {external: true}
    """
    run = far.submit(tmp_path, graph % "")
    wait_until(lambda: run.task("read").state == "failed")
    run.mark("gate", "success")
    assert (run.wait(60).state, run.task("later").state) == ("failed", "success")
    assert text(far.finish(tmp_path, graph % "mutex: db", resume=run.id), "read") == "1\n2\n"


def test_a_file_edited_during_a_run_is_newer_than_what_a_resumed_run_keeps(far, tmp_path):
    build = "test out -nt source || cp source out"
    graph = f"""
        tasks:
          build: {{run: '{build}'}}
          test: {{dependsOn: build, run: '{build}; grep new out'}}
    """
    run = far.finish(tmp_path, graph, {"source": "old"}, state="failed")
    then = (tmp_path / "source").stat().st_mtime_ns + 1
    os.utime(write(tmp_path, {"source": "new"}) / "source", ns=(then, then))
    assert far.finish(tmp_path, graph, resume=run.id).task("build").attempts == 0


def test_a_daemon_keeps_its_folder_and_reaches_no_later_attempts(islands, tmp_path):
    islands.dispatcher()
    islands.island(1)
    gate, done = islands.shared / "gate", islands.shared / "done"
    daemon = f"until test -e {gate}; do sleep 0.02; done; touch late; cat own private > {done}"
    start = {"run": f"echo own > own; setsid sh -c '{daemon}' > /dev/null 2>&1 &"}
    islands.finish(tmp_path / "one", json.dumps({"tasks": {"start": start}}))
    later = {"run": f"touch {gate}; until test -s {done}; do sleep 0.02; done; ls"}
    graph = json.dumps({"tasks": {"later": later}})
    run = islands.finish(tmp_path / "two", graph, {"private": "private"})
    assert (text(run, "later").split(), done.read_text()) == (["graph.yaml", "private"], "own\n")


def test_pull_names_a_build_folder_that_it_leaves_out(far, tmp_path):
    make = "mkdir $d; touch $d/CACHEDIR.TAG; echo $DAGDISPATCH_ITEM > $d/info"
    task = {"forEach": [1, 2], "run": f"for d in target .cache; do {make}; done"}
    run = far.finish(tmp_path, json.dumps({"tasks": {"build": task}}))
    assert run.pull(to=tmp_path).conflicts == {"target": ["build[0]", "build[1]"]}


def test_a_folder_that_cannot_be_listed_fails_no_task(far, tmp_path):
    graph = """
        tasks:
          a: {run: 'mkdir junk shut; touch shut/x; chmod 0 junk shut', outputs: ["!junk"], queue: one}
          b: {run: 'stat -c %a shut; chmod 700 shut; ls shut', dependsOn: a, queue: one}
    """
    assert text(far.finish(tmp_path, graph), "b").split() == ["0", "x"]


def test_databases_that_name_their_folder_differently_are_not_joined(far, tmp_path):
    meet = f"touch {far.shared}/$DAGDISPATCH_RUN_ID.$DAGDISPATCH_ITEM; "
    meet += f"until ls {far.shared}/$DAGDISPATCH_RUN_ID.{{1,2}}; do sleep 0.02; done; "
    store = "printf 'SQLite format 3 %s' $PWD > $DAGDISPATCH_ITEM.db"
    tasks = {
        "test": {"forEach": [1, 2], "run": meet + store, "queue": "one"},
        "join": {"run": "cmp 1.db 2.db", "dependsOn": "test"},
    }
    state = "success" if far.mounts else "failed"
    run = far.finish(tmp_path, json.dumps({"tasks": tasks}), state=state)
    assert far.mounts or "by different paths" in run.task("join").error


def test_a_snapshot_has_an_edit_that_kept_the_time_and_nothing_of_a_file_left_out(islands):
    islands.dispatcher()
    islands.island(1)
    folder, graph = islands.folder / "project", "ship: %s\ntasks: {a: {run: cat a b}}"
    write(folder, {"a": "1", "b": "2", "private": "hush", "graph.yaml": graph % '["?", private]'})
    wait_until(lambda: time.time() > (folder / "graph.yaml").stat().st_ctime + 0.1)

    def sent(graph):
        run = islands.client.submit(graph)
        storage, snapshot = (
            run.session.storage,
            run.session.runs.summary(run.id).info.shipment.snapshot,
        )
        entries = next(read_trees(storage, [snapshot])).entries.values()
        assert run.wait(60).state == "success"
        return text(run, "a"), b"".join(map(storage.read, {e.blobs for e in entries if e.size}))

    assert (
        sent(load(folder / "graph.yaml")) == sent(load(folder / "graph.yaml")) == ("12", b"12hush")
    )
    write(folder, {"graph.yaml": graph % '["?"]'})
    assert sent(load(folder / "graph.yaml")) == ("12", b"12")
    before = (folder / "a").stat()
    os.utime(write(folder, {"a": "3"}) / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sent(load(folder / "graph.yaml"))[0] == "32"
    islands.client.delete_runs(0)
    wait_until(lambda: not islands.client.session.storage.ledger.count())
    assert sent(load(folder / "graph.yaml"))[0] == "32"


def test_a_run_finds_no_bytecode_folder_of_an_earlier_one(islands, tmp_path):
    islands.dispatcher()
    islands.island(1)
    islands.finish(tmp_path / "one", "tasks: {a: {run: mkdir __pycache__}}")
    assert text(islands.finish(tmp_path / "two", "tasks: {a: {run: ls}}"), "a") == "graph.yaml\n"
