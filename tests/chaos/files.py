"""The shipped runs of a chaos run, and what must be true of them and of storage."""

import json
import os
import tempfile
import zlib
from pathlib import Path

from dagdispatch import load
from dagdispatch.errors import DagDispatchError
from dagdispatch.storage.collection import delete_unused, find_orphans
from dagdispatch.storage.writer import PIN_BEATS
from tests.support.islands import write
from tests.support.waiting import wait_until

NAME = "shipped"
HOLDERS = 6


def graph(random, folder):
    """Its runs share most of their blobs, so that one is pinned while another's are collected."""
    check = "cmp source copy; cmp same sent"
    tasks = {
        "source": {"run": "head -c 600000 /dev/urandom > source; cp sent same"},
        "copy": {"run": "cp source copy; seq 60000", "dependsOn": "source"},
        "add": {"run": f"{check}; echo $DAGDISPATCH_ITEM >> rows", "dependsOn": "copy", "mutex": "rows", "forEach": [*range(HOLDERS)]},
        "value": {"call": "os:urandom", "args": [100_000]},
        "digest": {"call": "zlib:crc32", "args": ["${{ results.value }}"], "dependsOn": "value"},
        "last": {"run": f"{check}; sort rows > sorted", "dependsOn": ["add", "digest"]},
    }  # fmt: skip
    files = {"graph.json": json.dumps({"name": NAME, "ship": True, "tasks": tasks})}
    write(folder / NAME, files | {"sent": str(random.randrange(3)) * 600_000})
    return load(folder / NAME / "graph.json")


def faults_of(run):
    """Of one that has succeeded."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            run.pull(to=folder)
            files = {name: Path(folder, name).read_bytes() for name in os.listdir(folder)}
        if files["source"] != files["copy"] or files["sorted"].split() != [
            b"%d" % n for n in range(HOLDERS)
        ]:
            yield f"wrong files: {run.id}"
        if zlib.crc32(run.result("value", unpickle=True)) != run.result("digest"):
            yield f"wrong input: {run.id} digest"
        if b"is gone from storage" in run.logs("copy"):
            yield f"lost blob: {run.id} of a log"
    except DagDispatchError as error:
        yield f"lost blob: {run.id}: {error}"


def leftovers(client, clocks):
    """Delete every run, and wait for the leader to collect their blobs."""
    storage = client.session.storage
    for status in client.runs(100_000):
        if status.ended is None:
            client.run(status.run).cancel(force=True)
            client.run(status.run).wait(60)
    client.delete_runs(0)
    client.delete_cache()
    try:
        wait_until(lambda: not storage.ledger.count(), (PIN_BEATS + 100) * clocks.heartbeat)
    except AssertionError:
        yield f"leaked pins: {storage.ledger.count()} blobs are still named"
    find_orphans(storage, 0)  # The leader would wait a day for those that a rollback has left.

    def left():
        delete_unused(storage, 0)
        return [*storage.locate().store.names()]

    try:
        wait_until(lambda: not left(), 100 * clocks.heartbeat)
    except AssertionError:
        yield f"leaked blobs: {left()[:3]}"
    if used := storage.ledger.account().used:
        yield f"wrong count: {used} bytes are said to be used"
