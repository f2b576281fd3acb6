"""Who gets the next slot, on real processes: the plan's order, fairness, plugins and batches."""

import json
import signal
from collections import Counter
from random import Random

from dagdispatch import load
from dagdispatch.planning.plan import make_plan
from tests.support.marks import script
from tests.support.pipelines import HERE, await_starts, graph_of, held
from tests.support.waiting import wait_until

PLUGIN = """
from dagdispatch.model.plugins import register_filter, register_rule, register_sorter

register_rule("broken")(lambda tally: 1 / 0)
register_filter("broken")(lambda task: 1 / 0)
register_sorter("broken")(lambda task: 1 / 0)
register_rule("quits")(lambda tally: exit())
register_sorter("backwards")(lambda task: -ord(task.id))
"""


def random_tasks(rng, size):
    tasks = {}
    for at in range(size):
        needs = rng.sample(list(tasks), min(at, rng.randint(0, 2)))
        keys = {"estimate": rng.randint(1, 1000), "weight": rng.choice((0, 0, 1))}
        tasks[f"t{at}"] = {"run": script(), "dependsOn": needs, **keys}
    return tasks


def test_one_slot_takes_tasks_and_the_members_of_child_graphs_in_the_plans_order(fleet):
    fleet.start(1)
    child, top = fleet.folder / "child.json", fleet.folder / "top.json"
    for seed in range(3):
        rng = Random(seed)
        child.write_text(json.dumps({"tasks": random_tasks(rng, 7)}))
        tasks = random_tasks(rng, 15)
        tasks["group"] = {"graph": "child.json", "forEach": [0, 1], "weight": -1}
        top.write_text(json.dumps({"tasks": tasks}))
        fleet.marks.path.write_text("")
        assert fleet.client.submit(load(top)).wait(30).state == "success"
        assert fleet.marks.started() == [span.task for span in make_plan(load(top), 1).timeline]


def test_a_small_run_takes_turns_with_a_big_one(fleet):
    big = {f"big{at}": held("g", estimate=1, weight=9) for at in range(30)}
    first = fleet.start(1).client.submit(graph_of(big))
    wait_until(fleet.marks.started)
    small = fleet.client.submit(graph_of({f"small{at}": {"estimate": 1} for at in range(3)}))
    small.resume()  # The reply shows that the dispatcher has taken the run on.
    fleet.marks.open("g")
    assert first.wait(30).state == "success"
    assert sum(task.startswith("small") for task in fleet.marks.started()[:7]) == 3


def test_a_plugin_that_raises_fails_only_its_own_run(fleet):
    (fleet.folder / "extras.py").write_text(PLUGIN)
    fleet.dispatcher("--plugin", "extras")
    fleet.worker(1)
    bystander = fleet.client.submit(graph_of({"ask": {"external": True}}))
    graphs = [
        graph_of({"A": {}, "B": {"depends_on": "A", "trigger": rule}})
        for rule in ("broken", "quits", "unregistered")
    ]
    graphs += [graph_of({"B": {}}, **{key: "broken"}) for key in ("filters", "sorter")]
    graphs += [graph_of({"B": {"when": True}}, filters="broken")]
    for graph in graphs:
        status = fleet.client.submit(graph).wait(30)
        assert status.state == "failed"
        assert " raised " in status.reason or "--plugin" in status.reason
    fleet.client.submit(graph_of({id: {} for id in "XYZ"}, sorter="backwards")).wait(30)
    assert fleet.marks.started() == ["A", "A", "Z", "Y", "X"]
    bystander.mark("ask", "success")
    assert bystander.wait(30).state == "success"


def tiny_tasks(fleet, size, long, **keys):
    args = ["${{ item }}", long, f"{fleet.marks.path}.g"]
    return {"t": {"call": f"{HERE}:tiny", "args": args, "for_each": list(range(size)), **keys}}


def test_long_tasks_among_thousands_of_tiny_ones_hold_none_of_them_up(fleet):
    run = fleet.start(4).client.submit(graph_of(tiny_tasks(fleet, 3000, [1000, 1001, 2000])))
    counts = {"success": 2997, "running": 3}
    wait_until(lambda: counts.items() <= run.status().counts.items())
    fleet.marks.open("g")
    assert run.wait(30).state == "success"
    assert Counter(fleet.marks.started()) == {f"t[{at}]": 1 for at in range(3000)}


def test_a_heavy_task_that_arrives_late_waits_for_at_most_the_batch_ahead(fleet):
    late = {"ask": {"external": True}, "urgent": {"depends_on": "ask", "weight": 9}}
    run = fleet.start(1).client.submit(graph_of(tiny_tasks(fleet, 3000, [1000]) | late))
    await_starts(fleet, "t[1000]")
    run.mark("ask", "success")
    fleet.marks.open("g")
    assert run.wait(30).state == "success"
    started = fleet.marks.started()
    assert started.index("urgent") - started.index("t[1000]") <= 2 * 64


def test_a_batch_that_is_lost_with_its_worker_runs_again_uncharged(fleet):
    fleet.quick_clocks()
    fleet.dispatcher()
    worker = fleet.worker(1)
    # The task itself kills its worker, so that this happens in the middle of a batch.
    gate = f"{fleet.marks.path}.killed"
    keys = {"call": f"{HERE}:kill_once", "args": ["${{ item }}", 1000, worker.pid, gate]}
    run = fleet.client.submit(graph_of({"t": keys | {"for_each": list(range(2000))}}))
    assert worker.wait(30) == -signal.SIGKILL
    fleet.worker(1)
    assert run.wait(60).state == "success"
    starts = Counter(fleet.marks.started())
    assert (len(starts), starts["t[1000]"], max(starts.values())) == (2000, 2, 2)
    # On a stalled machine the fatal task may be known to have begun. Then it alone is charged.
    in_lost_batch = {event.task for event in run.events() if event.text == "worker lost"}
    charged = {id for id, view in run.tasks().items() if view.attempts > 1}
    assert charged == {"t[1000]"} - in_lost_batch
