"""What the tests of faults share."""

import time

from dagdispatch import Graph
from tests.support.marks import script, until_opened
from tests.support.waiting import wait_until

HEARTBEAT = 0.25
LEASE = 12 * HEARTBEAT


def gated(task="a", graph=None, **keys):
    """It runs until `marks.open(task)`, and marks an overlap with any other attempt of its own."""
    alone = 'exec 9> "$MARKS.$DAGDISPATCH_TASK_ID.lock"; flock -n 9 || echo overlap it >> "$MARKS"'
    return (Graph() if graph is None else graph).add_node(
        task, run=script(f"{alone}\n{until_opened(task)}"), **keys
    )


def running(fleet, graph, task="a"):
    """Submit, and return once both the task and the server say that it has started."""
    run = fleet.client.submit(graph)
    wait_until(lambda: task in fleet.marks.started(), what=f"{task} to start")
    wait_until(lambda: run.status().counts["running"], what="the start to be stored")
    return run


def started(fleet, count):
    wait_until(lambda: len(fleet.marks.started()) >= count, what=f"{count} starts")


def finish(fleet, run, starts, *gates):
    """Let a run end, and check what started, that nothing overlapped, and the audit."""
    for gate in gates or ["a"]:
        fleet.marks.open(gate)
    assert run.wait(60).state == "success"
    assert sorted(fleet.marks.started()) == sorted(starts)
    assert ("overlap", "it") not in fleet.marks.all()
    assert fleet.audit() == []


def outlast(seconds):
    """A fault's length is part of the scenario, so this is the one wait that is a sleep."""
    time.sleep(seconds)
