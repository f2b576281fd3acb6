"""Every way of waiting and of ending has its explanation, read from the store alone."""

import socket

import pytest

from dagdispatch import NotFoundError, RefusedError, load
from dagdispatch.cli.rendering import headline
from tests.support.waiting import wait_until

HOLD = "until [ -e go ]; do sleep 0.05; done"


def submit(fleet, text, **options):
    path = fleet.folder / "graph.yaml"
    path.write_text(text.replace("HOLD", f'"{HOLD}"'))
    return fleet.client.submit(load(path), **options)


def reason(run, task, kind):
    def find():
        return next((each for each in run.why(task).reasons if each.kind == kind), None)

    return wait_until(find, what=f"{task} to show {kind}")


def test_each_way_of_waiting_is_named_with_or_without_a_dispatcher(fleet):
    fleet.start(slots=3)
    holder = submit(fleet, "tasks: {US-005: {run: HOLD, mutex: db-migrations}}")
    reason(holder, "US-005", "running")
    run = submit(
        fleet,
        """
        caps: {deploy: 1}
        budgets: {memory: 10}
        rates: {api: 1/h}
        tasks:
          first: {run: HOLD, category: deploy, resources: {memory: 8}, weight: 1}
          call: {run: "true", category: api, weight: 1}
          flaky: {run: exit 4, retries: 1, retryDelay: 4m}
          locked: {run: "true", mutex: db-migrations}
          capped: {run: "true", category: deploy}
          hungry: {run: "true", resources: {memory: 3}}
          hasty: {run: "true", category: api}
          elsewhere: {run: "true", queue: gpu}
          approve: {external: true}
          each: {run: "true", forEach: [1, 2], queue: gpu}
          early: {run: "true", queue: gpu, trigger: one_success, dependsOn: [call, first]}
          later: {run: "true", dependsOn: [first, call, locked]}
          tidy: {run: "true", finally: true}
        """,
    )
    reason(run, "flaky", "retry"), reason(run, "call", "success"), reason(run, "first", "running")
    host = socket.gethostname()
    expected = {
        "locked": f"Mutex locked: db-migrations (held by US-005) in run {holder.id} on {host}",
        "capped": "Cap full: deploy (1 of 1 in use, by first)",
        "hungry": "Budget short: memory (8 of 10 in use, by first)",
        "hasty": "Rate limit: api (1 in 1h); the next start is in",
        "flaky": "Retry delay: attempt 2 starts in",
        "elsewhere": "No worker listens on queue gpu. Start one with: dagdispatch worker -q gpu",
        "early": "No worker listens on queue gpu",
        "approve": f"dagdispatch mark approve success --run {run.id}",
        "each": "Waiting for its members: each[0], each[1]",
        "later": "Waiting for: first, locked (not completed)",
        "tidy": "Waiting for all other tasks to end",
    }
    for task, text in expected.items():
        assert text in str(run.why(task))
    assert reason(run, "locked", "mutex").tasks == ("US-005",)

    leader = fleet.leader()
    leader.terminate()
    leader.wait()
    for task, text in expected.items():
        assert text in str(run.why(task))
        assert run.why(task).reasons[-1].kind == "dispatcher"
    shown = fleet.cli("status").stdout
    assert all(text in shown for text in expected.values())
    assert "No dispatcher is running. Start one with: dagdispatch dispatcher\n" in shown


def test_slots_max_parallel_a_pause_and_a_filter_are_told_apart(fleet):
    (fleet.folder / "picky.py").write_text(
        "import dagdispatch\ndagdispatch.register_filter('never')(lambda task: False)"
    )
    fleet.dispatcher("--plugin", "picky")
    fleet.worker(1)
    narrow = submit(fleet, "maxParallel: 1\ntasks: {a: {run: HOLD}, b: {run: HOLD}}")
    reason(narrow, "a", "running")
    assert str(narrow.why("b")) == "maxParallel reached (1 of 1 in use, by a)"
    crowded = submit(fleet, "tasks: {c: {run: HOLD}}")
    assert str(crowded.why("c")).startswith("All slots busy: 1 slot on queue default (held by ")
    crowded.pause()
    assert [each.kind for each in crowded.why("c").reasons] == ["paused"]
    filtered = submit(fleet, "filters: [never]\ntasks: {d: {run: HOLD, matrix: {n: [1]}}}")
    assert "never" in reason(filtered, next(iter(filtered.tasks())), "filter").text


def test_a_task_that_yields_to_an_older_waiter_names_it(fleet):
    fleet.start(slots=2)
    small = "".join(f"\n  s{n}: {{run: sleep 0.03, mutex: b}}" for n in range(60))
    run = submit(
        fleet,
        "tasks:\n  holder: {run: HOLD, mutex: a, weight: 2}"
        "\n  both: {run: 'true', mutex: [a, b], weight: 1}" + small,
    )
    assert reason(run, "s9", "reservation").tasks == ("both",)


def test_a_limit_that_a_task_can_never_meet_is_a_deadlock(fleet):
    fleet.start()
    assert fleet.cli("cap", "deploy", 0).returncode == 0
    run = submit(fleet, "tasks: {ship: {run: 'true', category: deploy}, then: {needs: ship}}")
    assert wait_until(lambda: run.overview().deadlock) == ["ship needs: 1 of cap deploy (limit 0)"]
    assert str(run.why("ship")).startswith(
        "Cap full: deploy (0 of 0 in use). An operator set that limit, with `dagdispatch cap`\nDEADLOCK"
    )


def test_each_ending_is_explained_and_only_a_success_has_a_result(fleet):
    fleet.start()
    (fleet.folder / "input").write_text("one")
    text = """
        tasks:
          z: {run: exit 3}
          each: {run: sleep 0.1; exit "$DAGDISPATCH_ITEM", forEach: [0, 1, 2]}
          tolerated: {run: exit 1, allowFailure: true}
          join: {run: "true", dependsOn: [z, each, tolerated]}
          last: {run: "true", dependsOn: join}
          alert: {run: "true", dependsOn: build, trigger: one_failed}
          build: {run: echo 7 > "$DAGDISPATCH_OUTPUT", cache: {inputs: [input]}}
          old: {run: "true", completed: true}
        """
    run = submit(fleet, text)
    assert run.wait(60).state == "failed"
    roots = ("each[1]", "each[2]", "z")
    assert run.tasks()["last"].causes == run.task("last").causes == roots
    assert run.task("each").causes == roots[:2]
    assert str(run.why("join")) == (
        "Blocked by: each[1] (failed: exit code 1), each[2] (failed: exit code 2), "
        "z (failed: exit code 3)\n"
        "DEADLOCK: No progress possible until what failed is retried. "
        "join needs: z (failed), each (failed)"
    )
    assert str(run.why("tolerated")) == "Failed (allowed): exit code 1"
    assert str(run.why("alert")).startswith("Skipped: its trigger rule one_failed")
    assert run.why("old").reasons[0].kind == "completed"
    assert run.result("build") == run.task("build").result == 7
    with pytest.raises(RefusedError, match="exit code 3"):
        run.result("z")
    with pytest.raises(NotFoundError, match='Did you mean "build"'):
        run.result("biuld")

    assert reason(submit(fleet, text, goal="build"), "build", "cached")
    (fleet.folder / "input").write_text("two")
    assert "input" in reason(submit(fleet, text, goal="build"), "build", "cache_miss").text


def test_the_counts_say_that_a_task_is_on_a_lost_worker(fleet):
    fleet.dispatcher()
    worker = fleet.worker(1)
    run = submit(fleet, "tasks: {a: {run: HOLD}}")
    reason(run, "a", "running")
    for process in (fleet.leader(), worker):
        process.kill()
        process.wait()
    server, leases = fleet.redis.client(), fleet.client.session.keys.leases
    server.zadd(leases, dict.fromkeys(server.zrange(leases, 0, -1), server.time()[0] - 1))
    reason(run, "a", "lost")
    assert headline(run.overview()).endswith("1 task: 1 running (1 lost)")
