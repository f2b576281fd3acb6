"""Tasks and shorthands for the tests of whole runs."""

import os
import signal
import time
from pathlib import Path

from dagdispatch import Fail, Graph, Skip, context
from tests.support.marks import mark, script, until_opened
from tests.support.waiting import wait_until

HERE = __name__


def graph_of(tasks, **settings):
    """Each task is `script()` unless it has another action."""
    graph = Graph(**settings)
    for id, keys in tasks.items():
        acts = keys.keys() & {"run", "call", "external", "graph"}
        graph = graph.add_node(id, **keys, **({} if acts else {"run": script()}))
    return graph


def held(gate, **keys):
    """A task that runs until its gate is opened."""
    return {"run": script(until_opened(gate)), **keys}


def failing(until="never", **keys):
    """A task that exits with 1 until its gate is opened."""
    return {"run": script(f'[ -e "$MARKS.{until}" ]'), **keys}


def giving(value, **keys):
    return {"call": f"{HERE}:give", "args": [value], **keys}


def states(run):
    return {id: view.state for id, view in run.tasks().items()}


def await_starts(fleet, *tasks):
    wait_until(lambda: set(tasks) <= set(fleet.marks.started()), what=f"{tasks} to start")


def give(value):
    mark("start", context().task_id)
    return value


def inputs():
    mark("start", context().task_id)
    return {name: given["state"] for name, given in context().inputs.items()}


def give_unless_odd(number, gate):
    mark("start", context().task_id)
    if number % 2 and not Path(gate).exists():
        raise ValueError("odd")
    return number


def tiny(item, held_items, gate):
    """Takes no time, unless its item is one of those that wait for the gate."""
    mark("start", context().task_id)
    while item in held_items and not Path(gate).exists():
        time.sleep(0.01)


def kill_once(item, fatal_item, worker, done):
    mark("start", context().task_id)
    if item == fatal_item and not Path(done).exists():
        Path(done).touch()
        os.kill(worker, signal.SIGKILL)
        os._exit(1)


def skip():
    raise Skip("nothing to do")


def fail():
    mark("start", context().task_id)
    raise Fail("no use trying")
